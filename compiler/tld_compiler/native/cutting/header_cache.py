"""Keeps indexes and cuts of headers on disk, in a folder for each set of includes and flags."""

import contextlib
import fcntl
import marshal
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tld._protocol import fingerprints
from tld._store import atomic
from tld_compiler.native.cutting import index, reach, syntax
from tld_compiler.native.cutting.index import Index, Namespaces, Piece

_INDEXES_KEPT, _CUTS_KEPT = 24, 48
_DEFINITION = re.compile(r"^#(define|undef) (\w+).*\n", re.MULTILINE)
_WORD = re.compile(syntax.NAME)


class Cut(NamedTuple):
    """Holds the text of cut headers, and the key by which the cut can be retired."""

    key: str
    text: str


class HeaderCache:
    """Gives cuts of one set of headers, and indexes the headers at first use."""

    def __init__(self, root: str, key: str, preprocess: Callable[[], str]) -> None:
        """Takes a function that returns the headers' text with their macros' definitions."""
        self._root, self._key, self._preprocess = Path(root), key, preprocess
        self._folder = self._root / "indexes" / key
        self._parts: dict[str, Any] = {}

    def text(self) -> str:
        """Returns the preprocessed headers, without the macros' definitions."""
        return str(self._part("text"))

    def cut_for(self, body: str, with_macros: bool) -> Cut | None:
        """Returns the cut for a kernel's body, or None if that cut has been retired."""
        known, macros = self._part("names")
        used = _macros_reached(body, macros) if with_macros else {}
        code = "\n".join([body, *(definition.removeprefix("#") for definition in used.values())])
        references = {
            (name, use)
            for name, use in reach.references_in(code)
            if use == "using" or not known.isdisjoint(name.split("::"))
        }
        values = reach.values_in(code)
        key = fingerprints.key_of(self._key, sorted(references), sorted(values))
        if (self._root / "retired" / key).exists():
            return None
        path = self._folder / "cuts" / key
        if (text := _read(path)) is None:
            pieces, entries, namespaces, always, pragmas = self._part("index")
            stored = Index(
                list(map(Piece._make, pieces)),
                entries,
                Namespaces(*namespaces),
                always,
                pragmas,
            )
            pieces_read = self._part("references")
            text = reach.cut(self.text(), stored, references, values, pieces_read)
            _write(self._folder / "references", pieces_read)
            _write(path, text)
            _keep_newest(path.parent, _CUTS_KEPT)
        return Cut(key, text + "".join(used.values()))

    def _part(self, name: str) -> Any:
        """Returns one stored part of the index, and builds the index if that part is missing."""
        if name not in self._parts and (stored := _read(self._folder / name)) is not None:
            with contextlib.suppress(OSError):
                os.utime(self._folder)
            self._parts[name] = stored
        if name not in self._parts:
            with self._locked():
                if (stored := _read(self._folder / name)) is not None:
                    return stored
                self._build_index()
        return self._parts[name]

    def _build_index(self) -> None:
        printed, macros = self._preprocess(), {}
        for definition in _DEFINITION.finditer(printed):
            macros[definition[2]] = definition[0] if definition[1] == "define" else ""
        text = without_definitions(printed)
        made = index.index_of(text)
        pieces = list(map(tuple, made.pieces))
        self._parts = {
            "text": text,
            "index": (pieces, made.entries, tuple(made.namespaces), made.always, made.pragmas),
            "names": (frozenset(made.entries), macros),
            "references": {},  # of each piece that a cut has kept
        }
        for name, value in self._parts.items():
            _write(self._folder / name, value)
        _keep_newest(self._folder.parent, _INDEXES_KEPT)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Locks the folder if it can. The lock only saves two workers from doing the same work."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context(open(self._folder / "lock", "w")), fcntl.LOCK_EX)
            yield


def retire(root: str, cut: str) -> None:
    """Records that a cut gave other code than the whole headers, so that it is not used again."""
    atomic.write(f"{root}/retired/{cut}", b"")


def without_definitions(printed: str) -> str:
    return _DEFINITION.sub("\n", printed)


def _macros_reached(body: str, macros: dict[str, str]) -> dict[str, str]:
    """Returns the definitions of the macros that a body uses, directly or through others."""
    used: dict[str, str] = {}
    waiting = sorted(set(_WORD.findall(body)))
    while waiting:
        name = waiting.pop()
        if macros.get(name) and name not in used:
            used[name] = macros[name]
            waiting += _WORD.findall(macros[name])
    return used


def _read(path: Path) -> Any:
    """Returns a stored value, or None if it is absent or damaged."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        data = path.read_bytes()
        checksum, payload = data[:4], data[4:]
        if checksum == zlib.crc32(payload).to_bytes(4):
            return marshal.loads(payload)
    return None


def _write(path: Path, value: Any) -> None:
    data = marshal.dumps(value)
    with contextlib.suppress(OSError):
        atomic.write(str(path), zlib.crc32(data).to_bytes(4) + data)


def _keep_newest(folder: Path, count: int) -> None:
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir(), key=os.path.getmtime)[:-count]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
