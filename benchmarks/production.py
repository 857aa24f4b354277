"""Edits of large kernels, through `tld build`, the editor and `tld run`, beside stock.

`python -m benchmarks.production KERNELS.toml` takes the kernels of any checkout.
"""

import argparse
import asyncio
import os
import re
import statistics
import sys
import time
import tomllib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness
from benchmarks.editor import Editor
from benchmarks.harness import Row

OWN_KERNELS = Path(__file__).parent / "kernels" / "large.toml"
EDITS = ("never seen", "a constant", "a statement", "a size", "a tile or num_stages")


class Version(NamedTuple):
    """A kernel's file and call, after one edit."""

    text: str
    call: str


class Case(NamedTuple):
    file: Path
    call: str
    store: str
    size: list[str]
    tuning: list[str]
    path: tuple[str, ...] = ()
    group: str = ""

    @property
    def name(self) -> str:
        return re.match(r"\w+", self.call)[0]

    def versions(self) -> list[Version]:
        """Returns the kernel after each of `EDITS`. Each edit keeps the one before."""
        text, call = self.file.read_text(), self.call
        target = re.split(r" [-+*/]?= ", self.store)[0]
        first, second = (f"{self.store} * {harness.new_constant()}" for _ in range(2))
        indent = re.search(rf"(?m)^( *){re.escape(self.store)}", text)[1]
        added = f"{second}\n{indent}{target} += {target} * {target}"
        versions = [Version(text.replace(self.store, new), call) for new in (first, second, added)]
        for old, new in (self.size, self.tuning):
            text, call = versions[-1]
            if old in call:
                versions.append(Version(text, call.replace(old, new)))
            else:
                versions.append(Version(text.replace(old, new), call))
        return versions

    def with_directive(self, version: Version) -> str:
        """Returns the file's text, with a comment that states the call's arguments."""
        arguments = version.call.partition("(")[2].removesuffix(")").replace(")(", ", ")
        return f"{version.text}\n# <typecheck> kernel={self.name}, {arguments}\n"


class Times(NamedTuple):
    ours: list[float]
    stock: list[float]


def cases_in(listing: Path) -> list[Case]:
    def case(file: str, path: list[str] | None = None, **rest: object) -> Case:
        folders = tuple(str((listing.parent / folder).resolve()) for folder in path or [])
        return Case((listing.parent / file).resolve(), path=folders, **rest)

    return [case(**table) for table in tomllib.loads(listing.read_text())["kernel"]]


def _through_build(case: Case, versions: list[Version], file: Path) -> Times:
    ours = []
    for version in versions:
        time.sleep(harness.PAUSE_SECONDS)
        file.write_text(case.with_directive(version))
        started = time.perf_counter()
        report = harness.tld("build", f"{file}:{case.name}")
        ours.append(time.perf_counter() - started)
        assert "1 built" in report, report
    return Times(ours, [whole for whole, _ in _stock_times(versions, file)])


def _through_editor(case: Case, versions: list[Version], file: Path) -> Times:
    async def type_each() -> list[float]:
        editor = Editor(file.parent)
        await editor.start()
        await editor.open(file.name, harness.REFERENCE.read_text())
        seconds = []
        for version in versions:
            seconds.append(await editor.replace_text(case.with_directive(version)))
            await editor.settled()
        await editor.stop()
        return seconds

    ours = asyncio.run(type_each())
    return Times(ours, [lowering for _, lowering in _stock_times(versions, file)])


def _through_run(case: Case, versions: list[Version], file: Path) -> Times:
    def run_each(*command: object) -> Iterator[float]:
        for version in versions:
            file.write_text(f"{version.text.replace('__main__', 'never')}\n{version.call}\n")
            yield harness.timed(harness.run, *command, file)

    ours = list(run_each(*harness.TLD, "run"))
    harness.tld("stop")
    return Times(ours, list(run_each(sys.executable)))


INTERFACES: dict[str, tuple[Callable[[Case, list[Version], Path], Times], str]] = {
    "build": (_through_build, "stock compile, warm"),
    "editor": (_through_editor, "stock lowering, warm"),
    "run": (_through_run, "the script with stock"),
}


def _stock_times(versions: list[Version], file: Path) -> list[tuple[float, float]]:
    harness.tld("stop")  # or the daemon would verify its builds beside the peer
    with harness.warm_tilelang() as stock:
        stock(Path("reference.py"), "scale_add()")
        times = []
        for version in versions:
            file.write_text(version.text)
            times.append(stock(file, version.call))
    return times


def time_case(case: Case, interface: str) -> Times:
    """The daemon is new, and has built only the reference kernels."""
    with harness.fresh_workspace() as root:
        folders = [*case.path, str(case.file.parent), os.environ.get("PYTHONPATH", "")]
        os.environ["PYTHONPATH"] = ":".join(filter(None, folders))
        (root / "tld.toml").write_text("rehearse = false\n")
        harness.tld("build", "reference.py")
        return INTERFACES[interface][0](case, case.versions(), root / "edited.py")


def _means(rows: list[list[float]]) -> list[float]:
    return [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]


def measure(repeats: int) -> Iterator[Row]:
    cases = cases_in(OWN_KERNELS)
    for interface, (_, peer) in INTERFACES.items():
        rounds = [[time_case(case, interface) for case in cases] for _ in range(repeats)]
        ours = [_means([times.ours for times in one]) for one in rounds]
        stock = [_means([times.stock for times in one]) for one in rounds]
        for index, edit in enumerate(EDITS):
            samples = ([means[index] for means in side] for side in (ours, stock))
            yield Row(f"Large kernels, {interface}, {edit}", peer, *samples)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.production", description=__doc__)
    parser.add_argument("kernels", type=Path, nargs="?", default=OWN_KERNELS)
    parser.add_argument("--interface", choices=INTERFACES, default="build")
    parser.add_argument("--jobs", type=int, default=1, help="kernels at once; each wants 2 cores")
    options = parser.parse_args()
    cases = cases_in(options.kernels)
    groups: dict[str, list[list[float]]] = {}
    print(f"| Kernel | Stock | {' | '.join(EDITS)} |\n{'|---' * (2 + len(EDITS))}|")
    with ProcessPoolExecutor(options.jobs) as pool:
        futures = {pool.submit(time_case, case, options.interface): case for case in cases}
        for future in as_completed(futures):
            case = futures[future]
            if error := future.exception():
                print(f"{case.name}: {str(error)[-1000:]}", file=sys.stderr)
                continue
            times = future.result()
            ratios = [stock / ours for ours, stock in zip(*times, strict=True)]
            groups.setdefault(case.group, []).append(ratios)
            _print_row(f"{case.file.name}:{case.name}", f"{times.stock[0]:.1f} s", ratios)
    for group, rows in groups.items():
        _print_row(f"Geometric mean of {len(rows)} {group}".strip(), "", _means(rows))


def _print_row(name: str, stock: str, ratios: list[float]) -> None:
    print(f"| {name} | {stock} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
