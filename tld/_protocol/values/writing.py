"""Writes a kernel's arguments as Python expressions, from which a worker makes copies of them."""

import contextlib
import enum
import math
import os
import struct
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from tld._protocol.values import objects, tensors
from tld._protocol.values.objects import Undescribable

_MAIN_MODULES = ("__main__", "__mp_main__")
_NOT_FINITE = {
    struct.pack("d", float(text)): f'float("{text}")' for text in ("inf", "-inf", "nan", "-nan")
}
_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//"}


def describe(value: Any) -> str:
    """Returns an expression that gives a copy of `value`. Raises Undescribable if none does."""
    (expression,), _ = describe_call([value], {})
    return expression


def describe_call(
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    kernel_file: str = "",
    beside: Iterable[str] = (),
) -> tuple[list[str], dict[str, str]]:
    """Describes arguments together, so that an object which occurs twice arrives as one object.

    With `kernel_file`, a function or class is refused if its name would mean another one there.
    `beside` are the expressions of an earlier call that this one will be joined to. The labels in
    `shared(label, ...)`, which mark an object that occurs twice, are numbered after theirs.
    """

    def write(writer: _Writer) -> tuple[list[str], dict[str, str]]:
        return [*map(writer.write, args)], {name: writer.write(v) for name, v in kwargs.items()}

    try:
        written = write(first := _Writer(kernel_file, {}))
        if not first.repeated:
            return written
        taken = sum(text.count("shared(") for text in beside)
        labels = {identity: taken + label for identity, label in first.repeated.items()}
        return write(_Writer(kernel_file, labels))
    except RecursionError:
        raise Undescribable("a value so deeply nested cannot be sent to the compiler") from None


