"""`tld.load`."""

import os

from tld._daemon import placement, selection
from tld._daemon.builder import Order
from tld._daemon.outcome import Outcome, Stage
from tld._daemon.peer import Exchange
from tld._daemon.routes import handles
from tld._daemon.state import Daemon
from tld._errors import UsageError
from tld._protocol.model import Specialization
from tld._protocol.requests import Fetch, Fetched, Resolve, Resolved
from tld._store.records import Remembered


@handles(Resolve)
async def resolve(daemon: Daemon, request: Resolve, exchange: Exchange) -> Resolved | Fetched:
    place = await selection.resolve(daemon, request.context, request.address)
    if os.path.isdir(place.path):
        raise UsageError(f"{request.address} is a folder; name a kernel, as in file.py:name")
    source = daemon.files.source(place.path, {})
    if not selection.parses(source):
        scope = daemon.scopes.at(source.path, request.context)
        return Fetched(placement.of_file(source, scope, daemon.files))
    kernel = selection.kernel_named(source, place.name)
    return Resolved(source.path, kernel.name, kernel.takes_arguments)


@handles(Fetch)
async def fetch(daemon: Daemon, request: Fetch, exchange: Exchange) -> Fetched:
    scope = daemon.scopes.at(request.file, request.context)
    source = daemon.files.source(request.file, {})
    if not selection.parses(source):
        return Fetched(placement.of_file(source, scope, daemon.files))
    order = Order(
        source, [selection.kernel_named(source, request.name)], Stage.LINK, request.specialization
    )
    outcome, *_ = await daemon.builder.build(scope, order)
    daemon.counters["hits" if outcome.status == "cached" else "misses"] += 1
    if outcome.library is None or outcome.plan is None:
        return Fetched(outcome.diagnostics)
    _record(daemon, outcome)
    calling, packages = outcome.elaborated.calling, outcome.toolchain.info.packages
    return Fetched(outcome.diagnostics, outcome.plan.key, outcome.library, calling, packages)


def _record(daemon: Daemon, outcome: Outcome) -> None:
    if outcome.elaborated.canonical is not None:
        options = outcome.specialization.options
        specialization = Specialization("recorded", outcome.elaborated.canonical, [], options)
        if daemon.records.add(outcome.source.path, Remembered(outcome.kernel.name, specialization)):
            daemon.workspaces.notice(outcome.source.path)
