"""A pass instrument that reports the time and the IR diff of each outermost pass."""

import difflib
import time
from collections.abc import Collection
from typing import Any

from tld._protocol.jobs import PassRun
from tld_compiler.frontends.interface import Send


def pass_tracer(send: Send, inside: Collection[str] = ()) -> Any:
    """`inside` names passes that merely run others, which are reported in their place."""
    from tvm.ir.instrument import pass_instrument  # whichever TVM the frontend has loaded

    @pass_instrument
    class Tracer:
        def __init__(self) -> None:
            self.depth = 0

        def run_before_pass(self, module: Any, info: Any) -> None:
            if info.name in inside:
                return
            self.depth += 1
            if self.depth == 1:
                self.before = module.script()
                self.started = time.perf_counter()

        def run_after_pass(self, module: Any, info: Any) -> None:
            if info.name in inside:
                return
            self.depth -= 1
            if self.depth == 0:
                seconds = time.perf_counter() - self.started
                before, after = self.before.splitlines(), module.script().splitlines()
                diff = list(difflib.unified_diff(before, after, lineterm="", n=1))[2:]
                send(PassRun(str(info.name), seconds, "\n".join(diff)))

    return Tracer()
