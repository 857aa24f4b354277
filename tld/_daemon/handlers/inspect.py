"""`tld inspect` and `tld explain`."""

from tld import _device_compiler, _rendering
from tld._daemon.app import Daemon
from tld._daemon.base.scope import Asker, Scope
from tld._daemon.build import history
from tld._daemon.handlers.build import build_one_kernel
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._daemon.stages.outcome import Outcome
from tld._errors import UsageError
from tld._protocol import jobs, targets
from tld._protocol.model import Stage
from tld._protocol.requests import Explain, Inspect, Printed

_NEEDS = {"tir": Stage.ELABORATE, "resources": Stage.LINK}


@handles(Inspect)
async def inspect(daemon: Daemon, request: Inspect, exchange: Exchange) -> Printed:
    goal = _NEEDS.get(request.stage, Stage.LOWER)
    outcomes, diagnostics = await build_one_kernel(daemon, request.selection, goal)
    if not outcomes:
        return Printed("", diagnostics)
    outcome, note = outcomes[0], ""
    if outcome.status == "unspecialized":
        raise UsageError(f"{outcome.elaborated.findings[0].message}; give it with --arg NAME=VALUE")
    if len(outcomes) > 1:
        shown = _rendering.arguments(outcome.elaborated.args)
        note = f"showing the first of {len(outcomes)} specializations, {shown}; choose with --arg"
    scope = daemon.scopes.at(outcome.source.path, Asker(request.selection.context))
    text = await _stage_text(daemon, scope, outcome, request.stage)
    return Printed(text, [d for d in diagnostics if d.kernel is None] + outcome.diagnostics, note)


@handles(Explain)
async def explain(daemon: Daemon, request: Explain, exchange: Exchange) -> Printed:
    outcomes, diagnostics = await build_one_kernel(daemon, request.selection, Stage.LOWER)
    lines = []
    for outcome in outcomes:
        if outcome.plan and (unit := outcome.elaborated.unit):
            arguments = _rendering.arguments(outcome.elaborated.args)
            lines.append(
                f"{outcome.kernel.name}({arguments}) for {unit.target}, key {outcome.plan.key[:12]}"
            )
            reasons = daemon.history.reasons(outcome) or ["this is its first build"]
            lines += ["  " + reason.replace("\n", "\n  ") for reason in reasons]
    return Printed("\n".join(lines), diagnostics)


async def _stage_text(daemon: Daemon, scope: Scope, outcome: Outcome, stage: str) -> str:
    """Empty if the kernel did not get that far."""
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
        (binary,) = (
            await daemon.compilation.collect(
                scope, outcome.toolchain, jobs.CompileDevice(plan.device, ptx=True)
            )
        )[-1:]
        if not binary.code:
            outcome.diagnostics = []
            outcome.status = "building"
            await daemon.builder.advance(scope, outcome, Stage.LINK)
        return str(binary.code.rstrip(b"\0").decode(errors="replace"))
    if stage == "key":
        rows = {"key": plan.key, **history.key_inputs(outcome)}
        if why := outcome.elaborated.inputs.unkeyed:
            rows["elaborated"] = f"for each request, since {why}"
        return _table(rows)
    if stage == "resources":
        await daemon.builder.dry_run(scope, outcome)
        return "\n\n".join(filter(None, (_resources(outcome), _dry_run(outcome))))
    return {"lowered": lowered.script, "cuda": lowered.device_source, "host": lowered.host_source}[
        stage
    ]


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
        rows["not covered"] = "; ".join(report.gaps)
    costs: dict[int, list[str]] = {}
    for traffic in report.traffic:
        site = outcome.elaborated.sites[traffic.site - 1]
        line = site.calls[-1].line if site.calls else site.line
        costs.setdefault(line, []).append(traffic.in_words())
    for line in sorted(costs):
        rows[f"line {line}"] = "; ".join(dict.fromkeys(costs[line]))
    return _table(rows)


def _table(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{name + ':':<{width}}{value}" for name, value in rows.items())
