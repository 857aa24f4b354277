"""`time_kernels.py OUTPUT REPEATS`: times stock's builds and tld's by turns, in one process."""

import json
import sys
import time
from pathlib import Path

import torch
import workloads
from tilelang.profiler import do_bench

import tld

CALLS = 5000


def replayer(operation):
    """A graph leaves Python out of the time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        operation()
    return graph.replay


def kernel_seconds(replay):
    return do_bench(replay, warmup=3, rep=15, return_mode="median") / 1e3


def call_seconds(kernel, x):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        kernel(x, x)
    return (time.perf_counter() - started) / CALLS


def by_turns(measure, ours, theirs, repeats):
    """In the order A B B A, so that a drift favours neither."""
    rounds = [[measure(each) for each in (ours, theirs, theirs, ours)] for _ in range(repeats + 1)]
    return [[(r[0] + r[3]) / 2 for r in rounds[1:]], [(r[1] + r[2]) / 2 for r in rounds[1:]]]


def main(output, repeats):
    given, x = workloads.make_inputs(), torch.randn(4096, device="cuda")
    stock = workloads.operations(given)
    workloads.digests(stock)  # which compiles them
    reference = sys.modules["reference"]
    small = (tld.load(f"{reference.__file__}:scale_add").compile(), reference.scale_add())
    calls = by_turns(lambda kernel: call_seconds(kernel, x), *small, repeats)
    tld.install()
    served = workloads.operations(given)
    workloads.digests(served)
    times = {
        name: by_turns(kernel_seconds, replayer(served[name]), replayer(stock[name]), repeats)
        for name in stock
    }
    Path(output).write_text(json.dumps({"calls": calls, "kernels": times}))


main(sys.argv[1], int(sys.argv[2]))
