"""Nothing that a kernel file does harms the daemon, or another kernel."""

import pytest

from harness import EXAMPLES, IMPORTS, fresh_number, line_of, scale_kernel

FAULTS = {
    "loops for ever": ("while True: pass", "timeout"),
    "segfaults": ("__import__('ctypes').string_at(0)", "crash"),
    "exits": ("__import__('os')._exit(0)", "crash"),
    "calls sys.exit": ("__import__('sys').exit(3)", "elaboration"),
    "eats memory": ("bytearray(1 << 37)", "out-of-memory"),
    "reads stdin": ("input()", "elaboration"),
}


def doing(statement, name="bad"):
    return scale_kernel(name).replace("    @T.prim_func", f"    {statement}\n    @T.prim_func")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_only_its_own_kernel(workspace, fault):
    statement, code = FAULTS[fault]
    workspace.write("tld.toml", f"timeout = {2 if code == 'timeout' else 120}")
    path = workspace.write(
        "k.py", IMPORTS + scale_kernel("one") + doing(statement) + scale_kernel("two")
    )
    workspace.here("check", "k.py:one")
    pid = workspace.json("status")["pid"]

    report = workspace.json("check", status=1)

    assert [kernel["status"] == "failed" for kernel in report["kernels"]] == [False, True, False]
    (diagnostic,) = report["diagnostics"]
    assert diagnostic["code"] == code
    assert diagnostic["kernel"] == "bad"
    if fault != "exits":  # which leaves no stack
        assert diagnostic["line"] == line_of(path, statement)
    assert workspace.json("status")["pid"] == pid


def test_a_crash_at_import_is_placed(workspace):
    path = workspace.write(
        "k.py", IMPORTS + "import ctypes\nctypes.string_at(0)\n" + scale_kernel()
    )
    (diagnostic,) = workspace.json("check", status=1)["diagnostics"]
    assert (diagnostic["code"], diagnostic["line"]) == ("crash", line_of(path, "string_at"))


def test_a_flood_of_output_reaches_nobody(workspace):
    workspace.write("k.py", IMPORTS + doing("for _ in range(2000): print('x' * 100_000)"))
    done = workspace.here("check")
    assert (done.stdout, done.stderr) == ("1 checked\n", "")
    assert sum(path.stat().st_size for path in (workspace.home / "logs").iterdir()) < 1 << 20


def test_a_patch_to_the_language_reaches_tilelangs_own_operations(workspace):
    patch = """
from tilelang.cuda.intrinsics.macro.mma_macro_generator import T as language
language.ptx_mma = lambda *_: T.call_extern("handle", "my_own_mma")
"""
    workspace.write("k.py", IMPORTS + patch + (EXAMPLES / "gemm.py").read_text())
    assert "my_own_mma" in workspace.here("inspect", "k.py", "--target", "sm_80").stdout


def test_a_patch_to_tilelang_applies_to_its_own_file_alone(workspace):
    """Both have the same TIR, and the patched one is lowered first."""
    kernel = scale_kernel(factor=fresh_number())
    patch = "tilelang.transform.AnnotateReadOnlyParams = tilelang.transform.Simplify\n"
    workspace.write("patched.py", IMPORTS + patch + kernel)
    workspace.write("plain.py", IMPORTS + kernel)

    assert "const float* __restrict__ x" not in workspace.here("inspect", "patched.py").stdout
    assert "const float* __restrict__ x" in workspace.here("inspect", "plain.py").stdout


def test_users_text_reaches_no_shell_and_steers_no_terminal(workspace):
    folder = "a; touch pwned $(touch pwned) `touch pwned`"
    flags = f'target="c", compile_flags=["\'-DX=$(touch {workspace.root}/pwned)\'"]'
    workspace.write(
        f"{folder}/k.py", IMPORTS + scale_kernel(jit=flags) + doing("raise Exception('\\x1b[2J')")
    )

    printed = workspace.here("build", folder, status=1).stdout

    assert "1 built" in printed
    assert "\x1b" not in printed
    assert list(workspace.root.rglob("pwned")) == []
