"""Each package keeps to the imports that its process can afford."""

import ast
import graphlib
import re
from collections import Counter

import pytest

from harness import REPOSITORY

COMPILERS = ("tvm", "tilelang")
FORBIDDEN = {
    "tld": ("tvm", "pygls", "lsprotocol"),
    "tld/_cli": COMPILERS,
    "tld/_client": COMPILERS,
    "tld/_daemon": (
        *COMPILERS,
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
# Each imports only those before it.
DAEMON_LAYERS = [
    *("base", "caching", "execution", "diagnostics", "stages", "arguments", "build", "delivery"),
    *("incremental", "rpc", "app", "handlers", "scratch", "lifecycle", "__main__"),
]
SOURCES = [path for top in ("tld", "compiler", "lsp") for path in (REPOSITORY / top).rglob("*.py")]


def module_of(path):
    parts = path.relative_to(REPOSITORY).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("compiler", "lsp", "__init__"))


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


def test_each_layer_of_the_daemon_imports_only_lower_ones():
    def layer(module):
        return DAEMON_LAYERS.index(module.split(".")[2])

    upward = [
        (module_of(path), name)
        for path in SOURCES
        if module_of(path).startswith("tld._daemon.")
        for name in imports_of(path)
        if name.startswith("tld._daemon.") and layer(name) > layer(module_of(path))
    ]
    assert upward == []


def test_no_modules_import_each_other():
    """A package's own `__init__` is left out, since it may load its modules on demand."""
    modules = {module_of(path): path for path in SOURCES if path.name != "__init__.py"}
    graph = {
        module: modules.keys()
        & {n for name in imports_of(path) for n in (name, name.rpartition(".")[0])}
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_folders_are_small():
    sizes = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert [folder for folder, size in sizes.items() if size > 16] == []


def test_the_daemon_knows_no_device_compiler():
    daemon = (REPOSITORY / "tld/_daemon").rglob("*.py")
    assert [path.name for path in daemon if re.search("(?i)nvcc|nvrtc", path.read_text())] == []


def test_a_daemon_that_has_built_kernels_has_loaded_no_compiler(workspace):
    workspace.tld("check", REPOSITORY / "examples" / "scale_add.py")
    with open(f"/proc/{workspace.json('status')['pid']}/maps") as maps:
        assert [line for line in maps if "libtvm" in line or "libtorch" in line] == []
