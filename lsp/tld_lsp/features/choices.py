"""The specializations of a kernel, as a user chooses among them."""

from typing import NamedTuple

from tld import _rendering
from tld._protocol import editing
from tld_lsp.analysis import KernelState


class Choice(NamedTuple):
    label: str  # by which it is chosen
    title: str  # what tells it from the others
    current: bool
    failed: bool


def of(kernel: KernelState | None) -> list[Choice]:
    if kernel is None:
        return []
    reports, found = kernel.reports, dict[str, Choice]()
    differing = _rendering.differing_arguments(reports)
    for index, report in enumerate(reports):
        arguments = differing[index] if len(reports) > 1 else _rendering.arguments(report.args)
        title = " for ".join(filter(None, (arguments, report.target))) or "no arguments"
        label = editing.label(report)
        found.setdefault(
            label, Choice(label, title, index == kernel.current, report.status == "failed")
        )
    return list(found.values())


def current_title(kernel: KernelState) -> str:
    return next((choice.title for choice in of(kernel) if choice.current), "")
