"""Finds the elements of an output that no block writes."""

import math
from collections.abc import Iterator

import numpy

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.checking.dry_run.footprints import BATCH_ELEMENTS, Writes
from tld_compiler.checking.dry_run.launches import LaunchRun
from tld_compiler.checking.dry_run.tir import Node


def findings(output: Node, runs: list[LaunchRun], has_skipped: bool) -> Iterator[Finding]:
    """Yields a warning if some of an output is never written. Raises CannotFollow."""
    writers = [run for run in runs if output.data.name in run.kernel.written_tensors]
    call, name = runs[0].call, output.name
    shape, size = call.shape_of(output), call.size_of(output)
    if not writers:
        yield _never_written(output, runs)
        return
    if size != math.prod(shape) or size <= 0 or _looks_whole(output, writers, has_skipped):
        return
    writes = Writes(output, writers)
    if missing := size - numpy.count_nonzero(writes.marked):
        sizes = "".join(f", with {one}={call.sizes[one]}" for one in call.function.symbols)
        yield Finding(
            "unwritten-output",
            f"the output `{name}` is partly written: {missing:,} of {size:,} elements are left",
            "warning",
            writes.site,
            related=[RelatedSite(f"`{name}` is declared here", output.site)] if output.site else [],
            notes=[
                f"no block writes `{writes.first_unmarked(shape)}`{sizes}",
                "help: check the indices, and round the grid and the loops up with `T.ceildiv`",
            ],
        )


def _never_written(output: Node, runs: list[LaunchRun]) -> Finding:
    """Returns the warning for an output that nothing writes, which may be meant as an input."""
    function, name = runs[0].call.function, output.name
    message = f"the output `{name}` is never written"
    fix = "copy the result into it; a call returns it as it was allocated"
    if any(output.data.name in run.kernel.used_tensors for run in runs):
        message = f"`out_idx` names `{name}`, which the kernel only reads, so it starts as garbage"
        written = {one for run in runs for one in run.kernel.written_tensors}
        names = [f"`{tensor.name}`" for key, tensor in function.tensors.items() if key in written]
        fix = f"the kernel writes {', '.join(names) or 'no tensor'}; name only such in `out_idx`"
    return Finding("unwritten-output", message, "warning", output.site, notes=[f"help: {fix}"])


def _looks_whole(output: Node, writers: list[LaunchRun], has_skipped: bool) -> bool:
    """Returns whether the sampled blocks wrote both ends of a large output, and their share of it.

    Such an output is not worth the time that marking every element takes.
    """
    memory = writers[-1].tensors.get(output.name)
    if memory is None or memory.size <= BATCH_ELEMENTS:
        return False
    share = len(writers[-1].sample()) / math.prod(writers[-1].grid)
    is_enough = has_skipped or numpy.count_nonzero(memory.owners) >= 0.7 * share * memory.size
    return memory.has_written(0) and memory.has_written(memory.size - 1) and bool(is_enough)
