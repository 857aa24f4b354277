"""Imports a kernel file as Python would, but one top-level statement at a time.

That shows which statements meet pretence or make a volatile read. A statement that fails after
pretence, as a check of made-up results does, is skipped. After any other failure nothing may be
built from the file, but the import goes on so that its other kernels can still be checked.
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

from tld._protocol import facts
from tld._protocol.jobs import Program
from tld_compiler.user_code import syntax
from tld_compiler.user_code.importing.imports import Importer
from tld_compiler.user_code.importing.reach import Namespace, only_binds
from tld_compiler.user_code.importing.statements import EVERY_NAME, TopLevel, without_main_block
from tld_compiler.user_code.importing.taint import Taint
from tld_compiler.user_code.reads.input_log import InputLog

_STATEMENTS_SKIPPED = "the editor has left out some of the file's statements"
# Without one of these words, source that works makes the same kernel under `python -O`.
_SEES_OPTIMIZATION = (b"__debug__", b"flags.optimize", b"AssertionError")
_OF_THE_MACHINE = (ImportError, OSError, MemoryError)


class _Failure(NamedTuple):
    node: ast.stmt
    error: BaseException
    is_tainted: bool


class KernelModule:
    """The program's file as imported, with its failures and its tainted values."""

    def __init__(self, log: InputLog, wanted: set[str]) -> None:
        """Takes in `wanted` the top-level names that will be used."""
        self.program: Program = log.program
        self.namespace: Namespace = {}
        self._log = log
        self._wanted = wanted
        self._failures: list[_Failure] = []
        self._package_failure: BaseException | None = None
        self._pretence = Taint(self._is_users, log.pretence_in_packages)
        self._volatile = Taint(self._is_users, log.volatile_in_packages)
        self._importer = Importer(log, self._run_module)

    def load(self) -> None:
        """Imports the file and its packages. Failures are kept, and not raised."""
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
        # Whatever is left over came from no statement of the user's, so it may have reached any.
        self._pretence.taint_everything(self._log.take_pretence())
        self._volatile.taint_everything(self._log.take_volatile_read())

    @property
    def import_failure(self) -> BaseException | None:
        """The error that Python's own import of the file would raise, if any."""
        return next((failure.error for failure in self._failures if not failure.is_tainted), None)

    def failure_reaching(self, names: set[str]) -> BaseException | None:
        """Returns the first failure on which any of these top-level names seems to depend."""
        if self._failures:
            needed = self._top_level.needed(names)
            if needed - self.namespace.keys() - vars(builtins).keys() - names:
                needed.add(EVERY_NAME)  # a failed `import *` may have been meant to bind it
            for failure in self._failures:
                if self._top_level.statement(failure.node).affects(needed):
                    return failure.error
        # The package's failure may only follow from a statement that was skipped here.
        return self._package_failure and (self.import_failure or self._package_failure)

    def reportable_failure(self) -> BaseException | None:
        """Returns the import's first failure, if it deserves a warning of its own.

        It does not if it may be due to this machine, to pretence or to running without a command
        line, or if it is reported for a kernel anyway.
        """
        if not self._failures:
            return None
        node, error, is_tainted = self._failures[0]
        statement = self._top_level.statement(node)
        is_machines_fault = statement.is_import or isinstance(error, _OF_THE_MACHINE)
        involves_kernel = (statement.binds | statement.reads) & self._top_level.kernels
        is_driver_code = not isinstance(error, Exception) or statement.reads & {"sys", "torch"}
        return (
            None if is_tainted or is_machines_fault or involves_kernel or is_driver_code else error
        )

    def pretence_reaching(self, names: set[str]) -> str:
        """Returns why a kernel made from these names may not be a real import's, or ""."""
        return (
            _STATEMENTS_SKIPPED
            if self.program.may_skip_statements
            else self._pretence.reason_reaching(names, self.namespace)
        )

    def volatile_read_reaching(self, names: set[str]) -> str:
        """Returns why another run may get another result from these names, or ""."""
        has_failed = self.import_failure or self._package_failure
        why = self._volatile.first_reason() if has_failed else ""
        return why or self._volatile.reason_reaching(names, self.namespace)

    @cached_property
    def _tree(self) -> ast.Module:
        """The file's syntax. Parsing may fail even here, since the daemon's Python may be newer."""
        return ast.parse(self.program.source, self.program.file)

    @cached_property
    def _top_level(self) -> TopLevel:
        return TopLevel(self._tree, self.program.kernel_lines)

    def _run_module(self, module: ModuleType, source: bytes, path: str) -> None:
        if self.program.optimize or any(sign in source for sign in _SEES_OPTIMIZATION):
            self._log.ask(facts.OPTIMIZE)
        # What the importing statement has met so far must not taint this module's statements.
        importers_pretence = self._log.take_pretence()
        importers_reads = self._log.take_volatile_read()
        try:
            if path == self.program.file:
                self._run_kernel_file(vars(module))
            else:
                self._run_other_module(vars(module), source, path)
        finally:
            self._log.note_pretence(importers_pretence)
            self._log.note_volatile_read(importers_reads)

    def _run_kernel_file(self, namespace: Namespace) -> None:
        self.namespace, path = namespace, self.program.file
        nodes = without_main_block(self._tree)
        if self.program.may_skip_statements:
            in_package = "." in self.program.module or path.endswith("/__init__.py")
            nodes = self._top_level.needed_for(self._wanted, in_package)
        for index, code in enumerate(_compiled(nodes, self._tree, path)):
            error, is_tainted = self._run_statement(
                partial(nodes.__getitem__, index), code, namespace
            )
            if error:
                self._failures.append(_Failure(nodes[index], error, is_tainted))

    def _run_other_module(self, namespace: Namespace, source: bytes, path: str) -> None:
        """Runs a module from cached code, and parses it only if a statement is tainted."""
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
        """Runs a statement and spreads taint. Returns its error, and whether pretence taints it."""
        error = None
        try:
            exec(code, namespace)
        except BaseException as raised:
            error = raised
            self._log.note_error(error)
            if _is_from_missing_gpu(error):
                self._log.note_pretence("it needs more of a GPU than tld pretends to have")
        volatile_read = self._log.take_volatile_read(probe=not only_binds(code))
        self._volatile.spread(node, code, namespace, volatile_read)
        return error, bool(self._pretence.spread(node, code, namespace, self._log.take_pretence()))

    def _is_users(self, namespace: Namespace) -> bool:
        """Returns whether a module's namespace is the user's, and not an installed package's."""
        file, package = namespace.get("__file__"), str(namespace.get("__name__")).partition(".")[0]
        if not isinstance(file, str):
            return "__path__" in namespace and package not in ("torch", "tilelang", "tvm")
        return self._log.is_users_module(package, file)


@syntax.room_for_deep_trees()
def _compiled(nodes: list[ast.stmt], tree: ast.Module, path: str) -> list[CodeType]:
    """Compiles each statement by itself, under the `__future__` imports before it."""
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
