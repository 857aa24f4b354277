"""Guesses from names alone which tests and scripts of a project may lead to a function.

The guess only decides what to rehearse first. The rehearsal shows what is really called.
"""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from tld._protocol.rehearsal import AS_SCRIPT
from tld._source import outline

_MOST_STEPS = 20  # steps from a function to a test; each import on the way is one
_MOST_USERS = 3000  # the nearest; a common name in a large tree leads almost everywhere
_PACKAGE_DEPTH = 4
_GENERIC_WORDS = {"", "kernel", "kernels", "tilelang", "tl", "op", "ops", "fwd", "bwd", "example"}
_OWN = ""  # as an owner: the name is looked up in the module itself
_ANY = "*"  # as an owner: the name may be looked up anywhere, as when it is in a string
_WORD = re.compile(r"[^\W\d]\w*")
_DOTTED = re.compile(r"[\w.:/]{1,200}")
_TEST_CODE = re.compile(r"(^|/)((tests?|bench|benchmarks?)(/|_)|conftest\.py$)|_test\.py$")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Definition(NamedTuple):
    """A top-level name in a file."""

    file: str
    name: str  # at the top level; `AS_SCRIPT` for the statements that bind nothing


class _Reference(NamedTuple):
    owner: str  # the last word of the module that it is taken from, `_OWN` or `_ANY`
    name: str


@dataclass
class _Item:
    """Summarizes all the top-level statements of a module that bind one name."""

    references: set[_Reference] = field(default_factory=set)
    aliases: set[str] = field(default_factory=set)  # as `@register("name")` gives
    is_test: bool = False
    is_import: bool = False


class ModuleText:
    """One module of the project. It is parsed only once it mentions a name that is asked for."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.words = b" ".join(set(re.findall(rb"[\w\x80-\xff]+", data)))
        self.has_star_import = b"import *" in data
        self._data = data
        self._imported: set[str] = set()  # the words of its imports, and of names in strings
        self._import_words: set[str] = set()  # of its import statements alone
        self._starred: set[str] = set()
        self._renamed: dict[str, str] = {}

    def users_of(self, name: str, home: str) -> Iterator[str]:
        """Yields the top-level names that may use what the file `home` defines as `name`."""
        items, (folder, file) = self.items, os.path.split(home)
        owners = {file.removesuffix(".py"), *folder.lstrip("/").split("/")[-_PACKAGE_DEPTH:]}
        is_fixture = file == "conftest.py" and self.path.startswith(f"{folder}/")
        is_offered = is_fixture or not owners.isdisjoint(self._starred)
        if home == self.path or not owners.isdisjoint(self._imported):
            owners.add(_ANY)
        if home == self.path or (is_offered and name not in items):
            owners.add(_OWN)
        yield from (user for user, owner in self._users.get(name, ()) if owner in owners)
        if _OWN in owners and home != self.path and not is_fixture:
            yield name  # others may take it from here

    def imports_any(self, words: set[str]) -> bool:
        """Returns whether an import statement has one of these words, once `items` is read."""
        return not words.isdisjoint(self._import_words)

    @cached_property
    def _users(self) -> dict[str, list[tuple[str, str]]]:
        """Maps each name to the items that refer to it, each with the owner that it names."""
        found: dict[str, list[tuple[str, str]]] = {}
        for user, item in self.items.items():
            for owner, name in item.references:
                found.setdefault(name, []).append((user, owner))
        return found

    @cached_property
    def items(self) -> dict[str, _Item]:
        try:
            with warnings.catch_warnings(action="ignore"):
                body = ast.parse(self._data).body
        except (SyntaxError, ValueError, RecursionError):
            body = []
        self._data = b""
        items: dict[str, _Item] = {}
        for statement in _top_level(body):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for name, reference in self._import(statement):
                    items.setdefault(name, _Item(is_import=True)).references.add(reference)
                continue
            references = set(self._references(statement))
            for name in _bound_by(statement):
                item = items.setdefault(name, _Item())
                item.references |= references
                item.aliases.update(_aliases(statement))
                item.is_test |= outline.is_test(statement)
        return items

    def _import(self, node: ast.Import | ast.ImportFrom) -> list[tuple[str, _Reference]]:
        """Returns each name that an import binds, with what that name stands for."""
        words = _WORD.findall(ast.unparse(node))
        self._imported.update(words)
        self._import_words.update(words)
        for alias in node.names:
            if alias.asname:
                self._renamed[alias.asname] = alias.name.rpartition(".")[2]
        if isinstance(node, ast.Import):
            return []
        package, *_below = PurePath(self.path).parts[-1 - node.level :]  # a folder up for each dot
        owner = (node.module or package).rpartition(".")[2]
        self._import_words.add(owner)
        if node.names[0].name == "*":
            self._starred.add(owner)
        return [(alias.asname or alias.name, _Reference(owner, alias.name)) for alias in node.names]

    def _references(self, statement: ast.stmt) -> Iterator[_Reference]:
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                yield _Reference(_OWN, node.id)
            elif isinstance(node, ast.arg) and _may_take_fixtures(statement):
                yield _Reference(_OWN, node.arg)
            elif isinstance(node, ast.Attribute):
                owner = getattr(node.value, "id", None) or getattr(node.value, "attr", _ANY)
                is_operator = getattr(getattr(node.value, "value", None), "attr", "") == "ops"
                yield _Reference(self._renamed.get(owner, owner), node.attr)
                if is_operator:  # as in `torch.ops.library.name`
                    yield _Reference(_ANY, node.attr)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                yield from (reference for _, reference in self._import(node))
            elif words := _words_of_name(node):
                self._imported.update(words)
                yield _Reference(_ANY, words[-1])


class UsageGraph:
    """Follows references by name from a definition to all that may use it."""

    def __init__(self, modules: dict[str, ModuleText]) -> None:
        self.modules = modules
        self._users: dict[Definition, list[Definition]] = {}
        self._star_importers = [module for module in modules.values() if module.has_star_import]

    def leading_to(self, start: Definition, package: str = "/") -> dict[Definition, int]:
        """Returns all that may call `start`, each with the number of steps in between.

        Outside the folder `package`, a name counts only in a module that imports its owner. Inside
        it a string will do too, as in a table of lazy imports.
        """
        steps = {start: 0}
        pending = [start]
        for used in pending:
            if len(steps) > _MOST_USERS:
                break
            for user in self._users_of(used) if steps[used] < _MOST_STEPS else ():
                is_inside = user.file.startswith(package)
                if user not in steps and (is_inside or self._may_import(user.file, used.file)):
                    steps[user] = steps[used] + 1
                    pending.append(user)
        return steps

    def drivers_of(self, start: Definition, package: str = "/") -> dict[Definition, int]:
        """Returns the tests and scripts of other files that may call `start`, with their steps."""
        return {
            found: steps
            for found, steps in self.leading_to(start, package).items()
            if found.file != start.file and (found.name == AS_SCRIPT or self._item(found).is_test)
        }

    def namesakes_of(self, file: str) -> dict[Definition, int]:
        """Returns the tests in files named after `file`, for when no reference leads to any."""
        path = PurePath(file)
        words = {*path.stem.split("_"), path.parent.name} - _GENERIC_WORDS
        return {
            Definition(module.path, name): _MOST_STEPS
            for module in self.modules.values()
            if (stem := PurePath(module.path).stem).startswith("test_") and module.path != file
            if not words.isdisjoint(stem.split("_")[1:])
            for name, item in module.items.items()
            if item.is_test
        }

    def _may_import(self, file: str, home: str) -> bool:
        """Returns whether an import statement, or pytest, may give `file` what `home` defines."""
        path = PurePath(home)
        if file == home or (path.name == "conftest.py" and file.startswith(f"{path.parent}/")):
            return True
        packages = (folder for folder in path.parents if f"{folder}/__init__.py" in self.modules)
        return self.modules[file].imports_any({path.stem, *(folder.name for folder in packages)})

    def _item(self, definition: Definition) -> _Item:
        module = self.modules.get(definition.file)
        return (module.items.get(definition.name) if module else None) or _Item()

    def _users_of(self, used: Definition) -> list[Definition]:
        if used not in self._users:
            names = {used.name, *self._item(used).aliases} - {AS_SCRIPT, "_"}
            self._users[used] = [
                Definition(module.path, user)
                for name in sorted(names)
                for module in self._mentioning(name)
                for user in module.users_of(name, used.file)
            ]
        return self._users[used]

    def _mentioning(self, name: str) -> list[ModuleText]:
        return list(dict.fromkeys([*self._by_word.get(name.encode(), ()), *self._star_importers]))

    @cached_property
    def _by_word(self) -> dict[bytes, list[ModuleText]]:
        found: dict[bytes, list[ModuleText]] = {}
        for module in self.modules.values():
            for word in module.words.split():
                found.setdefault(word, []).append(module)
        return found


def is_test_code(path: str, beside: str) -> bool:
    """Returns whether a path looks like a test's or a benchmark's.

    Only the part below the folder that it shares with `beside` counts, and that folder's name.
    """
    shared = os.path.commonpath([os.path.abspath(path), beside])
    return bool(_TEST_CODE.search(os.path.relpath(path, os.path.dirname(shared))))


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields a module's statements, looking inside `if` and `try` but not a `__main__` guard."""
    for node in body:
        if isinstance(node, ast.If | ast.Try) and not _tests_module_name(node):
            blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
            blocks += [handler.body for handler in getattr(node, "handlers", [])]
            yield from _top_level([inner for block in blocks for inner in block])
        else:
            yield node