class _Writer:
    """Writes the values of one call, and notes which objects occur in them more than once."""

    def __init__(self, kernel_file: str, labels: dict[Hashable, int]) -> None:
        self.repeated: dict[Hashable, int] = {}  # a label for each object that was met again
        self._kernel_file = kernel_file
        self._labels = labels
        # Each object is kept with its text, so that no other takes over its id.
        self._met: dict[Hashable, tuple[Any, str | None]] = {}

    def write(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind in (bool, int, str, bytes, range):
            return repr(value)
        if kind is float:
            return self._float(value)
        if kind is complex:
            return f"complex({self._float(value.real)}, {self._float(value.imag)})"
        if kind in (tuple, frozenset):
            return self._container(value)
        if kind in (list, set, dict):
            return self._once(value, self._container)
        if kind is tensors.TensorFacts:
            return str(value.expression())
        if issubclass(kind, enum.Enum):
            return f"{self._lookup(kind)}({self.write(value._value_)})"
        return self._library_value(value) or self._function_or_object(value)

    def _once(self, value: Any, write: Callable[[Any], str], identity: Hashable = None) -> str:
        """Writes a value whose identity matters, with a label if it occurs more than once."""
        identity = identity or id(value)
        if identity in self._met:
            self.repeated.setdefault(identity, len(self.repeated) + 1)
        else:
            self._met[identity] = value, None
            self._met[identity] = value, write(value)
        _, text = self._met[identity]
        if text is None:
            raise Undescribable("a value that holds itself cannot be sent to the compiler")
        return f"shared({self._labels[identity]}, {text})" if identity in self._labels else text

    def _float(self, value: float) -> str:
        if math.isfinite(value):
            return repr(value)
        return _NOT_FINITE.get(struct.pack("d", value)) or _refuse("a NaN with a payload")

    def _container(self, value: Any) -> str:
        if isinstance(value, dict):
            pairs = (f"{self.write(key)}: {self.write(item)}" for key, item in value.items())
            return "{" + ", ".join(pairs) + "}"
        items = [self.write(item) for item in value]
        if isinstance(value, list):
            return f"[{', '.join(items)}]"
        if isinstance(value, tuple):
            return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
        return f"{type(value).__name__}([{', '.join(sorted(items))}])"

    def _function_or_object(self, value: Any) -> str:
        kind = type(value)
        is_dataclass = hasattr(kind, "__dataclass_fields__")
        if callable(value) and (not is_dataclass or hasattr(value, "orig_func")):
            return self._lookup(value)
        is_tuple = issubclass(kind, tuple) and not kind.__dictoffset__
        return self._object(value) if is_tuple else self._once(value, self._object)

    def _object(self, value: Any) -> str:
        kind: Any = type(value)
        state = objects.state_of(value) or _refuse(f"a {kind.__qualname__}")
        if (keywords := objects.as_keywords(kind, state)) is not None:
            arguments = ", ".join(f"{name}={self.write(item)}" for name, item in keywords.items())
            text = f"{self._lookup(kind)}({arguments})"
        else:
            parts = [self._container(part) for part in state if part is not None]
            text = f"instance({self._lookup(kind)}, {', '.join(parts)})"
        # A copy of a constant that equals only itself would not be recognized as that constant.
        if kind.__eq__ is object.__eq__ and kind.__module__ not in _MAIN_MODULES:
            for name, member in list(vars(sys.modules[kind.__module__]).items()):
                if member is value:
                    return f'constant("{kind.__module__}:{name}", {text})'
        return text

    def _lookup(self, value: Any) -> str:
        """Writes a function or a class by the name under which it can be imported."""
        defined = getattr(value, "orig_func", value)  # a T.macro wraps its function
        module, name = getattr(defined, "__module__", ""), getattr(defined, "__qualname__", "")
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is not value:
            raise Undescribable(
                f"{name or value!r} cannot be sent to the compiler, because it cannot be imported; "
                "define it at the top level of a module"
            )
        if self._kernel_file and _is_mistaken_for(self._kernel_file, module):
            raise Undescribable(
                f"{name!r} cannot be sent to the compiler, because the kernel's file cannot "
                f"import this program's `{module}`; define it in another module"
            )
        return f'lookup("{module}:{name}")'

    def _library_value(self, value: Any) -> str | None:
        """Writes a known type of torch, TVM, NumPy or the standard library, or returns None."""
        kind = type(value)
        match kind.__module__.partition(".")[0], kind.__name__:
            case "torch", "dtype":
                return str(value)
            case "torch", "device":
                return f'torch.device("{value}")'
            case "torch", "Size":
                return f"torch.Size({list(value)})"
            case "tvm_ffi", "dtype":
                return f'T.dtype("{value}")'
            case "tvm", _ if not isinstance(value, type):
                return self._tir(value)
            case ("collections", "OrderedDict" | "defaultdict") | ("types", "SimpleNamespace"):
                return self._once(value, self._mapping)
        bases = {(base.__module__, base.__name__) for base in kind.__mro__}
        if ("torch", "Tensor") in bases:
            return self._once(value, lambda tensor: tensors.facts_of(tensor).expression())
        if ("numpy", "generic") in bases:
            return self._numpy_scalar(value)
        if ("numpy", "dtype") in bases and str(value) == value.name and not value.metadata:
            return f'lookup("numpy:dtype")("{value}")'
        return None

    def _mapping(self, value: Any) -> str:
        kind = self._lookup(type(value))
        if not isinstance(value, dict):
            return f"{kind}(**{self._container(vars(value))})"
        if getattr(value, "__dict__", None):
            _refuse(f"an {type(value).__name__} with attributes")
        factory = [self.write(value.default_factory)] if hasattr(value, "default_factory") else []
        return f"{kind}({', '.join([*factory, self._container(value)])})"

    def _numpy_scalar(self, value: Any) -> str | None:
        kind, item = type(value), value.item()
        with contextlib.suppress(TypeError, ValueError):
            again = kind(item)
            is_same = again.dtype == value.dtype and again.tobytes() == value.tobytes()
            if is_same and type(item) is not kind:
                return f"{self._lookup(kind)}({self.write(item)})"
        return None

    def _tir(self, value: Any, is_operand: bool = False) -> str | None:
        """Writes a symbol, an expression or a buffer. As an operand, an int32 is a plain number."""
        name = type(value).__name__

        def operand(part: Any) -> str:
            return self._tir(part, is_operand=True) or _refuse(f"a {type(part).__name__}")

        def operands(parts: Any) -> str:
            return f"({', '.join(map(operand, parts))}{',' if len(parts) == 1 else ''})"

        if name == "IntImm":
            is_plain = is_operand and value.dtype == "int32"
            return repr(value.value) if is_plain else f"T.{value.dtype}({value.value})"
        if name == "Var" and value.name.replace(".", "_").isidentifier():
            text = f'T.dynamic("{value.name}", "{value.dtype}")'
            return self._once(value, lambda _: text, ("symbol", value.__chandle__()))
        if name in _OPERATORS:
            return f"({operand(value.a)} {_OPERATORS[name]} {operand(value.b)})"
        if name == "Buffer" and value.scope() == "global" and str(value.elem_offset) == "0":
            shape, strides = operands(value.shape), operands(value.strides)
            return f'T.StridedTensor({shape}, {strides}, "{value.dtype}")'
        return None


def _is_mistaken_for(kernel_file: str, module: str) -> bool:
    """Returns whether a worker would wrongly take this module's name for the kernel's file."""
    file = getattr(sys.modules[module], "__file__", None)
    folder, name = os.path.split(kernel_file)
    is_namesake = file and name == f"{module}.py" and not os.path.exists(f"{folder}/__init__.py")
    if module not in _MAIN_MODULES and not is_namesake:
        return False
    return not file or os.path.realpath(file) != os.path.realpath(kernel_file)


def _refuse(what: str) -> NoReturn:
    raise Undescribable(
        f"{what} cannot be sent to the compiler; pass numbers, strings, dtypes, tensors, enums, "
        "dataclasses, importable functions, or containers and objects of those"
    )
