"""`tld build` and `tld check`."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from tld._daemon.app import Daemon
from tld._daemon.base import notices
from tld._daemon.base.scope import Scope
from tld._daemon.build import selection
from tld._daemon.build.builder import Observer, Order
from tld._daemon.diagnostics import locate
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._daemon.stages.outcome import Outcome, Stage
from tld._errors import UsageError
from tld._protocol.model import Diagnostic
from tld._protocol.requests import Build, Progress, Report, Selection
from tld._store.store import LIBRARY

Built = tuple[list[Outcome], list[Diagnostic]]


@handles(Build)
async def build(daemon: Daemon, request: Build, exchange: Exchange) -> Report:
    goal = Stage.LINK if request.link else Stage.LOWER
    run = partial(build_selection, daemon, request.selection, goal, settings=request.settings)
    return await reported(daemon, exchange, run)


async def reported(
    daemon: Daemon, exchange: Exchange, run: Callable[[Observer], Awaitable[Built]]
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
            daemon.counters["hits" if outcome.status == "cached" else "misses"] += 1
            path = daemon.cache.path_on_disk(LIBRARY, outcome.plan.key)
        reports.append(outcome.report(path))
    return Report(reports, diagnostics)


def scope_for(daemon: Daemon, path: str, chosen: Selection, settings: dict[str, str]) -> Scope:
    """With the settings that flags have given, as in `Build.settings`."""
    scope = daemon.scopes.at(path, chosen.context)
    overrides = {name: json.loads(value) for name, value in settings.items()}
    return replace(scope, settings=scope.settings.updated(overrides, "the command line"))


async def build_selection(
    daemon: Daemon,
    chosen: Selection,
    goal: Stage,
    observe: Observer = lambda _: None,
    settings: dict[str, str] | None = None,
) -> Built:
    selected = await selection.select(daemon, chosen.context, chosen.places)
    diagnostics, builds = [], []
    async with asyncio.TaskGroup() as group:
        for source, kernels in selected.items():
            scope = scope_for(daemon, source.path, chosen, settings or {})
            diagnostics += locate.of_file(source, scope, daemon.files)
            if chosen.kwargs and len(kernels) > 1:
                kernels = [each for each in kernels if each.takes_arguments]
            order = Order(source, kernels, goal, kwargs=chosen.kwargs, options=chosen.options)
            builds.append(group.create_task(daemon.builder.build(scope, order, observe)))
    outcomes = [outcome for each in builds for outcome in each.result()]
    diagnostics += [each for outcome in outcomes for each in outcome.diagnostics]
    if chosen.kwargs and not outcomes and not diagnostics:
        raise UsageError("there is no kernel here that takes arguments")
    return outcomes, locate.merged(diagnostics)
