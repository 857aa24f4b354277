"""`tld bench`."""

import os

from tld._daemon.app import Daemon
from tld._daemon.build import selection
from tld._daemon.handlers.build import build_selection
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._daemon.stages.outcome import Stage
from tld._errors import UsageError
from tld._protocol.benching import Contender, Gather, Gathered
from tld._protocol.requests import Fetched


@handles(Gather)
async def gather(daemon: Daemon, request: Gather, exchange: Exchange) -> Gathered:
    address = request.selection.places[0]
    place = await selection.resolve(daemon, request.selection.context, address)
    if os.path.isdir(place.path):
        raise UsageError(f"{address} is a folder; name a kernel, as in file.py:name")
    if selection.parses(source := daemon.files.source(place.path, {})):
        selection.kernel_named(source, place.name)
    outcomes, diagnostics = await build_selection(daemon, request.selection, Stage.LINK)
    for outcome in outcomes:
        if outcome.status == "unspecialized":
            name = outcome.kernel.name
            raise UsageError(f"tld has no arguments for `{name}`; give them with --arg NAME=EXPR")
        if outcome.library and outcome.plan:
            daemon.counters["hits" if outcome.status == "cached" else "misses"] += 1
            calling, packages = outcome.elaborated.calling, outcome.toolchain.info.packages
            fetched = Fetched([], outcome.plan.key, outcome.library, calling, packages)
            exchange.send(Contender(outcome.report(), outcome.kernel.line, fetched))
    return Gathered(diagnostics)
