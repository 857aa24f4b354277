"""Turns a rehearsed call into a specialization, from which an elaboration makes the same kernel.

The specialization holds the arguments as expressions where that is possible. Otherwise it holds a
`ReplayPoint`, and its elaboration runs the script again as far as that call.
"""

import ast
import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tld._protocol import fingerprints, values
from tld._protocol.model import Marks, ReplayPoint, Specialization
from tld._source.usage import is_test_code
from tld_compiler import pretend_gpu
from tld_compiler.user_code import arguments, binding
from tld_compiler.user_code.importing.statements import TopLevel
from tld_compiler.user_code.reads.input_log import InputLog
from tld_compiler.user_code.rehearsal.calls import KernelCall
from tld_compiler.user_code.rehearsal.stub import holds_stub
from tld_compiler.user_code.rehearsal.supervisor import Supervisor

NO_COMPILE = -1  # as a `compile_index`: the call's result itself is the kernel

_LOOKED_UP_MODULE = re.compile(r'lookup\("([\w.]+):')
_OUTLINE_DEPTH = 4


class CapturedArguments(NamedTuple):
    """A call's arguments as they were when it began, before the kernel could change them."""

    written: Specialization | None  # None if they cannot be written down
    shown: dict[str, str]
    digest: str
    marks: Marks
    case: str  # the test case that made the call

    def specialization(
        self, call: KernelCall, is_direct: bool, compile_index: int, options: dict[str, str]
    ) -> Specialization | None:
        """Returns the specialization for one of the call's compiles, or None if there is none."""
        if is_direct and self.written:
            layers = [options] if options else []
            return self.written._replace(options=layers, args_at=call.called_at, marks=self.marks)
        if self.marks.guess is not None:  # a replay would lack the same arguments
            return None
        point = ReplayPoint(call.file, self.case, self.digest, compile_index)
        marks = self.marks._replace(replay=point)
        return Specialization("rehearsal", self.shown, args_at=call.called_at, marks=marks)


class ArgumentCapturer:
    """Writes down the arguments of calls, and marks those that a real run might not pass."""

    def __init__(self, log: InputLog, supervisor: Supervisor) -> None:
        self._log = log
        self._supervisor = supervisor
        self._top_level = TopLevel(ast.parse(log.program.source), log.program.kernel_lines)

    def capture(self, call: KernelCall) -> CapturedArguments | None:
        """Returns None for a call that is meant to fail, or whose arguments are unknown."""
        supervisor = self._supervisor
        known = {name: value for name, value in call.kwargs.items() if not holds_stub(value)}
        given = [*call.args, *known.values()]
        lacks_some = len(known) < len(call.kwargs)  # as when a size comes from a missing module
        if supervisor.must_fail or holds_stub(given) or (lacks_some and not given):
            return None
        may_be_made_up = pretend_gpu.integers_were_made_up() and _has_made_up_count(given)
        marks = Marks(
            guess=0 if lacks_some else None,
            is_alternative=supervisor.may_fail,
            is_uncertain=supervisor.is_uncertain or may_be_made_up,
        )
        written = None
        with contextlib.suppress(values.Undescribable):
            args, kwargs = values.describe_call(call.args, known)
            written = Specialization("rehearsal", kwargs, args)
        if written and self._needs_script(call, written):
            written = None
        shown = {name: binding.shown(value) for name, value in call.kwargs.items()}
        return CapturedArguments(written, shown, digest_of(call), marks, supervisor.case)

    def _needs_script(self, call: KernelCall, written: Specialization) -> bool:
        """Returns whether the call uses something that importing the kernel's file leaves out."""
        script = self._log.program.file
        if call.file == script:
            names = {call.kernel.partition(".")[0], *arguments.names_in(written)}
            if self._top_level.needs_running(names):
                return True
        modules = _LOOKED_UP_MODULE.findall(" ".join([*written.args, *written.kwargs.values()]))
        files = {getattr(sys.modules.get(module), "__file__", None) for module in modules}
        return any(
            file == script or is_test_code(file, script)
            for file in filter(None, files - {call.file})
        )


def digest_of(call: KernelCall) -> str:
    """Returns a digest that finds the call again in another run, whatever its arguments are."""
    return fingerprints.key_of(call.inner, _outline([call.args, call.kwargs], _OUTLINE_DEPTH))


def _outline(value: Any, depth: int) -> str:
    """Returns a value's expression, or failing that its type and the outlines of its parts."""
    with contextlib.suppress(values.Undescribable):
        return values.describe(value)
    if isinstance(value, list | tuple | dict):
        parts = list(value.values() if isinstance(value, dict) else value)
    elif code := getattr(value, "__code__", None):
        parts = [code.co_qualname, getattr(value, "__defaults__", None)]
    else:
        parts = list(getattr(value, "__dict__", {}).values())
    inside = [_outline(part, depth - 1) for part in parts] if depth else []
    return f"{type(value).__name__}({', '.join(inside)})"


def _has_made_up_count(given: list[Any]) -> bool:
    """Returns whether an integer or an extent is 0 or 1, as counts from made-up data are."""
    return any(number <= 1 for number in _integers_in(given))


def _integers_in(value: Any) -> Iterator[int]:
    if isinstance(value, torch.Tensor):
        yield from value.shape
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _integers_in(item)
    elif type(value) is int:
        yield value
