"""Imports a kernel file one top-level statement at a time.

A statement that fails breaks only the kernels that depend on it. Statements that merely use
kernels, as a script without a `__main__` guard does, are left out, and so are the definitions of
kernels that nobody asked for.
"""

import __future__

import ast
import builtins
import importlib
import importlib.util
import sys
from types import ModuleType

from tld._protocol.jobs import Program
from tld_compiler.user.imports import Finder, show_as_source
from tld_compiler.user.inputs import Ledger
from tld_compiler.user.statements import EVERY_NAME, Script, Statement


class KernelModule:
    def __init__(self, ledger: Ledger, wanted: set[str]) -> None:
        """`wanted` holds the top-level names that will be used. Raises SyntaxError."""
        self.program: Program = ledger.program
        tree = ast.parse(self.program.source, self.program.file)
        show_as_source(self.program.file, self.program.source)
        self._ledger = ledger
        self._script = Script(tree, self.program.kernel_lines)
        self._wanted = wanted
        self._failures: list[tuple[Statement, BaseException]] = []
        self._pretences: list[tuple[Statement, str]] = []
        self._package_failure: BaseException | None = None
        self.namespace: dict[str, object] = {}
        self._finder = Finder(ledger, self._execute)

    def load(self) -> None:
        self._finder.install()
        name = self.program.module
        try:
            if name in sys.modules:  # a script that shares its name with a loaded module
                self._execute(importlib.util.module_from_spec(self._finder.program_spec()))
            else:
                importlib.import_module(name)
        except BaseException as error:
            self._package_failure = error
        self._ledger.take_pretence()

    def failure_behind(self, names: set[str]) -> BaseException | None:
        """The first failure on which any of these top-level names depends."""
        if self._failures:
            needed = self._script.needed(names)
            if needed - self.namespace.keys() - vars(builtins).keys() - names:
                needed.add(EVERY_NAME)  # a failed `import *` may have been meant to bind it
            for statement, error in self._failures:
                if statement.affects(needed):
                    return error
        return self._package_failure

    def own_mistakes(self) -> list[BaseException]:
        """The first failure, unless this machine or tld's pretence may be to blame for it.

        A broken kernel is reported as itself, and later failures may only follow from the first.
        """
        for statement, error in self._failures[:1]:
            of_machine = isinstance(error, ImportError | OSError | MemoryError)
            circumstantial = of_machine or self._pretences
            uses_kernels = (statement.binds | statement.reads) & self._script.kernels
            is_script = not isinstance(error, Exception) or statement.reads & {"sys", "torch"}
            if not (circumstantial or uses_kernels or is_script or statement.is_import):
                return [error]
        return []

    def pretence_behind(self, names: set[str]) -> str:
        """Why any of these top-level names may not have its real value."""
        needed = self._script.needed(names) | {EVERY_NAME} if self._pretences else set()
        return next(
            (why for each, why in self._pretences if each.affects(needed) or each.alters_module), ""
        )

    def _execute(self, module: ModuleType) -> None:
        self.namespace = vars(module)
        flags = 0
        # What the package did before it came here reaches this file through its relative imports.
        inherited = self._ledger.take_pretence()
        for statement in self._chosen():
            node = statement.node
            if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                features = (getattr(__future__, alias.name, None) for alias in node.names)
                flags |= sum(feature.compiler_flag for feature in features if feature)
            try:
                tree = ast.Module([node], [])
                exec(compile(tree, self.program.file, "exec", flags, True), self.namespace)
            except BaseException as error:
                self._failures.append((statement, error))
            why = self._ledger.take_pretence()
            if statement.is_import:
                # A module that was loaded before says nothing the second time.
                inherited = why or inherited
                why = inherited if self._imports_users_code(statement) else ""
            if why:
                self._pretences.append((statement, why))

    def _imports_users_code(self, statement: Statement) -> bool:
        node = statement.node
        assert isinstance(node, ast.Import | ast.ImportFrom)
        names = (
            [node.module or ""]
            if isinstance(node, ast.ImportFrom)
            else [a.name for a in node.names]
        )
        files = (getattr(sys.modules.get(name), "__file__", None) for name in names)
        return bool(getattr(node, "level", 0)) or any(
            file and not self._ledger.is_toolchain(file) for file in files
        )

    def _chosen(self) -> list[Statement]:
        needed, kernels = self._script.needed(self._wanted), self._script.kernels
        # Other modules of a package may import any name from this one.
        in_package = "." in self.program.module or self.program.file.endswith("/__init__.py")
        drivers = set(kernels)  # names that lead to running a kernel or making tensors
        chosen = []
        for each in self._script.statements:
            drives = bool((each.is_definition and each.binds & kernels) or each.reads & drivers)
            if each.is_definition:
                leave_out = bool(each.binds & kernels) and not in_package
            else:
                drives |= "torch" in each.reads and bool(each.binds) and not each.is_import
                leave_out = drives and not (in_package and (each.binds or each.alters))
            if keep := not leave_out or each.affects(needed):
                chosen.append(each)
            if drives and (each.is_definition or not keep):
                drivers |= each.binds
        return chosen
