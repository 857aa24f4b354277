"""This module verifies libraries on request: for an export, or for a program that holds one."""

from tld._daemon.app import Daemon
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Requester
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._protocol.requests import NotVerified, Verified, VerifyHeld, VerifyStored


@handles(VerifyStored)
async def verify_stored(daemon: Daemon, request: VerifyStored, exchange: Exchange) -> NotVerified:
    scope = daemon.scopes.at(request.context.cwd, Requester(request.context))
    return NotVerified(await daemon.verifier.verify_stored(scope, request.keys))


@handles(VerifyHeld)
async def verify_held(daemon: Daemon, request: VerifyHeld, exchange: Exchange) -> Verified:
    scope = daemon.scopes.at(request.context.cwd, Requester(request.context))
    library = await daemon.verifier.verify(scope, request.key, request.library, Urgency.CLIENT)
    rejection = daemon.verifier.rejection_of(request.key)
    return Verified(library, rejection.message if rejection and not library else "")
