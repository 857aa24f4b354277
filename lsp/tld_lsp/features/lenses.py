"""Makes code lenses: the specialization above each kernel, and the resources above each launch."""

from collections.abc import Iterator

from lsprotocol import types

from tld import _resources
from tld._protocol import targets
from tld_lsp.analysis import KernelState
from tld_lsp.documents import Document, Documents
from tld_lsp.features import choices, commands

_MAX_TITLE = 36  # so that a kernel's lenses fit in half a window


def lenses(documents: Documents, document: Document) -> list[types.CodeLens]:
    parsed_text, text, found = document.analysis.parsed_text, document.text, []
    for kernel in document.analysis.kernels.values():
        head = parsed_text.line_in(text, kernel.extent.first_line) if parsed_text else None
        if head is None or kernel.report is None or kernel.report.status == "unspecialized":
            continue
        titles = [(head, title, command) for title, command in _above_kernel(kernel)]
        titles += [
            (line or head, title, commands.SHOW_CUDA)
            for line, title in _above_launches(document, kernel)
        ]
        found += [
            types.CodeLens(
                documents.lines(text, line, line),
                types.Command(title, command, arguments=[document.uri, kernel.extent.name]),
            )
            for line, title, command in titles
        ]
    return found


def _above_kernel(kernel: KernelState) -> Iterator[tuple[str, str]]:
    yield _specialization(kernel), commands.CHOOSE
    if shown := kernel.shown:
        yield "show TIR", commands.SHOW_TIR
        if shown.code.device_source:
            on_cpu = shown.view.report.target == targets.CPU
            yield "show C" if on_cpu else "show CUDA", commands.SHOW_CUDA


def _specialization(kernel: KernelState) -> str:
    """Returns the title of the lens that names the specialization which is shown."""
    found, title = choices.of(kernel), choices.current_title(kernel)
    if len(title) > _MAX_TITLE:
        arguments, _, target = title.rpartition(" for ")
        ending = f"... for {target}"
        if arguments:
            title = arguments[: _MAX_TITLE - len(ending)] + ending
        else:
            title = f"{title[:_MAX_TITLE]}..."
    notes = []
    if kernel.report and kernel.report.args_from == "guess":
        notes.append("guessed")
    for number, choice in enumerate(found, 1):
        if choice.current and len(found) > 1:
            notes.append(f"{number} of {len(found)}")
    if kernel.choice_is_gone:
        notes.append("the chosen one is gone")
    return f"{title} ({', '.join(notes)})" if notes else title


def _above_launches(document: Document, kernel: KernelState) -> Iterator[tuple[int | None, str]]:
    shown, report = kernel.shown, kernel.report
    if shown is None or report is None or report.target == targets.CPU:
        return
    sites = dict(enumerate(shown.view.sites, 1))
    for launch in report.launches:
        place = sites[launch.site].outermost if launch.site in sites else None
        is_here = place is not None and place.file == document.path
        line = shown.text.line_in(document.text, place.line) if place and is_here else None
        used = _resources.summary(launch, report.target)
        yield line, f"stale: {used}" if kernel.is_stale else used
