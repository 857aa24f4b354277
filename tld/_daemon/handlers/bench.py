"""`tld bench`."""

from tld._daemon.app import Daemon
from tld._daemon.handlers.build import build_one_kernel
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._errors import UsageError
from tld._protocol.benching import Contender, Gather, Gathered
from tld._protocol.model import Stage


@handles(Gather)
async def gather(daemon: Daemon, request: Gather, exchange: Exchange) -> Gathered:
    outcomes, diagnostics = await build_one_kernel(daemon, request.selection, Stage.LINK)
    for outcome in outcomes:
        if outcome.status == "unspecialized":
            name = outcome.kernel.name
            raise UsageError(f"tld has no arguments for `{name}`; give them with --arg NAME=EXPR")
        if outcome.library:
            daemon.count_request(outcome.status == "cached")
            fetched = outcome.fetched()._replace(diagnostics=[])
            exchange.send(Contender(outcome.report(), outcome.kernel.line, fetched))
    return Gathered(diagnostics)
