"""Which tests and scripts of a project may lead to a function, judged from names alone.

That is a guess. It says what to run first, and running says what is called.
"""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tld._protocol.rehearsal import AS_SCRIPT
from tld._source import outline

_FARTHEST = 10  # steps from a function to a test
_WORD = re.compile(r"[^\W\d]\w*")
_DOTTED = re.compile(r"[\w.:/]{1,200}")
_TEST_CODE = re.compile(r"(^|/)((tests?|bench|benchmarks?)(/|_)|conftest\.py$)|_test\.py$")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Definition(NamedTuple):
    file: str
    name: str  # at the top level; `AS_SCRIPT` for the statements that bind nothing


@dataclass
class _Item:
    """All the top-level statements of a module that bind one name."""

    names: set[str] = field(default_factory=set)  # that they use
    attributes: set[str] = field(
        default_factory=set
    )  # and words in strings, which may be looked up
    aliases: set[str] = field(default_factory=set)  # as `@register("name")` gives
    is_test: bool = False


class ModuleText:
    """Parsed only once it is found to mention a name that is asked for."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.words = b" %s " % b" ".join(set(re.findall(rb"[\w\x80-\xff]+", data)))
        self._data = data

    @property
    def items(self) -> dict[str, _Item]:
        return self._parsed[0]

    def may_import(self, path: str) -> bool:
        """Itself, or through a package that it lies in."""
        folder, name = os.path.split(path)
        is_below = self.path.startswith(f"{folder}/")
        if path == self.path or (is_below and name in ("conftest.py", "__init__.py")):
            return True
        return not self._parsed[1].isdisjoint([name.removesuffix(".py"), *folder.split("/")[-4:]])

    @cached_property
    def _parsed(self) -> tuple[dict[str, _Item], set[str]]:
        """Its items, and the words of its imports."""
        items: dict[str, _Item] = {}
        imported: set[str] = set()
        try:
            with warnings.catch_warnings(action="ignore"):
                body = ast.parse(self._data).body
        except (SyntaxError, ValueError, RecursionError):
            body = []
        self._data = b""
        for statement in _top_level(body):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for alias in statement.names:
                    items.setdefault(alias.asname or alias.name, _Item()).attributes.add(alias.name)
                imported.update(_WORD.findall(ast.unparse(statement)))
                continue
            used = _uses(statement, imported)
            for name in _bound_by(statement):
                item = items.setdefault(name, _Item())
                item.names |= used.names
                item.attributes |= used.attributes
                item.aliases |= used.aliases
                item.is_test |= outline.is_test(statement)
        return items, imported


class Usage:
    def __init__(self, modules: dict[str, ModuleText]) -> None:
        self.modules = modules
        self._users: dict[Definition, list[Definition]] = {}

    def leading_to(self, start: Definition) -> dict[Definition, int]:
        """All that may call it, each with the number of steps in between."""
        steps = {start: 0}
        pending = [start]
        for used in pending:
            for user in self._users_of(used) if steps[used] < _FARTHEST else ():
                if user not in steps:
                    steps[user] = steps[used] + 1
                    pending.append(user)
        return steps

    def drivers_of(self, start: Definition) -> dict[Definition, int]:
        """The tests among those, and the top levels of scripts."""
        return {
            found: steps
            for found, steps in self.leading_to(start).items()
            if found.file != start.file
            and (found.name == AS_SCRIPT or self.modules[found.file].items[found.name].is_test)
        }

    def _users_of(self, used: Definition) -> list[Definition]:
        if used not in self._users:
            home = self.modules.get(used.file)
            item = home.items.get(used.name) if home else None
            names = [used.name, *sorted(item.aliases if item else ())] if used.name else []
            self._users[used] = [user for name in names for user in self._mentions(name, used.file)]
        return self._users[used]

    def _mentions(self, name: str, home: str) -> Iterator[Definition]:
        word = b" %s " % name.encode()
        for module in self.modules.values():
            if word in module.words and module.may_import(home):
                # In another module, a plain name is that module's own, unless it binds none such.
                is_visible = module.path == home or name not in module.items
                for user, item in module.items.items():
                    if name in item.attributes or (is_visible and name in item.names):
                        yield Definition(module.path, user)


def is_test_code(path: str, beside: str) -> bool:
    """Judged by the part of its path that it does not share with `beside`, and one more folder."""
    shared = os.path.commonpath([os.path.abspath(path), beside])
    return bool(_TEST_CODE.search(os.path.relpath(path, os.path.dirname(shared))))


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try) and "__name__" not in _condition(node):
            blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
            blocks += [handler.body for handler in getattr(node, "handlers", [])]
            yield from _top_level([inner for block in blocks for inner in block])
        else:
            yield node


def _condition(node: ast.stmt) -> str:
    return ast.unparse(node.test) if isinstance(node, ast.If) else ""


def _bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, _DEFINITIONS):
        return [node.name]
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return [AS_SCRIPT]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = [n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)]
    if names == ["__all__"]:
        return []
    return [*names, AS_SCRIPT] if isinstance(node.value, ast.Call) else names


def _uses(statement: ast.stmt, imported: set[str]) -> _Item:
    """Adds to `imported` what it imports by itself."""
    item = _Item()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            item.names.add(node.id)
        elif isinstance(node, ast.arg):  # it may ask for a fixture
            item.names.add(node.arg)
        elif isinstance(node, ast.Attribute):
            item.attributes.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            imported.update(_WORD.findall(ast.unparse(node)))
            item.attributes.update(alias.name for alias in node.names)
        elif words := _words_of_name(node):
            item.attributes.update(words)
            imported.update(words)
    decorators = getattr(statement, "decorator_list", [])
    for call in (node for node in decorators if isinstance(node, ast.Call) and node.args):
        item.aliases.update(_words_of_name(call.args[0])[-1:])
    return item


def _words_of_name(node: ast.AST) -> list[str]:
    """Those of a string such as "package.module:name"."""
    text = node.value if isinstance(node, ast.Constant) else None
    return _WORD.findall(text) if isinstance(text, str) and _DOTTED.fullmatch(text) else []
