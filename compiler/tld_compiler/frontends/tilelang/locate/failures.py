"""Turns a failed lowering into a finding with a site and a readable message."""

import os
import signal
import traceback

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.frontends.tilelang.checks import bounds
from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.ir.tree import size_in_bytes
from tld_compiler.frontends.tilelang.locate import bisection, explanations, trials
from tld_compiler.frontends.tilelang.locate.bisection import Location, Search
from tld_compiler.frontends.tilelang.lower.attempt import Attempt
from tld_compiler.frontends.tilelang.private import pipeline, wording

_CODES = {pipeline.FIRST_STEP: "semantic", pipeline.LAYOUTS: "layout"}
_HANG_SECONDS = 10  # a part of a kernel that takes this long is taken to hang as the whole did


def of_error(attempt: Attempt) -> Finding:
    """Returns the finding for a lowering that raised an error."""
    error, written = attempt.error, attempt.written
    assert error is not None
    kind = type(error)
    message = wording.plain(str(error)) or kind.__name__
    if isinstance(error, LookupError) or len(str(error).split()) == 1:  # only a key or a value
        message = f"{kind.__name__}: {error}"
    if attempt.step == pipeline.LAYOUTS and "layout" not in message.lower():
        message = f"layout inference failed: {message}"
    finding = Finding(
        _CODES.get(attempt.step, "lowering"),
        message,
        notes=[] if attempt.step in _CODES else [f"in {attempt.step}"],
        exception=f"{kind.__module__}:{kind.__qualname__}",
    )
    if unbound := explanations.unbound_size(finding, written):
        return unbound
    named = wording.site_in(str(error))
    location = Search(attempt, trials.failure_of(attempt.step, error)).run(_suspect(attempt))
    # The compiler mostly names an allocation. That is the fault, unless a later use of it is.
    for buffer in (buffer for buffer in written.allocations if sites.site_of(buffer) == named):
        uses = [node.site for node in written.actions if buffer.name in node.buffer_names]
        if location.site not in uses[1:]:
            location = Location(named, dict.fromkeys(uses[:1], "first used here"))
    if not location.site:
        location = Location(named)
    placed = _placed(attempt, wording.with_advice(finding, error), location)
    return placed._replace(inferred=placed.inferred and (not named or location.site != named))


def of_death(attempt: Attempt, death: Finding) -> Finding:
    """Returns the finding for a lowering that crashed or hung, on its statement if it recurs."""
    seconds = min(_HANG_SECONDS, bisection.seconds_left() / 4) if death.code == "timeout" else None
    (failure,) = trials.failures_of(attempt, [attempt.func], seconds)
    if failure is None or (failure.cause == str(-signal.SIGPROF)) != bool(seconds):
        return death
    finding = death._replace(position=None, related=[], notes=[f"in {failure.step}", *death.notes])
    return _placed(attempt, finding, Search(attempt, failure, seconds).run())


def _suspect(attempt: Attempt) -> int:
    """Returns the site of the first statement whose operation the error or its traceback names."""
    assert attempt.error is not None
    frames = traceback.extract_tb(attempt.error.__traceback__)
    places = " ".join(f"{os.path.basename(frame.filename)} {frame.name}" for frame in frames)
    for text in (str(attempt.error), places):
        for node in attempt.written.actions:
            operations = (name.rpartition(".")[2] for name in node.callees if ".tileop." in name)
            if any(operation in text.lower() for operation in operations):
                return node.site
    return 0


def _placed(attempt: Attempt, finding: Finding, location: Location) -> Finding:
    """Puts a finding at a location, or on an empty or symbolic extent that is its real cause."""
    written = attempt.written
    for empty, affected in bounds.zero_extents(written):
        if location.site in affected or not location.site:
            cause = RelatedSite(f"the compiler fails on it: {finding.message}", location.site)
            return empty._replace(severity="error", related=[cause], exception=finding.exception)
    remarks = [RelatedSite(text, site) for site, text in location.remarks.items()]
    faulty, mentioned = written.by_site.get(location.site), wording.names_in(finding.message)
    used = {name for node in faulty.walk() for name in node.buffer_names} if faulty else mentioned
    buffers = [buffer for buffer in written.allocations if buffer.name in mentioned & used]
    # No use of a buffer is to blame for its size being unknown.
    involved = (written.by_site.get(site) for site in (location.site, *location.remarks))
    touched = {name for node in involved if node for name in node.buffer_names}
    laid_out = [b for b in written.allocations if finding.code == "layout" and b.name in touched]
    for buffer in [*buffers, *laid_out]:
        if size_in_bytes(buffer) is None and buffer.scope().startswith("local"):
            uses = [node.site for node in written.actions if buffer.name in node.buffer_names]
            remarks = [RelatedSite("first used here", site) for site in uses[:1]]
            notes = [f"help: the shape of `{buffer.name}` must be constant, and is symbolic"]
            site = sites.site_of(buffer)
            return finding._replace(site=site, related=remarks, notes=notes, inferred=True)
    site = location.site or next((kernel.site for kernel in written.kernels), 0)
    placed = finding._replace(site=site, related=remarks, inferred=True)
    if faulty is None:  # an allocation, or nothing that could be found
        others = (buffer for buffer in buffers if sites.site_of(buffer) != site)
        remarks += [RelatedSite(f"`{b.name}` is allocated here", sites.site_of(b)) for b in others]
        return placed._replace(related=remarks)
    return explanations.explained(placed, written)
