"""Each fix that is tried on a failed kernel is an edit of its text."""

import pytest

from tld._protocol.model import Position, Specialization
from tld._source.discovery import read_source
from tld._source.fixes import Failure, candidate_fixes
from tld._source.kernel_text import KernelText
from tld._source.text import replaced

SOURCE = """import tilelang as tl
ROWS, STAGES = 24, 6

# tld: threads=256
@tl.jit
def mm(threads, cols=64):
    half = threads // 2
    with L.Kernel(len("é"), threads=threads):
        tile = L.alloc_fragment((ROWS, cols), "float16")
        acc = L.alloc_fragment((ROWS, 40), dtype=kind)
        for k in L.Pipelined(40, num_stages=STAGES):
            L.gemm(tile, other, acc,
                   transpose_B=True,)
"""


def changes(code, lines, offered=False):
    """By the words of each candidate, the lines that it rewrites."""
    source = read_source("/k.py", SOURCE.encode())
    given = Specialization("directive", {"threads": "256"}, args_at=Position("/k.py", 4))
    text = KernelText(source, source.kernels[0], given, {"threads": "256", "cols": "64"})
    found = {}
    for kind in candidate_fixes(text, Failure(code, set(lines), set(range(8, 13)), room=0.55)):
        for words, change in kind:
            new = replaced(source.data, change.offered if offered else change.tried).decode()
            found[words] = [line.strip() for line in new.split("\n") if line not in SOURCE]
    return found


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        (
            "policy=L.GemmWarpPolicy.FullRow on the gemm",
            ["transpose_B=True, policy=L.GemmWarpPolicy.FullRow,)"],
        ),
        ("threads=128", ["half = 128 // 2", 'with L.Kernel(len("é"), threads=128):']),
        ("ROWS=32", ["ROWS, STAGES = 32, 6"]),
        ("`tile` in L.alloc_shared", ['tile = L.alloc_shared((ROWS, cols), "float16")']),
        (
            "float32 for the accumulator `acc`",
            ['acc = L.alloc_fragment((ROWS, 40), dtype="float32")'],
        ),
    ],
)
def test_a_remedy_is_an_edit_of_the_text(words, lines):
    assert changes("layout", [9, 10, 12])[words] == lines


def test_an_argument_is_changed_where_it_is_stated():
    offered = changes("layout", [9, 12], offered=True)
    assert offered["threads=128"] == ["# tld: threads=128"]
    assert offered["cols=128"] == ["def mm(threads, cols=128):"]
    assert "threads=256" not in offered


def test_stages_start_from_the_most_that_could_fit():
    tried = [words for words in changes("shared-memory-limit", [8]) if "stages" in words]
    assert tried == ["num_stages=3", "num_stages=2", "num_stages=1"]
    assert changes("semantic", [12]) == {}
