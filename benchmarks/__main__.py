"""Run every benchmark, or those named, and print a Markdown table.

A benchmark is a module with `measure(repeats)`, which yields `harness.Row`s. One that sets
`NEEDS_GPU` is left out where there is none.
"""

import argparse
import importlib
import pkgutil
import sys
import traceback

import benchmarks
from benchmarks import harness


def main() -> int:
    names = [each.name for each in pkgutil.iter_modules(benchmarks.__path__)]
    modules = (importlib.import_module(f"benchmarks.{name}") for name in names if name[0] != "_")
    available = {m.__name__.partition(".")[2]: m for m in modules if hasattr(m, "measure")}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(available))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - available.keys():
        parser.error(f"no benchmark named {', '.join(unknown)}")

    print("| Measure | tld | Beside | Peer | Ratio: median (range) |\n" + "|---" * 5 + "|")
    failed = False
    for name in options.names or available:
        if getattr(available[name], "NEEDS_GPU", False) and not harness.has_gpu():
            print(f"{name}: left out, since it needs a GPU", file=sys.stderr)
            continue
        try:
            for row in available[name].measure(options.repeats):
                print(f"| {' | '.join(row.cells())} |", flush=True)
        except Exception:
            traceback.print_exc()
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
