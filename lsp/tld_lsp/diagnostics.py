"""Publishes diagnostics, each moved to where its line is now."""

from collections.abc import Callable, Iterator

from lsprotocol import types

from tld._protocol.model import Diagnostic, Related
from tld._rendering import footnotes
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
        self, documents: Documents, send: Callable[[types.PublishDiagnosticsParams], None]
    ) -> None:
        self._documents = documents
        self._send = send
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

    def _show(self, uri: str, version: int | None, diagnostics: list[types.Diagnostic]) -> None:
        self._shown[uri] = (version, diagnostics)
        self._send(types.PublishDiagnosticsParams(uri, diagnostics, version))

    def _gather(self) -> dict[str, list[Published]]:
        gathered: dict[str, list[Published]] = {}
        for document in self._documents:
            for found in document.analysis.found():
                file = found.diagnostic.file
                gathered.setdefault(file, []).append(found)
                if not self._documents.at(file) and (echo := _echo(found, document)):
                    gathered.setdefault(document.path, []).append(echo)
        return gathered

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
        return types.Diagnostic(
            place,
            "\n".join([diagnostic.message, *footnotes(diagnostic, with_related=False)]),
            _SEVERITIES[diagnostic.severity],
            diagnostic.code,
            source="tld",
            related_information=[self._related(found, related) for related in diagnostic.related]
            or None,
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


def _echo(found: Published, document: Document) -> Published | None:
    """An error in a file that is not open would go unseen, so it is also shown where it hurts."""
    original, outline = found.diagnostic, document.analysis.outline
    kernel = document.analysis.kernels.get(original.kernel or "")
    if original.severity != "error" or not kernel or not outline:
        return None
    call = next((related for related in original.related if related.file == document.path), None)
    line = call.line if call else kernel.extent.line
    echo: Diagnostic = original._replace(
        file=document.path,
        line=line,
        column=0,
        end_line=line,
        related=[Related(original.file, original.line, "the error is here")],
        fix=None,
    )
    return Published(echo, {document.path: outline} | found.texts, found.stage, found.provisional)
