"""Defines the build record, by which an archive serves a library with no compiler.

A build record is a store entry beside its library. Its key begins with a hash of the kernel's file
name and name, then one of its TIR and options, so a listing finds it by either and no index is
needed.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from tld._home import Home
from tld._protocol import fingerprints
from tld._protocol.jobs import Inputs, Unit
from tld._protocol.model import CallingConvention, Specialization
from tld._protocol.stored_names import stored_as
from tld._store.store import Store

BUILD_RECORD = "origin"  # the kind of its entries
LOWERING = "lowering"

BY_ADDRESS = slice(0, 16)
BY_UNIT = slice(16, 32)
_BY_IDENTITY = slice(32, 64)


class Derivation(NamedTuple):
    """Records how a file gave the TIR."""

    digest: str  # of the file
    given: Specialization
    inputs: Inputs
    calling: CallingConvention
    own_target: str
    cwd: str
    module_folders: list[str]  # what the client added to the module search path
    packed: bool  # a tensor holds several elements a byte, so its shape is not the kernel's


class Headers(NamedTuple):
    """Records how the user's headers were found."""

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


@stored_as(source_fingerprints="witnesses")
class BuildRecord(NamedTuple):
    """Everything that a library was built from."""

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
    source_fingerprints: dict[str, str] = {}  # by path; empty in an archive
    real_file: str = ""  # where `file` leads, if there is a symbolic link on its way


def imported_store(home: Home) -> Store:
    """Returns the store of imported archives.

    Its entries cannot be rebuilt, and are never evicted.
    """
    return Store(f"{home.state}/imported")


def keys_in(store: Store) -> list[str]:
    return store.keys(BUILD_RECORD)


def all_in(store: Store) -> Iterator[BuildRecord]:
    """Yields the build records of a store, skipping damaged ones."""
    return filter(None, (store.record(BUILD_RECORD, key, BuildRecord) for key in keys_in(store)))


def unit_key(unit: Unit) -> str:
    """Returns a key for a kernel's TIR and options, which does not depend on the toolchain."""
    return fingerprints.key_of(
        unit.digest, unit.target, unit.out_idx, unit.pass_configs, unit.device_compiler
    )


def first_release_key(unit: Unit) -> str:
    """Returns `unit_key` as the first release's archives have it, from the printed TIR alone."""
    return unit_key(unit._replace(digest=unit.printed_digest))


def address_key(file: str, name: str) -> str:
    return fingerprints.key_of(os.path.basename(file), name)


def entry_key(record: BuildRecord, *identity: object) -> str:
    """Returns a build record's key in the store. It replaces the one with the same `identity`."""
    address = address_key(record.file, record.name)
    return (
        address[BY_ADDRESS]
        + record.unit_key[BY_UNIT]
        + fingerprints.key_of(*identity)[_BY_IDENTITY]
    )
