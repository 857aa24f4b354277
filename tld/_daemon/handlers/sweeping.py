"""Tells an autotuner that it has a cluster, and not just its own machine's cores."""

from tld._daemon.app import Daemon
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._protocol.remote import AskWidth, Width

_ON_A_CLUSTER = 256  # each is a thread and a socket in the program


@handles(AskWidth)
async def width(daemon: Daemon, request: AskWidth, exchange: Exchange) -> Width:
    settings = daemon.scopes.settings(request.context.cwd, request.context.cwd)
    return Width(0 if settings.executor == "local" else _ON_A_CLUSTER)
