"""Shows the kernels of `tld watch`, as a live table on a terminal and as plain lines elsewhere."""

import itertools
from typing import Self

import click
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from tld import _rendering, _resources
from tld._cli import output
from tld._protocol.model import Diagnostic, KernelReport
from tld._protocol.requests import Snapshot

_MOST_URGENT_FIRST = ("failed", "building", "built", "unspecialized", "checked", "cached")
_SEVERITIES = ("error", "warning", "info")


class PlainLines:
    """Prints a line for each kernel whose result has changed, and a summary when all is built."""

    def __init__(self) -> None:
        self._results: set[object] = set()
        self._diagnostics: list[Diagnostic] = []
        self._summarized: tuple[int, str] | None = None

    def show(self, snapshot: Snapshot) -> None:
        report = snapshot.report
        done = {_result(kernel): kernel for kernel in report.kernels if kernel.status != "building"}
        for result, kernel in done.items():
            if result not in self._results:
                click.echo(output.kernel_line(kernel))
        new = [found for found in report.diagnostics if found not in self._diagnostics]
        output.print_diagnostics(new)
        if not snapshot.settled:
            self._results |= done.keys()
            self._diagnostics += new
            return
        self._results, self._diagnostics = set(done), list(report.diagnostics)
        summary = output.summary(report)
        if (snapshot.generation, summary) != self._summarized:
            click.echo(f"watching: {summary}")
        self._summarized = (snapshot.generation, summary)


class LiveTable:
    """Draws a table of kernels above the diagnostics, cut to fit the window."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._live = Live(self, refresh_per_second=1)

    def __enter__(self) -> Self:
        self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._live.refresh()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self._snapshot is None:
            yield Text("looking for kernels", style="dim")
            return
        report, height = self._snapshot.report, console.height - 3
        diagnostics = sorted(
            report.diagnostics, key=lambda diagnostic: _SEVERITIES.index(diagnostic.severity)
        )
        messages = Group(
            *(Text.from_ansi(output.full(diagnostic) + "\n") for diagnostic in diagnostics)
        )
        below = console.render_lines(messages, options, pad=False)
        rows = max(height - len(below), height // 3, 3) - 2
        above = console.render_lines(_table(report.kernels, rows), options, pad=False)
        for line in [*above, [], *below][:height]:
            yield from line
            yield Segment.line()
        state = "watching" if self._snapshot.settled else "building"
        yield Text.assemble((state, "bold"), f"  {output.summary(report)}", no_wrap=True)


def _result(kernel: KernelReport) -> object:
    return (kernel.file, kernel.name, str(kernel.args), kernel.key, kernel.status == "failed")


def _table(kernels: list[KernelReport], rows: int) -> Table:
    table = Table(box=None, header_style="bold dim", pad_edge=False, expand=True)
    table.add_column("kernel", no_wrap=True, max_width=40)
    table.add_column("arguments", no_wrap=True, ratio=1)
    table.add_column("state", no_wrap=True)
    for heading in ("time", "shared", "registers"):
        table.add_column(heading, justify="right", no_wrap=True)
    urgent = sorted(range(len(kernels)), key=lambda i: _MOST_URGENT_FIRST.index(kernels[i].status))
    shown = sorted(urgent if len(kernels) <= rows else urgent[: rows - 1])
    labels = _labels(kernels)
    for index in shown:
        table.add_row(*_cells(kernels[index], labels[index]))
    if len(shown) < len(kernels):
        table.add_row(Text(f"and {len(kernels) - len(shown)} more", style="dim"))
    return table


def _labels(kernels: list[KernelReport]) -> list[str]:
    """Returns each row's arguments. The specializations of one kernel must be adjacent."""
    found = []
    for _, run in itertools.groupby(kernels, lambda kernel: (kernel.file, kernel.name)):
        own = list(run)
        found += _rendering.labels(own) if len(own) > 1 else [_rendering.arguments(own[0].args)]
    return found


def _cells(kernel: KernelReport, label: str) -> list[Text]:
    shared = max((launch.shared_bytes for launch in kernel.launches), default=0)
    registers = max((launch.registers or 0 for launch in kernel.launches), default=0)
    spills = any(launch.spill_bytes for launch in kernel.launches)
    file = _rendering.printable(kernel.file.rpartition("/")[2])
    return [
        Text.assemble((f"{file}:", "dim"), (kernel.name, "bold")),
        Text(_rendering.printable(label)),
        Text(kernel.status, style=output.STATUS_COLORS[kernel.status]),
        Text(f"{kernel.seconds:.2f} s" if kernel.status in ("built", "failed") else ""),
        Text(_resources.size(shared) if shared else ""),
        Text(f"{registers or ''}{', spills' if spills else ''}", style="yellow" if spills else ""),
    ]
