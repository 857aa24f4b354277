"""`tld build RECORDS_FILE` and `tld cache record`."""

import asyncio
import json
import os
from dataclasses import replace

from tld._daemon import notices, placement, recording, selection
from tld._daemon.builder import Observer, Order
from tld._daemon.outcome import Outcome, Stage
from tld._daemon.peer import Exchange
from tld._daemon.routes import handles
from tld._daemon.state import Daemon
from tld._errors import UsageError
from tld._protocol.model import Diagnostic
from tld._protocol.requests import (
    Build,
    BuildRecords,
    Progress,
    RecordsWritten,
    Report,
    WriteRecords,
)
from tld._settings import StatedKernel
from tld._source import addresses
from tld._source.text import read_lines
from tld._store import records_file
from tld._store.store import LIBRARY


@handles(WriteRecords)
async def write_records(daemon: Daemon, request: WriteRecords, _: Exchange) -> RecordsWritten:
    context = request.context
    scope = daemon.scopes.for_program(context.cwd, context)
    path = scope.settings.path(scope.settings.records or records_file.DEFAULT_NAME)
    if request.path:
        path = os.path.normpath(os.path.join(context.cwd, request.path))
    if not path.endswith(".toml"):
        raise UsageError(f"the name of a records file must end in .toml, unlike {path}")
    recorded = [
        (file, call)
        for file, remembered in daemon.records.all()
        for call in remembered
        if call.specialization.args_from == "recorded" and _exists(daemon, file, call.kernel)
    ]
    added = recording.write(scope, path, recorded)
    return RecordsWritten(path, added, len(records_file.read(path)))


@handles(BuildRecords)
async def build_records(daemon: Daemon, request: BuildRecords, exchange: Exchange) -> Report:
    def observe(outcome: Outcome) -> None:
        if outcome.status != "building":
            exchange.send(Progress(outcome.report()))

    chosen = request.build.selection
    paths = [os.path.realpath(os.path.join(chosen.context.cwd, each)) for each in chosen.places]
    entries = [(path, each) for path in paths for each in records_file.read(path)]
    with notices.sent_to(exchange.send):
        async with asyncio.TaskGroup() as group:
            builds = [
                group.create_task(_build(daemon, request.build, path, entry, observe))
                for path, entry in entries
            ]
        await daemon.cache.uploaded()
    reports, diagnostics = [], []
    for outcomes, faults in (each.result() for each in builds):
        diagnostics += faults
        for outcome in outcomes:
            diagnostics += outcome.diagnostics
            library = None
            if outcome.library and outcome.plan:
                daemon.counters["hits" if outcome.status == "cached" else "misses"] += 1
                library = daemon.cache.path_on_disk(LIBRARY, outcome.plan.key)
            reports.append(outcome.report(library))
    return Report(reports, placement.merged(diagnostics))


async def _build(
    daemon: Daemon, request: Build, path: str, entry: StatedKernel, observe: Observer
) -> tuple[list[Outcome], list[Diagnostic]]:
    chosen, call = request.selection, entry.specialization
    beside = daemon.scopes.for_program(path, chosen.context)
    search_path = await daemon.specializations.search_path(beside)
    try:
        place = addresses.resolve(entry.address, os.path.dirname(path), search_path)
        source = daemon.files.source(place.path, {})
        kernels = [selection.kernel_named(source, place.name)] if selection.parses(source) else []
    except UsageError as error:
        return [], [_gone(path, entry, error)]
    overrides = {name: json.loads(value) for name, value in request.settings.items()}
    scope = daemon.scopes.at(source.path, chosen.context)
    scope = replace(scope, settings=scope.settings.updated(overrides, "the command line"))
    options = [*call.options, *[chosen.options] * bool(chosen.options)]
    call = call._replace(kwargs=call.kwargs | chosen.kwargs, options=options)
    order = Order(source, kernels, Stage.LINK if request.link else Stage.LOWER, call)
    outcomes = await daemon.builder.build(scope, order, observe)
    return outcomes, placement.of_file(source, scope, daemon.files)


def _gone(path: str, entry: StatedKernel, error: UsageError) -> Diagnostic:
    lines = read_lines(path)
    number = next((n for n, line in enumerate(lines, 1) if f'"{entry.address}"' in line), 1)
    end, notes = len(lines[number - 1]) + 1, ["help: correct the address, or delete its entries"]
    return Diagnostic(
        path, number, 1, number, end, "error", "stale-record", str(error), notes=notes
    )


def _exists(daemon: Daemon, file: str, name: str) -> bool:
    return os.path.isfile(file) and any(
        each.name == name for each in daemon.files.source(file, {}).kernels
    )
