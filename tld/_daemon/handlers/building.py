"""`tld build` and `tld check`."""

import asyncio
import json
from dataclasses import replace

from tld._daemon import notices, placement, selection
from tld._daemon.builder import Observer, Order
from tld._daemon.outcome import Outcome, Stage
from tld._daemon.peer import Exchange
from tld._daemon.routes import handles
from tld._daemon.state import Daemon
from tld._errors import UsageError
from tld._protocol.model import Diagnostic
from tld._protocol.requests import Build, Progress, Report, Selection
from tld._store.store import LIBRARY


@handles(Build)
async def build(daemon: Daemon, request: Build, exchange: Exchange) -> Report:
    def observe(outcome: Outcome) -> None:
        if outcome.status != "building":
            exchange.send(Progress(outcome.report()))

    goal = Stage.LINK if request.link else Stage.LOWER
    with notices.sent_to(exchange.send):
        outcomes, diagnostics = await build_selection(
            daemon, request.selection, goal, observe, request.settings
        )
        await daemon.cache.uploaded()  # in CI, the machine may end with this command
    reports = []
    for outcome in outcomes:
        path = None
        if outcome.library and outcome.plan:
            daemon.counters["hits" if outcome.status == "cached" else "misses"] += 1
            path = daemon.cache.path_on_disk(LIBRARY, outcome.plan.key)
        reports.append(outcome.report(path))
    return Report(reports, diagnostics)


async def build_selection(
    daemon: Daemon,
    chosen: Selection,
    goal: Stage,
    observe: Observer = lambda _: None,
    settings: dict[str, str] | None = None,
) -> tuple[list[Outcome], list[Diagnostic]]:
    overrides = {name: json.loads(value) for name, value in (settings or {}).items()}
    selected = await selection.select(daemon, chosen.context, chosen.places)
    diagnostics, builds = [], []
    async with asyncio.TaskGroup() as group:
        for source, kernels in selected.items():
            scope = daemon.scopes.at(source.path, chosen.context)
            scope = replace(scope, settings=scope.settings.updated(overrides, "the command line"))
            diagnostics += placement.of_file(source, scope, daemon.files)
            if chosen.kwargs and len(kernels) > 1:
                kernels = [each for each in kernels if each.takes_arguments]
            order = Order(source, kernels, goal, kwargs=chosen.kwargs, options=chosen.options)
            builds.append(group.create_task(daemon.builder.build(scope, order, observe)))
    outcomes = [outcome for each in builds for outcome in each.result()]
    diagnostics += [each for outcome in outcomes for each in outcome.diagnostics]
    if chosen.kwargs and not outcomes and not diagnostics:
        raise UsageError("there is no kernel here that takes arguments")
    return outcomes, placement.merged(diagnostics)
