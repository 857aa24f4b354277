"""The daemon's work on a kernel's text gives the same answers when that text is large."""

import json

import pytest

from harness import IMPORTS, scale_kernel
from tld._daemon.diagnostics import device_findings
from tld._daemon.stages import users_code
from tld._protocol.jobs import CompilerMessage, DeviceBinary, Lowered, Unit
from tld._protocol.model import Launch
from tld._protocol.requests import Explain, Selection


@pytest.mark.parametrize("statements", [1, 30_000])
async def test_the_users_lines_are_told_from_generated_ones(statements):
    strings = ["#define N 4\n  twist(N);", "never (emitted)", "a message (printed)"]
    tir = json.dumps([{"data": text} for text in strings]).encode()
    source = '#define N 4\nx = twist(N);\nprintf("a message (printed)");\n'
    lowered = Lowered(device_source=source + "y[0] = x;\n" * statements)
    found = await users_code.find(Unit("main", tir, "", "", "sm_90a"), lowered)
    assert found.split("\n") == ["#define N 4", "twist(N);"]


def test_only_warnings_above_a_kernels_first_declaration_are_the_users():
    lines = ["int prelude;", "void main_kernel();", "int generated;"]
    launch = Launch("main_kernel", ["1"], ["1"], 0, site=1)
    lowered = Lowered(device_source="\n".join(lines), device_sites=[1, 1, 1], launches=[launch])
    warnings = [CompilerMessage("warning", "unused", line) for line in (1, 2, 3)]
    found = device_findings.findings(lowered, DeviceBinary("nvcc", b"code", warnings), [])
    assert [finding.quote for finding in found] == ["int prelude;"]


@pytest.mark.parametrize(("changed", "is_cut"), [("k == 900", False), ("k >= 900", True)])
async def test_explain_starts_at_the_first_change_of_a_long_kernel(rig, changed, is_cut):
    store = "y[block * 128 + i] = "
    text = IMPORTS + scale_kernel(factor="k + (False) * 0.5")
    rig.write("k.py", text.replace(store, f"for k in range(2000): {store}"))
    await rig.build()
    rig.edit("k.py", "False", changed)
    said = (await rig.ask(Explain(Selection(rig.context, ["k.py"])))).text
    assert "@@ -901" in said
    assert said.endswith("... and more lines") == is_cut
