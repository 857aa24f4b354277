"""`tld build RECORDS_FILE` and `tld cache record`."""

import asyncio
import os
from functools import partial

from tld._daemon.app import Daemon
from tld._daemon.build import selection
from tld._daemon.build.builder import Observer, Order
from tld._daemon.delivery import recording
from tld._daemon.diagnostics import locate
from tld._daemon.handlers.build import Built, reported, scope_for
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._daemon.stages.outcome import Stage
from tld._errors import UsageError
from tld._protocol.model import Diagnostic
from tld._protocol.requests import (
    Build,
    BuildRecords,
    RecordsWritten,
    Report,
    WriteRecords,
)
from tld._settings import StatedKernel
from tld._source import addresses
from tld._source.text import read_lines
from tld._store import records_file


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
    added = await recording.write(scope, path, recorded)
    return RecordsWritten(path, added, len(records_file.read(path)))


@handles(BuildRecords)
async def build_records(daemon: Daemon, request: BuildRecords, exchange: Exchange) -> Report:
    return await reported(daemon, exchange, partial(_build_files, daemon, request.build))


async def _build_files(daemon: Daemon, request: Build, observe: Observer) -> Built:
    chosen = request.selection
    paths = [os.path.realpath(os.path.join(chosen.context.cwd, each)) for each in chosen.places]
    entries = [(path, each) for path in paths for each in records_file.read(path)]
    async with asyncio.TaskGroup() as group:
        builds = [
            group.create_task(_build(daemon, request, path, entry, observe))
            for path, entry in entries
        ]
    outcomes = [outcome for each in builds for outcome in each.result()[0]]
    diagnostics = [found for each in builds for found in each.result()[1]]
    return outcomes, locate.merged(diagnostics)


async def _build(
    daemon: Daemon, request: Build, path: str, entry: StatedKernel, observe: Observer
) -> Built:
    chosen, call = request.selection, entry.specialization
    beside = daemon.scopes.for_program(path, chosen.context)
    search_path = await daemon.specializations.search_path(beside)
    try:
        place = addresses.resolve(entry.address, os.path.dirname(path), search_path)
        source = daemon.files.source(place.path, {})
        kernels = [selection.kernel_named(source, place.name)] if selection.parses(source) else []
    except UsageError as error:
        return [], [_gone(path, entry, error)]
    scope = scope_for(daemon, source.path, chosen, request.settings)
    options = [*call.options, *[chosen.options] * bool(chosen.options)]
    call = call._replace(kwargs=call.kwargs | chosen.kwargs, options=options)
    order = Order(source, kernels, Stage.LINK if request.link else Stage.LOWER, call)
    outcomes = await daemon.builder.build(scope, order, observe)
    found = [each for outcome in outcomes for each in outcome.diagnostics]
    return outcomes, locate.of_file(source, scope, daemon.files) + found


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
