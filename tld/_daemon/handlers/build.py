"""`tld build` and `tld check`."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tld._daemon.app import Daemon
from tld._daemon.base import notices
from tld._daemon.base.scope import Asker
from tld._daemon.build.builder import Observe
from tld._daemon.build.selection import Selected
from tld._daemon.diagnostics import locate
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._daemon.stages.outcome import Order, Outcome
from tld._errors import UsageError
from tld._protocol.model import Diagnostic, Stage
from tld._protocol.requests import Build, Progress, Report, Selection
from tld._store.store import LIBRARY


class Built(NamedTuple):
    outcomes: list[Outcome]
    diagnostics: list[Diagnostic]


@handles(Build)
async def build(daemon: Daemon, request: Build, exchange: Exchange) -> Report:
    async def run(observe: Observe) -> Built:
        selected = await daemon.selector.select(asker_of(request), request.selection.places)
        return await _build_files(daemon, selected, request.selection, request.goal, observe)

    return await reported(daemon, exchange, run)


def asker_of(request: Build) -> Asker:
    overrides = {name: json.loads(value) for name, value in request.settings.items()}
    return Asker(request.selection.context, overrides=overrides)


async def reported(
    daemon: Daemon, exchange: Exchange, run: Callable[[Observe], Awaitable[Built]]
) -> Report:
    """Run a build for a command, with progress on the way."""

    def observe(outcome: Outcome) -> None:
        if outcome.status != "building":
            exchange.send(Progress(outcome.report()))

    with notices.sent_to(exchange.send):
        outcomes, diagnostics = await run(observe)
        await daemon.cache.uploaded()  # in CI, the machine may end with this command
    reports = []
    for outcome in outcomes:
        path = None
        if outcome.library and outcome.plan:
            daemon.count_request(outcome.status == "cached")
            path = daemon.cache.path_on_disk(LIBRARY, outcome.plan.key)
        reports.append(outcome.report(path))
    return Report(reports, diagnostics)


async def build_one_kernel(daemon: Daemon, chosen: Selection, goal: Stage) -> Built:
    scope, source, kernel = await daemon.resolver.kernel(Asker(chosen.context), chosen.places[0])
    selected = Selected(scope, source, [kernel] if kernel else [])
    return await _build_files(daemon, [selected], chosen, goal, lambda _: None)


async def _build_files(
    daemon: Daemon, selected: list[Selected], chosen: Selection, goal: Stage, observe: Observe
) -> Built:
    diagnostics, builds = [], []
    async with asyncio.TaskGroup() as group:
        for scope, source, kernels in selected:
            diagnostics += locate.of_file(source, scope, daemon.files)
            if chosen.kwargs and len(kernels) > 1:
                kernels = [kernel for kernel in kernels if kernel.takes_arguments]
            order = Order(source, kernels, goal, kwargs=chosen.kwargs, options=chosen.options)
            builds.append(group.create_task(daemon.builder.build(scope, order, observe)))
    outcomes = [outcome for build in builds for outcome in build.result()]
    diagnostics += [diagnostic for outcome in outcomes for diagnostic in outcome.diagnostics]
    if chosen.kwargs and not outcomes and not diagnostics:
        raise UsageError("there is no kernel here that takes arguments")
    return Built(outcomes, locate.merged(diagnostics))
