"""This module answers the language server."""

from typing import NoReturn

from tld._daemon.app import Daemon
from tld._daemon.handlers.routes import handles
from tld._daemon.incremental.editor import EditorSession
from tld._daemon.rpc.peer import Exchange
from tld._errors import UsageError
from tld._protocol.editing import Edit, Subscribe
from tld._protocol.requests import Done


@handles(Subscribe)
async def subscribe(daemon: Daemon, request: Subscribe, exchange: Exchange) -> NoReturn:
    """Sends an editor its results until it disconnects, which also keeps the daemon running."""
    if EditorSession in exchange.peer.state:
        raise UsageError("a connection has one editor")
    session = exchange.peer.state[EditorSession] = EditorSession(
        daemon.tools, daemon.scopes, exchange.send
    )
    daemon.editors.add(session)
    try:
        await session.run()
    finally:
        daemon.editors.discard(session)


@handles(Edit)
async def edit(daemon: Daemon, request: Edit, exchange: Exchange) -> Done:
    if EditorSession not in exchange.peer.state:
        raise UsageError("Edit must follow Subscribe")
    exchange.peer.state[EditorSession].edit(request)
    return Done()
