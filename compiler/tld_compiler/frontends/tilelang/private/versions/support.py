"""Checks whether tld can work with the TileLang that is installed."""

import ast
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import tilelang

from tld_compiler.frontends.interface import ToolchainError

TESTED = ("0.1.12", "0.1.13", "0.1.14", "0.1.15", "0.1.16")
_RANGE = f"{TESTED[0]} to {TESTED[-1]}"
_PRIVATE = Path(__file__).parent.parent


def require() -> None:
    """Raises ToolchainError for a TileLang that is too old or lacks a name that tld needs.

    Call it before anything of TileLang's is replaced.
    """
    if is_tested():
        return
    if _numbers(tilelang.__version__) < _numbers(TESTED[0]):
        raise ToolchainError(f"TileLang {tilelang.__version__} is too old; tld works with {_RANGE}")
    if missing := next(missing_names(), None):
        raise refusal(f"tld needs `{missing}`")


def is_tested() -> bool:
    """Says whether tld's tests have run with this version."""
    return tilelang.__version__ in TESTED


def refusal(cause: str) -> ToolchainError:
    """Returns the error for a version that fails the self-test."""
    return ToolchainError(
        f"TileLang {tilelang.__version__} fails tld's self-test ({cause}); tld works with {_RANGE}"
    )


def missing_names() -> Iterator[str]:
    """Yields the names that tld calls or replaces and TileLang lacks.

    Replacing a name that has moved would raise nothing.
    """
    for path in sorted(_PRIVATE.glob("[a-z]*.py")):
        try:
            module = importlib.import_module(f"{__name__.rsplit('.', 2)[0]}.{path.stem}")
        except (ImportError, AttributeError) as error:
            yield str(getattr(error, "name_from", None) or error.name or error)
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Attribute) and _is_missing(module, ast.unparse(node)):
                yield ast.unparse(node)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _is_missing(module: ModuleType, name: str) -> bool:
    first, *rest = name.split(".")
    value = vars(module).get(first)
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    if str(home).partition(".")[0] != "tilelang" or not all(map(str.isidentifier, rest)):
        return False
    for attribute in rest:
        if not hasattr(value, attribute):
            return True
        value = getattr(value, attribute)
    return False
