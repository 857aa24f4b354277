"""Finds what importing the compiler reads in the server, before any worker is observed."""

import contextlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from tld import _paths
from tld._protocol import fingerprints


@contextlib.contextmanager
def missing_variables() -> Iterator[dict[str, str]]:
    """Collects the unset variables that Python code looks for, with their fingerprints at the end.

    A package may set one itself, and a client that has imported it then has the same value.
    """
    kind, missing = type(os.environ), dict[str, str]()
    look_up = kind.__getitem__

    def noting(environ: os._Environ[str], name: str) -> str:
        try:
            return look_up(environ, name)
        except KeyError:
            missing[os.fsdecode(name)] = ""
            raise

    kind.__getitem__ = noting  # type: ignore[method-assign]
    try:
        yield missing
    finally:
        kind.__getitem__ = look_up  # type: ignore[method-assign]
    missing.update({name: fingerprints.of_variable(os.environ.get(name)) for name in missing})


def loaded_files() -> list[str]:
    """Returns the loaded modules and installed libraries, apart from Python's own and tld's."""
    modules = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    files = {file for file in modules if isinstance(file, str) and os.path.isabs(file)}
    mapped = (line.partition("/")[2] for line in Path("/proc/self/maps").read_text().splitlines())
    files.update(f"/{file}" for file in mapped if _paths.is_installed(file))
    own = [sys.modules[name].__path__[0] for name in ("tld", "tld_compiler")]
    standard = sysconfig.get_path("stdlib")
    return sorted(
        file
        for file in files
        if _paths.is_installed(file) or not _paths.is_within(file, standard)
        if not any(_paths.is_within(file, folder) for folder in own)
    )
