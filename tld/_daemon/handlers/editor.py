"""`tld lsp`."""

from typing import NoReturn

from tld._daemon.app import Daemon
from tld._daemon.handlers.routes import handles
from tld._daemon.incremental.editor import EditorSession
from tld._daemon.rpc.peer import Exchange
from tld._errors import UsageError
from tld._protocol.editing import Attend, Edit
from tld._protocol.requests import Done


@handles(Attend)
async def attend(daemon: Daemon, request: Attend, exchange: Exchange) -> NoReturn:
    """Stays open, which also keeps the daemon from leaving."""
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
        raise UsageError("Edit must follow Attend")
    exchange.peer.state[EditorSession].edit(request)
    return Done()
