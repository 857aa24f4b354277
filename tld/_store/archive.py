"""Archives of built kernels: a tar file of store entries, behind a table of contents.

Members are never extracted. Each is read, checked, and written under a name of the store's making.
"""

import contextlib
import gzip
import io
import json
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from tld import _paths
from tld._errors import UsageError
from tld._protocol import fingerprints, wire
from tld._protocol.jobs import Library
from tld._store import entries, origins
from tld._store.origins import LOWERING, ORIGIN, Origin
from tld._store.store import LIBRARY, Store

FORMAT = 1
CONTENTS = "tld-archive.json"

_SYSTEM_FOLDERS = ("/etc/", "/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
_MEMBER = re.compile(rf"({LIBRARY}|{LOWERING}|{ORIGIN})/([0-9a-f]{{64}})")


class Exported(NamedTuple):
    libraries: int
    outdated: list[str]  # the kernels that have been built, but not as their sources now stand
    unverified: list[str]


def export(
    store: Store, path: str, keys: Collection[str] | None, holds: Callable[[dict[str, str]], bool]
) -> Exported:
    """Write the libraries of `keys`, or all, of which `holds` finds the sources unchanged."""
    members: dict[tuple[str, str], bytes | None] = {}  # None for those that stay in the store
    seen, current, unverified = set(), set(), set()
    for origin in _origins(store):
        if keys is not None and origin.key not in keys:
            continue
        address = f"{origin.file}:{origin.name}"
        seen.add(address)
        if holds(origin.witnesses) and (data := _sound(store, LIBRARY, origin.key)):
            current.add(address)
            if entries.decode(LIBRARY, origin.key, data, Library).verification == "pending":
                unverified.add(address)
                continue
            portable = _portable(origin)
            members[LIBRARY, origin.key] = None
            if _sound(store, LOWERING, origin.lower_key):
                members[LOWERING, origin.lower_key] = None
            key = origins.entry_key(portable, portable)
            members[ORIGIN, key] = entries.encode(ORIGIN, key, portable)
    if members:
        _write(path, store, dict(sorted(members.items())))
    libraries = sum(kind == LIBRARY for kind, _ in members)
    return Exported(libraries, sorted(seen - current), sorted(unverified))


def import_into(store: Store, path: str) -> int:
    """Returns the number of libraries. Nothing is taken from an archive that has any fault."""
    libraries = sum(kind == LIBRARY for kind, _, _ in _read(path))
    try:
        # Origins come last, so that none is seen before its library.
        for kind, key, data in _read(path):
            store.write(kind, key, data)
    except OSError as error:
        raise UsageError(f"cannot write to {store.folder}: {error.strerror}") from None
    return libraries


def _origins(store: Store) -> Iterator[Origin]:
    for key in origins.keys_in(store):
        with contextlib.suppress(entries.Damaged):
            yield entries.decode(ORIGIN, key, store.read(ORIGIN, key) or b"", Origin)


def _sound(store: Store, kind: str, key: str) -> bytes | None:
    data = store.read(kind, key) or b""
    try:
        entries.check(kind, key, data)
    except entries.Damaged:
        return None
    return data


def _portable(origin: Origin) -> Origin:
    """Inode numbers and times mean nothing elsewhere, so contents take their place."""
    derivation = origin.derivation
    if derivation:
        files = {
            path: _by_content(path) if known.startswith(fingerprints.STAT) else known
            for path, known in fingerprints.without_times(derivation.inputs.files).items()
            if known.startswith(fingerprints.LISTING) or not _is_incidental(path, origin.file)
        }
        inputs = derivation.inputs._replace(files=files, leading_path=[], trailing_path=[])
        derivation = derivation._replace(inputs=inputs)
    return origin._replace(derivation=derivation, witnesses={})


def _by_content(path: str) -> str:
    content = fingerprints.look(path, fingerprints.CONTENT)
    return fingerprints.PRESENT if content == fingerprints.ABSENT else content


def _is_incidental(path: str, kernel_file: str) -> bool:
    """The way to the kernel's file, and what only makes modules load: these differ by machine."""
    is_loaders = path.startswith("/etc/ld.so") or re.search(r"\.so(\.\d+)*$", path)
    if is_loaders and path.startswith(_SYSTEM_FOLDERS) and not _paths.is_installed(path):
        return True
    return _paths.is_within(kernel_file, path) or "/__pycache__/" in path


def _write(path: str, store: Store, members: dict[tuple[str, str], bytes | None]) -> None:
    """With no times or owners in it, the same kernels make the same archive."""

    def add(archive: tarfile.TarFile, name: str, data: bytes) -> None:
        member = tarfile.TarInfo(name)
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))

    contents = {"format": FORMAT, "members": ["/".join(member) for member in members]}
    temporary = f"{path}.{os.getpid()}.tmp"
    try:
        with contextlib.ExitStack() as stack:
            file: io.BufferedIOBase = stack.enter_context(open(temporary, "wb"))
            if path.endswith((".gz", ".tgz")):
                file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
            archive = stack.enter_context(tarfile.open(fileobj=file, mode="w"))
            add(archive, CONTENTS, json.dumps(contents, indent=1).encode())
            for (kind, key), data in members.items():
                if not (found := data or _sound(store, kind, key)):
                    raise UsageError("the store changed during the export; try again")
                add(archive, f"{kind}/{key}", found)
        os.replace(temporary, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _read(path: str) -> Iterator[tuple[str, str, bytes]]:
    """Each entry's kind, key and bytes. Raises UsageError at the first fault."""
    members = _members(path)
    expected = _contents(path, *next(members, ("", b"")))
    for name, data in members:
        named = _MEMBER.fullmatch(name)
        if not named or name not in expected:
            raise UsageError(f"{path} is damaged: {name!r} does not belong in it")
        expected.remove(name)
        try:
            entries.check(named[1], named[2], data)
        except entries.Damaged as error:
            raise UsageError(f"{path} is damaged: {name}: {error}") from None
        yield named[1], named[2], data
    if expected:
        raise UsageError(f"{path} is damaged: it lacks {min(expected)}")


def _contents(path: str, name: str, data: bytes) -> set[str]:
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
