"""Prepares fast lowering in a toolchain server, and switches it on in the workers that lower."""

import platform
from collections.abc import Callable

from tld._protocol.jobs import Log, Lowered
from tld._store.store import Store
from tld_compiler.frontends.fast_lowering import layouts, prover
from tld_compiler.frontends.fast_lowering.answers import AnswerFile
from tld_compiler.frontends.fast_lowering.library import LibraryBuild
from tld_compiler.frontends.fast_lowering.linking import LoadedLibrary
from tld_compiler.frontends.interface import Send
from tld_compiler.native.tools import NativeTools
from tld_compiler.serving import process


class FastLowering:
    """Its library compiles as the server warms up. After `load`, `problem` says why it is off."""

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
        self._prover.switch_on(AnswerFile(self._answers_path, self._build.key + prover.TESTED_Z3))
        if self._layout_memo:
            self._layout_memo.switch_on()

        def send_marked(result: object) -> None:
            if isinstance(result, Lowered) and result.signature:
                result = result._replace(is_unverified=counts().unconfirmed > 0)
            elif isinstance(result, Lowered) and counts().inconclusive:
                process.give_up("the lowering may have failed for want of a proof")
            send(result)

        lower(send_marked)
        witnessed, remembered, solved, replayed, *_ = counts()
        by_z3 = solved + replayed
        send(Log(f"queries: {witnessed} witnessed, {remembered} remembered, {by_z3} asked of Z3"))

    def _examine(self, native: NativeTools) -> str:
        if not self._installed.z3_caller:
            return "it is not made for this build of the compiler"
        if not native.cxx:
            return "it needs a C++ compiler"
        if platform.machine() != "x86_64":
            return f"it has not been tested on {platform.machine()}"
        self._z3_caller = LoadedLibrary(self._installed.z3_caller, prover.PREFIXES)
        return prover.problem_with(self._z3_caller)
