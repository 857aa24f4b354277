"""This module answers `tld serve` and `tld watch`."""

import asyncio
from typing import NoReturn

from tld._daemon.app import Daemon
from tld._daemon.base import notices
from tld._daemon.base.scope import Requester
from tld._daemon.handlers.routes import handles
from tld._daemon.incremental import workspaces
from tld._daemon.rpc.peer import Exchange
from tld._protocol.model import Context
from tld._protocol.requests import Done, Serve, Snapshot, Watch
from tld._source.addresses import Place

_SNAPSHOT_SECONDS = 0.03


@handles(Serve)
async def serve(daemon: Daemon, request: Serve, exchange: Exchange | None) -> Done:
    for place in await _places(daemon, request.context, request.paths):
        daemon.workspaces.serve(request.context, place)
    return Done()


@handles(Watch)
async def watch(daemon: Daemon, request: Watch, exchange: Exchange) -> NoReturn:
    places = await _places(daemon, request.context, request.paths)
    with notices.sent_to(exchange.send):
        await _send_snapshots(daemon, request, places, exchange)


async def _send_snapshots(
    daemon: Daemon, request: Watch, places: list[Place], exchange: Exchange
) -> NoReturn:
    """Sends the state of the watched places whenever it changes, until it is cancelled."""
    watched = [daemon.workspaces.open(request.context, place) for place in places]
    changed, last = asyncio.Event(), None

    async def forward(workspace: workspaces.Workspace) -> None:
        async for _ in workspace.changes():
            changed.set()

    try:
        async with asyncio.TaskGroup() as group:
            for workspace in watched:
                group.create_task(forward(workspace))
            while await changed.wait():
                changed.clear()
                snapshot = Snapshot(
                    workspaces.combined(watched),
                    sum(workspace.generation for workspace in watched),
                    all(workspace.settled for workspace in watched),
                )
                if snapshot != last:
                    exchange.send(last := snapshot)
                await asyncio.sleep(_SNAPSHOT_SECONDS)
    finally:
        for workspace in watched:
            daemon.workspaces.release(workspace)
    raise AssertionError("a watch ends only by being cancelled")


async def _places(daemon: Daemon, context: Context, paths: list[str]) -> list[Place]:
    requester = Requester(context)
    places = [await daemon.resolver.place(requester, path) for path in paths]
    for place in places:  # mistakes are refused now, and not only shown later
        daemon.scopes.at(place.path, requester)
        if place.name:
            await daemon.resolver.kernel_at(requester, place)
    return list(dict.fromkeys(places))
