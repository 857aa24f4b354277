"""Formats tables of specializations, for a terminal or for Markdown."""

import re
from typing import Any

from tld import _rendering, _resources
from tld._protocol.model import KernelReport


def plain(rows: list[list[str]]) -> str:
    """Aligns rows in columns, the first being the head.

    A row's last cell may overrun its column.
    """
    rows = [[" ".join(_rendering.printable(cell).split()) for cell in row] for row in rows]
    widths = [
        max(len(row[column]) for row in rows if column < len(row) - 1)
        for column in range(len(rows[0]) - 1)
    ]
    padded = ([*map(str.ljust, row[:-1], widths), row[-1]] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def markdown(rows: list[list[str]]) -> str:
    head, *body = ([escaped(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])


def escaped(text: str) -> str:
    """Returns text on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*_|<>\[\]~&@#$!])", r"\\\1", " ".join(_rendering.printable(text).split()))


def resources_json(report: KernelReport) -> list[dict[str, Any]]:
    listed = []
    for launch in report.launches:
        occupancy = _resources.occupancy(launch, report.target)
        fields = ("name", "grid", "block", "shared_bytes", "registers", "spill_bytes")
        entry = {name: getattr(launch, name) for name in fields}
        listed.append(entry | {"occupancy_percent": occupancy and occupancy.percent})
    return listed


def figures(report: KernelReport) -> dict[str, str]:
    """Returns a specialization's cells by column. With several launches, each cell lists them."""
    launches = resources_json(report)

    def cell(name: str, show: Any = str) -> str:
        return ", ".join("-" if one[name] is None else show(one[name]) for one in launches) or "-"

    return {
        "shared memory": cell("shared_bytes", lambda count: f"{round(count / 1024, 1):g} KiB"),
        "registers": cell("registers"),
        "spills": cell("spill_bytes", _resources.size),
        "occupancy": cell("occupancy_percent", "{}%".format),
        "instructions": ", ".join(report.instructions) or "-",
    }


def resources(reports: list[KernelReport]) -> str:
    """Returns the table of `tld inspect --stage resources`."""
    rows = [["specialization", "fits", *figures(reports[0])]]
    for label, report in zip(_rendering.labels(reports), reports, strict=True):
        if why := report.error or report.reason:
            rows.append([label, "no", why.partition("\n")[0]])
        else:
            rows.append([label, "yes", *figures(report).values()])
    return plain(rows)
