"""Puts the memo of `layouts.cc` in front of TileLang's functions of a layout.

That relies on how TileLang's C++ was compiled, so it is done only for the builds listed here.
"""

import ctypes
import hashlib
from typing import NamedTuple

from tld_compiler.frontends.fast_lowering.linking import LoadedLibrary


class Method(NamedTuple):
    """Describes a C++ method of a layout whose results are remembered."""

    symbol: str
    takes_flag: bool = False
    returns_level: bool = False


# The SHA-256 of libtilelang.so in PyPI's wheels for x86-64.
TESTED_BUILDS = {
    "477c23ee51d18cc31d305bc0db3be61b0de9ecd8b05c071b21dfeed45cdc63d5",  # 0.1.12
    "b2ec44b6b9192f6dce5617c8d6d0a2613fbe8a83e38479986ec9b693dd5f0d7d",  # 0.1.13
    "8b45a9daded737bfb852af3d5357ea1983747f96e67aebef479ee213f1341ee9",  # 0.1.14
    "6b1d4267e5f46af4c21a97c5fd7dc3153423eafaad0bbc888c85a904752480ad",  # 0.1.15
    "b7fcf98f8e5f8dbee39dd55e2e452a6ce1adc87895d143d871e0d255b26e26ac",  # 0.1.16
}
METHODS = (
    Method("_ZNK3tvm2tl10LayoutNode16InverseWithLevelEb", takes_flag=True, returns_level=True),
    Method("_ZNK3tvm2tl12FragmentNode16InverseWithLevelEb", takes_flag=True, returns_level=True),
    Method("_ZNK3tvm2tl12FragmentNode15DetectInjectiveEb", takes_flag=True),
    Method("_ZNK3tvm2tl10LayoutNode11OutputShapeEv"),
    Method("_ZNK3tvm2tl12FragmentNode12ThreadExtentEv"),
)
PREFIXES = tuple(method.symbol for method in METHODS)

_HASH = "_ZN3tvm3ffi14StructuralHash4HashERKNS0_3AnyEbb"
_EQUAL = "_ZN3tvm3ffi15StructuralEqual5EqualERKNS0_3AnyES4_bb"


def is_tested(path: str) -> bool:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() in TESTED_BUILDS


class LayoutMemo:
    """Redirects the methods of layouts to the memo, which passes calls on until switched on."""

    def __init__(self, native: ctypes.CDLL, tilelang: LoadedLibrary) -> None:
        self._native = native
        self._comparisons = tilelang.functions[_HASH], tilelang.functions[_EQUAL]
        native.stand_in_for_method.restype = ctypes.c_size_t
        for number, (symbol, takes_flag, returns_level) in enumerate(METHODS):
            real = tilelang.functions[symbol]
            stand_in = native.stand_in_for_method(number, real, takes_flag, returns_level)
            tilelang.redirect(symbol, stand_in)

    def switch_on(self) -> None:
        """Has the memo remember results, until the process ends."""
        self._native.remember_layouts(*self._comparisons)
