"""Lists likely values for a parameter, judging by its name and its annotation."""

import dataclasses
import enum
import inspect
import itertools
import re
import typing
from collections.abc import Callable
from typing import Any

# Takes the names of dtypes and a parameter's annotation, and returns values of the right type.
MakeDtypes = Callable[[list[str], Any], list[Any]]

_MOST_TUPLES = 16
_USUAL_EXTENTS = (1024, 256)  # for each variant
# The first pattern that matches a name gives its value for each variant.
_NUMBERS = [
    (r"thread", (128, 128)),
    (r"stage|depth|split|unroll|repeat|iter", (2, 1)),
    (r"(block|tile|blk|chunk|^b)_?k$", (32, 64)),
    (r"block|tile|blk|chunk|^b[mn]$", (64, 128)),
    (r"head_?(dim|size)|^d_?(head|[kvq]k?|h)?$|^dim(_\w+)?$", (128, 64)),
    (r"group_?size|align", (128, 32)),
    (r"top_?k|head|^hq?$|mult|layer|warp|vec", (4, 8)),
    (r"batch|^b[sz]?$|group", (2, 1)),
    (r"stride|dilation|pad|^k[hw]$", (1, 1)),
    (r"expert|sms?$|cores", (64, 128)),
    (r"hidden", (4096, 1024)),
    (r"seq|len|token", (1024, 512)),
    (r"", _USUAL_EXTENTS),
]
_OTHER_NUMBERS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)
_FLAG = re.compile(r"^(is|has|use|with|enable|do|need|trans|save|round)(_|$|pose)|causal|exists$")
_FRACTION = re.compile(r"eps|scale$|alpha|beta|^lr$|clamp|scalar|_value$|theta")


class Candidates:
    """Lists values for one variant. The variants differ in their first choices."""

    def __init__(self, variant: int, make_dtypes: MakeDtypes) -> None:
        self.usual_extent = _USUAL_EXTENTS[variant]  # for a name that suggests nothing
        self._variant = variant
        self._make_dtypes = make_dtypes

    def for_parameter(self, name: str, annotation: Any) -> list[Any]:
        """Returns the values to try, the likeliest first."""
        name = name.lower()
        origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Literal:
            return list(parts)
        if origin in (tuple, list):
            return self._tuples(name, parts)
        if parts:  # a union
            present = [part for part in parts if part is not type(None)]
            choices = self.for_parameter(name, present[0])
            return [*choices, None] if len(present) < len(parts) else choices
        if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
            return list(annotation)
        is_untyped = annotation in (inspect.Parameter.empty, Any)
        if annotation is bool or (is_untyped and _FLAG.search(name)):
            return [False, True]
        if "dtype" in name or "dtype" in str(annotation).lower() or name.endswith("_type"):
            return self._make_dtypes(self._dtype_names(name), annotation)
        if annotation is float or (is_untyped and _FRACTION.search(name)):
            return [1e-6 if "eps" in name else 1.0, 0.5]
        if annotation is str:
            return [""]
        by_variant = next(values for pattern, values in _NUMBERS if re.search(pattern, name))
        number = by_variant[self._variant]
        return [number, *(other for other in _OTHER_NUMBERS if other != number)]

    def for_fields(self, record: Any) -> dict[str, list[Any]]:
        """Returns the values to try for each field of a record, starting with its default."""
        hints, choices = type_hints(record), {}
        for name, field in inspect.signature(record).parameters.items():
            if repr(field.default) != "<factory>":
                default = [] if field.default is field.empty else [field.default]
                choices[name] = default + self.for_parameter(
                    name, hints.get(name, field.annotation)
                )
        return choices

    def _tuples(self, name: str, item_types: tuple[Any, ...]) -> list[Any]:
        items = self.for_parameter(name, item_types[0] if item_types else int)
        if type(items[0]) is int:
            items = [items[0], 128, 32, 1]
        has_fixed_length = len(item_types) > 1 and item_types[1] is not ...
        combinations = itertools.product(items, repeat=len(item_types) if has_fixed_length else 2)
        return list(itertools.islice(combinations, _MOST_TUPLES))

    def _dtype_names(self, name: str) -> list[str]:
        half = ("float16", "bfloat16")[self._variant]
        names = [half, "float32", "bfloat16", "float8_e4m3fn", "int32"]
        if "acc" in name:
            names.insert(0, "float32")
        elif re.search(r"ind(ex|ices)|idx|pos", name):
            names.insert(0, "int32")
        return list(dict.fromkeys(names))


def is_record(annotation: Any) -> bool:
    """Returns whether a type is a dataclass or a named tuple."""
    return dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields")


def type_hints(owner: Any) -> dict[str, Any]:
    """Returns the evaluated annotations of a function or class, or none if any of them fails."""
    try:
        return typing.get_type_hints(owner)
    except Exception:
        return {}
