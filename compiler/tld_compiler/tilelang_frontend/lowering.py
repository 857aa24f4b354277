"""Lowers a unit with TileLang's own pipeline, and collects what the later stages need."""

import re
from collections.abc import Sequence
from typing import Any

from tld._protocol import targets
from tld._protocol.jobs import Facts, Lowered, Unit
from tld._protocol.model import Finding
from tld_compiler.frontend import Send
from tld_compiler.native import embedding
from tld_compiler.tilelang_frontend import signatures, sites, units
from tld_compiler.tilelang_frontend.private import pipeline

_LINE_DIRECTIVE = re.compile(r'#line (\d+)(?: "(.*)")?\s*$')


def lower(unit: Unit, send: Send) -> None:
    func = units.function_of(unit)
    configs = units.configs_of(unit)
    if not configs.get(units.LINE_DIRECTIVES):
        sites.number(func)
        configs[units.LINE_DIRECTIVES] = 2
    send(_lowered(unit, func, configs))
    send(Facts())


def autopsy(unit: Unit, death: Finding) -> Lowered:
    return Lowered([death])


def lower_as_customized(unit: Unit, func: Any) -> Lowered:
    """Lower with nothing added, since the user's callbacks see the generated code."""
    return _lowered(unit, func, units.configs_of(unit))


def _lowered(
    unit: Unit, func: Any, configs: dict[str, Any], instruments: Sequence[Any] = ()
) -> Lowered:
    try:
        result = pipeline.lower(func, unit.target, unit.out_idx, configs, instruments)
    except Exception as error:
        kind = type(error)
        message = str(error).strip() or kind.__name__
        return Lowered(
            [Finding("lowering", message, exception=f"{kind.__module__}:{kind.__qualname__}")]
        )
    keep_directives = bool(units.configs_of(unit).get(units.LINE_DIRECTIVES))
    device_source, device_sites = _without_directives(result.device_source)
    host_source, _ = _without_directives(result.host_source)
    if keep_directives:
        device_source, device_sites = result.device_source, []
    hole = None
    if unit.target != targets.CPU:
        hole = embedding.around_placeholder(result.device_modules)
    launches = signatures.launches(result.device_ir)
    return Lowered(
        signature=signatures.signature(unit, func, host_source, launches),
        device_source=device_source,
        device_sites=device_sites,
        host_source=host_source,
        embedding=hole,
        precompiled=hole is not None and not hole.size_fields,
        launches=launches,
        script=result.device_ir.script() if result.device_ir.functions else result.host_ir.script(),
        extras={"params": result.params_json},
    )


def _without_directives(source: str) -> tuple[str, list[int]]:
    """The source less its `#line` directives, and the site of each line that is left."""
    lines, line_sites, site = [], [], 0
    for line in source.split("\n"):
        directive = _LINE_DIRECTIVE.match(line)
        if directive:
            site = int(directive[1]) if directive[2] == sites.SITE_FILE else 0
        else:
            lines.append(line)
            line_sites.append(site)
    return "\n".join(lines), line_sites
