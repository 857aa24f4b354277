"""Exports and imports archives, which are tar files of store entries with a table of contents.

Members are never extracted. Each is read, checked, and written under a name of the store's making.
"""

import contextlib
import gzip
import io
import json
import re
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from tld import _paths
from tld._errors import UsageError
from tld._protocol import fingerprints, wire
from tld._protocol.jobs import Library, Lowered
from tld._store import atomic, build_records, entries, variables
from tld._store.build_records import BUILD_RECORD, LOWERING, BuildRecord
from tld._store.rejections import REJECTION, Rejection
from tld._store.store import LIBRARY, Store

FORMAT = 1
CONTENTS = "tld-archive.json"

_SYSTEM_FOLDERS = ("/etc/", "/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
_EVICTED = "the store has not kept its build; is `cache-size` too small, or the disk full?"
_MEMBER = re.compile(rf"({LIBRARY}|{LOWERING}|{BUILD_RECORD})/([0-9a-f]{{64}})")


class Omission(NamedTuple):
    """A kernel that an archive lacks, with the reason."""

    address: str
    reason: str
    is_fatal: bool  # the kernel was asked for, so the archive is not written without it


class Exported(NamedTuple):
    """The result of an export."""

    libraries: int
    omissions: list[Omission]


def export(
    store: Store,
    path: str,
    named: Collection[tuple[str, str]] | None,
    changed: Callable[[dict[str, str]], str | None],
    faults: Mapping[str, str],
) -> Exported:
    """Writes the libraries that are `named` by address and key, or all with unchanged sources.

    `changed` finds a source that has changed. `faults` says by key why a verification failed.
    """
    members: dict[tuple[str, str], bytes | None] = {}  # None for those that stay in the store
    keys = None if named is None else {key for _, key in named}
    omitted = {(address, key): Omission(address, _EVICTED, True) for address, key in named or []}
    packed = set()
    chosen = [one for one in build_records.all_in(store) if keys is None or one.key in keys]
    salt = fingerprints.key_of(sorted({record.key for record in chosen}))
    for record in chosen:
        address = f"{record.file}:{record.name}"
        kernel = (address, record.key)
        if obstacle := _obstacle(store, record, changed, faults):
            reason, is_fatal = obstacle
            if named is None or kernel in named:
                omitted[kernel] = Omission(address, reason, is_fatal or named is not None)
            continue
        packed.add(kernel)
        portable = _portable(record, salt)
        members[LIBRARY, record.key] = None
        lowered = store.record(LOWERING, record.lower_key, Lowered)
        if lowered and not lowered.is_unverified:
            members[LOWERING, record.lower_key] = None
        key = build_records.entry_key(portable, portable)
        members[BUILD_RECORD, key] = entries.encode(BUILD_RECORD, key, portable)
    rebuilt = {address for address, _ in packed}
    omissions = {
        omission
        for kernel, omission in omitted.items()
        if kernel not in packed and (omission.is_fatal or omission.address not in rebuilt)
    }
    if members and not any(omission.is_fatal for omission in omissions):
        _write(path, store, dict(sorted(members.items())))
    return Exported(sum(kind == LIBRARY for kind, _ in members), sorted(omissions))


def _obstacle(
    store: Store,
    record: BuildRecord,
    changed: Callable[[dict[str, str]], str | None],
    faults: Mapping[str, str],
) -> tuple[str, bool] | None:
    """Returns why a library cannot be exported, and whether an export of all must fail over it."""
    if source := changed(record.source_fingerprints):
        return f"{source} has changed since it was built", False
    if (library := store.record(LIBRARY, record.key, Library)) is None:
        rejection = store.record(REJECTION, record.key, Rejection)
        if rejection and rejection.is_withdrawn:
            return rejection.message, True
        return _EVICTED, False
    if library.verification != "pending":
        return None
    if fault := faults.get(record.key):
        return f"it cannot be verified: {fault}", True
    return "it was never verified; build it again", False


def import_into(store: Store, path: str) -> int:
    """Imports an archive, and returns its number of libraries.

    Nothing is taken from an archive that has any fault.
    """
    libraries = sum(kind == LIBRARY for kind, _, _ in _read(path))
    try:
        # Build records come last, so that none is seen before its library.
        for kind, key, data in _read(path):
            store.write(kind, key, data)
    except OSError as error:
        raise UsageError(f"cannot write to {store.folder}: {error.strerror}") from None
    return libraries


def _read_if_sound(store: Store, kind: str, key: str) -> bytes | None:
    data = store.read(kind, key) or b""
    try:
        entries.check(kind, key, data)
    except entries.Damaged:
        return None
    return data


def _portable(record: BuildRecord, salt: str) -> BuildRecord:
    """Returns a record fit for another machine, with contents in place of inodes and times."""
    derivation = record.derivation
    if derivation:
        files = {
            path: _by_content(path) if known.startswith(fingerprints.STAT) else known
            for path, known in fingerprints.without_times(derivation.inputs.files).items()
            if known.startswith(fingerprints.LISTING) or not _is_incidental(path, record.file)
        }
        inputs = derivation.inputs._replace(
            files=files, toolchain_files={}, leading_path=[], trailing_path=[]
        )
        derivation = derivation._replace(inputs=variables.concealed(inputs, salt))
    return record._replace(derivation=derivation, source_fingerprints={})


def _by_content(path: str) -> str:
    content = fingerprints.look(path, fingerprints.CONTENT)
    return fingerprints.PRESENT if content == fingerprints.ABSENT else content


def _is_incidental(path: str, kernel_file: str) -> bool:
    """Returns whether an input differs by machine without changing the kernel.

    Such are the folders above the kernel's file, bytecode caches, and the system's shared objects.
    """
    is_loaders = path.startswith("/etc/ld.so") or re.search(r"\.so(\.\d+)*$", path)
    if is_loaders and path.startswith(_SYSTEM_FOLDERS) and not _paths.is_installed(path):
        return True
    return _paths.is_within(kernel_file, path) or "/__pycache__/" in path


def _write(path: str, store: Store, members: dict[tuple[str, str], bytes | None]) -> None:
    """Writes the archive. It holds no times or owners, so the same kernels give the same bytes."""

    def add(archive: tarfile.TarFile, name: str, data: bytes) -> None:
        member = tarfile.TarInfo(name)
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))

    contents = {"format": FORMAT, "members": ["/".join(member) for member in members]}
    try:
        with contextlib.ExitStack() as stack:
            file: io.BufferedIOBase = stack.enter_context(atomic.replacing(path, 0o666))
            if path.endswith((".gz", ".tgz")):
                file = stack.enter_context(
                    gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
                )
            archive = stack.enter_context(tarfile.open(fileobj=file, mode="w"))
            add(archive, CONTENTS, json.dumps(contents, indent=1).encode())
            for (kind, key), data in members.items():
                if not (found := data or _read_if_sound(store, kind, key)):
                    raise UsageError("the store changed during the export; try again")
                add(archive, f"{kind}/{key}", found)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _read(path: str) -> Iterator[tuple[str, str, bytes]]:
    """Yields each entry's kind, key and bytes. Raises UsageError at the first fault."""
    members = _members(path)
    expected = _contents(path, *next(members, ("", b"")))
    for name, data in members:
        named = _MEMBER.fullmatch(name)
        if not named or name not in expected:
            raise UsageError(f"{path} is damaged: {name!r} does not belong in it")
        expected.remove(name)
        kind, key = named.groups()
        try:
            entries.check(kind, key, data)
        except entries.Damaged as error:
            raise UsageError(f"{path} is damaged: {name}: {error}") from None
        yield kind, key, data
    if expected:
        raise UsageError(f"{path} is damaged: it lacks {min(expected)}")


