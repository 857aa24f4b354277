"""Watches a kernel's Python as it runs, for mistakes that leave no trace in the TIR."""

from tld._protocol.model import Finding


def install() -> None:
    """Once, in the server."""


def start() -> None:
    """Before each elaboration. What was seen during the import is kept for bare prim_funcs."""


def findings(func: object) -> list[Finding]:
    return []


def names(func: object) -> dict[str, str]:
    return {}


def explain(error: BaseException, finding: Finding) -> Finding:
    return finding
