"""Follows taint from one top-level statement to the next.

Taint starts at a value that a real run might not get: one from pretence, or from a volatile read. A
statement is tainted if it gets such a value, or reaches anything that is tainted. In another run it
might have done anything that its code allows, so all that it could alter is tainted from then on.

An installed package may have got such a value as it was imported. Few packages hand it on, so a
statement that uses the package taints only the variables and objects that it names.
"""

import ast
from collections.abc import Callable, Hashable, Mapping
from types import CodeType

from tld_compiler.user_code.importing.reach import EVERYTHING, Namespace, Reach


class Taint:
    """Holds the tainted keys of `reach` for one kind of taint, each with its reason."""

    def __init__(
        self, is_users: Callable[[Namespace], bool], in_packages: Mapping[str, str]
    ) -> None:
        """Takes in `in_packages` the reason for each tainted package. It grows with imports."""
        self._is_users = is_users
        self._in_packages = in_packages
        self._reasons: dict[Hashable, str] = {}
        self._from_packages: dict[Hashable, str] = {}
        self._kept: list[object] = []  # keys are addresses, which no other object may get

    def spread(
        self, get_node: Callable[[], ast.stmt], code: CodeType, namespace: Namespace, cause: str
    ) -> str:
        """Spreads taint through a statement that has just run. Returns why it is tainted, or "".

        `cause` describes the tainted value that the statement itself has got, if any.
        """
        if not (cause or self._reasons or self._in_packages):
            return ""
        reach = Reach(self._is_users, into_kernels=True)
        if not cause:
            reach.add_statement(code, namespace)
        if why := cause or self._reason_within(reach):
            node = get_node()
            effects = Reach(self._is_users, into_kernels=False)
            effects.add_code(code, namespace, nested=not isinstance(node, ast.FunctionDef))
            touched = [*effects.touched, *_conditional_imports(node)]
            if isinstance(node, ast.Import | ast.ImportFrom):  # it only binds what it reaches
                touched = [key for key in touched if _owner_of(key) == "package"]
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
        """Returns why the first tainted statement was tainted, or ""."""
        return next(iter(self._reasons.values()), "")

    def taint_everything(self, why: str) -> None:
        """Taints every kernel, unless `why` is empty."""
        if why:
            self._reasons.setdefault(EVERYTHING, why)

    def reason_reaching(self, names: set[str], namespace: Namespace) -> str:
        """Returns why a kernel that starts from these names is tainted, or ""."""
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
    """Returns the reason of the first tainted key that is reached, or ""."""
    # A variable and the module that holds it stand for each other.
    modules = set(map(_owner_of, reach.read))
    for key, why in reasons.items():
        if (
            key in reach.read
            or key in reach.touched
            or key in modules
            or _owner_of(key) in reach.touched
        ):
            return why
    return ""


def _owner_of(key: Hashable) -> Hashable:
    """Returns the key of the module that holds a variable, or "package" for a package's key."""
    return key[0] if isinstance(key, tuple) else None


def _conditional_imports(node: ast.stmt) -> list[str]:
    """Returns `EVERYTHING` if the statement imports in a branch, as a module may do anything."""
    branches = (inner for inner in ast.walk(node) if isinstance(inner, ast.If | ast.While))
    inside = (node for branch in branches for node in ast.walk(branch))
    is_conditional = any(isinstance(inner, ast.Import | ast.ImportFrom) for inner in inside)
    return [EVERYTHING] if is_conditional and not isinstance(node, ast.FunctionDef) else []
