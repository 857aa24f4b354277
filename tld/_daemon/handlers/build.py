"""This module answers `tld build` and `tld check`, and builds for the other commands."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

from tld._daemon.app import Daemon
from tld._daemon.base import notices
from tld._daemon.base.scope import Requester
from tld._daemon.build.selection import SelectedFile, SelectedFiles
from tld._daemon.diagnostics import locate
from tld._daemon.handlers import stage_texts
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._daemon.stages.outcome import BuildSpec, Outcome
from tld._errors import UsageError
from tld._protocol.jobs import Purpose
from tld._protocol.model import Diagnostic, Stage
from tld._protocol.requests import Build, Progress, Report, Selection
from tld._store.store import LIBRARY


class Built(NamedTuple):
    """Holds the outcomes of a command's build, and its diagnostics with duplicates merged."""

    outcomes: list[Outcome]
    diagnostics: list[Diagnostic]


class ProgressReporter:
    """Tells a command how far its build is, and sends each error as soon as it is known."""

    def __init__(self, send: Callable[[object], object]) -> None:
        self._found: set[Outcome] = set()
        self._done: set[Outcome] = set()
        self._send = send

    def note_job(self, job: str) -> None:
        self._send(Progress(len(self._done), len(self._found), job))

    def observe(self, outcome: Outcome) -> None:
        self._found.add(outcome)
        if outcome.status != "building":
            self._done.add(outcome)
        if outcome.status == "building":
            doing = "lowering" if outcome.reached == Stage.ELABORATE else "compiling"
            self.note_job(f"{doing} {outcome.kernel.name}")
        elif error := outcome.first_error:
            job = f"`{outcome.kernel.name}` has an error"
            self._send(Progress(len(self._done), len(self._found), job, [error]))
        elif outcome.status != "cached":
            self.note_job(f"{outcome.status} {outcome.kernel.name}")


@handles(Build)
async def build(daemon: Daemon, request: Build, exchange: Exchange) -> Report:
    texts = []

    async def run(progress: ProgressReporter) -> Built:
        selection = request.selection
        requester = replace(
            requester_of(request), note_job=progress.note_job, verified=set(), rehearsed={}
        )
        chosen = await daemon.selector.select(requester, selection.places, selection.options)
        built = await _build_files(
            daemon,
            chosen,
            selection,
            request.goal,
            progress,
            request.dry_runs,
            finds_fixes=not request.stage,
            may_skip_link=request.may_skip_link,
        )
        for outcome in built.outcomes if request.stage else []:
            scope = daemon.scopes.at(outcome.source.path, requester)
            texts.append(await stage_texts.text_of(daemon, scope, outcome, request.stage))
        return built

    return (await run_and_report(daemon, exchange, run))._replace(texts=texts)


def requester_of(request: Build) -> Requester:
    overrides = {name: json.loads(value) for name, value in request.settings.items()}
    return Requester(
        request.selection.context,
        guesses=request.guesses,
        takes_all_calls=request.takes_all_calls,
        originals=request.originals,
        overrides=overrides,
        purpose=request.purpose,
    )


async def run_and_report(
    daemon: Daemon, exchange: Exchange, run: Callable[[ProgressReporter], Awaitable[Built]]
) -> Report:
    """Runs a build with progress and notices, waits for its uploads, and returns its report."""
    with notices.sent_to(exchange.send):
        outcomes, diagnostics = await run(ProgressReporter(exchange.send))
        await daemon.verifier.catch_up()
        await daemon.cache.uploaded()  # in CI, the machine may end with this command
    reports = []
    for outcome in outcomes:
        path = None
        if outcome.library and outcome.plan:
            daemon.count_request(outcome.status == "cached")
            path = daemon.cache.path_on_disk(LIBRARY, outcome.plan.key)
        reports.append(outcome.report(path))
    return Report(reports, diagnostics)


async def build_one_kernel(
    daemon: Daemon, selection: Selection, goal: Stage, purpose: Purpose = "run"
) -> Built:
    """Builds every specialization of the kernel at a selection's first address."""
    requester = Requester(selection.context, purpose=purpose)
    scope, source, kernel = await daemon.resolver.kernel(requester, selection.places[0])
    selected = SelectedFile(scope, source, [kernel] if kernel else [])
    return await _build_files(
        daemon, SelectedFiles([selected]), selection, goal, ProgressReporter(lambda _: None)
    )


async def _build_files(
    daemon: Daemon,
    found: SelectedFiles,
    selection: Selection,
    goal: Stage,
    progress: ProgressReporter,
    dry_runs: bool = False,
    finds_fixes: bool = False,
    may_skip_link: bool = False,
) -> Built:
    diagnostics, builds = list(found.diagnostics), []
    async with asyncio.TaskGroup() as group:
        for scope, source, kernels, only_for_calls in found.files:
            diagnostics += locate.of_file(source, scope, daemon.files)
            if selection.kwargs and len(kernels) > 1:
                kernels = [kernel for kernel in kernels if kernel.takes_arguments]
            spec = BuildSpec(
                source,
                kernels,
                goal,
                kwargs=selection.kwargs,
                options=selection.options,
                calls=found.calls.get(source.path, {}),
                only_for_calls=only_for_calls,
                may_skip_link=may_skip_link,
                dry_runs=dry_runs,
                finds_fixes=finds_fixes,
            )
            builds.append(group.create_task(daemon.builder.build(scope, spec, progress.observe)))
    outcomes = [outcome for build in builds for outcome in build.result()]
    diagnostics += [diagnostic for outcome in outcomes for diagnostic in outcome.diagnostics]
    if selection.kwargs and not outcomes and not diagnostics:
        raise UsageError("there is no kernel here that takes arguments")
    return Built(outcomes, locate.merged(diagnostics))
