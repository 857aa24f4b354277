"""Reads TIR from the JSON graph that TVM writes, into one form for every version of TVM."""

import json
import re
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

_SITE_FILE = "<site>"
_OPERANDS = (
    *("a", "b", "condition", "true_value", "false_value", "value", "args", "indices"),
    *("predicate", "base", "stride", "vectors", "min", "extent", "step"),
)
_NESTED = ("seq", "then_case", "else_case", "body")
_REFERENCES = {
    *_OPERANDS,
    *_NESTED,
    *("op", "var", "loop_var", "node", "attr_key", "thread_tag", "buffer", "source", "data"),
    *("name", "name_hint", "shape", "strides", "elem_offset", "params", "lanes", "span"),
    *("source_name", "ty", "type_annotation", "element_type", "storage_scope", "dtype"),
    "annotations",
}
_PURE = (
    *("shift_left", "shift_right", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
    *("if_then_else", "likely", "tl_shuffle_elect", "get_lane_idx", "get_warp_idx"),
    "large_uint_imm",
)
_PLAIN = ("String", "Op", "SourceName", "int", "float", "bool", "None")


class DataType(NamedTuple):
    """A parsed data type, such as `float16x2`."""

    bits: int
    lanes: int
    is_integer: bool
    is_unsigned: bool

    @property
    def is_uint64(self) -> bool:
        return self.is_unsigned and self.bits == 64


@cache
def parse_data_type(dtype: str) -> DataType:
    scalar, lanes = re.fullmatch(r"(.*?)(?:x(\d+))?", dtype).groups("1")  # type: ignore[union-attr]
    width = re.search(r"\d+", scalar)
    bits = int(width[0]) if width else 8 if scalar == "bool" else 64
    is_unsigned = scalar.startswith(("uint", "bool"))
    return DataType(bits, int(lanes), is_unsigned or scalar.startswith("int"), is_unsigned)


def float_type(bits: int) -> DataType:
    """Returns a type for data of which only the width matters."""
    return DataType(bits, 1, is_integer=False, is_unsigned=False)


class Node:
    """A TIR statement, expression or buffer.

    Its attributes are TIR's fields, and one that it lacks is None. Analyses cache their results on
    a node as further attributes.
    """

    def __init__(self, kind: str, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        self.loop_kind = fields.get("kind")
        self.kind = "BufferLoad" if kind == "TensorLoad" else kind
        is_numbered = self.span is not None and self.span.source_name == _SITE_FILE
        self.site: int = self.span.line if is_numbered else 0
        # Since TVM 0.26 a node has a type, and a buffer is a variable of a buffer type.
        if isinstance(self.dtype, Node):
            self.dtype: Any = self.dtype.dtype
        if self.ty is not None:
            self.dtype = self.ty.dtype or "handle"
        if self.ty is not None and self.ty.kind == "BufferType":
            self.data, self.shape, self.elem_offset = self, self.ty.shape, self.ty.elem_offset
            self.strides = self.ty.strides
        if self.source is not None:
            self.buffer = self.source

    def __getattr__(self, name: str) -> Any:
        self.__dict__[name] = None  # the next look-up does not come here

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets an attribute. It is defined so that type checkers accept any name."""
        self.__dict__[name] = value

    @cached_property
    def data_type(self) -> DataType:
        return parse_data_type(self.dtype or "handle")

    @cached_property
    def pointee(self) -> "Node | None":
        """Returns the pointer or buffer type of a variable that stands for memory."""
        declared = self.type_annotation or self.ty
        return declared if declared and declared.kind in ("PointerType", "BufferType") else None

    @cached_property
    def callee(self) -> str:
        """Returns a call's operation without its prefix, or the name of its C function."""
        if self.kind != "Call":
            return ""
        name = str(self.op.name_hint) if isinstance(self.op, Node) else self.op.partition(".")[2]
        return str(self.args[0].value if self.is_extern else name).replace(".", "_")

    @cached_property
    def intrinsic(self) -> str:
        """Returns the callee without its template arguments, which is how models are looked up."""
        return self.callee.partition("<")[0]

    @cached_property
    def arguments(self) -> list["Node"]:
        """Returns a call's arguments, without the name that a C function has among them."""
        return list(self.args[1:] if self.is_extern else self.args)

    @cached_property
    def is_extern(self) -> bool:
        return isinstance(self.op, str) and self.op.endswith("_extern")

    @cached_property
    def is_invariant(self) -> bool:
        """Returns whether each thread always gets the same value.

        For a variable, program.py sets this.
        """
        is_pure = self.kind not in ("Var", "BufferLoad", "Call", "Let") or self.callee in _PURE
        return is_pure and all(operand.is_invariant for operand in self.operands)

    @cached_property
    def reads_memory(self) -> bool:
        """Returns whether evaluating this may read memory or have an effect."""
        is_pure = self.kind not in ("BufferLoad", "Call") or self.callee in _PURE
        return not is_pure or any(operand.reads_memory for operand in self.operands)

    @cached_property
    def operands(self) -> list["Node"]:
        return self._children((*_OPERANDS, "body") if self.kind == "Let" else _OPERANDS)

    @cached_property
    def nested(self) -> list["Node"]:
        """Returns the statements directly inside this one."""
        return [] if self.kind == "Let" else self._children(_NESTED)

    @cached_property
    def expressions(self) -> list["Node"]:
        """Returns all subexpressions, innermost first, without those of nested statements."""
        found: dict[Node, None] = {}

        def access(node: Node) -> None:
            for operand in node.operands:
                if operand not in found:
                    access(operand)
                    found[operand] = None

        access(self)
        return list(found)

    def statements(self) -> Iterator["Node"]:
        """Yields this statement and all those inside it, in program order."""
        stack = [self]
        while stack:
            yield (statement := stack.pop())
            stack += reversed(statement.nested)

    def _children(self, names: tuple[str, ...]) -> list["Node"]:
        values = [self.__dict__.get(name) for name in names]
        flat = [one for value in values for one in (value if type(value) is list else [value])]
        return [one for one in flat if isinstance(one, Node)]


def constant(node: Node) -> int | None:
    return int(node.value) if node.kind == "IntImm" else None


def read(text: bytes) -> Any:
    """Returns the root of a JSON graph, in which each node follows the nodes that it refers to."""
    graph, made = json.loads(text), list[Any]()
    for entry in graph["nodes"]:
        kind, data = entry["type"].rpartition(".")[2], entry.get("data")
        if kind == "Array":
            made.append([made[index] for index in data])
        elif kind == "Map":
            pairs = zip(data[::2], data[1::2], strict=True)
            made.append({str(made[key]): made[value] for key, value in pairs})
        elif kind in _PLAIN or not isinstance(data, dict):
            made.append(data)
        else:
            is_number = kind in ("IntImm", "FloatImm")
            references = {
                name: made[index]
                for name, index in data.items()
                if name in _REFERENCES
                and type(index) is int
                and not (is_number and name == "value")
            }
            made.append(Node(kind, data | references))
    return made[graph["root_index"]]
