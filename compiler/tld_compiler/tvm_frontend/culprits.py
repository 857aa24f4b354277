"""Finds the statement behind a failure of lowering, by lowering again without it."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tvm import tirx

from tld._protocol.jobs import Unit
from tld_compiler.tvm_frontend import nodes, sites

_MAX_TRIALS = 60
_DECLARATIONS = ("AllocBuffer", "DeclBuffer", "Bind", "ScopeIdDefStmt")


def site_behind(unit: Unit, fails: Callable[[Any], bool]) -> int:
    """The innermost statement without which `fails` is false of the module, or 0."""
    trials = itertools.count()

    def cured_by(site: int, change: Callable[[Any, Any], None]) -> bool:
        if next(trials) >= _MAX_TRIALS:
            return False
        module = sites.numbered(unit)
        for func in nodes.functions(module).values():
            for statement, around in list(nodes.statements(func.body)):
                if sites.site_of(statement) == site:
                    change(around[-1] if around else func, statement)
        return not fails(module)

    def search(candidates: list[Any]) -> int:
        for statement in candidates:
            site = sites.site_of(statement)
            if not cured_by(site, _remove):
                continue
            annotated = nodes.kind(statement) == "For" and not nodes.binding(statement)
            if annotated and cured_by(site, _make_serial):
                return site
            return search(list(_removable(nodes.children(statement)))) or site
        return 0

    functions = nodes.functions(sites.numbered(unit))
    callees_first = sorted(functions, key=lambda name: name == unit.name)
    return search(list(_removable([functions[name].body for name in callees_first])))


def _removable(statements: list[Any]) -> Iterator[Any]:
    for statement in statements:
        if nodes.kind(statement) in ("SeqStmt", "SBlockRealize", "SBlock"):
            yield from _removable(nodes.children(statement))
        elif nodes.kind(statement) not in _DECLARATIONS:
            yield statement


def _remove(parent: Any, statement: Any) -> None:
    nothing = tirx.Evaluate(0)
    for field in nodes.nested_fields(parent):
        nested = getattr(parent, field)
        if field == "seq":
            nodes.assign(parent, field, [nothing if s.same_as(statement) else s for s in nested])
        elif nested.same_as(statement):
            nodes.assign(parent, field, nothing)


def _make_serial(parent: Any, loop: Any) -> None:
    nodes.assign(loop, "kind", int(tirx.ForKind.SERIAL))
    nodes.assign(loop, "annotations", {})
