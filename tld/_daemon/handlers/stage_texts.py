"""This module prints a kernel as it is at one stage, for `tld inspect` and `tld diff`."""

from tld import _device_compiler
from tld._daemon.app import Daemon
from tld._daemon.base.scope import Scope
from tld._daemon.build import history
from tld._daemon.stages.outcome import Outcome
from tld._errors import UsageError
from tld._protocol import jobs, targets
from tld._protocol.benching import Sass
from tld._protocol.model import Stage
from tld._resources import occupancy

NEEDS = {"tir": Stage.ELABORATE} | dict.fromkeys(("resources", "sass", "cubin"), Stage.LINK)


async def text_of(daemon: Daemon, scope: Scope, outcome: Outcome, stage: str) -> str:
    """Returns a kernel's text at the named stage, or "" if the kernel did not get that far."""
    unit, lowered, plan = outcome.elaborated.unit, outcome.lowered, outcome.plan
    if unit is None:
        return ""
    if stage == "tir":
        return unit.script
    if stage == "passes":
        runs = await daemon.compilation.collect(scope, outcome.toolchain, jobs.Trace(unit))
        return "\n".join(
            f"== {run.name}: {run.seconds * 1000:.1f} ms"
            + (f"\n{run.diff}" if run.diff else ", no change")
            for run in runs
        )
    if lowered is None or plan is None:
        return ""
    if stage == "ptx":
        if unit.target == targets.CPU:
            raise UsageError("target c has no PTX")
        job = jobs.CompileDevice(plan.device._replace(may_cut=False), ptx=True)
        binary = (await daemon.compilation.collect(scope, outcome.toolchain, job))[-1]
        if not binary.code:  # a real build puts the compiler's errors on their lines
            outcome.by_stage.clear()
            outcome.status = "building"
            await daemon.builder.link(scope, outcome)
        return str(binary.code.rstrip(b"\0").decode(errors="replace"))
    if stage == "key":
        rows = {"key": plan.key, **history.key_inputs(outcome)}
        if why := outcome.elaborated.inputs.unkeyed:
            rows["elaborated"] = f"for each request, since {why}"
        return _table(rows)
    if stage == "sass":
        return (
            _with_lines(await daemon.machine_code.sass(scope, outcome), outcome)
            if outcome.library
            else ""
        )
    if stage == "resources":
        await daemon.builder.dry_run(scope, outcome)
        return "\n\n".join(filter(None, (_resources(outcome), _dry_run(outcome))))
    texts = {"lowered": lowered.script, "cuda": lowered.device_source, "host": lowered.host_source}
    return texts[stage]


def _with_lines(sass: Sass, outcome: Outcome) -> str:
    """Returns the SASS with a comment wherever the line of Python changes."""
    rows, last = [], 0
    for row, site in zip(sass.text.split("\n"), sass.row_sources, strict=True):
        line = outcome.elaborated.sites[site - 1].outermost.line if site else last
        rows.append(f"{row:<72} // line {line}" if line != last else row)
        last = line
    return "\n".join(rows)


def _resources(outcome: Outcome) -> str:
    sections = []
    for launch in outcome.report().launches:
        rows = {
            "kernel": launch.name,
            "grid": " × ".join(launch.grid),
            "threads": " × ".join(launch.block),
            "shared memory": f"{launch.shared_bytes} bytes",
        }
        if launch.registers is not None and outcome.library:
            rows["registers"] = str(launch.registers)
            rows["spills"] = f"{launch.spill_bytes} bytes"
            if found := occupancy(launch, outcome.library.target):
                rows["occupancy"] = f"{found.percent}%, limited by {found.limit}"
            rows["compiled by"] = outcome.library.compiler
            if state := _device_compiler.VERIFICATIONS.get(outcome.library.verification):
                rows["compiled by"] += f", {state}"
        sections.append(_table(rows))
    return "\n\n".join(sections) or "no device kernels"


def _dry_run(outcome: Outcome) -> str:
    if (report := outcome.dry_run) is None:
        return ""
    rows = {"dry run": report.covered or "none"}
    if report.gaps:
        rows["not covered"] = "; ".join(gap.what for gap in report.gaps)
    costs: dict[int, list[str]] = {}
    for traffic in report.traffic:
        line = outcome.elaborated.sites[traffic.site - 1].outermost.line
        costs.setdefault(line, []).append(traffic.in_words())
    for line in sorted(costs):
        rows[f"line {line}"] = "; ".join(dict.fromkeys(costs[line]))
    return _table(rows)


def _table(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{name + ':':<{width}}{value}" for name, value in rows.items())
