"""The soak's requests for a GPU kernel whose cut is spoiled on purpose. They need no GPU.

A spoiled cut adds a device variable with a telling name, so whole nvcc rejects its libraries, and
a client can see which code it has.
"""

import contextlib
import os
import pickle
import shutil
import warnings
from pathlib import Path

import tld
from tld_compiler.native.cutting import header_cache

_MARK = "spoiled_by_the_soak"
_KERNEL = """import tilelang
import tilelang.language as T

@tilelang.jit
def fill():
    @T.prim_func
    def main(x: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            x[T.get_thread_binding()] = {value}
    return main
"""


def edit(value: int, homes: list[str]) -> None:
    """Spoil every cut, let retired ones be used again, and write a kernel that is new."""
    for headers in (Path(home, "headers") for home in homes):
        for cut in headers.glob("indexes/*/cuts/*"):
            if (text := header_cache._read(cut)) and _MARK not in text:
                header_cache._write(cut, f"{text}__attribute__((device)) int {_MARK} = 1;\n")
        shutil.rmtree(headers / "retired", ignore_errors=True)
    Path("cut.tmp").write_text(_KERNEL.format(value=value))
    os.replace("cut.tmp", "cut.py")


def request() -> tuple[bool, bool]:
    """Return whether all went right, and whether the program held a bad library meanwhile.

    No pickle may hold bad code. After that verification, the next call must have good code, and
    must warn if and only if the code was bad.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        kernel = tld.load("cut.py").compile()
        was_bad = _MARK.encode() in kernel._library.code
        pickled = pickle.dumps(kernel)
        with contextlib.suppress(TypeError):
            kernel()  # with no tensors, it gets as far as choosing its library
    was_warned = any("has run a fast build" in str(warning.message) for warning in caught)
    is_good = _MARK.encode() not in pickled + kernel._library.code
    return is_good and was_warned == was_bad, was_bad
