"""The kinds of edit that the edit loop is measured on. No cache has seen the result of one."""

import re

from benchmarks import harness

KINDS = ("a constant", "an added statement", "num_stages", "a tile size")
_ADDED = {
    "scale_add": (
        "B[bx * block + i]\n",
        "                Out[bx * block + i] *= A[bx * block + i]\n",
    ),
    "gemm": ("acc[i, j] * alpha\n", "                acc[i, j] += acc[i, j] * acc[i, j]\n"),
    "attention": ("/= total[i]\n", "                o[i, j] += o[i, j] * o[i, j]\n"),
}
_TILES = {
    "scale_add": ("block=256", ("block=512", "block=128", "block=1024")),
    "gemm": ("bm=128, bn=128", ("bm=128, bn=64", "bm=64, bn=128", "bm=64, bn=64")),
    "attention": ("bq=128, bk=128", ("bq=128, bk=64", "bq=128, bk=32", "bq=128, bk=16")),
}


def applies(kind: str, kernel: str) -> bool:
    return (kind, kernel) != ("num_stages", "scale_add")


def edited(kind: str, kernel: str, round_number: int) -> str:
    """The reference file, with that edit and a new constant in that kernel."""
    before, start, text = harness.REFERENCE.read_text().partition(f"def {kernel}(")
    text = re.sub(r"alpha=[\d.]+", f"alpha={harness.new_constant()}", text, count=1)
    if kind == "an added statement":
        after, line = _ADDED[kernel]
        text = text.replace(after, after + line * (1 + round_number % 3), 1)
    elif kind == "num_stages":
        text = re.sub(r"num_stages=\d", f"num_stages={(4, 1, 5)[round_number % 3]}", text, count=1)
    elif kind == "a tile size":
        old, choices = _TILES[kernel]
        text = text.replace(old, choices[round_number % 3], 1)
    return before + start + text
