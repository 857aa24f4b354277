"""Offers code actions: apply a fix, ignore a warning, insert a directive, or trust a folder."""

import re
from collections.abc import Iterator

from lsprotocol import types

from tld._protocol.model import Fix
from tld._source.text import split_comment
from tld_lsp.analysis import TrackedDiagnostic
from tld_lsp.documents import Document
from tld_lsp.features import commands
from tld_lsp.session import Session

_IGNORE_LIST = re.compile(r"#\s*tld\s*:\s*ignore\[[^\]]*")
_IGNORE = "Ignore"
_QUICK_FIX, _REWRITE = types.CodeActionKind.QuickFix, types.CodeActionKind.RefactorRewrite


def actions(
    session: Session, document: Document, params: types.CodeActionParams
) -> list[types.CodeAction]:
    """Returns the actions for a range, of the kinds that the maker has asked for."""
    first, last = params.range.start.line, params.range.end.line
    maker, found = _ActionMaker(session, document), list[types.CodeAction]()
    about_arguments = []
    for tracked, shown in session.publisher.within(document):
        if shown.range.start.line <= last and first <= shown.range.end.line:
            found += maker.for_diagnostic(tracked, shown)
            if shown.code == "unspecialized":
                about_arguments.append(shown)
    found += maker.directive(first + 1, about_arguments)
    found.sort(key=lambda action: action.title.startswith(_IGNORE))
    only = params.context.only
    unique = {action.title: action for action in found}.values()
    return [a for a in unique if not only or any(f"{a.kind}.".startswith(f"{k}.") for k in only)]


class _ActionMaker:
    """Makes the code actions of one document."""

    def __init__(self, session: Session, document: Document) -> None:
        self._session = session
        self._document = document
        self._text = document.text

    def for_diagnostic(
        self, found: TrackedDiagnostic, shown: types.Diagnostic
    ) -> Iterator[types.CodeAction]:
        diagnostic, line = found.diagnostic, shown.range.start.line + 1
        written = self._text.line(line)
        code, comment = split_comment(written)
        if diagnostic.code == "untrusted":
            title = f"Trust {self._session.folders.folder_to_trust(self._document.path)}"
            command = types.Command(title, commands.TRUST, arguments=[self._document.uri])
            yield types.CodeAction(title, _QUICK_FIX.value, [shown], command=command)
            return
        for fix in diagnostic.fixes:
            if action := self._fix_action(found, fix, shown):
                yield action
        if diagnostic.severity != "error" and not code.endswith("\\"):
            title = f"{_IGNORE} {diagnostic.code} on this line"
            if listed := _IGNORE_LIST.search(written, len(code) if comment else len(written)):
                end = listed.end()
                yield self._edit(title, line, end, end, f", {diagnostic.code}", [shown])
            else:
                new = f"  # tld: ignore[{diagnostic.code}]"
                yield self._edit(title, line, len(written.rstrip()), len(written), new, [shown])

    def _fix_action(
        self, found: TrackedDiagnostic, fix: Fix, shown: types.Diagnostic
    ) -> types.CodeAction | None:
        """Returns the action that applies a fix, or None if its lines have been edited."""
        documents, then = self._session.documents, found.texts[fix.file]
        opened = documents.at(fix.file)
        now = opened[-1].text if opened else then
        edits = []
        for was, column, end_column, new in fix.replacements:
            line = then.line_in(now, was)
            if line is None or then.line(was) != now.line(line):
                return None
            ends = (documents.position(now, line, at) for at in (column, end_column))
            edits.append(types.TextEdit(types.Range(*ends), new))
        is_own = fix.file == self._document.path
        uri = self._document.uri if is_own else documents.uri_of(fix.file)
        edit = types.WorkspaceEdit({uri: edits})
        is_best = fix is found.diagnostic.fixes[0]
        may_prefer = self._session.editor_supports("text_document.code_action.is_preferred_support")
        return types.CodeAction(
            fix.title, _QUICK_FIX.value, [shown], (is_best and may_prefer) or None, edit=edit
        )

    def directive(self, line: int, resolves: list[types.Diagnostic]) -> Iterator[types.CodeAction]:
        """Yields an action that inserts a directive, if `line` is in the head of a kernel."""
        if not self._document.is_kernel_file:
            return
        for kernel in self._document.source().kernels:
            head = self._text.statement_at(kernel.line)
            if kernel.parameters.names and kernel.takes_arguments and line in head:
                state = self._document.analysis.kernels.get(kernel.name)
                known = state.shown.view.arguments if state and state.shown else {}
                names, defaults = kernel.parameters.names, kernel.parameters.defaults
                values = known or {name: defaults.get(name, "...") for name in names}
                stated = ", ".join(f"{name}={value}" for name, value in values.items())
                written = self._text.line(kernel.first_line)
                indent = written[: len(written) - len(written.lstrip())]
                newline = "\r\n" if "\r\n" in self._text.source else "\n"
                new = f"{indent}# tld: {' '.join(stated.splitlines())}{newline}"
                title = f"Insert a directive with arguments for {kernel.name}"
                yield self._edit(title, kernel.first_line, 0, 0, new, resolves)

    def _edit(
        self,
        title: str,
        line: int,
        start: int,
        end: int,
        new: str,
        resolves: list[types.Diagnostic],
    ) -> types.CodeAction:
        ends = (self._session.documents.position(self._text, line, at + 1) for at in (start, end))
        edit = types.WorkspaceEdit({self._document.uri: [types.TextEdit(types.Range(*ends), new)]})
        kind = _QUICK_FIX if resolves else _REWRITE
        return types.CodeAction(title, kind.value, resolves or None, edit=edit)
