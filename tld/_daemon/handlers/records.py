"""This module answers `tld build RECORDS_FILE` and `tld cache record`."""

import asyncio
import os
from functools import partial

from tld import _paths
from tld._daemon.app import Daemon
from tld._daemon.base import notices
from tld._daemon.base.scope import Requester
from tld._daemon.diagnostics import locate
from tld._daemon.handlers.build import Built, ProgressReporter, requester_of, run_and_report
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._daemon.stages.outcome import BuildSpec
from tld._errors import UsageError
from tld._protocol.model import Diagnostic
from tld._protocol.requests import Build, BuildRecords, RecordsWritten, Report, WriteRecords
from tld._settings import StatedKernel
from tld._source.text import read_lines
from tld._store import records_file


@handles(WriteRecords)
async def write_records(daemon: Daemon, request: WriteRecords, _: Exchange) -> RecordsWritten:
    """Merges the calls that the home has recorded into a records file."""
    context = request.context
    scope = daemon.scopes.at(context.cwd, Requester(context))
    path = scope.settings.path(scope.settings.records or records_file.DEFAULT_NAME)
    if request.path:
        path = os.path.normpath(os.path.join(context.cwd, request.path))
    if not path.endswith(".toml"):
        raise UsageError(f"the name of a records file must end in .toml, unlike {path}")
    recorded = [
        (file, call)
        for file, remembered in daemon.records.all()
        if (source := await daemon.sources.read_if_there(scope, file))
        for call in remembered
        if source.kernel(call.kernel.partition(".<locals>")[0])
    ]
    added = await daemon.libraries.recorder.write(scope, path, recorded)
    return RecordsWritten(path, added, len(records_file.read(path)), records_file.omissions(path))


@handles(BuildRecords)
async def build_records(daemon: Daemon, request: BuildRecords, exchange: Exchange) -> Report:
    return await run_and_report(daemon, exchange, partial(_build_files, daemon, request.build))


async def _build_files(daemon: Daemon, request: Build, progress: ProgressReporter) -> Built:
    selection = request.selection
    paths = [
        _paths.absolute(os.path.join(selection.context.cwd, place)) for place in selection.places
    ]
    entries = [(path, entry) for path in paths for entry in records_file.read(path)]
    for omission in (omission for path in paths for omission in records_file.omissions(path)):
        notices.warn(records_file.omission_warning(omission))
    async with asyncio.TaskGroup() as group:
        builds = [
            group.create_task(_build(daemon, request, path, entry, progress))
            for path, entry in entries
        ]
    outcomes = [outcome for build in builds for outcome in build.result().outcomes]
    diagnostics = [found for build in builds for found in build.result().diagnostics]
    return Built(outcomes, locate.merged(diagnostics))


async def _build(
    daemon: Daemon, request: Build, path: str, entry: StatedKernel, progress: ProgressReporter
) -> Built:
    selection, call, requester = request.selection, entry.specialization, requester_of(request)
    daemon.scopes.at(path, requester)  # bad settings are not the entry's fault
    try:
        resolved = await daemon.resolver.kernel(requester, entry.address, os.path.dirname(path))
    except UsageError as error:
        return Built([], [_stale_record_error(path, entry, error)])
    scope, source, kernel = resolved
    options = [*call.options, selection.options] if selection.options else call.options
    call = call._replace(kwargs=call.kwargs | selection.kwargs, options=options)
    spec = BuildSpec(source, [kernel] if kernel else [], request.goal, call)
    outcomes = await daemon.builder.build(scope, spec, progress.observe)
    found = [diagnostic for outcome in outcomes for diagnostic in outcome.diagnostics]
    return Built(outcomes, locate.of_file(source, scope, daemon.files) + found)


def _stale_record_error(path: str, entry: StatedKernel, error: UsageError) -> Diagnostic:
    lines = read_lines(path)
    number = next((n for n, line in enumerate(lines, 1) if f'"{entry.address}"' in line), 1)
    found = locate.whole_line(path, number, lines[number - 1], "stale-record", str(error))
    return found._replace(notes=["help: correct the address, or delete its entries"])
