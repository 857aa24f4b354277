"""Adds `#line` directives for TileLang before 0.1.14, whose code generator writes none.

The code is generated a second time, with a marker around each statement, and the lines are matched.
"""

import re
from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx

from tld_compiler.frontends import line_map
from tld_compiler.frontends.tilelang.private import spans

CONFIG = "tl.emit_line_directives"

_MARKER = re.compile(r"\s*tld_marker\((\d+)\);$")
_KINDS = ("Evaluate", "BufferStore", "Bind", "AllocBuffer", "For", "IfThenElse", "While")


def are_built_in() -> bool:
    """Says whether TileLang writes the directives, and so also keeps a tile operation's line."""
    return CONFIG in tvm.transform.PassContext.list_configs()


def known_configs(configs: dict[str, Any]) -> dict[str, Any]:
    """Returns the pass configs without the one for directives, if this version lacks that."""
    if are_built_in():
        return configs
    return {name: value for name, value in configs.items() if name != CONFIG}


def added_to(source: str, module: Any, generate: Callable[[Any], str]) -> str:
    """Returns `source`, which `generate` made from `module`, with a directive before each line."""
    directives = [""]

    def marker(number: int) -> Any:
        return tirx.Evaluate(tirx.call_extern("int32", "tld_marker", number))

    def mark(stmt: Any) -> Any:
        if (span := spans.span_of(stmt)) is None:
            return None
        directives.append(f'#line {span.line} "{span.source_name.name}"\n')
        return tirx.SeqStmt([marker(len(directives) - 1), stmt, marker(0)])

    def marked(func: Any) -> Any:
        kinds = [f"tirx.{kind}" for kind in _KINDS]
        return func.with_body(tirx.stmt_functor.ir_transform(func.body, None, mark, kinds))

    functions = {name: marked(func) for name, func in module.functions.items()}
    lines, numbers, number = [], [], 0
    for line in generate(tvm.IRModule(functions, attrs=module.attrs)).split("\n"):
        if found := _MARKER.match(line):
            number = int(found[1])
        else:
            lines.append(line)
            numbers.append(number)
    plain = source.split("\n")
    aligned = line_map.align(lines, numbers, plain)
    return "\n".join(directives[number] + line for number, line in zip(aligned, plain, strict=True))
