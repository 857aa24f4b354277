"""Computes a digest of tld's own sources, which is part of every key."""

import os
from functools import cache

from tld._protocol import fingerprints

PACKAGE_FOLDER = os.path.dirname(os.path.abspath(__file__))
_SOURCES = (".py", ".h", ".cc")


@cache
def current() -> str:
    """Returns the digest of this process's code. Call it early, before the files can change."""
    return of_installation(PACKAGE_FOLDER)


def of_installation(package_folder: str) -> str:
    files = source_files(package_folder)
    return fingerprints.key_of([fingerprints.look(path, fingerprints.CONTENT) for path in files])


def compiler_folder(package_folder: str = PACKAGE_FOLDER) -> str:
    """Returns where `tld_compiler` is: beside `tld` if installed, one folder down in a checkout."""
    parent = os.path.dirname(package_folder)
    in_checkout = f"{parent}/compiler/tld_compiler"
    return in_checkout if os.path.isdir(in_checkout) else f"{parent}/tld_compiler"


def source_files(package_folder: str) -> list[str]:
    files = []
    for top in (package_folder, compiler_folder(package_folder)):
        for folder, subfolders, names in os.walk(top):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            files += [f"{folder}/{name}" for name in sorted(names) if name.endswith(_SOURCES)]
    return files
