"""Each package keeps to the imports that its process can afford."""

import ast

import pytest

from harness import REPOSITORY

COMPILERS = ("tvm", "tilelang")
FORBIDDEN = {
    "tld": (*COMPILERS, "pygls", "lsprotocol"),
    "tld/_daemon": (
        "torch",
        "tvm_ffi",
        "numpy",
        "tld_compiler",
        "pickle",
        "cloudpickle",
        "marshal",
    ),
    "tld/_protocol": ("torch", "tvm_ffi", "click", "rich", "filelock", "platformdirs"),
    "compiler/tld_compiler": ("tld._daemon", "tld._cli", "pygls", "click", "rich", "watchdog"),
    "lsp/tld_lsp": (*COMPILERS, "torch", "tvm_ffi", "tld_compiler", "tld._daemon"),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_no_package_imports_what_it_must_not(folder):
    files = list((REPOSITORY / folder).rglob("*.py"))
    prefixes = tuple(f"{name}." for name in FORBIDDEN[folder])
    assert files
    assert [
        (f.name, name) for f in files for name in imports_of(f) if f"{name}.".startswith(prefixes)
    ] == []


def test_a_daemon_that_has_built_kernels_has_loaded_no_compiler(workspace):
    workspace.tld("check", REPOSITORY / "examples" / "scale_add.py")
    with open(f"/proc/{workspace.json('status')['pid']}/maps") as maps:
        assert [line for line in maps if "libtvm" in line or "libtorch" in line] == []
