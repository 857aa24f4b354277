"""Lowers a unit with TileLang's own pipeline, and collects what the later stages need."""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from tld._protocol import targets
from tld._protocol.jobs import CompilerWarning, Log, Lowered, Unit
from tld._protocol.model import Finding
from tld_compiler.frontends.interface import Send
from tld_compiler.frontends.pass_trace import pass_tracer
from tld_compiler.frontends.policy import guarded, raise_if_machine_failure, send_lowering
from tld_compiler.frontends.tilelang.checks import (
    bounds,
    compiler_warnings,
    padding,
    resources,
    threads,
    tile_operations,
)
from tld_compiler.frontends.tilelang.ir import sites, units
from tld_compiler.frontends.tilelang.locate import failures
from tld_compiler.frontends.tilelang.lower import facts, listing, signatures
from tld_compiler.frontends.tilelang.lower.attempt import Attempt
from tld_compiler.frontends.tilelang.private import pipeline, wording
from tld_compiler.native import embedding

_LINE_DIRECTIVE = re.compile(r'#line (\d+)(?: "(.*)")?\s*$')


def lower(unit: Unit, send: Send) -> None:
    """Lowers a unit, and sends `Lowered`, then `Facts`, then `Listing`."""
    attempt = _numbered(unit).run()
    lowered = _lowered(attempt, send)
    if lowered.signature and units.configs_of(unit).get(units.LINE_DIRECTIVES):
        lowered = _with_own_directives(unit, lowered)
    send_lowering(
        lowered, lambda: facts.facts_of(attempt), lambda: listing.listing_of(attempt), send
    )


def try_lowering(unit: Unit) -> Lowered:
    """Lowers a unit without searching for the cause of a failure, which gives an empty result."""
    attempt = _numbered(unit).run()
    raise_if_machine_failure(attempt.error, "TileLang")
    return _lowered(attempt, lambda _: None) if attempt.result else Lowered()


def autopsy(unit: Unit, death: Finding) -> Lowered:
    """Finds the statement over which a lowering crashed or hung."""
    return Lowered([failures.of_death(_numbered(unit), death)])


def trace(unit: Unit, send: Send) -> None:
    """Lowers a unit, and sends a `PassRun` for each pass."""
    func, configs = units.function_of(unit), units.configs_of(unit)
    # `lower` reports a failure. The passes before it are still worth seeing.
    with contextlib.suppress(Exception):
        pipeline.lower(func, unit.target, unit.out_idx, configs, [pass_tracer(send)])


def lower_as_customized(unit: Unit, func: Any) -> Lowered:
    """Lowers in the user's process, adding nothing to the code, since their callbacks see it."""
    configs = units.configs_of(unit)
    if not configs.get(units.LINE_DIRECTIVES):
        sites.number(func)
    attempt = Attempt(unit, func, configs).run()
    lowered = _lowered(attempt, lambda _: None)
    if attempt.result:
        return lowered._replace(device_source=attempt.result.device_source, device_sites=[])
    return lowered


def _numbered(unit: Unit) -> Attempt:
    """Prepares an attempt whose generated code has a `#line` directive for each site."""
    func = units.function_of(unit)
    sites.number(func)
    return Attempt(unit, func, units.configs_of(unit) | {units.LINE_DIRECTIVES: 2})


def _with_own_directives(unit: Unit, lowered: Lowered) -> Lowered:
    """Lowers again with real line numbers, for a user who has asked for line directives."""
    func, configs = units.function_of(unit), units.configs_of(unit)
    result = pipeline.lower(func, unit.target, unit.out_idx, configs, [])
    remaining = iter(lowered.device_sites)
    lines = result.device_source.split("\n")
    return lowered._replace(
        embedding=lowered.embedding and embedding.around_placeholder(result.device_modules),
        device_source=result.device_source,
        device_sites=[0 if _LINE_DIRECTIVE.match(line) else next(remaining, 0) for line in lines],
    )


def _lowered(attempt: Attempt, send: Send) -> Lowered:
    unit, result = attempt.unit, attempt.result
    for trace_text in attempt.internal_errors:
        send(Log(f"some statements have lost their lines:\n{trace_text}"))
    raise_if_machine_failure(attempt.error, "TileLang")
    if result is None:
        return Lowered([failures.of_error(attempt)])
    device_source, device_sites = _without_directives(result.device_source)
    host_source, _ = _without_directives(result.host_source)
    _mark_preludes(attempt, device_source, device_sites)
    hole = None
    if unit.target != targets.CPU:
        hole = embedding.around_placeholder(result.device_modules)
    launches = resources.launches(attempt)
    return Lowered(
        findings=[*resources.exceeded(attempt, launches), *_warnings(attempt, send)],
        signature=signatures.signature(unit, attempt.func, result, launches),
        device_source=device_source,
        device_sites=device_sites,
        host_source=host_source,
        embedding=hole,
        precompiled=hole is not None and not hole.size_fields,
        launches=launches,
        instructions=facts.kinds_of_instruction(device_source),
        script=result.device_ir.script() if result.device_ir.functions else result.host_ir.script(),
        compiler_warnings=[
            *dict.fromkeys(attempt.warnings),
            CompilerWarning("", wording.without_sites(attempt.output)),
        ],
        register_users=dict(
            guarded(lambda: resources.register_users(attempt, launches).items(), send)
        ),
    )


def _warnings(attempt: Attempt, send: Send) -> list[Finding]:
    written = attempt.written
    on_gpu = attempt.unit.target != targets.CPU
    checks: list[Callable[[], Iterable[Finding]]] = [
        lambda: (finding for finding, _ in bounds.zero_extents(written)),
        lambda: bounds.out_of_bounds(written),
        lambda: tile_operations.uneven_copies(written),
        lambda: tile_operations.sums_across_threads(written) if on_gpu else [],
        lambda: padding.padded_reductions(written),
        lambda: threads.atomics_on_whole_buffers(written) if on_gpu else [],
        lambda: threads.shifted_warp_indices(attempt),
        lambda: tile_operations.impossible_gemms(attempt),
        lambda: tile_operations.slow_gemms(attempt),
        lambda: compiler_warnings.findings(attempt),
    ]
    found = [finding for check in checks for finding in guarded(check, send)]
    return list(
        {(finding.code, finding.site, finding.message): finding for finding in found}.values()
    )


def _without_directives(source: str) -> tuple[str, list[int]]:
    """Returns the source without its `#line` directives, and the site of each line that is left."""
    lines, line_sites, site = [], [], 0
    for line in source.split("\n"):
        directive = _LINE_DIRECTIVE.match(line)
        if directive:
            site = int(directive[1]) if directive[2] == sites.SITE_FILE else 0
        else:
            lines.append(line)
            line_sites.append(site)
            site = 0  # each line that has a site has a directive of its own
    return "\n".join(lines), line_sites


def _mark_preludes(attempt: Attempt, source: str, line_sites: list[int]) -> None:
    """Gives the lines of each kernel's C prelude that kernel's site."""
    for kernel in attempt.written.kernels:
        given = kernel.stmt.annotations.get("pragma_import_c", "")
        prelude = str(getattr(given, "value", given)).strip()
        if prelude and (start := source.find(prelude)) >= 0:
            first, count = source.count("\n", 0, start), prelude.count("\n") + 1
            line_sites[first : first + count] = [kernel.site] * count
