"""`tld.load`."""

import os

from tld._daemon.app import Daemon
from tld._daemon.base.scope import module_folders
from tld._daemon.build import selection
from tld._daemon.delivery import by_address
from tld._daemon.diagnostics import locate
from tld._daemon.handlers.routes import handles
from tld._daemon.incremental.live import Following
from tld._daemon.rpc.peer import Exchange
from tld._errors import UsageError
from tld._protocol.model import Context
from tld._protocol.requests import Done, Fetch, Fetched, Follow, Resolve, Resolved, Unfollow
from tld._source import addresses


async def _place(daemon: Daemon, context: Context, address: str) -> addresses.Place:
    """First without asking any interpreter, which a serving image may not have."""
    try:
        folders = module_folders(daemon.scopes.settings(context.cwd, context.cwd), context)
        return addresses.resolve(address, context.cwd, folders)
    except UsageError:
        return await selection.resolve(daemon, context, address)


@handles(Resolve)
async def resolve(daemon: Daemon, request: Resolve, exchange: Exchange) -> Resolved | Fetched:
    place = await _place(daemon, request.context, request.address)
    if os.path.isdir(place.path):
        raise UsageError(f"{request.address} is a folder; name a kernel, as in file.py:name")
    source = daemon.files.source(place.path, {})
    if not selection.parses(source):
        scope = daemon.scopes.for_program(source.path, request.context)
        return Fetched(locate.of_file(source, scope, daemon.files))
    kernel = selection.kernel_named(source, place.name)
    return Resolved(source.path, kernel.name, kernel.takes_arguments)


@handles(Fetch)
async def fetch(daemon: Daemon, request: Fetch, exchange: Exchange) -> Fetched:
    delivery = await by_address.deliver(daemon, request)
    daemon.counters["hits" if delivery.ready else "misses"] += 1
    return delivery.fetched


@handles(Follow)
async def follow(daemon: Daemon, request: Follow, exchange: Exchange) -> Done:
    state = exchange.peer.state
    first = Following not in state
    if first:
        state[Following] = Following(daemon, exchange.send)
    state[Following].add(request)
    if first:
        await state[Following].run()
    return Done()


@handles(Unfollow)
async def unfollow(daemon: Daemon, request: Unfollow, exchange: Exchange) -> Done:
    if following := exchange.peer.state.get(Following):
        following.remove(request.number)
    return Done()