def _contents(path: str, name: str, data: bytes) -> set[str]:
    """Returns the members that an archive's first member lists."""
    if name != CONTENTS:
        raise UsageError(f"{path} is not an archive from `tld cache export`")
    try:
        contents = json.loads(data)
    except (ValueError, RecursionError):
        contents = None
    match contents:
        case {"format": int(version)} if version != FORMAT:
            raise UsageError(
                f"{path} is an archive of format {version}, and this tld reads format {FORMAT}"
            )
        case {"format": int(), "members": list(names)}:
            return set(map(str, names))
    raise UsageError(f"{path} is damaged: {CONTENTS} cannot be read")


def _members(path: str) -> Iterator[tuple[str, bytes]]:
    opened = False
    try:
        with tarfile.open(path) as archive:
            opened = True
            for member in archive:
                fits = member.isreg() and member.size <= wire.MAX_FRAME_BYTES
                if not fits or not (file := archive.extractfile(member)):
                    raise UsageError(f"{path} is damaged: {member.name!r} does not belong in it")
                yield member.name, file.read()
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        if reason := getattr(error, "strerror", None):
            raise UsageError(f"cannot read {path}: {reason}") from None
        if not opened:
            raise UsageError(f"{path} is damaged, or is not from `tld cache export`") from None
        raise UsageError(f"{path} is damaged: {error}") from None
