"""Finds the statement behind a failure of lowering, by lowering again without it."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tvm import tirx

from tld._protocol.jobs import Unit
from tld._protocol.model import Finding
from tld_compiler.frontends.tvm import nodes, sites

_MAX_TRIALS = 60
_DECLARATIONS = ("AllocBuffer", "DeclBuffer", "Bind", "ScopeIdDefStmt")


def with_site(finding: Finding, unit: Unit, fails: Callable[[Any], bool]) -> Finding:
    """Puts a finding on the innermost statement whose removal makes `fails` false, if any does."""
    trials = itertools.count()
    notes = list(finding.notes)

    def is_fixed_by(site: int, change: Callable[[Any, Any], None]) -> bool:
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
            if not is_fixed_by(site, _remove):
                continue
            annotated = nodes.kind(statement) == "For" and not nodes.binding(statement)
            if annotated and is_fixed_by(site, _make_serial):
                names = ", ".join(f"`{name}`" for name in statement.annotations)
                change = f"without its annotation {names}" if names else "as `T.serial`"
                notes.append(f"help: the loop lowers {change}")
                return site
            return search(list(_removable(nodes.children(statement)))) or site
        return 0

    functions = nodes.functions(sites.numbered(unit))
    callees_first = sorted(functions, key=lambda name: name == unit.name)
    site = search(list(_removable([functions[name].body for name in callees_first])))
    return finding._replace(site=site, inferred=bool(site), notes=notes)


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
