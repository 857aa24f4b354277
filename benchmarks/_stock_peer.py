"""TileLang in one warm process, as the peer of tld's edit loop.

For each kernel's name that it reads, it compiles that kernel of `reference.py` as the file is now,
and answers with the seconds that the call took.
"""

import linecache
import logging
import os
import runpy
import sys
import time


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    logging.disable(logging.WARNING)
    for name in sys.stdin:
        linecache.clearcache()
        kernel = runpy.run_path(os.path.abspath("reference.py"))[name.strip()]
        started = time.perf_counter()
        kernel()
        print(time.perf_counter() - started, file=answers)


if __name__ == "__main__":
    main()
