"""Imports a kernel file as Python would, but one top-level statement at a time.

That shows which statements meet with pretence. One that fails only for that, as a check of made-up
results does, is stepped over. After any other failure nothing may be built from the file, though
it goes on so that its other kernels can still be checked.
"""

import __future__

import ast
import builtins
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import cache, cached_property, partial
from types import CodeType, ModuleType
from typing import NamedTuple

from tld import _paths
from tld._protocol import facts
from tld._protocol.jobs import Program
from tld_compiler.user_code.importing.imports import Importer
from tld_compiler.user_code.importing.reach import Namespace, only_binds
from tld_compiler.user_code.importing.statements import EVERY_NAME, TopLevel, without_main_block
from tld_compiler.user_code.importing.taint import Taint
from tld_compiler.user_code.reads.input_log import InputLog

_SHORT_CUT = "the editor has left out some of the file's statements"
# Code with none of these makes the same kernel with `python -O`, if it does without.
_SEES_OPTIMIZATION = (b"__debug__", b"flags.optimize", b"AssertionError")


class _Failure(NamedTuple):
    node: ast.stmt
    error: BaseException
    is_tainted: bool


class KernelModule:
    def __init__(self, log: InputLog, wanted: set[str]) -> None:
        """`wanted` holds the top-level names that will be used."""
        self.program: Program = log.program
        self.namespace: Namespace = {}
        self._log = log
        self._wanted = wanted
        self._failures: list[_Failure] = []
        self._package_failure: BaseException | None = None
        self._taint = Taint(self._is_users, log.pretence_in_packages)
        self._unkeyed = Taint(self._is_users, log.unkeyed_in_packages)
        self._importer = Importer(log, self._run_module)

    def load(self) -> None:
        self._importer.install()
        name = self.program.module
        try:
            if name in sys.modules:  # a script that shares its name with a loaded module
                spec = self._importer.program_spec()
                assert spec.loader is not None
                spec.loader.exec_module(importlib.util.module_from_spec(spec))
            else:
                importlib.import_module(name)
        except BaseException as error:
            self._package_failure = error
            self._log.note_error(error)
        self._taint.taint_everything(self._log.take_pretence())  # in an installed package
        self._unkeyed.taint_everything(self._log.take_unkeyed())

    @property
    def import_failure(self) -> BaseException | None:
        """What Python's own import would raise."""
        return next((failure.error for failure in self._failures if not failure.is_tainted), None)

    def failure_behind(self, names: set[str]) -> BaseException | None:
        """The first failure on which any of these top-level names seems to depend."""
        if self._failures:
            needed = self._top_level.needed(names)
            if needed - self.namespace.keys() - vars(builtins).keys() - names:
                needed.add(EVERY_NAME)  # a failed `import *` may have been meant to bind it
            for failure in self._failures:
                if self._top_level.statement(failure.node).affects(needed):
                    return failure.error
        # The package's failure may only follow from a statement that has been stepped over here.
        return self._package_failure and (self.import_failure or self._package_failure)

    def own_mistake(self) -> BaseException | None:
        """The import's failure, unless it is this machine's doing or is reported for a kernel."""
        for node, error, is_tainted in self._failures[:1]:
            statement, top_level = self._top_level.statement(node), self._top_level
            of_machine = isinstance(error, ImportError | OSError | MemoryError)
            of_kernels = (statement.binds | statement.reads) & top_level.kernels
            of_script = not isinstance(error, Exception) or statement.reads & {"sys", "torch"}
            if not (is_tainted or of_machine or of_kernels or of_script or statement.is_import):
                return error
        return None

    def pretence_behind(self, names: set[str]) -> str:
        """Why a kernel made from these top-level names may not be a real import's."""
        return _SHORT_CUT if self.program.short_cut else self._taint.behind(names, self.namespace)

    def unkeyed_behind(self, names: set[str]) -> str:
        """Why another run may make another kernel from these top-level names, or not fail."""
        has_failed = self.import_failure or self._package_failure
        why = self._unkeyed.first_reason() if has_failed else ""
        return why or self._unkeyed.behind(names, self.namespace)

    @cached_property
    def _tree(self) -> ast.Module:
        """The daemon's grammar may be newer, so a syntax error can still come up in the import."""
        return ast.parse(self.program.source, self.program.file)

    @cached_property
    def _top_level(self) -> TopLevel:
        return TopLevel(self._tree, self.program.kernel_lines)

    def _run_module(self, module: ModuleType, source: bytes, path: str) -> None:
        if self.program.optimize or any(sign in source for sign in _SEES_OPTIMIZATION):
            self._log.ask(facts.OPTIMIZE)
        importers_pretence = self._log.take_pretence()
        importers_reads = self._log.take_unkeyed()
        try:
            if path == self.program.file:
                self._run_own(vars(module))
            else:
                self._run_other(vars(module), source, path)
        finally:
            self._log.note_pretence(importers_pretence)
            self._log.note_unkeyed(importers_reads)

    def _run_own(self, namespace: Namespace) -> None:
        self.namespace, path = namespace, self.program.file
        nodes = without_main_block(self._tree)
        if self.program.short_cut:
            in_package = "." in self.program.module or path.endswith("/__init__.py")
            nodes = self._top_level.short_cut(self._wanted, in_package)
        for index, code in enumerate(_compiled(nodes, self._tree, path)):
            error, is_tainted = self._run_statement(
                partial(nodes.__getitem__, index), code, namespace
            )
            if error:
                self._failures.append(_Failure(nodes[index], error, is_tainted))

    def _run_other(self, namespace: Namespace, source: bytes, path: str) -> None:
        """Its code mostly comes from the cache, and then only pretence calls for its syntax."""
        tree = cache(lambda: ast.parse(source, path))

        def node(index: int) -> ast.stmt:
            return without_main_block(tree())[index]

        codes = self._log.code.get(
            "statements", path, source, lambda: _compiled(without_main_block(tree()), tree(), path)
        )
        for index, code in enumerate(codes):
            error, is_tainted = self._run_statement(partial(node, index), code, namespace)
            if error and not is_tainted:
                raise error

    def _run_statement(
        self, node: Callable[[], ast.stmt], code: CodeType, namespace: Namespace
    ) -> tuple[BaseException | None, bool]:
        """What it raises, and whether it is tainted."""
        error = None
        try:
            exec(code, namespace)
        except BaseException as raised:
            error = raised
            self._log.note_error(error)
            if _is_from_missing_gpu(error):
                self._log.note_pretence("it needs more of a GPU than tld pretends to have")
        unkeyed = self._log.take_unkeyed(probe=not only_binds(code))
        self._unkeyed.spread(node, code, namespace, unkeyed)
        return error, bool(self._taint.spread(node, code, namespace, self._log.take_pretence()))

    def _is_users(self, namespace: Namespace) -> bool:
        file, package = namespace.get("__file__"), str(namespace.get("__name__")).partition(".")[0]
        if not isinstance(file, str):
            return "__path__" in namespace and package not in ("torch", "tilelang", "tvm")
        is_own_package = package == self.program.module.partition(".")[0]
        return not self._log.is_toolchain(file) and (
            is_own_package or not _paths.is_installed(file)
        )


def _compiled(nodes: list[ast.stmt], tree: ast.Module, path: str) -> list[CodeType]:
    flags, compiled = 0, []
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            features = (getattr(__future__, alias.name, None) for alias in node.names)
            flags |= sum(feature.compiler_flag for feature in features if feature)
        # Alone, any string would be taken for the module's docstring.
        is_string = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        body = [] if is_string and node is not tree.body[0] else [node]
        compiled.append(compile(ast.Module(body, []), path, "exec", flags, dont_inherit=True))
    return compiled


def _is_from_missing_gpu(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any("/torch/cuda/" in frame.f_code.co_filename for frame, _ in frames)
