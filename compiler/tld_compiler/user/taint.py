"""Follows what made-up values may have reached, from one top-level statement to the next.

A statement is *tainted* if it meets with pretence, or reaches anything that is. In a real run it
might have done anything that its code allows, so all that it could alter is tainted from then on.
"""

import ast
from collections.abc import Callable, Hashable
from types import CodeType

from tld_compiler.user.reach import EVERYTHING, Namespace, Reach


class Taint:
    def __init__(self, is_users: Callable[[Namespace], bool]) -> None:
        self._is_users = is_users
        self._reasons: dict[Hashable, str] = {}
        self._kept: list[object] = []  # so that no other object gets the address of one

    def spread(
        self, syntax: Callable[[], ast.stmt], code: CodeType, namespace: Namespace, pretence: str
    ) -> str:
        """After a statement has run, with the pretence that it met. Returns why it is tainted."""
        why = pretence
        if self._reasons and not why:
            reach = Reach(self._is_users, into_kernels=True)
            reach.add_code(code, namespace)
            why = self._reason_within(reach)
        if why:
            node = syntax()
            effects = Reach(self._is_users, into_kernels=False)
            effects.add_code(code, namespace, nested=not isinstance(node, ast.FunctionDef))
            touched = [*effects.touched, *_imports_in(node)]
            if isinstance(node, ast.Import | ast.ImportFrom):  # it only binds what it reaches
                touched = list(filter(_is_package, touched))
            self._kept.append(effects.touched)
            for key in (*effects.written, *touched):
                self._reasons.setdefault(key, why)
        return why

    def taint_everything(self, why: str) -> None:
        if why:
            self._reasons.setdefault(EVERYTHING, why)

    def behind(self, names: set[str], namespace: Namespace) -> str:
        """Why a kernel that starts from these names may not be what a real run makes."""
        if not self._reasons:
            return ""
        reach = Reach(self._is_users, into_kernels=True)
        for name in names:
            reach.add_name(namespace, name)
        return self._reason_within(reach)

    def _reason_within(self, reach: Reach) -> str:
        if EVERYTHING in reach.touched:
            return next(iter(self._reasons.values()))
        reached = {EVERYTHING, *reach.read, *reach.touched}
        # A variable and the module that holds it stand for each other.
        modules = {key[0] for key in reach.read if isinstance(key, tuple)}
        for key, why in self._reasons.items():
            in_module = isinstance(key, tuple) and key[0] in reach.touched
            if key in reached or key in modules or in_module:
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
