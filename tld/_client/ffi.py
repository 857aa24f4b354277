"""Imports tvm-ffi without ml_dtypes, whose import would be most of a first fetch.

tvm-ffi wants it only to know the extra NumPy dtypes. Its table of their names, which TVM relies on,
here fills itself on demand. What is lost is passing such a dtype object straight to a native
function, which then raises; a program that does so imports ml_dtypes first.
"""

import sys
from typing import Any


class _DtypeNames(dict[Any, str]):
    """Extends tvm-ffi's table of dtype names to the dtypes of ml_dtypes."""

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or _is_ml_dtype(key)

    def __missing__(self, key: Any) -> str:
        if not _is_ml_dtype(key):
            raise KeyError(key)
        return str(key.name)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def import_tvm_ffi() -> Any:
    """Imports and returns `tvm_ffi`."""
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
    tvm_ffi.dtype._NUMPY_DTYPE_TO_STR = _DtypeNames(tvm_ffi.dtype._NUMPY_DTYPE_TO_STR)
    return tvm_ffi


def _is_ml_dtype(dtype: Any) -> bool:
    return getattr(getattr(dtype, "type", None), "__module__", None) == "ml_dtypes"
