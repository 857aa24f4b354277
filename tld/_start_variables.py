"""Lists the client's environment variables with which a toolchain server starts.

A worker is given the client's whole environment, but by then Python has started and the compiler
has been imported. Clients that differ in a variable which is read that early get different servers.
"""

from collections.abc import Mapping

from tld import _device_compiler

# These say where the toolchain is. What they lead to is identified by its contents.
LOCATING = (
    *_device_compiler.TOOLCHAIN_VARIABLES,
    *("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "HOME"),
    *("PYTHONNOUSERSITE", "TL_TEMPLATE_PATH", "TL_CUTLASS_PATH", "TVM_LIBRARY_PATH"),
    "TVM_IMPORT_PYTHON_PATH",
)
# These change results, and are read by native code or by NumPy, before a server can note it.
READ_UNSEEN = (
    *("PYTHONHASHSEED", "PYTHONINTMAXSTRDIGITS", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    *("ATEN_CPU_CAPABILITY", "NPY_DISABLE_CPU_FEATURES", "NPY_ENABLE_CPU_FEATURES"),
    *("NPY_PROMOTION_STATE", "OPENBLAS_CORETYPE", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS"),
)
OPTIMIZE = "PYTHONOPTIMIZE"
IGNORED = ("XDG_CACHE_HOME",)  # it only says where TVM's own tools keep files


def of_python(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a server's variables whose values may change what user code makes."""
    return {name: environ[name] for name in sorted(environ.keys() - {"PATH", *LOCATING})}


def of_compiler(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a server's variables whose values may also change a lowering."""
    return {
        name: value
        for name, value in of_python(environ).items()
        if name.startswith((OPTIMIZE, "TILELANG_", "TL_", "TVM_")) and "TVM_FFI" not in name
    }
