"""The table of diagnostic codes agrees with the manual and with the source."""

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
