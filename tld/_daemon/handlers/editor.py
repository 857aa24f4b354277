"""`tld lsp`."""

import asyncio
from typing import NoReturn

from tld._daemon.app import Daemon
from tld._daemon.handlers.routes import handles
from tld._daemon.incremental.editor import Session
from tld._daemon.rpc.peer import Exchange
from tld._errors import UsageError
from tld._protocol.editing import Attend, Edit
from tld._protocol.requests import Done


@handles(Attend)
async def attend(daemon: Daemon, request: Attend, exchange: Exchange) -> NoReturn:
    """Stays open, which also keeps the daemon from leaving."""
    if Session in exchange.peer.state:
        raise UsageError("a connection has one editor")
    session = exchange.peer.state[Session] = Session(daemon, exchange.send)
    try:
        await asyncio.Event().wait()
    finally:
        session.close()
    raise AssertionError("an editor leaves only by closing its connection")


@handles(Edit)
async def edit(daemon: Daemon, request: Edit, exchange: Exchange) -> Done:
    if Session not in exchange.peer.state:
        raise UsageError("Edit must follow Attend")
    exchange.peer.state[Session].edit(request)
    return Done()
