"""This module answers programs that run under `tld.install` or `tld run`."""

import os

from tld._daemon.app import Daemon
from tld._daemon.base import notices
from tld._daemon.base.scope import Client, Requester, Scope
from tld._daemon.delivery import by_tir
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._errors import ToolchainFault, UsageError
from tld._protocol.dropin import (
    AskForStock,
    Declined,
    Forbidden,
    KernelFunction,
    Provide,
    Provided,
    WarmUp,
)
from tld._protocol.model import Context, Finding
from tld._protocol.remote import AskParallelism, Parallelism
from tld._protocol.requests import Done

_MAX_REASONS = 64
_REASON_LENGTH = 300
_PARALLELISM_ON_A_CLUSTER = 256  # each is a thread and a socket in the program


@handles(Provide)
async def provide(
    daemon: Daemon, request: Provide, exchange: Exchange
) -> Provided | Declined | Forbidden:
    """Returns a library for a program's TIR, or else says whether stock may compile it."""
    try:
        scope = _scope(daemon, request.function.file, request.context)
    except UsageError as error:
        return _declined(daemon, str(error))
    try:
        await _require_same_compiler(daemon, scope, request)
        with notices.sent_to(exchange.send):
            provided = await by_tir.provide(
                daemon.libraries, daemon.sources, daemon.executor, scope, request
            )
    except (ToolchainFault, UsageError) as error:
        return _leave_to_stock(daemon, scope, request.function, str(error))
    daemon.count_request(provided.ready)
    return provided if provided.library or scope.may_compile else Forbidden(provided.diagnostics)


@handles(AskForStock)
async def ask_for_stock(
    daemon: Daemon, request: AskForStock, exchange: Exchange
) -> Declined | Forbidden:
    scope = _scope(daemon, request.function.file, request.context)
    return _leave_to_stock(daemon, scope, request.function, request.reason)


@handles(WarmUp)
async def warm_up(daemon: Daemon, request: WarmUp, exchange: Exchange) -> Done:
    scope = _scope(daemon, request.context.cwd, request.context)
    if scope.may_compile:
        daemon.executor.warm(scope, by_tir.FRONTEND)
    return Done()


@handles(AskParallelism)
async def parallelism(daemon: Daemon, request: AskParallelism, exchange: Exchange) -> Parallelism:
    """Tells an autotuner that it has a cluster, and not just its own machine's cores."""
    settings = _scope(daemon, request.context.cwd, request.context).settings
    return Parallelism(0 if settings.executor == "local" else _PARALLELISM_ON_A_CLUSTER)


def _scope(daemon: Daemon, file: str, context: Context) -> Scope:
    """Returns a scope in which the program's own interpreter compiles what it will load."""
    requester = Requester(context, client=Client.PROGRAM, overrides={"python": {}})
    return daemon.scopes.at(file if os.path.isfile(file) else context.cwd, requester)


async def _require_same_compiler(daemon: Daemon, scope: Scope, request: Provide) -> None:
    """Raises ToolchainFault if the program's TileLang would compile otherwise than the server's."""
    libraries = request.libraries if scope.may_compile else ""
    if not (libraries or request.registries):
        return
    ours = (await daemon.executor.toolchain(scope, by_tir.FRONTEND)).info
    if libraries and os.path.realpath(ours.packages["tilelang"]) != os.path.realpath(libraries):
        raise ToolchainFault(f"the program has its own TileLang, with libraries in {libraries}")
    if request.registries not in ("", ours.registries):
        raise ToolchainFault("the program changed a registry of TileLang's before `tld.install()`")


def _leave_to_stock(
    daemon: Daemon, scope: Scope, function: KernelFunction, reason: str
) -> Declined | Forbidden:
    """Lets stock compile a kernel, unless the `no-compile` setting forbids that."""
    if scope.may_compile:
        return _declined(daemon, reason)
    message = f"TileLang would have to compile `{function.name}` now, and `no-compile` is set"
    finding = Finding("no-compile", message, notes=[reason])
    return Forbidden(by_tir.placed(finding, function, scope, daemon.libraries))


def _declined(daemon: Daemon, reason: str) -> Declined:
    """Counts a fallback to stock for `tld status`, and returns the reply."""
    reason = " ".join(reason.split())[:_REASON_LENGTH]
    is_counted = reason in daemon.fallbacks or len(daemon.fallbacks) < _MAX_REASONS
    daemon.fallbacks[reason if is_counted else "other reasons"] += 1
    return Declined(reason)
