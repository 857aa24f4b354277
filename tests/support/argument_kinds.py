"""Makes random values of each kind that docs/python.md lists, and says what a kernel sees."""

import collections
import dataclasses
import enum
import functools
import math
import struct
import types
import typing
import zlib

import numpy
import torch


@dataclasses.dataclass
class Plain:
    a: object
    b: object = 2


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Frozen:
    a: object


@dataclasses.dataclass
class Wrapping:
    a: object

    def __post_init__(self):
        self.a = [self.a]


@dataclasses.dataclass
class Later:
    a: object = dataclasses.field(init=False, default=1.0)

    @functools.cached_property
    def cached(self):
        return 5


@dataclasses.dataclass
class OwnConstructor:
    a: object

    def __init__(self, a):
        self.a = (a,)


@dataclasses.dataclass
class OwnSetter:
    a: object

    def __setattr__(self, name, value):
        super().__setattr__(name, [value])


class Boxing:
    def __get__(self, owner, _):
        return None if owner is None else vars(owner)["a"]

    def __set__(self, owner, value):
        vars(owner)["a"] = [value]


@dataclasses.dataclass
class WithDescriptor:
    a: object = Boxing()


@dataclasses.dataclass
class WithInitVar:
    a: dataclasses.InitVar[object]


class Derived(Plain):
    def __init__(self, a):
        super().__init__([a])


class Pair(typing.NamedTuple):
    a: object
    b: object = 0


class Swapped(Pair):
    def __new__(cls, a, b=0):
        return super().__new__(cls, b, a)


class Object:
    def __init__(self, a):
        self.a = [a]


class Slotted:
    __slots__ = ("__a", "unset")

    def __init__(self, a):
        self.__a = a


class Row(list):
    pass


class Mode(enum.Enum):
    FAST, EXACT = 1, "exact"


class Renamed(enum.Enum):
    A, B = 1, 2

    @property
    def value(self):
        return 3 - self._value_


class Bits(enum.IntFlag):
    LOW, HIGH = 1, 2


AUTO = Object("a constant that equals only itself")


def function():
    pass


def having(value, **attributes):
    vars(value).update(attributes)
    return value


HASHABLE = [
    *(None, True, 0, 1, -7, 2**70, range(1, 9, 2), 1j, complex(-0.0, math.inf)),
    *(1.0, -0.0, 1e-320, 0.1, math.inf, -math.inf, "", "1", "é'\"\\\n\x7f\x1b\udc80", "${root}/x"),
    *(b"\xff", (), frozenset({1, "a"}), Mode.FAST, Mode.EXACT, Renamed.A, Bits(3), Bits(0)),
    *(function, Plain, math.sqrt, float, AUTO, torch.bfloat16, torch.Size([2, 3])),
    *map(torch.device, ("cpu", "cuda", "cuda:3")),
    *(numpy.float32(0.1), numpy.int8(-3), numpy.bool_(True), numpy.dtype("float16")),
]
WRAPPERS = [
    *(Plain, Wrapping, OwnConstructor, OwnSetter, WithDescriptor, WithInitVar, Derived),
    *(Pair, Swapped, Object, Slotted),
    lambda a: Frozen(a=a),
    lambda a: having(Later(), a=a, cached=6),
    lambda a: having(Plain(1), extra=a),
    lambda a: having(Swapped(1), extra=a),
    lambda a: having(Row([a]), extra=1),
    lambda a: types.SimpleNamespace(a=a),
    lambda a: collections.OrderedDict(z=a, a=1),
    lambda a: collections.defaultdict(float, a=a),
    lambda a: collections.Counter(a=a),
    lambda a: {"z": a, "a": 1},
    lambda a: (a,),
    lambda a: [a, a],
]


def tensors():
    made = torch.zeros(4, 1, 3)
    return [made, made.permute(2, 1, 0), made[:1].half(), made[0].T, torch.nn.Parameter(made)]


def tilelang_values():
    import tilelang.language as T

    m, other = T.dynamic("m"), T.dynamic("m")
    symbols = [m, other, T.dynamic("n", "int64"), m * 2 + other, (m - 1) // 4, T.int32(4)]
    return [*symbols, T.int64(5), T.float16, T.Tensor((m, 4), T.int8), T.copy]


def random_value(random, leaves, depth=3):
    """What it makes is added to `leaves`, so that some objects occur twice."""
    if depth == 0 or random.random() < 0.2:
        return random.choice([math.nan, -math.nan, *HASHABLE] if random.random() < 0.6 else leaves)
    parts = [random_value(random, leaves, depth - 1) for _ in range(random.choice([1, 1, 2]))]
    if random.random() < 0.1:
        return dict.fromkeys(random.sample(HASHABLE[:30], 3), parts[0])
    made = random.choice(WRAPPERS)(parts[0] if len(parts) == 1 else parts)
    if depth == 1:
        leaves.append(made)
    return made


def observed(value, met=None):
    """Return the value's types, contents and repeated objects as plain data."""
    met = [] if met is None else met
    kind, see = type(value), functools.partial(observed, met=met)
    if kind.__module__.startswith("tvm."):
        if kind.__name__ == "Var":
            met += [] if any(map(value.same_as, met)) else [value]
            return value.name, value.dtype, [*map(value.same_as, met)].index(True)
        fields = ("a", "b", "value") if kind.__name__ != "Buffer" else ("shape", "strides")
        parts = list(value) if kind.__name__ == "Array" else [getattr(value, f, 0) for f in fields]
        return kind.__name__, str(getattr(value, "dtype", "")), see(tuple(parts))
    if isinstance(value, float | complex):
        return kind.__name__, struct.pack("dd", value.real, value.imag)
    if kind is int:
        return hex(value)
    if isinstance(value, enum.Enum) or value is AUTO:
        return kind.__name__, getattr(value, "_value_", "AUTO")
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return value.__module__, value.__qualname__
    if kind.__name__ == "Macro":
        return "macro", value.name
    if kind is frozenset:
        return "frozenset", sorted(map(repr, value))
    if kind is torch.Size or kind.__module__.partition(".")[0] in ("numpy", "tvm_ffi"):
        return kind.__name__, repr(value)
    if value is None or kind in (bool, str, bytes, range, torch.dtype, torch.device):
        return repr(value)
    if not isinstance(value, tuple) or hasattr(value, "__dict__"):
        if (places := [at for at, other in enumerate(met) if other is value]) != []:
            return "again", places
        met.append(value)
    if isinstance(value, torch.Tensor):
        facts = value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        return kind.__name__, repr(facts), value.is_cuda, str(value[0].device)
    items = list(value.items()) if isinstance(value, dict) else []
    items += value if isinstance(value, list | tuple) else []
    names = [*getattr(value, "__dict__", ()), "a", "_Slotted__a", "unset", "default_factory"]
    attributes = [(name, getattr(value, name)) for name in names if hasattr(value, name)]
    return kind.__name__, [*map(see, items)], [(name, see(part)) for name, part in attributes]


def checksum(value):
    """Return a number, exact in a float32, that tells what a kernel has seen."""
    return float(zlib.crc32(repr(observed(value)).encode()) % (1 << 23))
