"""Notices when user code changes one of a compiler's registries, which a fresh worker would lack.

Native registries cannot be listed, so the ways into them are watched. Those in Python are the
lists, dictionaries and sets in the modules that lowering uses.
"""

import ctypes
import functools
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import tvm  # whichever the frontend has loaded
import tvm_ffi

from tld._protocol import fingerprints

_REGISTRARS = {
    "tvm.ir._ffi_api": ("RegisterOpAttr", "RegisterOpLowerIntrinsic", "OpSetAttr", "OpResetAttr"),
    "tvm.target._ffi_api": ("TargetTagAddTag",),
}
_LOWERING_RULES = [
    f"{target}.{rule}"
    for target in ("default", "cuda", "c", "cuda.fastmath")
    for rule in ("FLowerIntrinsic", "FLegalize")
]
# Other libraries share tvm-ffi's table of functions. Lowering looks only for names like these.
_COMPILER_FUNCTION = re.compile(r"(?:tl|tilelang|tvm|tirx|s_tir|target|ir|arith|dtype)[._]")
_COMPILERS = ("tilelang", "tvm", "tvm_ffi")
_SAFE_CALL_OFFSET = 24  # in tvm-ffi's C ABI, a function's cell follows the object's header


class Registries:
    """Compares a compiler's registries with how they were when this object was made."""

    def __init__(self, packages: tuple[str, ...]) -> None:
        """Takes the baseline, in the modules whose names start with one of `packages`."""
        self._registered = ""
        self._tables = {name: (table, _items(table)) for name, table in _tables_in(packages)}
        for module, names in _REGISTRARS.items():
            for name in names:
                if hasattr(sys.modules[module], name):
                    self._watch(sys.modules[module], name, lambda *_: True)
        self._watch(tvm_ffi.core, "_register_global_func", _COMPILER_FUNCTION.match)

    def change(self) -> str | None:
        """Says what has changed since the baseline, or returns None."""
        for name, (table, before) in self._tables.items():
            now = _items(table)
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
                return f"{name} is changed"
        return self._registered or None

    def digest(self) -> str:
        """Returns a digest that two processes share unless one has changed a registry."""
        tables = {
            name: sorted(re.sub(r"0x\w+", "", repr(item)) for item in items)
            for name, (_, items) in sorted(self._tables.items())
        }
        return fingerprints.key_of(tables, sorted(_rules_in_python()))

    def _watch(self, module: Any, name: str, matters: Any) -> None:
        """Wraps a registering function, to note each call for whose subject `matters` is true."""
        register = getattr(module, name)

        @functools.wraps(register)
        def noting(subject: Any, *args: Any, **kwargs: Any) -> Any:
            shown = str(getattr(subject, "name", subject))
            if matters(shown) and not _is_compilers_import():
                self._registered = self._registered or f"something is registered for {shown}"
            return register(subject, *args, **kwargs)

        setattr(module, name, noting)


def _tables_in(packages: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yields the lists, dictionaries and sets of modules and their classes, except caches."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(packages) and ".language" not in module_name:
            owners: dict[str, Any] = {module_name: module}
            for name, value in vars(module).items():
                if isinstance(value, type) and value.__module__ == module_name:
                    owners[f"{module_name}.{name}"] = value
            for prefix, owner in owners.items():
                for name, value in vars(owner).items():
                    is_memo = "cache" in name.lower() or name.startswith("_LOADED_")
                    is_internal = name.endswith("_") or is_memo
                    if type(value) in (list, dict, set) and not is_internal:
                        yield f"{prefix}.{name}", value


def _items(table: Any) -> list[Any]:
    return [*table, *table.values()] if isinstance(table, dict) else list(table)


def _rules_in_python() -> Iterator[str]:
    """Yields each lowering rule of an operator that is implemented by a Python function."""

    def entry_point(function: Any) -> int:
        return ctypes.c_size_t.from_address(function.__chandle__() + _SAFE_CALL_OFFSET).value

    python_entry_point = entry_point(sample := tvm_ffi.convert(lambda: None))
    for name in tvm.ir.Op.list_op_names():
        operator = tvm.ir.Op.get(name)
        for rule in filter(operator.has_attr, _LOWERING_RULES):
            function = operator.get_attr(rule)
            if isinstance(function, type(sample)) and entry_point(function) == python_entry_point:
                yield f"{name} {rule}"


def _is_compilers_import() -> bool:
    """Says whether the caller is a compiler's module that is loading, as in any process."""
    frame: FrameType | None = sys._getframe(2)
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _COMPILERS:
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
