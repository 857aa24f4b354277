"""An editor checks a kernel that nothing calls, and never blames the user for a guess."""

import importlib.util
from pathlib import Path

import pytest
from lsprotocol import types

from harness import IMPORTS, scale_kernel
from lsp_harness import Editor

EAGER = """
@tilelang.jit
def relu(x, block):
    rows, cols = T.const("rows, cols")
    x: T.Tensor[(rows, cols), T.float32]
    with T.Kernel(rows, T.ceildiv(cols, block), threads=128) as (r, c):
        for i in T.Parallel(block):
            x[r, c * block + i] = T.max(x[r, c * block + i], 0)
"""
PICKY = """
import dataclasses
@dataclasses.dataclass(frozen=True)
class Tiling:
    wide: bool = False
""" + scale_kernel("picky", parameters="n, mode: str, tiling: Tiling").replace(
    "Tiling):",
    "Tiling):\n    assert n == 384\n    assert mode in ('sum', 'max')\n    assert tiling.wide",
)


@pytest.fixture
async def editor(workspace):
    editor = await Editor(workspace).start()
    yield editor
    await editor.stop()


async def test_names_annotations_and_asserts_lead_to_arguments(editor):
    buffer = editor.open("k.py", IMPORTS + EAGER + PICKY)
    assert await buffer.diagnostics() == []
    relu, picky = await buffer.hover("def $0relu"), await buffer.hover("def $0picky")
    assert all(each in relu for each in ("guess", "rows=1024", "block=64"))
    assert all(each in picky for each in ("guess", "n=384", "mode='sum'", "wide=True"))
    statuses = [each["status"] for each in editor.workspace.json("check", "k.py")["kernels"]]
    assert statuses == ["unspecialized"] * 2


async def test_a_failure_under_a_guess_is_a_note_that_gives_the_directive(editor):
    kernel = scale_kernel(parameters="n").replace("(n):", "(n):\n    assert n % 7 + n % 5 > 99")
    (note,) = await editor.open("k.py", IMPORTS + kernel).diagnostics()
    assert note.code == "unspecialized"
    assert note.severity >= types.DiagnosticSeverity.Information
    assert "# tld: n=..." in note.message


async def test_a_sample_of_a_production_library_gets_no_false_error(editor):
    package = Path(importlib.util.find_spec("tile_kernels").origin).parent
    text = (package / "mhc" / "expand_cuda.py").read_text()
    buffer = editor.open("expand.py", text)
    severities = {each.severity for each in await buffer.diagnostics()}
    assert types.DiagnosticSeverity.Error not in severities
    assert "guess" in await buffer.hover("def $0expand_to_mhc_fwd_cuda")
