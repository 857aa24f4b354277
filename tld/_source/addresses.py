"""Resolves kernel addresses to files, and works out how a file is imported."""

import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from tld import _paths
from tld._errors import UsageError

_MODULE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_ROOT_MARKS = (".git", "pyproject.toml", "setup.py", "tld.toml")


class UnknownModule(UsageError):
    """An address names a module that is not on the search path."""

    def __init__(self, module: str) -> None:
        super().__init__(f"no such file, folder or module: {module}")
        self.package = module.partition(".")[0]


class Place(NamedTuple):
    """The file or folder that an address names, with the kernel's name if it gives one."""

    path: str  # a file or a folder; absolute, and with its symbolic links kept
    name: str | None


class Module(NamedTuple):
    """The name under which a file is imported, and the folder in which that name is found."""

    name: str
    root: str


def resolve(address: str, base: str, search_path: list[str]) -> Place:
    """Resolves `folder`, `file.py`, `file.py:name`, `package.module` or `package.module:name`."""
    where, name = address, None
    if not os.path.exists(os.path.join(base, address)):
        head, colon, tail = address.rpartition(":")
        if colon and "/" not in tail:
            where, name = head, tail or None
    path = os.path.join(base, os.path.expanduser(where))
    if where and os.path.exists(path) and not (name and os.path.isdir(path)):
        return Place(_paths.absolute(path), name)
    if where.endswith(".py") or not _MODULE.fullmatch(where):
        raise UsageError(f"no such file or folder: {where or repr(address)}")
    if found := _find_module(where, search_path):
        package = os.path.basename(found) == "__init__.py" and not name
        return Place(_paths.absolute(os.path.dirname(found) if package else found), name)
    raise UnknownModule(where)


def module_of(path: str, depth: int = 0) -> Module:
    """Returns the name under which a file is imported, and the folder to put on the path for it.

    `depth` is the most dots in its relative imports. Those make packages of that many folders,
    with or without an `__init__.py`, and even if their names are no identifiers.
    """
    folder, parts = os.path.dirname(path), [os.path.basename(path).removesuffix(".py")]
    while (name := os.path.basename(folder)) and (
        (len(parts) <= depth and "." not in name)
        or (name.isidentifier() and os.path.isfile(f"{folder}/__init__.py"))
    ):
        folder = os.path.dirname(folder)
        parts.insert(0, name)
    if parts[-1] == "__init__" and len(parts) > 1:
        parts.pop()
    return Module(".".join(part.replace(".", "_") for part in parts), folder)


def project_of(path: str) -> str | None:
    """Returns the nearest folder above a file that looks like a project's root."""
    for folder in _folders_above(path):
        if any(os.access(f"{folder}/{mark}", os.F_OK) for mark in _ROOT_MARKS):
            return folder
    return None


def canonical(path: str) -> str:
    """Resolves the links that lead to a file's project, and keeps those inside the project.

    The result is the same by whichever way the project is reached.
    """
    if (root := project_of(path)) is None:
        _, root = module_of(path)
    return os.path.join(os.path.realpath(root), path.removeprefix(root).lstrip("/"))


def folders_for(path: str, imports: list[str]) -> list[str]:
    """Returns the folders around a file that hold modules which it imports, nearest first.

    They stand in for the many ways of putting them on the path: running the file as a script,
    `python -m` or pytest from the project's root, or an editable install.
    """
    above = list(_folders_above(path))
    inside = above.index(root) + 1 if (root := project_of(path)) else 1
    names = [name for name in imports if name not in sys.stdlib_module_names]
    nearby = [folder for parent in above[:inside] for folder in (parent, f"{parent}/src")]
    holding = [
        folder
        for folder in nearby
        if any(os.path.exists(f"{folder}/{name}{end}") for name in names for end in ("", ".py"))
    ]
    return holding + [
        os.path.dirname(parent) for parent in above if os.path.basename(parent) in names
    ]


def _folders_above(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path


def _find_module(module: str, search_path: list[str]) -> str | None:
    stem = module.replace(".", "/")
    for folder in search_path:
        for candidate in (f"{folder}/{stem}/__init__.py", f"{folder}/{stem}.py"):
            if os.path.isfile(candidate):
                return candidate
    return None
