"""Stored lowerings of the sample kernels, so that the dry run is tested without a compiler.

After you add or change a sample, lower it:

    .venv/bin/python tests/support/lowerings.py

`--all` lowers every sample again, as after a change of TileLang or of what a `Listing` holds.
"""

import argparse
import functools
import hashlib
import itertools
import lzma
import re
import runpy
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

from dry_run_samples import TEXTS
from harness import DATA
from tld._protocol import targets, wire
from tld._protocol.dry_runs import DryRun, Listing
from tld._protocol.model import Finding
from tld_compiler.checking.dry_run import runner

STORED = DATA / "lowerings"
# A `# tld:` directive, and the function below it.
DIRECTIVE = re.compile(r"^# tld: (.*)\n(?:@.*\n)+def (\w+)", re.MULTILINE)


class Lowering(NamedTuple):
    """One specialization of a sample's kernel."""

    kernel: str
    args: dict[str, str]
    lines: list[int]  # the line of each site
    findings: list[Finding]  # from the checks that run during lowering
    listing: Listing


class Sample(NamedTuple):
    digest: str  # of the source
    lowerings: list[Lowering]


def check(name, **call):
    """Returns a sample's diagnostics, in the form and order of `tld check --json`."""
    diagnostics = []
    for lowering in read(name):
        lines = [0, *lowering.lines]  # sites count from 1
        diagnostics += [
            finding._asdict()
            | {"kernel": lowering.kernel, "args": lowering.args, "line": lines[finding.site]}
            | {"related": [{"line": lines[one.site]} for one in finding.related]}
            for finding in [*lowering.findings, *dry_run(lowering, **call).findings]
        ]
    return sorted(diagnostics, key=lambda each: (each["line"], each["code"]))


def dry_run(lowering, sizes=None, integers=None, tries_odd_size=False):
    return runner.report_on(DryRun(lowering.listing, sizes or {}, integers or {}, tries_odd_size))


def read(name, folder=STORED):
    """Returns the lowerings of a sample, and fails if they were made from another text."""
    assert is_current(name, folder), f"run `python {__file__}` to lower {name}"
    lowerings = load(name, folder).lowerings
    return [with_graph(one, zlib.compress(one.listing.graph, 0)) for one in lowerings]


def write(name, folder):
    """Lowers a sample and stores it. Graphs are stored uncompressed, for xz to compress."""
    text = TEXTS[name]
    lowerings = [with_graph(one, zlib.decompress(one.listing.graph)) for one in lower(text)]
    path = folder / f"{name}.xz"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(wire.pack(Sample(digest_of(text), lowerings))))


def load(name, folder):
    return wire.unpack(lzma.decompress((folder / f"{name}.xz").read_bytes()), Sample)


def is_current(name, folder):
    return (folder / f"{name}.xz").exists() and load(name, folder).digest == digest_of(TEXTS[name])


def digest_of(text):
    return hashlib.sha256(text.encode()).hexdigest()


def with_graph(lowering, graph):
    return lowering._replace(listing=lowering.listing._replace(graph=graph))


@functools.cache
def start_compiler():
    """Sets TileLang up as a toolchain server does, without the warm-up."""
    import tilelang  # noqa: F401  # it must come before `tvm`, of which it brings its own

    from tld_compiler.frontends.tilelang.ir import sites
    from tld_compiler.frontends.tilelang.private import pipeline

    pipeline.defer_device_compiles()
    sites.record_macro_calls()


def lower(text):
    """Yields a lowering for each jit function of a text, and each argument of its directive."""
    start_compiler()
    from tld_compiler.frontends.tilelang.ir import units
    from tld_compiler.frontends.tilelang.lower import lowering
    from tld_compiler.frontends.tilelang.private import jit

    directives = {name: stated for stated, name in DIRECTIVE.findall(text)}
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        print(text, file=file, flush=True)
        for name, kernel in runpy.run_path(file.name).items():
            for args in sweep_of(directives.get(name, "")) if jit.is_jit(kernel) else []:
                func, options = kernel.get_tir(**args), jit.options_of(kernel)
                merged = jit.with_function_options(func, options.out_idx, options.pass_configs, [])
                target = units.canonical_target(options.target) or targets.DEFAULT
                unit, places = units.unit_of(func, target, *merged)
                results = []
                lowering.lower(unit, results.append)
                lowered, _facts, listing = results
                assert lowered.signature, lowered.findings
                shown = {key: repr(value) for key, value in args.items()}
                lines = [place.line for place in places]
                yield Lowering(name, shown, lines, lowered.findings, listing)


def sweep_of(directive):
    """Returns each set of arguments that a directive such as `n=sweep(1, 2), m=3` states."""
    stated = eval(f"dict({directive})", {"sweep": lambda *values: list(values)})
    choices = [value if isinstance(value, list) else [value] for value in stated.values()]
    return [dict(zip(stated, values, strict=True)) for values in itertools.product(*choices)]


def main():
    parser = argparse.ArgumentParser(description="Lowers the samples that are new or changed.")
    parser.add_argument("names", nargs="*", help="lower only these samples")
    parser.add_argument("--all", action="store_true", help="lower unchanged samples too")
    parser.add_argument("--into", type=Path, default=STORED, help="the folder to write to")
    options = parser.parse_args()
    for name in options.names or sorted(TEXTS):
        if options.all or not is_current(name, options.into):
            print(name, flush=True)
            write(name, options.into)
    for path in options.into.rglob("*.xz"):
        if str(path.relative_to(options.into).with_suffix("")) not in TEXTS:
            path.unlink()


if __name__ == "__main__":
    main()
