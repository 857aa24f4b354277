"""Tracks the editor's open files, and translates between its positions and the daemon's."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lsprotocol import types
from pygls.workspace import PositionCodec

from tld import _paths
from tld._source import addresses
from tld._source.discovery import MAX_FILE_BYTES, SourceFile, may_hold_kernels, read_source
from tld_lsp.analysis import Analysis
from tld_lsp.text import Text
from tld_lsp.typing_state import Typing, after_edit

_TEXTS_IN_FLIGHT = 4


def path_of(uri: str) -> str | None:
    """Returns a URI's path as the editor spells it, or None if it is not a local file's."""
    parts = urlsplit(uri)
    path = unquote(parts.path, errors="surrogateescape")
    is_local = parts.scheme == "file" and parts.netloc in ("", "localhost")
    return path if is_local and path.startswith("/") and "\0" not in path else None


@dataclass(eq=False)
class Document:
    """One open file, with its text and its results."""

    uri: str
    path: str  # with the links inside its workspace folder or project kept, and no others
    version: int
    text: Text
    analysis: Analysis = field(default_factory=Analysis)
    is_shared: bool = False  # the daemon gets the file, since it is trusted and not too large
    chosen: dict[str, str] = field(default_factory=dict)  # kernel: the specialization to show
    wants_sass: bool = False  # once a pane has asked for it
    typing: Typing | None = None
    is_held: bool = False  # a diagnostic waits for the typing to pause
    sent: deque[Text] = field(default_factory=lambda: deque(maxlen=_TEXTS_IN_FLIGHT))
    _parsed: tuple[Text, SourceFile] | None = None

    @property
    def may_hold_kernels(self) -> bool:
        return self.path.endswith(".py") and may_hold_kernels(self.text.data)

    @property
    def is_too_large(self) -> bool:
        return len(self.text.data) > MAX_FILE_BYTES

    @property
    def is_kernel_file(self) -> bool:
        """Says whether the file may hold kernels, and is small enough to be parsed."""
        return self.may_hold_kernels and not self.is_too_large

    @property
    def is_checked(self) -> bool:
        """Says whether the results are complete, and about the present text."""
        return self.analysis.is_about(self.text) and not self.analysis.busy

    def note_sent(self, text: Text) -> None:
        """Keeps a text that the daemon has been sent, for when results about it arrive."""
        if known := self.sent_text(text.digest):
            self.sent.remove(known)
        self.sent.append(known or text)

    def sent_text(self, digest: str | None) -> Text | None:
        return next((sent for sent in self.sent if sent.digest == digest), None)

    def source(self) -> SourceFile:
        """Returns the present text, parsed."""
        if self._parsed is None or self._parsed[0] is not self.text:
            self._parsed = (self.text, read_source(self.path, self.text.data))
        return self._parsed[1]


class Documents:
    """The open files, in the order of their last edits."""

    def __init__(self) -> None:
        self.codec = PositionCodec()
        self.spellings: dict[str, str] = {}  # a workspace folder's real path: the editor's
        self._by_uri: dict[str, Document] = {}  # the one edited last comes last

    def __iter__(self) -> Iterator[Document]:
        return iter(list(self._by_uri.values()))

    def get(self, uri: str) -> Document | None:
        return self._by_uri.get(uri)

    def at(self, path: str) -> list[Document]:
        """Returns the documents of one file, which may be open under several URIs."""
        return [document for document in self if document.path == path]

    def put(self, uri: str, version: int, source: str) -> Document | None:
        """Opens a document or replaces its text. Returns None if it is not a local file."""
        path = path_of(uri)
        if path is None:
            return None
        text = Text(source)
        document = self._by_uri.pop(uri, None) or Document(uri, self._canonical(path), 0, text)
        document.version, document.text = version, text
        self._by_uri[uri] = document
        return document

    def edit(self, document: Document, version: int, source: str) -> None:
        """Replaces a document's text, and notes that the user is now typing there alone."""
        before, earlier = document.text, document.typing
        self.put(document.uri, version, source)
        for other in self:
            other.typing = None
        document.typing = after_edit(before, document.text, earlier)

    def _canonical(self, path: str) -> str:
        """Keeps the links that decide what the file imports, and resolves those above them."""
        path = _paths.absolute(path)
        folders = {spelling: real for real, spelling in self.spellings.items()}
        if folder := _paths.enclosing(path, [*folders, *self.spellings]):
            return os.path.join(folders.get(folder, folder), os.path.relpath(path, folder))
        path, real = addresses.canonical(path), os.path.realpath(path)
        is_outside = not _paths.enclosing(path, self.spellings)
        return real if is_outside and _paths.enclosing(real, self.spellings) else path

    def remove(self, uri: str) -> Document | None:
        return self._by_uri.pop(uri, None)

    def uri_of(self, path: str) -> str:
        """Returns the URI by which the editor knows a file, or would open it."""
        if opened := self.at(path):
            return opened[-1].uri
        if folder := _paths.enclosing(path, self.spellings):
            path = os.path.join(self.spellings[folder], os.path.relpath(path, folder))
        return Path(path).absolute().as_uri()

    def position(self, text: Text, line: int, column: int | None = None) -> types.Position:
        """Converts a line and a column that count from 1.

        Without a column, gives the line's end.
        """
        line = min(max(line, 1), len(text.lines))
        before = text.line(line)[: None if column is None else max(column - 1, 0)]
        return types.Position(line - 1, self.codec.client_num_units(before))

    def lines(self, text: Text, first: int, last: int) -> types.Range:
        """Returns the range of some lines, without the first one's indentation."""
        indent = len(text.line(first)) - len(text.line(first).lstrip())
        return types.Range(self.position(text, first, indent + 1), self.position(text, last))

    def offset(self, text: Text, position: types.Position) -> int:
        """Returns how many characters of its line come before a position."""
        units = 0
        for index, character in enumerate(line := text.line(position.line + 1)):
            units += self.codec.client_num_units(character)
            if units > position.character:
                return index
        return len(line)
