"""A change to one of TileLang's or TVM's registries has its effect, as it has under stock."""

from harness import IMPORTS, scale_kernel

OWN_RULE = """
import tvm
tvm.ir.register_intrin_lowering(
    "tirx.sqrt", target="cuda", level=99,
    f=lambda call: tvm.tirx.call_pure_extern("float32", "cbrtf", call.args[0]),
)
"""


def test_an_intrinsics_own_lowering_applies_to_its_file_alone(workspace):
    kernel = scale_kernel(factor="T.sqrt(x[0])")
    workspace.write("plain.py", IMPORTS + kernel)
    workspace.write("ruled.py", IMPORTS + OWN_RULE + kernel)
    assert "cbrtf" not in workspace.here("inspect", "plain.py").stdout
    assert "cbrtf" in workspace.here("inspect", "ruled.py").stdout
