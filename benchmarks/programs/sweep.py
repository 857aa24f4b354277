"""`sweep.py KERNEL CONSTANT` autotunes the reference gemm, or the large attention backward."""

import itertools
import sys

import tilelang
from large import attention_backward
from reference import gemm


def grid(**values: tuple[int, ...]) -> list[dict[str, int]]:
    return [
        dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())
    ]


constant = float(sys.argv[2])
if sys.argv[1] == "gemm":
    configs = grid(bm=(64, 128, 192, 256), bn=(16, 32, 64, 128), bk=(32, 64))
    best = tilelang.autotune(configs=configs)(gemm)(alpha=constant)
else:
    configs = grid(bq=(32, 64), stages=(1, 2))
    best = tilelang.autotune(configs=configs)(attention_backward)(H=16, S=4096, D=128, cap=constant)
print("best", best.config, best.latency)
