"""Imports a kernel file one top-level statement at a time.

A statement that fails breaks only the kernels that depend on it. Statements that merely use
kernels, as a script without a `__main__` guard does, are left out, and so are the definitions of
kernels that nobody asked for.
"""

import __future__

import ast
import importlib
import importlib.util
import sys
from types import ModuleType

from tld._protocol.jobs import Program
from tld_compiler.user import statements
from tld_compiler.user.imports import Finder, show_as_source
from tld_compiler.user.inputs import Ledger
from tld_compiler.user.statements import Statement


class KernelModule:
    def __init__(self, ledger: Ledger, wanted: set[str]) -> None:
        """`wanted` holds the top-level names that will be used. Raises SyntaxError."""
        self.program: Program = ledger.program
        tree = ast.parse(self.program.source, self.program.file)
        show_as_source(self.program.file, self.program.source)
        self._statements = statements.analyse(tree)
        self._modules = {name for each in self._statements if each.is_import for name in each.binds}
        self._wanted = wanted
        self._failures: list[tuple[Statement, BaseException]] = []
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

    def failure_behind(self, names: set[str]) -> BaseException | None:
        """The first failure on which any of these top-level names depends."""
        needed = self._needed(names)
        causes = (error for each, error in self._failures if self._matters(each, needed))
        return next(causes, self._package_failure)

    def _needed(self, names: set[str]) -> set[str]:
        return statements.needed_names(self._statements, names, self._modules | self._kernels())

    def _kernels(self) -> set[str]:
        return {name.partition(".")[0] for name in self.program.kernel_lines}

    def _matters(self, statement: Statement, needed: set[str]) -> bool:
        inert = (self._modules | self._kernels()) - statement.binds
        return statement.affects(needed - inert)

    def _execute(self, module: ModuleType) -> None:
        self.namespace = vars(module)
        flags = 0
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

    def _chosen(self) -> list[Statement]:
        needed, kernels = self._needed(self._wanted), self._kernels()
        # Other modules of a package may import any name from this one.
        in_package = "." in self.program.module or self.program.file.endswith("/__init__.py")
        drivers: set[str] = set()  # names that lead to running a kernel or making tensors
        chosen = []
        for each in self._statements:
            if each.is_definition:
                leave_out = bool(each.binds & kernels) and not in_package
                if each.reads & (drivers | kernels):
                    drivers |= each.binds
            else:
                makes_tensors = "torch" in each.reads and bool(each.binds) and not each.is_import
                leave_out = not in_package and (
                    makes_tensors or bool(each.reads & (drivers | kernels))
                )
                if leave_out and not self._matters(each, needed):
                    drivers |= each.binds
            if not leave_out or self._matters(each, needed):
                chosen.append(each)
        return chosen
