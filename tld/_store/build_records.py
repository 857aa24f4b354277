"""What a library was built from, in enough detail to find it again with no compiler.

It is a store entry beside its library. Its key begins with a hash of the kernel's file name
and name, then one of its TIR and options, so a listing finds it by either and no index is needed.
"""

import os
import re
from typing import NamedTuple

from tld._home import Home
from tld._protocol import fingerprints
from tld._protocol.jobs import Inputs, Unit
from tld._protocol.model import CallingConvention, Specialization
from tld._store.store import Store

BUILD_RECORD = "origin"
LOWERING = "lowering"

BY_ADDRESS = slice(0, 16)
BY_UNIT = slice(16, 32)
_KEY = re.compile(r"[0-9a-f]{64}")


class Derivation(NamedTuple):
    """How a file gave the TIR."""

    digest: str  # of the file
    given: Specialization
    inputs: Inputs
    calling: CallingConvention
    own_target: str
    cwd: str
    module_folders: list[str]  # what the client added to the module search path
    packed: bool  # a tensor holds several elements a byte, so its shape is not the kernel's


class Headers(NamedTuple):
    """How the user's headers were found."""

    flags: list[str]
    portable: list[str]  # the other flags, and each header's name and fingerprint
    toolchain_folders: list[str]
    searched: bool  # False where the user's own callback compiled the device code
    any_found: bool
    others: dict[str, str] = {}  # the fingerprints of those that only the preprocessor finds
    on_system_path: dict[str, str] = {}  # likewise. A machine that only serves need not have them.


class Runtime(NamedTuple):
    """A package whose shared objects the library needs."""

    folder: str
    version: str


class BuildRecord(NamedTuple):
    key: str  # of the library
    lower_key: str
    unit_key: str
    target: str
    file: str  # empty for TIR whose source is not known
    name: str
    root: str  # the folder that moves as one with the file
    arguments: dict[str, str]  # expressions, defaults included
    headers: Headers
    runtimes: dict[str, Runtime]
    derivation: Derivation | None = None  # None where the client made the TIR
    witnesses: dict[str, str] = {}  # it is current while these hold. Left out of archives.
    real_file: str = ""  # where `file` leads, if there is a symbolic link on its way


def imported_store(home: Home) -> Store:
    """Apart from the store proper, since nothing here may be evicted: it cannot be rebuilt."""
    return Store(f"{home.state}/imported")


def keys_in(store: Store) -> list[str]:
    try:
        return sorted(filter(_KEY.fullmatch, os.listdir(f"{store.folder}/{BUILD_RECORD}")))
    except OSError:
        return []


def unit_key(unit: Unit) -> str:
    return fingerprints.key_of(
        unit.digest, unit.target, unit.out_idx, unit.pass_configs, unit.device_compiler
    )


def first_release_key(unit: Unit) -> str:
    """The same, as the build records in that release's archives have it."""
    return unit_key(unit._replace(digest=unit.printed_digest))


def address_key(file: str, name: str) -> str:
    return fingerprints.key_of(os.path.basename(file), name)


def entry_key(record: BuildRecord, *identity: object) -> str:
    """A build record replaces the one with the same `identity`."""
    address = address_key(record.file, record.name)
    return address[BY_ADDRESS] + record.unit_key[BY_UNIT] + fingerprints.key_of(*identity)[32:]
