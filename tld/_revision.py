"""Tells one state of tld's own code from another. It is part of every key."""

import os
from functools import cache

from tld._protocol import fingerprints

PACKAGE_FOLDER = os.path.dirname(os.path.abspath(__file__))
_SOURCES = (".py", ".h", ".cc")


@cache
def current() -> str:
    """That of this process, if it is first asked soon after the start."""
    return of_installation(PACKAGE_FOLDER)


def of_installation(package_folder: str) -> str:
    files = source_files(package_folder)
    return fingerprints.key_of([fingerprints.look(path, fingerprints.CONTENT) for path in files])


def compiler_folder(package_folder: str = PACKAGE_FOLDER) -> str:
    """Where `tld_compiler` is: beside `tld` once installed, and one folder down in a checkout."""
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