def _tests_module_name(node: ast.stmt) -> bool:
    parts = ast.walk(node.test) if isinstance(node, ast.If) else ()
    return any(isinstance(part, ast.Name) and part.id == "__name__" for part in parts)


def _bound_by(node: ast.stmt) -> list[str]:
    """Returns the names that a statement binds, with `AS_SCRIPT` if it may run something."""
    if isinstance(node, _DEFINITIONS):
        return [node.name]
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        # As in `library.impl("name", function)`, after which others go by that name.
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        words = _words_of_name(arguments[0]) if arguments else []
        return [AS_SCRIPT, words[-1]] if words else [AS_SCRIPT]
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return [AS_SCRIPT]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = [n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)]
    if names == ["__all__"]:
        return []
    return [*names, AS_SCRIPT] if isinstance(node.value, ast.Call) else names


def _aliases(statement: ast.stmt) -> Iterator[str]:
    """Yields the names under which a function's decorators register it."""
    for call in getattr(statement, "decorator_list", []):
        if isinstance(call, ast.Call) and call.args and "mark" not in ast.unparse(call.func):
            yield from _words_of_name(call.args[0])[-1:]


def _may_take_fixtures(statement: ast.stmt) -> bool:
    decorators = map(ast.unparse, getattr(statement, "decorator_list", []))
    return outline.is_test(statement) or any("fixture" in decorator for decorator in decorators)


def _words_of_name(node: ast.AST) -> list[str]:
    """Returns the words of a string such as "package.module:name", or none for any other node."""
    text = node.value if isinstance(node, ast.Constant) else None
    return _WORD.findall(text) if isinstance(text, str) and _DOTTED.fullmatch(text) else []
