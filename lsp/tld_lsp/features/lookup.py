"""Finds the TIR statements and generated lines that a line in the editor became."""

from dataclasses import dataclass
from functools import cached_property

from tld._protocol.jobs import StatementFacts
from tld_lsp.analysis import CodeView, KernelState
from tld_lsp.documents import Document, Documents


@dataclass
class SourceStatement:
    """A statement of an open file, in the text that a kernel's view was made from."""

    document: Document
    kernel: KernelState
    shown: CodeView
    lines: range

    @cached_property
    def sites(self) -> set[int]:
        return self.shown.sites_at(self.document.path, self.lines)

    @property
    def staleness(self) -> str:
        """Returns a notice for a view that is not of the present text, or else an empty string."""
        if self.kernel.is_stale:
            return "Stale: from the last good build, since the present text does not compile."
        if self.shown.texts[self.document.path].digest != self.document.text.digest:
            return "Stale: from the last good build, while the present text is checked."
        return ""

    def statements(self) -> list[StatementFacts]:
        return [
            statement
            for statement in self.shown.code.facts.statements
            if statement.site in self.sites
        ]

    def sites_within(self) -> set[int]:
        """Returns the statement's sites, with those of its body."""
        return self.sites.union(*(statement.inner for statement in self.statements()))

    def device_lines(self) -> list[int]:
        """Returns the indices of the statement's lines in the device source."""
        sites = self.sites_within()
        return [n for n, site in enumerate(self.shown.code.device_sites) if site in sites]


def statement_at(documents: Documents, document: Document, line: int) -> SourceStatement | None:
    """Returns the statement at a line, in its own kernel or in an open one that calls its macro."""
    own = document.analysis.kernel_at(document.text, line)
    if own and own.shown:
        return statement_in(own, own.shown, document, line)
    for other in reversed(list(documents)):
        for kernel in other.analysis.kernels.values():
            if kernel.shown and document.path in kernel.shown.texts:
                source_statement = statement_in(kernel, kernel.shown, document, line)
                if source_statement.sites:
                    return source_statement
    return None


def statement_in(
    kernel: KernelState, shown: CodeView, document: Document, line: int
) -> SourceStatement:
    """Returns the statement at a line in one kernel's view. It has no lines if the line is new."""
    text = shown.texts[document.path]
    then = document.text.line_in(text, line)
    return SourceStatement(document, kernel, shown, text.statement_at(then) if then else range(0))
