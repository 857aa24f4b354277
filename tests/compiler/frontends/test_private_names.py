"""TileLang's undocumented names are used in one folder, and each of them is still there.

Replacing an attribute that has moved raises nothing, so only a test can notice it.
"""

import ast

import pytest

from harness import REPOSITORY

PRIVATE = REPOSITORY / "compiler" / "tld_compiler" / "frontends" / "tilelang" / "private"
DOCUMENTED = {"tilelang", "tilelang.language", "tilelang.layout.Fragment"}
LOOK_UP = """
import importlib.util, tilelang, tvm
from tld_compiler.frontends.tilelang import private
from tld_compiler.frontends.tilelang.private.versions import support

missing = list(support.missing_names())
del tilelang.autotuner.tuner.AutoTuner._save_result_to_disk
assert "tuner.AutoTuner._save_result_to_disk" in support.missing_names()

customization, stock = private.customization, private.stock
modules = (*customization._LOWERING_PACKAGES, *stock.COMPILING_MODULES)
missing += [name for name in modules if not importlib.util.find_spec(name)]
missing += [
    name
    for name, function in customization._CALLBACKS.items()
    if function and not customization._registered(name)
]
configs = {each.value for each in tilelang.PassConfigKey}
if tilelang.__version__.startswith(support.TESTED[-1]):
    missing += set(stock._DEBUG_CONFIGS) - configs - set(tvm.transform.PassContext.list_configs())
missing += {"_GetDeviceAttr"} - set(dir(tvm.runtime.Device))
print(*missing)
"""


def tilelang_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name for name in names if name.partition(".")[0] == "tilelang")


def test_only_the_private_folder_imports_undocumented_names():
    outside = [f for f in (REPOSITORY / "compiler").rglob("*.py") if PRIVATE not in f.parents]
    assert {name for file in outside for name in tilelang_imports(file)} == DOCUMENTED


@pytest.mark.slow
def test_every_name_that_is_used_or_replaced_exists(workspace):
    assert workspace.python_with("tilelang", LOOK_UP).stdout.splitlines()[-1].split() == []
