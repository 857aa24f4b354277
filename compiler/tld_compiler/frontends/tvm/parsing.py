"""Watches TVMScript's parser, to learn where statements, buffers and parse errors are.

TVM 0.25 keeps no positions, and later versions keep no record of macro calls that tld can use. So
each node gets a span in `_PLACES`, whose line is an index into the places seen so far.
"""

import inspect
import itertools
import linecache
import os
import sys
import traceback
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core import doc
from tvm.script.parser.core.diagnostics import Diagnostics
from tvm.script.parser.core.error import ParserError
from tvm.script.parser.core.parser import Parser, VarTable

from tld._protocol.model import Finding, Position, RelatedSite, Site
from tld_compiler.frontends.tvm import nodes

_PLACES = "<place>"
_TVM = os.path.dirname(tvm.__file__) + "/"


@dataclass
class _Visit:
    """Holds a statement that is being parsed, and its source."""

    source: Any
    node: Any

    def position(self, node: Any = None) -> Position:
        line = (node or self.node).lineno + self.source.start_line - 1
        return Position(self.source.source_name, line)


_places: list[Site] = []
_visits: list[_Visit] = []  # the statements being parsed, outermost first


def install() -> None:
    """Wraps the parser, so that statements, buffers and errors get positions."""
    visit, add, error = Parser.visit, VarTable.add, Diagnostics.error

    def visit_and_mark(parser: Any, node: Any) -> None:
        source = parser.diag.source
        if not isinstance(node, doc.stmt) or not _is_user_source(source):
            visit(parser, node)
            return
        frames = IRBuilder.current().frames
        frame = frames[-1] if len(frames) and nodes.has_field(frames[-1], "stmts") else None
        before = 0 if frame is None else len(frame.stmts)
        _visits.append(_Visit(source, node))
        try:
            visit(parser, node)
            if frame is not None:
                _mark_statements(list(frame.stmts[before:]), _new_span(_visits[-1].position()))
        finally:
            _visits.pop()

    def add_and_mark(table: Any, name: str, value: Any, *rest: Any, **options: Any) -> None:
        declared = nodes.kind(value) in ("Var", "Buffer") and nodes.has_field(value, "span")
        if _visits and declared and _index(value) is None:
            current = _visits[-1]
            is_function = isinstance(current.node, doc.FunctionDef)
            listed = current.node.args.args if is_function else []
            parameter = next(
                (parameter.annotation for parameter in listed if parameter.arg == name), None
            )
            nodes.assign(value, "span", _new_span(current.position(parameter)))
        add(table, name, value, *rest, **options)

    def error_with_place(diagnostics: Any, node: Any, message: str) -> None:
        finding = _finding(diagnostics.source, _exact_node(message) or node, message)
        try:
            error(diagnostics, node, message)
        except Exception as raised:
            raised.tld_finding = finding  # type: ignore[attr-defined]
            raise

    Parser.visit, VarTable.add, Diagnostics.error = visit_and_mark, add_and_mark, error_with_place
    inspect.stack = _quick_stack


def _quick_stack(context: int = 1) -> list[inspect.FrameInfo]:
    """Does what `inspect.stack` does, but faster.

    Each of TVMScript's decorators calls that function, which searches every loaded module for each
    frame that has no file. That would be most of the time that parsing takes.
    """
    frames = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        text = linecache.getline(file, line, frame.f_globals) if context and line else ""
        frames.append(inspect.FrameInfo(frame, file, line, name, [text] if text else None, 0))
    return frames


def site_of(node: Any) -> Site:
    """Returns where a statement or a buffer was written."""
    # `tx = T.launch_thread(...)` becomes a statement only when the scope around it ends.
    launches = nodes.kind(node) == "AttrStmt" and nodes.binding(node)
    index = _index(node.node.var) if launches else None
    index = _index(node) if index is None else index
    return Site("", 0) if index is None else _places[index]


def explain(error: BaseException, finding: Finding) -> Finding:
    """Returns the finding that the parser attached to an error, or else `finding`."""
    parsed: Finding | None = getattr(error, "tld_finding", None)
    if parsed is None:
        return finding
    if parsed.position is None:
        return finding._replace(message=parsed.message)
    return parsed._replace(exception=finding.exception)


def _exact_node(message: str) -> Any:
    """Returns the expression that the evaluator has blamed. The parser names only its statement."""
    cause = sys.exception()
    while cause is not None:
        node = getattr(cause, "node", None)
        if isinstance(cause, ParserError) and cause.args[0] in message:
            return node if getattr(node, "lineno", None) else None
        cause = cause.__context__
    return None


def _finding(source: Any, node: Any, message: str) -> Finding:
    headline, _, cause = message.partition("\n\nTraceback: ")
    if cause:  # the well-formedness check, whose first paragraph is always the same
        headline = f"the program is not well-formed: {cause.strip()}"
    finding = Finding("elaboration", headline.strip())
    if not _is_user_source(source):
        return finding._replace(position=_visits[-1].position() if _visits else None)
    remarks = [RelatedSite("in the macro called here", position=call) for call in _macro_calls()]
    return finding._replace(position=_range_of(source, node), related=remarks)


def _range_of(source: Any, node: Any) -> Position:
    """Returns a node's position in its file, with columns counted in characters."""
    lines = source.source.split("\n")

    def place(line: int, offset: int) -> tuple[int, int]:
        characters = len(lines[line - 1].encode()[:offset].decode(errors="ignore"))
        return line + source.start_line - 1, source.start_column + characters + 1

    if not getattr(node, "end_lineno", None) or node.end_lineno > len(lines):
        return Position(source.source_name, source.start_line)
    line, column = place(node.lineno, node.col_offset)
    if isinstance(node, doc.stmt) and node.end_lineno > node.lineno:
        return Position(source.source_name, line)
    return Position(source.source_name, line, column, *place(node.end_lineno, node.end_col_offset))


def _is_user_source(source: Any) -> bool:
    name = source.source_name or ""
    return name.startswith("/") and not name.startswith(_TVM)


def _macro_calls() -> list[Position]:
    """Returns the macro calls that are being expanded, innermost first."""
    pairs = itertools.pairwise(_visits)
    return [outer.position() for outer, inner in pairs if outer.source is not inner.source][::-1]


def _new_span(position: Position) -> Any:
    _places.append(Site(position.file, position.line, _macro_calls()))
    return nodes.span(_PLACES, len(_places) - 1)


def _mark_statements(statements: list[Any], span: Any) -> None:
    for statement in statements:
        if _index(statement) is None:
            nodes.assign(statement, "span", span)
            _mark_statements(nodes.children(statement), span)


def _index(node: Any) -> int | None:
    return nodes.line_in(_PLACES, node)
