"""Imports tvm-ffi without ml_dtypes, whose import would be most of a first fetch.

tvm-ffi wants it only to fill two tables of NumPy dtypes. Here those fill themselves when they are
first asked about such a dtype, so other users of tvm-ffi in the process lose nothing.
"""

import sys
from collections.abc import Callable
from typing import Any


class _Table(dict[Any, Any]):
    def __init__(self, known: dict[Any, Any], entry_for: Callable[[str], Any]) -> None:
        super().__init__(known)
        self._entry_for = entry_for

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or self.get(key) is not None

    def __missing__(self, key: Any) -> Any:
        if getattr(getattr(key, "type", None), "__module__", None) != "ml_dtypes":
            raise KeyError(key)
        return self.setdefault(key, self._entry_for(key.name))

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except (KeyError, ValueError):
            return default


def import_tvm_ffi() -> Any:
    # torch first, so that tvm-ffi learns to use its allocator and its current stream.
    import torch  # noqa: F401

    if "tvm_ffi" in sys.modules or "ml_dtypes" in sys.modules:
        import tvm_ffi

        return tvm_ffi
    sys.modules["ml_dtypes"] = None  # type: ignore[assignment]
    try:
        import tvm_ffi
    finally:
        del sys.modules["ml_dtypes"]

    def layout(name: str) -> dict[str, int]:
        dtype = tvm_ffi.dtype(name)
        return {"code": dtype.type_code, "bits": dtype.bits, "lanes": dtype.lanes}

    for owner, table, entry_for in (
        (tvm_ffi.core, "NUMPY_DTYPE_TO_DL_DATA_TYPE", layout),
        (tvm_ffi.dtype, "_NUMPY_DTYPE_TO_STR", str),
    ):
        if hasattr(owner, table):
            setattr(owner, table, _Table(getattr(owner, table), entry_for))
    return tvm_ffi
