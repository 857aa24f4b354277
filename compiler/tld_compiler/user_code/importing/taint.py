"""Follows what doubtful values may have reached, from one top-level statement to the next.

A value is doubtful if it is made up, or if it differs from run to run. A statement is *tainted* if
it meets with one, or reaches anything that is tainted. In another run it might have done anything
that its code allows, so all that it could alter is tainted from then on.

An installed package may have met with such a value as it was imported. Few hand it on, so a
statement that uses the package taints only the variables and objects that it names.
"""

import ast
from collections.abc import Callable, Hashable, Mapping
from types import CodeType

from tld_compiler.user_code.importing.reach import EVERYTHING, Namespace, Reach


class Taint:
    def __init__(
        self, is_users: Callable[[Namespace], bool], in_packages: Mapping[str, str]
    ) -> None:
        """`in_packages` has a reason for each such package, and grows as more are imported."""
        self._is_users = is_users
        self._in_packages = in_packages
        self._reasons: dict[Hashable, str] = {}
        self._from_packages: dict[Hashable, str] = {}
        self._kept: list[object] = []  # so that no other object gets the address of one

    def spread(
        self, syntax: Callable[[], ast.stmt], code: CodeType, namespace: Namespace, met: str
    ) -> str:
        """After a statement has run, with what it has met. Returns why it is tainted."""
        if not (met or self._reasons or self._in_packages):
            return ""
        reach = Reach(self._is_users, into_kernels=True)
        if not met:
            reach.add_statement(code, namespace)
        if why := met or self._reason_within(reach):
            node = syntax()
            effects = Reach(self._is_users, into_kernels=False)
            effects.add_code(code, namespace, nested=not isinstance(node, ast.FunctionDef))
            touched = [*effects.touched, *_imports_in(node)]
            if isinstance(node, ast.Import | ast.ImportFrom):  # it only binds what it reaches
                touched = list(filter(_is_package, touched))
            self._kept.append(effects.touched)
            for key in (*effects.written, *touched):
                self._reasons.setdefault(key, why)
        elif inherited := self._reason_from_packages(reach):
            objects = {
                key: value
                for key, value in reach.touched.items()
                if value is not None and not isinstance(value, type)
            }
            self._kept.append(objects)
            for key in (*reach.written, *objects):
                self._from_packages.setdefault(key, inherited)
        return why

    def first_reason(self) -> str:
        return next(iter(self._reasons.values()), "")

    def taint_everything(self, why: str) -> None:
        if why:
            self._reasons.setdefault(EVERYTHING, why)

    def behind(self, names: set[str], namespace: Namespace) -> str:
        """Why a kernel that starts from these names may not be what another run makes."""
        if not (self._reasons or self._in_packages):
            return ""
        reach = Reach(self._is_users, into_kernels=True)
        for name in names:
            reach.add_name(namespace, name)
        return self._reason_within(reach) or self._reason_from_packages(reach)

    def _reason_within(self, reach: Reach) -> str:
        if EVERYTHING in reach.touched:
            return self.first_reason()
        return self._reasons.get(EVERYTHING) or _first_reached(self._reasons, reach)

    def _reason_from_packages(self, reach: Reach) -> str:
        used = (
            why for name, why in self._in_packages.items() if ("package", name) in reach.touched
        )
        return next(used, "") or _first_reached(self._from_packages, reach)


def _first_reached(reasons: dict[Hashable, str], reach: Reach) -> str:
    # A variable and the module that holds it stand for each other.
    modules = {key[0] for key in reach.read if isinstance(key, tuple)}
    for key, why in reasons.items():
        in_module = isinstance(key, tuple) and key[0] in reach.touched
        if key in reach.read or key in reach.touched or key in modules or in_module:
            return why
    return ""


def _is_package(key: Hashable) -> bool:
    return isinstance(key, tuple) and key[0] == "package"


def _imports_in(node: ast.stmt) -> list[str]:
    """A module that is imported only under a made-up condition could have done anything."""
    branches = (inner for inner in ast.walk(node) if isinstance(inner, ast.If | ast.While))
    inside = (node for branch in branches for node in ast.walk(branch))
    is_conditional = any(isinstance(inner, ast.Import | ast.ImportFrom) for inner in inside)
    return [EVERYTHING] if is_conditional and not isinstance(node, ast.FunctionDef) else []
