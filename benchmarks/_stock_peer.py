"""TileLang in one warm process, as the peer of tld's edit loop.

Each line that it reads has a file and a call that compiles a kernel of it. It makes the call in the
file as it is now, and answers with the seconds that the call took, and those of its lowering.
"""

import linecache
import logging
import os
import runpy
import sys
import time

import tvm_ffi


def main() -> None:
    import tilelang  # noqa: F401  (it registers the callback)

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    logging.disable(logging.WARNING)
    compile_cuda = tvm_ffi.get_global_func("tilelang_callback_cuda_compile")
    lowered_at = 0.0

    def note_and_compile(*arguments: object) -> object:
        nonlocal lowered_at
        lowered_at = time.perf_counter()
        return compile_cuda(*arguments)

    tvm_ffi.register_global_func("tilelang_callback_cuda_compile", note_and_compile, override=True)
    for line in sys.stdin:
        path, call = line.strip().split("\t")
        linecache.clearcache()
        names = runpy.run_path(path)
        started = time.perf_counter()
        eval(call, names)
        print(time.perf_counter() - started, lowered_at - started, file=answers)


if __name__ == "__main__":
    main()
