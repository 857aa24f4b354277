"""Reads and edits TIR in a way that suits every supported version of TVM.

Their visitors differ, and so do the modules that node classes live in. The names of classes and
fields mostly do not, so this goes by those, through tvm-ffi's reflection.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import tvm_ffi
from tvm import ir, tirx

_STATEMENT_FIELDS = ("block", "init", "body", "then_case", "else_case", "seq")
_EXPRESSION_FIELDS = (
    *("value", "indices", "a", "b", "args", "condition", "true_value", "false_value"),
    *("base", "min", "extent", "iter_values", "predicate", "vectors", "body", "data"),
)
_RENAMED = {"TensorLoad": "BufferLoad"}


def kind(node: Any) -> str:
    """Returns the name of a node's class, the same in every version."""
    name = type(node).__name__
    return _RENAMED.get(name, name)


def assign(node: Any, field: str, value: Any) -> None:
    """Sets a field in place, so that the node keeps its identity and its position."""
    fields_of(node)[field].setter(node, value)


def has_field(node: Any, field: str) -> bool:
    """Says whether a value is a TVM object with this field."""
    return isinstance(node, tvm_ffi.Object) and field in fields_of(node)


def span(file: str, line: int) -> Any:
    """Returns a span for one line of a file."""
    return ir.Span(ir.SourceName(file), line, line, 0, 0)


def line_in(file: str, node: Any) -> int | None:
    """Returns the line of a node's span, if that span is in `file`."""
    found = node.span
    name = found.source_name if kind(found) == "Span" else None
    return int(found.line) if name is not None and name.name == file else None


def nested_fields(statement: Any) -> list[str]:
    """Returns the names of a statement's fields that hold other statements."""
    return [name for name in _STATEMENT_FIELDS if _values(statement, (name,))]


def children(statement: Any) -> list[Any]:
    """Returns the statements directly inside a statement."""
    return _values(statement, _STATEMENT_FIELDS)


def statements(root: Any, around: tuple[Any, ...] = ()) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields each statement with the statements that enclose it, outermost first."""
    yield root, around
    for child in children(root):
        yield from statements(child, (*around, root))


def all_statements(module: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields what `statements` does, for each function of a module."""
    for func in functions(module).values():
        yield from statements(func.body)


def expressions(node: Any, through_addresses: bool = True) -> Iterator[Any]:
    """Yields the expressions of a statement itself, and not of the statements inside it."""
    for operand in _values(node, _EXPRESSION_FIELDS):
        if isinstance(operand, tirx.Stmt):
            continue
        yield operand
        if through_addresses or not operator_of(operand).endswith(".address_of"):
            yield from expressions(operand, through_addresses)


def accesses(statement: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Yields the buffer and the indices of each store and load in a statement."""
    for node in [statement, *expressions(statement, through_addresses=False)]:
        if kind(node) in ("BufferStore", "BufferLoad"):
            buffer = node.buffer if has_field(node, "buffer") else node.source
            if is_buffer(buffer):
                yield buffer, list(node.indices)


def operator_of(node: Any) -> str:
    """Returns the name of the intrinsic that a node calls, or ""."""
    return str(node.op.name) if kind(node) == "Call" and kind(node.op) == "Op" else ""


def callees(statement: Any) -> list[str]:
    """Returns the names of the module's functions that a statement calls."""
    calls = (expression for expression in expressions(statement) if kind(expression) == "Call")
    return [str(call.op.name_hint) for call in calls if kind(call.op) == "GlobalVar"]


def binding(statement: Any) -> tuple[str, Any] | None:
    """Returns the GPU axis that a statement binds and its extent, or None."""
    if kind(statement) == "For" and statement.thread_binding is not None:
        return str(statement.thread_binding.thread_tag), statement.extent
    if kind(statement) == "AttrStmt" and statement.attr_key == "thread_extent":
        return str(statement.node.thread_tag), statement.value
    return None


def allocations(statement: Any) -> list[Any]:
    """Returns the buffers that a statement allocates."""
    if kind(statement) == "AllocBuffer":
        return [statement.buffer]
    return list(statement.alloc_buffers) if kind(statement) == "SBlock" else []


def is_buffer(node: Any) -> bool:
    """Says whether a node is a buffer, which since 0.26 is a variable of a buffer type."""
    return kind(node) == "Buffer" or (has_field(node, "ty") and kind(node.ty) == "BufferType")


def parameters(func: Any) -> list[Any]:
    """Returns the buffer of each parameter that has one, and otherwise its variable."""
    buffers = func.buffer_map if has_field(func, "buffer_map") else {}
    return [buffers.get(parameter, parameter) for parameter in func.params]


def dtype_of(node: Any) -> str:
    """Returns the dtype of an expression or a buffer."""
    if has_field(node, "dtype") or is_buffer(node):
        return str(node.dtype)
    return str(node.ty.dtype) if kind(node.ty) == "PrimType" else "handle"


def constant(node: Any) -> int | None:
    """Returns the value of an integer constant, or None for any other node."""
    return int(node.value) if kind(node) == "IntImm" else None


def text(expression: Any) -> str:
    """Prints an expression, without the declarations of variables that the printer puts first."""
    known = constant(expression)
    return str(expression.script()).rpartition("\n")[2] if known is None else str(known)


def size_in_bytes(buffer: Any) -> int | None:
    """Returns a buffer's size, or None if its shape is not constant."""
    dtype = tvm_ffi.dtype(dtype_of(buffer))
    bits = dtype.bits * dtype.lanes
    for extent in map(constant, buffer.shape):
        if extent is None:
            return None
        bits *= extent
    return int(-(-bits // 8))


def functions(module: Any) -> dict[str, Any]:
    """Returns the prim_funcs of a module, in the order of their names."""
    named = {str(name.name_hint): func for name, func in module.functions.items()}
    return {name: named[name] for name in sorted(named) if kind(named[name]) == "PrimFunc"}


def _values(node: Any, names: tuple[str, ...]) -> list[Any]:
    found = []
    for getter in _getters(node.__class__, names):
        value = getter(node)
        found += list(value) if type(value) is tvm_ffi.Array else [value]
    return [field for field in found if hasattr(field, "__tvm_ffi_type_info__")]


@cache
def _getters(cls: type, names: tuple[str, ...]) -> list[Any]:
    fields = _fields_of_class(cls)
    return [fields[name].getter for name in names if name in fields]


def fields_of(node: Any) -> dict[str, Any]:
    """Returns the reflected fields of a node by name, inherited ones included."""
    return _fields_of_class(node.__class__)


@cache
def _fields_of_class(cls: type) -> dict[str, Any]:
    info = getattr(cls, "__tvm_ffi_type_info__", None)
    fields: dict[str, Any] = {}
    while info is not None:
        fields |= {field.name: field for field in info.fields or []}
        info = info.parent_type_info
    return fields
