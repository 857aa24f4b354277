"""Lists the specializations of a kernel, for the user to choose the one that is shown."""

from typing import NamedTuple

from tld import _rendering
from tld._protocol import editing
from tld_lsp.analysis import KernelState


class Choice(NamedTuple):
    """One specialization in the list."""

    label: str  # identifies it to the daemon
    title: str  # shows how it differs from the others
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
