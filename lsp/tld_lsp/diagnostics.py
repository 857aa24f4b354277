"""Publishes diagnostics to the editor, each moved to where its line is now."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from lsprotocol import types

from tld._protocol.model import Diagnostic, Related
from tld._rendering import footnotes
from tld_lsp.analysis import TrackedDiagnostic
from tld_lsp.documents import Document, Documents
from tld_lsp.text import Text

_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "info": types.DiagnosticSeverity.Information,
}


class Publisher:
    """Sends the editor the diagnostics of all files, without repeats and without flicker."""

    def __init__(
        self, documents: Documents, send: Callable[[types.PublishDiagnosticsParams], None]
    ) -> None:
        self.links_related = False  # whether the editor shows related places as links
        self._documents = documents
        self._send = send
        self._standing: dict[str, list[TrackedDiagnostic]] = {}  # the sources of `_shown`, by URI
        self._shown: dict[str, tuple[int | None, list[types.Diagnostic]]] = {}  # with the version

    def publish(self, confirm: Document | None = None) -> None:
        """Sends the diagnostics that have changed.

        For `confirm`, and for a file whose check is complete, they are also sent if only the
        document's version has changed. That tells the editor that they still hold.
        """
        gathered = self._gather()
        open_uris = set()
        for document in self._documents:
            open_uris.add(document.uri)
            confirms = document is confirm or document.is_checked
            self._publish_open(document, gathered.get(document.path, []), confirms)
        closed = {self._documents.uri_of(path): found for path, found in gathered.items()}
        for uri in (closed.keys() | self._shown.keys()) - open_uris:
            converted = self._convert_all(closed.get(uri, []), None)
            if uri not in self._shown or self._shown[uri] != (None, converted):
                self._show(uri, None, converted)
            self._standing.pop(uri, None)
            if not converted:
                del self._shown[uri]

    def within(self, document: Document) -> Iterator[tuple[TrackedDiagnostic, types.Diagnostic]]:
        """Yields each diagnostic of a document, both as it is kept and as the editor gets it."""
        for found in self._gather().get(document.path, []):
            if converted := self._convert(found, document.text):
                yield found, converted

    def _publish_open(
        self, document: Document, found: list[TrackedDiagnostic], confirm: bool
    ) -> None:
        if not document.analysis.is_about(document.text):
            return  # the editor moves what it shows, until the new text's results come
        version, shown = self._shown.get(document.uri, (None, []))
        found = self._standing[document.uri] = self._without_held(document, found)
        converted = self._convert_all(found, document.text)
        if any(tracked.provisional for tracked in found):
            # Provisional diagnostics may be fixed by now, so they are sent only along with news.
            known = sorted(map(_gist, shown))
            firm = self._convert_all(
                [tracked for tracked in found if not tracked.provisional], document.text
            )
            # A result that came too late for its own text has never been shown, and is no news.
            too_late = [
                shown for shown in converted if shown not in firm and _gist(shown) not in known
            ]
            converted = [shown for shown in converted if shown not in too_late]
            gists = sorted(map(_gist, converted))
            if gists == known or (too_late and set(gists) <= set(known)):
                return
        elif converted == shown:
            is_ours = document.may_hold_kernels or document.uri in self._shown
            if not confirm or version == document.version or not is_ours:
                return
        self._show(document.uri, document.version, converted)

    def _without_held(
        self, document: Document, found: list[TrackedDiagnostic]
    ) -> list[TrackedDiagnostic]:
        """Holds back new errors on the lines being typed, and keeps the old ones that they mask."""
        standing = self._standing.get(document.uri, [])
        known = {_identity(old) for old in standing}
        held = [new for new in found if _identity(new) not in known and self._is_due_to_typing(new)]
        document.is_held = bool(held)
        if not held:
            return found
        hidden = [
            replace(old, provisional=False)
            for old in standing
            if old.diagnostic.code != "syntax"
            and old.text.is_intact_in(document.text, old.diagnostic.line, old.diagnostic.end_line)
            and not any(map(old.is_repeated_by, found))
        ]
        return [new for new in found if new not in held] + hidden

    def _is_due_to_typing(self, found: TrackedDiagnostic) -> bool:
        """Returns whether unfinished typing may be the cause of a diagnostic."""
        diagnostic = found.diagnostic
        own, *others = diagnostic.places
        for place in (own, *(other for other in others if other.file != own.file)):
            for typed in self._documents.at(place.file):
                if typed.typing is None:
                    continue
                if (
                    typed.typing.explains_syntax
                    and diagnostic.code in ("syntax", "import")
                    and not typed.text.parses
                ):
                    return True
                line = found.texts[place.file].nearest_in(typed.text, place.line)
                if set(typed.text.statement_at(line)).intersection(typed.typing.lines):
                    return True
        return False

    def _show(self, uri: str, version: int | None, diagnostics: list[types.Diagnostic]) -> None:
        self._shown[uri] = (version, diagnostics)
        self._send(types.PublishDiagnosticsParams(uri, diagnostics, version))

    def _gather(self) -> dict[str, list[TrackedDiagnostic]]:
        """Returns the diagnostics of all open documents, by the file in which they are shown."""
        gathered: dict[str, list[TrackedDiagnostic]] = {}
        for document in self._documents:
            for found in document.analysis.diagnostics():
                file = found.diagnostic.file
                gathered.setdefault(file, []).append(found)
                for copy in filter(
                    None, (_copy_for_kernel(found, document), self._copy_for_import(found))
                ):
                    gathered.setdefault(copy.diagnostic.file, []).append(copy)
        return gathered

    def _copy_for_import(self, found: TrackedDiagnostic) -> TrackedDiagnostic | None:
        """Returns a failed import's diagnostic on the line at fault, if that file is open."""
        failure = found.diagnostic
        cause = next(iter(failure.related), None) if failure.code == "import" else None
        opened = self._documents.at(cause.file) if cause and cause.file != failure.file else []
        if not (cause and opened) or opened[-1].analysis.file_diagnostics:
            return None
        importer = Related(failure.file, failure.line, "imported here")
        return replace(found, diagnostic=_moved(failure, cause.file, cause.line, importer))

    def _convert_all(
        self, found: list[TrackedDiagnostic], text: Text | None
    ) -> list[types.Diagnostic]:
        """Converts diagnostics for the editor, merging those that several kernels share."""
        unique: dict[tuple[int, int, str, str], types.Diagnostic] = {}
        for tracked in found:
            if converted := self._convert(tracked, text or tracked.text):
                start, diagnostic = converted.range.start, tracked.diagnostic
                key = (start.line, start.character, diagnostic.code, diagnostic.message)
                unique.setdefault(key, converted)
        return [unique[key] for key in sorted(unique)]

    def _convert(self, found: TrackedDiagnostic, text: Text) -> types.Diagnostic | None:
        """Converts a diagnostic to its place in `text`. Returns None if its line is gone."""
        diagnostic, documents = found.diagnostic, self._documents
        line = found.text.line_in(text, diagnostic.line)
        if line is None:
            return None
        if (
            found.text.is_intact_in(text, diagnostic.line, diagnostic.end_line)
            and diagnostic.column
        ):
            end_line = line + diagnostic.end_line - diagnostic.line
            place = types.Range(
                documents.position(text, line, diagnostic.column),
                documents.position(text, end_line, diagnostic.end_column),
            )
        else:
            place = documents.lines(text, line, line)
        links = self.links_related
        related = [self._related(found, one) for one in diagnostic.related] if links else []
        return types.Diagnostic(
            place,
            "\n".join([diagnostic.message, *footnotes(diagnostic, with_related=not links)]),
            _SEVERITIES[diagnostic.severity],
            diagnostic.code,
            source="tld",
            related_information=related or None,
        )

    def _related(
        self, found: TrackedDiagnostic, related: Related
    ) -> types.DiagnosticRelatedInformation:
        then, opened = found.texts[related.file], self._documents.at(related.file)
        now = opened[-1].text if opened else then
        line = then.nearest_in(now, related.line)
        place = self._documents.lines(now, line, line)
        return types.DiagnosticRelatedInformation(
            types.Location(self._documents.uri_of(related.file), place), related.message
        )


