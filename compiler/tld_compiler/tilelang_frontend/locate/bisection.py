"""Finds the statement over which lowering fails, by lowering parts of the kernel in forks.

The kernel's allocations and statements are put in the order of the text. The culprit is the last of
the shortest beginning that fails in the same way: in the same pass, with the same message or
signal. Then the loops around it are tried without their annotations, and if it does not fail by
itself, a second search finds the earlier statement that it conflicts with.
"""

import mmap
import os
import re
import signal
import time
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

from tld_compiler import process
from tld_compiler.tilelang_frontend.ir import sites
from tld_compiler.tilelang_frontend.ir.tree import Node, handle
from tld_compiler.tilelang_frontend.lower.attempt import Attempt
from tld_compiler.tilelang_frontend.private import builder, pipeline, wording

_BUDGET_SECONDS = 60
_GRACE_SECONDS = 5  # the daemon waits this much longer, and more
_NOTE_BYTES = 4096


class Failure(NamedTuple):
    step: str
    cause: str  # the gist of a message, or an exit status


class Culprit(NamedTuple):
    site: int = 0
    remarks: dict[int, str] = {}


def seconds_left() -> float:
    """Of the job's own time."""
    return signal.getitimer(signal.ITIMER_REAL)[0] or _BUDGET_SECONDS


def failure_of(step: str, error: Exception) -> Failure:
    """Numbers and generated names change as statements go, so the gist leaves them out."""
    words = re.findall(r"[A-Za-z]+", wording.plain(str(error)).partition("\n")[0])
    return Failure(step, " ".join([type(error).__name__, *words[:24]]))


def probe(attempt: Attempt, func: Any, seconds: float | None, until: str = "") -> Failure | None:
    """How another function fails under an attempt's options, no later than the pass `until`."""
    with mmap.mmap(-1, _NOTE_BYTES) as note:
        reached = False

        def write(failure: Failure) -> None:
            note[:] = "\n".join(failure).encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0")

        def before(name: str, module: Any) -> None:
            nonlocal reached
            # Some passes run several times, so only those that run once end the probe early.
            if reached and until in pipeline.ONCE and name != until:
                write(Failure("", ""))
                os._exit(0)
            reached = name == until
            write(Failure(name, ""))

        def read() -> Failure:
            return Failure(*note[:].rstrip(b"\0").decode(errors="ignore").split("\n", 1))

        def work() -> None:
            process.discard_output()
            unit, watcher = attempt.unit, pipeline.watcher(before, lambda *_: None)
            try:
                with builder.unobserved():
                    pipeline.lower(func, unit.target, unit.out_idx, attempt.configs, [watcher])
            except Exception as error:
                write(failure_of(read().step, error))
            else:
                write(Failure("", ""))

        write(Failure(pipeline.FIRST_STEP, ""))
        status = process.in_fork(work, seconds)
        step, cause = read()
        return Failure(step, cause or str(status)) if step else None


def edited(func: Any, edit: Callable[[Any], Any]) -> Any:
    """`edit` gives a statement's replacement, or None to keep it. It sees the inner ones first."""
    kinds = ["Evaluate", "BufferStore", "Bind", "AssertStmt", "For", "IfThenElse", "While"]
    only = [f"tirx.{kind}" for kind in (*kinds, "AttrStmt", "SBlock")]
    return func.with_body(tirx.stmt_functor.ir_transform(func.body, None, edit, only))


def with_annotations(loop: Any, annotations: dict[str, Any]) -> Any:
    fields = (loop.loop_var, loop.min, loop.extent, loop.kind, loop.body, loop.thread_binding)
    return tirx.For(*fields, annotations, loop.step)


class Search:
    def __init__(self, attempt: Attempt, failure: Failure, seconds: float | None = None) -> None:
        self._attempt = attempt
        self._failure = failure
        self._seconds = seconds
        self._deadline = time.monotonic() + min(_BUDGET_SECONDS, seconds_left() + _GRACE_SECONDS)
        written = attempt.written
        # The launch is the frame for all the rest.
        around = {ancestor for kernel in written.kernels for ancestor in kernel.ancestors()}
        self._statements = [
            node
            for node in written.nodes
            if node.site
            and node not in around
            and not isinstance(node.stmt, tirx.SBlock)
            and not (isinstance(node.stmt, tirx.Bind) and node.parent in around)
        ]
        self._allocations = [sites.site_of(buffer) for buffer in written.allocations]

    def run(self) -> Culprit:
        try:
            return self._verdict()
        except TimeoutError:
            return Culprit()

    def _verdict(self) -> Culprit:
        order = [*self._allocations, *(node.site for node in self._statements)]
        count = bisect_left(range(len(order)), True, key=lambda n: self._fails(set(order[n:])))
        if count <= len(self._allocations):
            return Culprit(order[count - 1] if count else 0)
        culprit = self._attempt.written.by_site[order[count - 1]]
        later = set(order[count:])
        try:
            return self._annotated_loop(culprit, later) or self._with_partner(culprit, later)
        except TimeoutError:
            return Culprit(culprit.site)

    def _annotated_loop(self, culprit: Node, later: set[int]) -> Culprit | None:
        for loop in culprit.ancestors():
            if loop.is_loop() and loop.stmt.annotations and not self._fails(later, loop.site):
                remark = "it fails once this statement is in the loop"
                return Culprit(loop.site, {culprit.site: remark})
        return None

    def _with_partner(self, culprit: Node, later: set[int]) -> Culprit:
        earlier = [n.site for n in self._statements if n.is_action and n.index < culprit.index]
        if not earlier or self._fails(later | set(earlier)):
            return Culprit(culprit.site)
        last = bisect_left(
            range(len(earlier) - 1),
            True,
            key=lambda n: not self._fails(later | set(earlier[: n + 1])),
        )
        return Culprit(culprit.site, {earlier[last]: "it fails only together with this statement"})

    def _fails(self, removed: set[int], plain_loop: int = 0) -> bool:
        if time.monotonic() > self._deadline:
            raise TimeoutError

        def edit(stmt: Any) -> Any:
            site = sites.site_of(stmt)
            if isinstance(stmt, tirx.SBlock):
                return _without_allocations(stmt, removed)
            if site in removed:
                return tirx.Evaluate(0)
            return with_annotations(stmt, {}) if site == plain_loop != 0 else None

        func = edited(self._attempt.func, edit)
        return probe(self._attempt, func, self._seconds, self._failure.step) == self._failure


def _without_allocations(block: Any, removed: set[int]) -> Any:
    kept = [buffer for buffer in block.alloc_buffers if sites.site_of(buffer) not in removed]
    gone = {handle(buffer.data) for buffer in block.alloc_buffers} - {
        handle(buffer.data) for buffer in kept
    }
    if not gone:
        return None

    def without_gone(value: Any) -> Any:
        """Layouts and initial values are annotations, in maps keyed by a buffer's pointer."""
        if not hasattr(value, "items"):
            return value
        return {k: v for k, v in value.items() if isinstance(k, str) or handle(k) not in gone}

    annotations = {name: without_gone(value) for name, value in block.annotations.items()}
    regions = (block.iter_vars, block.reads, block.writes)
    return tirx.SBlock(
        *regions, block.name_hint, block.body, block.init, kept, block.match_buffers, annotations
    )
