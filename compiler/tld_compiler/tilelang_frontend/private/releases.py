"""The releases of TileLang that tld knows, each told by the modules that it has.

The rest of this folder is written against the newest. A release that differs names an `adapter`:
a module here that is imported first, and gives it the newest's names.
"""

import importlib
import importlib.util
from typing import NamedTuple

import tilelang

from tld_compiler.frontend import ToolchainError


class Release(NamedTuple):
    version: str
    marks: tuple[str, ...]  # modules that no earlier release has
    adapter: str = ""


RELEASES = [Release("0.1.16", ("tilelang.backend.module", "tilelang.jit.abi"))]  # newest first
VERSIONS = tuple(release.version for release in RELEASES)


def adapt() -> None:
    release = next((known for known in RELEASES if all(map(_exists, known.marks))), None)
    if release is None:
        raise ToolchainError(
            f"TileLang {tilelang.__version__} is too old; tld needs {VERSIONS[-1]} or later"
        )
    if release.adapter:
        importlib.import_module(f"{__package__}.{release.adapter}")


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