def _gist(diagnostic: types.Diagnostic) -> tuple[str, str]:
    return str(diagnostic.code), diagnostic.message.partition("\n")[0]


def _identity(found: TrackedDiagnostic) -> tuple[str, str, str]:
    diagnostic = found.diagnostic
    return diagnostic.kernel or "", diagnostic.code, diagnostic.message


def _copy_for_kernel(found: TrackedDiagnostic, document: Document) -> TrackedDiagnostic | None:
    """Returns a copy of an error in another file, for the kernel that it breaks."""
    original, parsed_text = found.diagnostic, document.analysis.parsed_text
    kernel = document.analysis.kernels.get(original.kernel or "")
    if (
        original.file == document.path
        or original.severity != "error"
        or not kernel
        or not parsed_text
    ):
        return None
    call = next((related for related in original.related if related.file == document.path), None)
    there = Related(original.file, original.line, "the error is here")
    copy = _moved(original, document.path, call.line if call else kernel.extent.line, there)
    return replace(found, diagnostic=copy, texts={document.path: parsed_text} | found.texts)


def _moved(diagnostic: Diagnostic, file: str, line: int, back: Related) -> Diagnostic:
    helps = [related for related in diagnostic.related if related.message.startswith("help: ")]
    return diagnostic._replace(
        file=file, line=line, column=0, end_line=line, related=[back, *helps]
    )
