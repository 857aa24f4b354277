"""This module answers `tld.load`."""

from tld._daemon.app import Daemon
from tld._daemon.base import notices
from tld._daemon.base.scope import Client, Requester
from tld._daemon.delivery.by_address import deliver
from tld._daemon.diagnostics import locate
from tld._daemon.handlers.routes import handles
from tld._daemon.incremental.live import LiveKernels
from tld._daemon.rpc.peer import Exchange
from tld._protocol.requests import Done, Fetch, Fetched, Follow, Resolve, Resolved, Unfollow
from tld._source.addresses import Place


@handles(Resolve)
async def resolve(daemon: Daemon, request: Resolve, exchange: Exchange) -> Resolved | Fetched:
    scope, source, kernel = await daemon.resolver.kernel(
        Requester(request.context), request.address
    )
    if kernel is None:
        return Fetched(locate.of_file(source, scope, daemon.files))
    return Resolved(source.path, kernel.name, kernel.takes_arguments)


@handles(Fetch)
async def fetch(daemon: Daemon, request: Fetch, exchange: Exchange) -> Fetched:
    requester = Requester(request.context, client=Client.PROGRAM)
    resolved = await daemon.resolver.kernel_at(requester, Place(request.file, request.name))
    with notices.sent_to(exchange.send):
        delivery = await deliver(daemon.libraries, resolved, request.specialization)
    daemon.count_request(delivery.was_ready)
    return delivery.fetched


@handles(Follow)
async def follow(daemon: Daemon, request: Follow, exchange: Exchange) -> Done:
    """Keeps a live kernel built. A connection's first such request stays open for all results."""
    state = exchange.peer.state
    is_first = LiveKernels not in state
    if is_first:
        state[LiveKernels] = LiveKernels(daemon.resolver, daemon.libraries, exchange.send)
    state[LiveKernels].add(request)
    if is_first:
        await state[LiveKernels].run()
    return Done()


@handles(Unfollow)
async def unfollow(daemon: Daemon, request: Unfollow, exchange: Exchange) -> Done:
    if live := exchange.peer.state.get(LiveKernels):
        live.remove(request.number)
    return Done()
