"""This module answers `tld inspect` and `tld explain`."""

from tld import _rendering
from tld._daemon.app import Daemon
from tld._daemon.base.scope import Requester
from tld._daemon.handlers import stage_texts
from tld._daemon.handlers.build import build_one_kernel
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._errors import UsageError
from tld._protocol.jobs import Purpose
from tld._protocol.model import Stage
from tld._protocol.requests import Explain, Inspect, Printed


@handles(Inspect)
async def inspect(daemon: Daemon, request: Inspect, exchange: Exchange) -> Printed:
    goal = stage_texts.NEEDS.get(request.stage, Stage.LOWER)
    purpose: Purpose = "file" if request.stage == "cubin" else "check"
    outcomes, diagnostics = await build_one_kernel(daemon, request.selection, goal, purpose)
    if not outcomes:
        return Printed("", diagnostics)
    outcome, note = outcomes[0], ""
    if outcome.status == "unspecialized":
        raise UsageError(f"{outcome.elaborated.findings[0].message}; give it with --arg NAME=VALUE")
    if len(outcomes) > 1:
        shown = _rendering.arguments(outcome.elaborated.args)
        note = f"showing the first of {len(outcomes)} specializations, {shown}; choose with --arg"
    scope = daemon.scopes.at(outcome.source.path, Requester(request.selection.context))
    text, data = "", b""
    if request.stage != "cubin":
        text = await stage_texts.text_of(daemon, scope, outcome, request.stage)
    elif outcome.library:
        data = await daemon.machine_code.cubin(scope, outcome)
    own = [d for d in diagnostics if d.kernel is None] + outcome.diagnostics
    return Printed(text, own, note, data, [one.report() for one in outcomes])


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
