"""`triton_gemm.py ALPHA...`: prints how long Triton takes to compile a like gemm for each ALPHA."""

import sys
import time

import torch
import triton
import triton.language as tl


@triton.jit
def gemm(A, B, C, N: tl.constexpr, bm: tl.constexpr, bk: tl.constexpr, alpha: tl.constexpr):
    rows = tl.program_id(1) * bm + tl.arange(0, bm)
    columns = tl.program_id(0) * bm + tl.arange(0, bm)
    total = tl.zeros((bm, bm), tl.float32)
    for step in range(0, N, bk):
        inner = step + tl.arange(0, bk)
        a = tl.load(A + rows[:, None] * N + inner[None, :])
        b = tl.load(B + inner[:, None] * N + columns[None, :])
        total = tl.dot(a, b, total)
    tl.store(C + rows[:, None] * N + columns[None, :], (total * alpha).to(tl.float16))


matrices = torch.empty(3, 4096, 4096, device="cuda", dtype=torch.float16).unbind()
for alpha in map(float, sys.argv[1:]):
    started = time.perf_counter()
    gemm.warmup(*matrices, 4096, 128, 64, alpha, grid=(32, 32), num_warps=4, num_stages=3)
    print(time.perf_counter() - started)
