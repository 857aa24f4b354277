"""From a line in the editor to what it became."""

from dataclasses import dataclass
from functools import cached_property

from tld._protocol.jobs import StatementFacts
from tld_lsp.analysis import KernelState, Shown
from tld_lsp.documents import Document, Documents


@dataclass
class Spot:
    """A statement of an open file, in the text that a kernel's view was made from."""

    document: Document
    kernel: KernelState
    shown: Shown
    lines: range

    @cached_property
    def sites(self) -> set[int]:
        return self.shown.sites_at(self.document.path, self.lines)

    @property
    def staleness(self) -> str:
        """Empty if the view is of the present text."""
        if self.kernel.broken:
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
        return self.sites.union(*(statement.inner for statement in self.statements()))

    def device_lines(self) -> list[int]:
        """Indices into the lines of the device source."""
        sites = self.sites_within()
        return [n for n, site in enumerate(self.shown.code.device_sites) if site in sites]


def spot_at(documents: Documents, document: Document, line: int) -> Spot | None:
    """In the kernel that holds the line, or else in an open one that uses it as a macro's."""
    own = document.analysis.kernel_at(document.text, line)
    if own and own.shown:
        return spot_in(own, own.shown, document, line)
    for other in reversed(list(documents)):
        for kernel in other.analysis.kernels.values():
            if kernel.shown and document.path in kernel.shown.texts:
                spot = spot_in(kernel, kernel.shown, document, line)
                if spot.sites:
                    return spot
    return None


def spot_in(kernel: KernelState, shown: Shown, document: Document, line: int) -> Spot:
    text = shown.texts[document.path]
    then = document.text.line_in(text, line)
    return Spot(document, kernel, shown, text.statement_at(then) if then else range(0))
