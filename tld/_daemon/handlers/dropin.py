"""`tld.install` and `tld run`."""

import os
from dataclasses import replace

from tld._daemon.app import Daemon
from tld._daemon.base import notices
from tld._daemon.base.scope import Scope
from tld._daemon.delivery import by_address
from tld._daemon.diagnostics import locate
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._errors import ToolchainFault, UsageError
from tld._protocol.dropin import AskForStock, Declined, Forbidden, Origin, Provide, Provided, WarmUp
from tld._protocol.model import Context, Diagnostic, Finding, Position, Site
from tld._protocol.requests import Done

_MAX_REASONS = 64
_REASON_LENGTH = 300


@handles(Provide)
async def provide(
    daemon: Daemon, request: Provide, exchange: Exchange
) -> Provided | Declined | Forbidden:
    origin = request.origin
    try:
        scope = _scope(daemon, origin.file, request.context)
    except UsageError as error:
        return _declined(daemon, str(error))
    try:
        if request.libraries and scope.may_compile:
            await _require_same_tilelang(daemon, scope, request.libraries)
        if request.registries:
            await _require_same_registries(daemon, scope, request.registries)
        with notices.sent_to(exchange.send):
            got = await by_address.provide(daemon, scope, request.unit, _call(origin))
    except (ToolchainFault, UsageError) as error:
        return _verdict(daemon, scope, origin, str(error))
    diagnostics = _placed(daemon, scope, origin, got.findings, request.sites)
    if got.library is None or got.lowered is None:
        return Provided(diagnostics) if scope.may_compile else Forbidden(diagnostics)
    params = got.lowered.extras["params"]
    return Provided(diagnostics, got.key, got.library, got.lowered.host_source, params, got.ready)


@handles(AskForStock)
async def ask_for_stock(
    daemon: Daemon, request: AskForStock, exchange: Exchange
) -> Declined | Forbidden:
    scope = _scope(daemon, request.origin.file, request.context)
    return _verdict(daemon, scope, request.origin, request.reason)


@handles(WarmUp)
async def warm_up(daemon: Daemon, request: WarmUp, exchange: Exchange) -> Done:
    scope = _scope(daemon, request.context.cwd, request.context)
    if scope.may_compile:
        daemon.executor.warm(scope, "tilelang")
    return Done()


def _scope(daemon: Daemon, file: str, context: Context) -> Scope:
    """The program's own interpreter compiles, since that is the one that loads the result."""
    scope = daemon.scopes.for_program(file if os.path.isfile(file) else context.cwd, context)
    return replace(scope, settings=replace(scope.settings, python={}))


async def _require_same_tilelang(daemon: Daemon, scope: Scope, libraries: str) -> None:
    ours = (await daemon.executor.toolchain(scope, "tilelang")).info.packages["tilelang"]
    if os.path.realpath(ours) != os.path.realpath(libraries):
        raise ToolchainFault(f"the program has its own TileLang, with libraries in {libraries}")


async def _require_same_registries(daemon: Daemon, scope: Scope, digest: str) -> None:
    if digest != (await daemon.executor.toolchain(scope, "tilelang")).info.registries:
        raise ToolchainFault("the program changed a registry of TileLang's before `tld.install()`")


def _call(origin: Origin) -> by_address.Call | None:
    if origin.specialization is None or not os.path.isfile(origin.file):
        return None
    return by_address.Call(origin.file, origin.name, origin.specialization)


def _verdict(daemon: Daemon, scope: Scope, origin: Origin, reason: str) -> Declined | Forbidden:
    if scope.may_compile:
        return _declined(daemon, reason)
    message = f"TileLang would have to compile `{origin.name}` now, and `no-compile` is set"
    return Forbidden(
        _placed(daemon, scope, origin, [Finding("no-compile", message, notes=[reason])], [])
    )


def _declined(daemon: Daemon, reason: str) -> Declined:
    reason = " ".join(reason.split())[:_REASON_LENGTH]
    is_counted = reason in daemon.fallbacks or len(daemon.fallbacks) < _MAX_REASONS
    daemon.fallbacks[reason if is_counted else "other reasons"] += 1
    return Declined(reason)


def _placed(
    daemon: Daemon, scope: Scope, origin: Origin, findings: list[Finding], sites: list[Site]
) -> list[Diagnostic]:
    findings = sorted(findings, key=lambda each: each.severity != "error")
    home = Position(origin.file, origin.line)
    return [
        each._replace(
            kernel=origin.name,
            args=origin.args,
            args_from="rehearsal" * bool(origin.call),  # which reads as "the call"
            args_at=origin.call,
        )
        for each in locate.of_sites(findings, home, sites, scope, daemon.files)
    ]
