"""Lowers the reference kernels in forks of a warm process, with tld's checks and without.

Then it gives each a dry run.
"""

import gc
import json
import os
import runpy
import struct
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from tld._protocol.dry_runs import DryRun
from tld._protocol.jobs import Unit
from tld_compiler.checking.dry_run import runner
from tld_compiler.frontends import tilelang

Done = Callable[[object], NoReturn]


def seconds_until_done(work: Callable[[Done], object]) -> float:
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        started = time.perf_counter()

        def done(result: object) -> NoReturn:
            os.write(writing, struct.pack("d", time.perf_counter() - started))
            os._exit(0)

        work(done)
    os.close(writing)
    os.waitpid(child, 0)
    with open(reading, "rb") as pipe:
        return float(struct.unpack("d", pipe.read())[0])


def main(folder: str, repeats: int) -> None:
    frontend = tilelang.load(folder)
    frontend.warm_up()
    gc.disable()  # as in a worker
    from tld_compiler.frontends.tilelang.ir import units
    from tld_compiler.frontends.tilelang.private import pipeline

    def bare(unit: Unit, done: Done) -> None:
        func, configs = units.function_of(unit), units.configs_of(unit)
        done(pipeline.lower(func, unit.target, unit.out_idx, configs, []))

    kernels, times, made = runpy.run_path(f"{folder}/reference.py"), {}, {}
    for name in ("scale_add", "gemm", "attention"):
        unit, _ = units.unit_of(kernels[name].get_tir(alpha=0.5), "sm_90a", [-1], {}, [])
        ways = (partial(frontend.lower, unit), partial(bare, unit))
        pairs = [[seconds_until_done(way) for way in ways] for _ in range(repeats)]
        times[name], made[name] = list(zip(*pairs, strict=True)), unit
    for name, unit in made.items():  # last, since it lowers in this process
        frontend.lower(unit, (results := []).append)
        dry_run = partial(runner.run, DryRun(results[-1], {}))
        times[name].append([seconds_until_done(dry_run) for _ in range(repeats)])
    print(json.dumps(times))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
