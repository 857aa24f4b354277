"""`sweep.py ALPHA`: autotunes the reference gemm over 32 configurations."""

import itertools
import sys

import tilelang
from reference import gemm

CONFIGS = [
    {"bm": bm, "bn": bn, "bk": bk}
    for bm, bn, bk in itertools.product((64, 128, 192, 256), (16, 32, 64, 128), (32, 64))
]

best = tilelang.autotune(configs=CONFIGS)(gemm)(alpha=float(sys.argv[1]))
print("best", best.config, best.latency)
