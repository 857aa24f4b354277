"""Prepares fast lowering in a toolchain server, and switches it on in the workers that lower."""

import platform
from collections.abc import Callable
from functools import partial
from typing import Any

from tld._protocol.jobs import Log, Lowered
from tld._store.store import Store
from tld_compiler.frontends.fast_lowering import layouts, prover
from tld_compiler.frontends.fast_lowering.answers import AnswerFile
from tld_compiler.frontends.fast_lowering.library import LibraryBuild
from tld_compiler.frontends.fast_lowering.linking import LoadedLibrary
from tld_compiler.frontends.fast_lowering.solving import Solving
from tld_compiler.frontends.interface import Send
from tld_compiler.native.tools import NativeTools
from tld_compiler.serving import process


class FastLowering:
    """Holds the prover and the layout memo. After `load`, `problem` says why they may be off."""

    def __init__(self, native: NativeTools, store: str) -> None:
        self._installed = native.installed
        self._answers_path = Store(store).z3_answers
        self._prover: prover.Prover | None = None
        self._layout_memo: layouts.LayoutMemo | None = None
        self.problem = self._examine(native)
        if not self.problem:
            self._build = LibraryBuild(
                native.cxx, native.host_version, native.scratch, Store(store)
            )

    def load(self) -> None:
        """Waits for the C++ library, which compiles while the server warms up, and links it in."""
        if self.problem:
            return
        try:
            library = self._build.load()
            self._z3_caller.make_writable()
            path = self._installed.layout_library
            if path and layouts.is_tested(path):
                tilelang = LoadedLibrary(path, layouts.PREFIXES)
                tilelang.make_writable()
                self._layout_memo = layouts.LayoutMemo(library, tilelang)
        except OSError as error:
            self.problem = f"its library cannot be used: {error}"
        else:
            self._prover = prover.Prover(library, self._z3_caller)

    def run(self, lower: Callable[[Send], None], send: Send) -> None:
        """Runs a worker's lowering, and marks a result that stock's Z3 might not have led to."""
        if self._prover is None:
            lower(send)
            return
        counts = self._prover.counts
        answers = AnswerFile(self._answers_path, self._build.key + prover.TESTED_Z3)
        solving = Solving(answers)
        self._prover.switch_on(solving)
        _run_barrier_pass_through(solving)
        if self._layout_memo:
            self._layout_memo.switch_on()

        def send_marked(result: object) -> None:
            if isinstance(result, Lowered) and result.signature:
                result = result._replace(is_unverified=counts().unconfirmed > 0)
            elif isinstance(result, Lowered) and counts().inconclusive:
                process.give_up("the lowering may have failed for want of a proof")
            send(result)

        lower(send_marked)
        witnessed, by_z3 = counts().witnessed, counts().solved + counts().replayed + solving.forked
        remembered = solving.remembered
        send(Log(f"queries: {witnessed} witnessed, {remembered} remembered, {by_z3} asked of Z3"))

    def _examine(self, native: NativeTools) -> str:
        """Returns why this toolchain cannot have the prover, or an empty string if it can."""
        if not self._installed.z3_caller:
            return "it is not made for this build of the compiler"
        if not native.cxx:
            return "it needs a C++ compiler"
        if platform.machine() != "x86_64":
            return f"it has not been tested on {platform.machine()}"
        self._z3_caller = LoadedLibrary(self._installed.z3_caller, prover.PREFIXES)
        return prover.problem_with(self._z3_caller)


def _run_barrier_pass_through(solving: Solving) -> None:
    """Has `solving` run the pass that places barriers, which asks nearly all hard queries.

    That pass does not change its input, so it can be run again.
    """
    from tvm.ir.transform import Pass

    run = Pass.__call__

    def run_pass(self: Any, module: Any) -> Any:
        if self.info.name == "tl.ThreadSync":
            return solving.run_pass(partial(run, self, module))
        return run(self, module)

    Pass.__call__ = run_pass
