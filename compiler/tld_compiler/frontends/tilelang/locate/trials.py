"""Lowers variants of a kernel in forks, several at a time, to see how each one ends."""

import mmap
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tvm import tirx

from tld._errors import is_machine_failure
from tld_compiler.frontends.tilelang.lower.attempt import Attempt
from tld_compiler.frontends.tilelang.private import builder, pipeline, wording
from tld_compiler.serving import process

MACHINE_FAILURE = "machine failure"  # the cause of a trial that lacked memory, room or descriptors
_NOTE_BYTES = 4096


class Failure(NamedTuple):
    """Identifies how a lowering failed, so that two failures can be compared."""

    step: str
    cause: str  # the first words of a message, or an exit status


def failure_of(step: str, error: Exception) -> Failure:
    """Returns an error's `Failure`, without the numbers that change as statements are removed."""
    if is_machine_failure(error):
        return Failure(step, MACHINE_FAILURE)
    words = re.findall(r"[A-Za-z]+", wording.plain(str(error)).partition("\n")[0])
    return Failure(step, " ".join([type(error).__name__, *words[:24]]))


def failures_of(
    attempt: Attempt, funcs: Iterable[Any], seconds: float | None, until: str = ""
) -> list[Failure | None]:
    """Lowers functions as `attempt` does, as far as the pass `until`, and says how each fails."""
    running: list[_Trial] = []
    ended = []
    for func in funcs:
        if len(running) == process.forks_at_once():
            ended.append(running.pop(0).failure())
        running.append(_Trial(attempt, func, seconds, until))
    return ended + [trial.failure() for trial in running]


def edited(func: Any, edit: Callable[[Any], Any]) -> Any:
    """Returns a function with statements replaced, innermost first.

    `edit` gives None to keep one.
    """
    kinds = ["Evaluate", "BufferStore", "Bind", "AssertStmt", "For", "IfThenElse", "While"]
    only = [f"tirx.{kind}" for kind in (*kinds, "AttrStmt", "SBlock")]
    return func.with_body(tirx.stmt_functor.ir_transform(func.body, None, edit, only))


def with_annotations(loop: Any, annotations: dict[str, Any]) -> Any:
    """Returns a copy of a loop with other annotations."""
    fields = (loop.loop_var, loop.min, loop.extent, loop.kind, loop.body, loop.thread_binding)
    return tirx.For(*fields, annotations, loop.step)


class _Trial:
    """Lowers in a fork, which notes each pass that it starts in memory that outlasts a crash."""

    def __init__(self, attempt: Attempt, func: Any, seconds: float | None, until: str) -> None:
        self._until, self._has_reached = until, False
        self._note = mmap.mmap(-1, _NOTE_BYTES)
        self._write(Failure(pipeline.FIRST_STEP, ""))
        self._fork = process.Fork(lambda: self._lower(attempt, func), seconds)

    def failure(self) -> Failure | None:
        with self._note:
            status = self._fork.wait()
            step, cause = self._read()
        return Failure(step, cause or str(status)) if step else None

    def _lower(self, attempt: Attempt, func: Any) -> None:
        process.discard_output()
        unit, watcher = attempt.unit, pipeline.watcher(self._before, lambda *_: None)
        try:
            with builder.unobserved():
                pipeline.lower(func, unit.target, unit.out_idx, attempt.configs, [watcher])
        except Exception as error:
            self._write(failure_of(self._read().step, error))
        else:
            self._write(Failure("", ""))

    def _before(self, name: str, module: Any) -> None:
        # Some passes run several times, so only those that run once end the trial early.
        if self._has_reached and self._until in pipeline.ONCE and name != self._until:
            self._write(Failure("", ""))
            os._exit(0)
        self._has_reached = name == self._until
        self._write(Failure(name, ""))

    def _write(self, failure: Failure) -> None:
        self._note[:] = "\n".join(failure).encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0")

    def _read(self) -> Failure:
        return Failure(*self._note[:].rstrip(b"\0").decode(errors="ignore").split("\n", 1))
