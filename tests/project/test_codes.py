"""The table of diagnostic codes agrees with the manual and with the source."""

import ast
import re

from harness import REPOSITORY
from tld._codes import CODES

BEFORE_A_CODE = (
    r"(?:Finding|BadRequest|exceeded|Unsupported)\(\s*",
    r"\bcode(?:, \w+)? ?= ?\(?\s*",
    r', "(?:error|info)", (?!"warning|"exception)',  # those two are in lists of levels
)


def test_the_manual_has_a_row_for_each_code():
    page = (REPOSITORY / "docs" / "diagnostics.md").read_text()
    rows = [f"| `{name}` | {' | '.join(code)} |" for name, code in CODES.items()]
    assert re.findall(r"(?m)^\| `[a-z-]+` \| (?:error|warning|info) \|.*", page) == rows


def test_the_table_has_the_codes_of_the_source_and_no_others():
    source = "".join(
        path.read_text()
        for package in ("tld", "compiler", "lsp")
        for path in (REPOSITORY / package).rglob("*.py")
        if path.name != "_codes.py"
    )
    emitted = set(re.findall(f'(?:{"|".join(BEFORE_A_CODE)})"([a-z-]+)"', source))
    assert len(emitted) > 20
    assert emitted <= CODES.keys()
    assert [name for name in CODES if f'"{name}"' not in source] == []


def test_a_finding_is_an_error_by_default_only_if_its_code_is_one():
    calls = [
        node
        for path in (*(REPOSITORY / "compiler").rglob("*.py"), *(REPOSITORY / "tld").rglob("*.py"))
        if "Finding(" in (text := path.read_text())
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Finding"
    ]
    without_severity = {
        call.args[0].value
        for call in calls
        if 0 < len(call.args) < 3 and isinstance(call.args[0], ast.Constant)
        if all(keyword.arg != "severity" for keyword in call.keywords)
    }
    assert without_severity
    assert [code for code in without_severity if CODES[code].severity != "error"] == []


def test_every_check_is_called():
    frontend = REPOSITORY / "compiler/tld_compiler/frontends/tilelang"
    source = "".join(path.read_text() for path in frontend.rglob("*.py"))
    checks = [
        (path.stem, node.name)
        for path in (frontend / "checks").glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
        if "Finding" in ast.unparse(node.returns)
    ]
    assert checks
    assert [name for module, name in checks if f"{module}.{name}(" not in source] == []
