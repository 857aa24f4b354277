"""Publishes diagnostics, each moved to where its line is now."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from lsprotocol import types

from tld._protocol.model import Diagnostic, Related
from tld._rendering import footnotes
from tld_lsp.abilities import Abilities
from tld_lsp.analysis import Published
from tld_lsp.documents import Document, Documents
from tld_lsp.text import Text

_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "info": types.DiagnosticSeverity.Information,
}


class Publisher:
    def __init__(
        self,
        documents: Documents,
        abilities: Abilities,
        send: Callable[[types.PublishDiagnosticsParams], None],
    ) -> None:
        self._documents = documents
        self._abilities = abilities
        self._send = send
        self._standing: dict[str, list[Published]] = {}  # what is behind `_shown`, for open files
        self._shown: dict[str, tuple[int | None, list[types.Diagnostic]]] = {}  # by URI

    def publish(self, confirm: Document | None = None) -> None:
        """Send what has changed. For `confirm` and for checked files, a new version is a change."""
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

    def within(self, document: Document) -> Iterator[tuple[Published, types.Diagnostic]]:
        for found in self._gather().get(document.path, []):
            if converted := self._convert(found, document.text):
                yield found, converted

    def _publish_open(self, document: Document, found: list[Published], confirm: bool) -> None:
        if not document.analysis.is_about(document.text):
            return  # the editor moves what it shows, until the new text's results come
        version, shown = self._shown.get(document.uri, (None, []))
        found = self._standing[document.uri] = self._without_held(document, found)
        converted = self._convert_all(found, document.text)
        if any(published.provisional for published in found):
            # What may be mended by now is not repeated for a new text, unless there is news.
            known = sorted(map(_gist, shown))
            firm = self._convert_all(
                [published for published in found if not published.provisional], document.text
            )
            # A result that came too late for its own text has never been shown, and is no news.
            overtaken = [
                shown for shown in converted if shown not in firm and _gist(shown) not in known
            ]
            converted = [shown for shown in converted if shown not in overtaken]
            gists = sorted(map(_gist, converted))
            if gists == known or (overtaken and set(gists) <= set(known)):
                return
        elif converted == shown:
            is_ours = document.may_hold_kernels or document.uri in self._shown
            if not confirm or version == document.version or not is_ours:
                return
        self._show(document.uri, document.version, converted)

    def _without_held(self, document: Document, found: list[Published]) -> list[Published]:
        """Less what typing explains, and with what that has hidden for the moment."""
        standing = self._standing.get(document.uri, [])
        known = {_identity(old) for old in standing}
        held = [new for new in found if _identity(new) not in known and self._is_explained(new)]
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

    def _is_explained(self, found: Published) -> bool:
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

    def _gather(self) -> dict[str, list[Published]]:
        gathered: dict[str, list[Published]] = {}
        for document in self._documents:
            for found in document.analysis.found():
                file = found.diagnostic.file
                gathered.setdefault(file, []).append(found)
                for echo in filter(None, (_echo(found, document), self._cause(found))):
                    gathered.setdefault(echo.diagnostic.file, []).append(echo)
        return gathered

    def _cause(self, found: Published) -> Published | None:
        """A failed import, on the line at fault, if that file is open."""
        failure = found.diagnostic
        cause = next(iter(failure.related), None) if failure.code == "import" else None
        opened = self._documents.at(cause.file) if cause and cause.file != failure.file else []
        if not (cause and opened) or opened[-1].analysis.own:
            return None
        importer = Related(failure.file, failure.line, "imported here")
        return replace(found, diagnostic=_moved(failure, cause.file, cause.line, importer))

    def _convert_all(self, found: list[Published], text: Text | None) -> list[types.Diagnostic]:
        """Kernels that share a fault share its message."""
        unique: dict[tuple[int, int, str, str], types.Diagnostic] = {}
        for published in found:
            if converted := self._convert(published, text or published.text):
                start, diagnostic = converted.range.start, published.diagnostic
                key = (start.line, start.character, diagnostic.code, diagnostic.message)
                unique.setdefault(key, converted)
        return [unique[key] for key in sorted(unique)]

    def _convert(self, found: Published, text: Text) -> types.Diagnostic | None:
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
        links = self._abilities.has("text_document.publish_diagnostics.related_information")
        related = [self._related(found, one) for one in diagnostic.related] if links else []
        return types.Diagnostic(
            place,
            "\n".join([diagnostic.message, *footnotes(diagnostic, with_related=not links)]),
            _SEVERITIES[diagnostic.severity],
            diagnostic.code,
            source="tld",
            related_information=related or None,
        )

    def _related(self, found: Published, related: Related) -> types.DiagnosticRelatedInformation:
        then, opened = found.texts[related.file], self._documents.at(related.file)
        now = opened[-1].text if opened else then
        line = then.nearest_in(now, related.line)
        place = self._documents.lines(now, line, line)
        return types.DiagnosticRelatedInformation(
            types.Location(self._documents.uri_of(related.file), place), related.message
        )


def _gist(diagnostic: types.Diagnostic) -> tuple[str, str]:
    return str(diagnostic.code), diagnostic.message.partition("\n")[0]


def _identity(found: Published) -> tuple[str, str, str]:
    diagnostic = found.diagnostic
    return diagnostic.kernel or "", diagnostic.code, diagnostic.message


def _echo(found: Published, document: Document) -> Published | None:
    """An error in another file is also shown in the kernel that it hurts."""
    original, outline = found.diagnostic, document.analysis.outline
    kernel = document.analysis.kernels.get(original.kernel or "")
    if original.file == document.path or original.severity != "error" or not kernel or not outline:
        return None
    call = next((related for related in original.related if related.file == document.path), None)
    there = Related(original.file, original.line, "the error is here")
    echo = _moved(original, document.path, call.line if call else kernel.extent.line, there)
    return replace(found, diagnostic=echo, texts={document.path: outline} | found.texts)


def _moved(diagnostic: Diagnostic, file: str, line: int, back: Related) -> Diagnostic:
    helps = [related for related in diagnostic.related if related.message.startswith("help: ")]
    return diagnostic._replace(
        file=file, line=line, column=0, end_line=line, related=[back, *helps]
    )
