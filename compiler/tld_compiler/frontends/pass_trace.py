"""Observes the outermost passes of a lowering, and reports the time and the IR diff of each."""

import difflib
import time
from collections.abc import Callable, Collection
from typing import Any

from tld._protocol.jobs import PassRun
from tld_compiler.frontends.interface import Send

PassCallback = Callable[[str, Any], None]  # takes a pass's name and the module


def outermost_passes(
    before: PassCallback, after: PassCallback, inside: Collection[str] = ()
) -> Any:
    """Returns an instrument that calls `before` and `after` around each outermost pass.

    `inside` names passes that merely run others, which are reported in their place.
    """
    from tvm.ir.instrument import pass_instrument  # whichever TVM the frontend has loaded

    @pass_instrument
    class Instrument:
        def __init__(self) -> None:
            self.depth = 0

        def run_before_pass(self, module: Any, info: Any) -> None:
            if not (inside and info.name in inside):
                self.depth += 1
                if self.depth == 1:
                    before(str(info.name), module)

        def run_after_pass(self, module: Any, info: Any) -> None:
            if not (inside and info.name in inside):
                self.depth -= 1
                if self.depth == 0:
                    after(str(info.name), module)

    return Instrument()


def pass_tracer(send: Send, inside: Collection[str] = ()) -> Any:
    """Returns an instrument that sends a `PassRun` for each outermost pass."""
    old_lines: list[str] = []
    started = 0.0

    def before(name: str, module: Any) -> None:
        nonlocal old_lines, started
        old_lines = module.script().splitlines()
        started = time.perf_counter()

    def after(name: str, module: Any) -> None:
        seconds = time.perf_counter() - started
        diff = difflib.unified_diff(old_lines, module.script().splitlines(), lineterm="", n=1)
        without_file_headers = list(diff)[2:]
        send(PassRun(name, seconds, "\n".join(without_file_headers)))

    return outermost_passes(before, after, inside)
