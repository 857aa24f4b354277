"""Which toolchain a client means, what identifies it, and the server that runs it.

An identity is stored with the files that vouch for it, so a request that hits the store is answered
without starting a compiler, and an upgrade under a running daemon is noticed.
"""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from tld import _device_compiler, _revision, _start_variables
from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.execution.toolchain_server import ServerLost, ServerSpec, ToolchainServer
from tld._errors import ToolchainFault, UsageError
from tld._protocol import fingerprints
from tld._protocol.jobs import ToolchainInfo

MAX_SERVERS = 4
_TRUST_SECONDS = 1.0  # within one connection; a new one always checks

# Importing tilelang puts these in the environment, and `tld run` the last. None is a choice.
_IMPLIED_PATHS = ("/tilelang/3rdparty/", "/tilelang/lib/", "/tld/_dropin/")

_log = logging.getLogger(__name__)


class ToolchainChanged(ToolchainFault):
    """Keys that were made before are no good, so the work must begin again."""


class Toolchains:
    def __init__(self, cache: Cache, scratch: str, shelf: str = "") -> None:
        """Without a `shelf`, each server indexes headers for itself."""
        self._shelf = shelf
        self._cache = cache
        self.scratch = scratch
        self._servers: dict[ServerSpec, ToolchainServer] = {}  # least recently used first
        self._alive: list[ToolchainServer] = []  # retired ones too
        self._is_closed = False
        self._checked: dict[ServerSpec, tuple[ToolchainInfo, float]] = {}

    def doubt(self) -> None:
        self._checked.clear()
        _programs_path.cache_clear()

    def running(self) -> list[ToolchainInfo]:
        ready = (server.ready for server in self._servers.values() if server.is_usable)
        return [future.result() for future in ready if future.done()]

    async def info(self, spec: ServerSpec) -> ToolchainInfo:
        if (checked := self._checked.get(spec)) and time.monotonic() < checked[1]:
            return checked[0]
        info = self._stored(spec)
        if info is None or not _holds(info):
            info = await self._from_server(spec)
            self._cache.put("toolchain", _store_key(spec), info)
        self._checked[spec] = (info, time.monotonic() + _TRUST_SECONDS)
        return info

    def with_import_variables(self, spec: ServerSpec, environ: Mapping[str, str]) -> ServerSpec:
        """Adds the client's variables that this server is known to look for as it starts."""
        checked = self._checked.get(spec)
        info = checked[0] if checked else self._stored(spec)
        settled = {*_start_variables.LOCATING, *_start_variables.IGNORED, *dict(spec.environ)}
        looked_for = info.import_variables if info else {}
        added = tuple(
            (name, environ[name])
            for name in sorted(looked_for.keys() & environ.keys() - settled)
            if fingerprints.of_variable(environ[name]) != looked_for[name]
        )
        if not added:
            return spec
        return self.with_import_variables(replace(spec, environ=spec.environ + added), environ)

    def server(self, spec: ServerSpec) -> ToolchainServer:
        """It may still be starting."""
        if self._is_closed:  # a job that has lost its server must not keep the daemon alive
            raise ToolchainFault("the daemon is stopping")
        server = self._servers.pop(spec, None)
        if server is None or not server.is_usable:
            if server:
                server.retire()
            _log.info("starting %s in %s", spec.frontend, spec.python)
            server = ToolchainServer(spec, self.scratch, self._shelf, self._cache.store.root)
            server.ready.add_done_callback(_log_start)
            self._alive = [*(other for other in self._alive if not other.has_ended), server]
        self._servers[spec] = server
        if len(self._servers) > MAX_SERVERS:
            self._servers.pop(next(iter(self._servers))).retire()
        return server

    async def current_server(self, spec: ServerSpec, info: ToolchainInfo) -> ToolchainServer:
        """A server of exactly this identity, so that no result is stored under another's key."""
        server = self.server(spec)
        if _identity(await asyncio.shield(server.ready)) != _identity(info):
            self.doubt()
            now = await self._from_server(spec)
            self._cache.put("toolchain", _store_key(spec), now)
            if _identity(now) != _identity(info):
                raise ToolchainChanged("the toolchain keeps changing during the build")
        return self.server(spec)

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(server.close() for server in self._alive))

    def _stored(self, spec: ServerSpec) -> ToolchainInfo | None:
        return self._cache.get("toolchain", _store_key(spec), ToolchainInfo)

    async def _from_server(self, spec: ServerSpec) -> ToolchainInfo:
        for _ in range(4):
            server = self.server(spec)
            try:
                info = await asyncio.shield(server.ready)
            except ServerLost:
                continue
            if _holds(info):
                return info
            _log.info("the toolchain of %s has changed", spec.python)
            server.retire()
        raise ToolchainFault(
            f"{spec.frontend} in {spec.python} keeps dying or changing as it starts"
        )


def spec_for(scope: Scope, frontend: str) -> ServerSpec:
    context, python = scope.context, scope.python(frontend)
    if frontend in scope.settings.python and not os.path.isfile(python):
        raise UsageError(
            f"{scope.settings.file}: `python.{frontend}`: no such interpreter: {python}"
        )
    environ = {"PATH": _programs_path(context.environ.get("PATH", os.defpath))}
    for name in (*_start_variables.LOCATING, *_start_variables.READ_UNSEEN):
        value = context.environ.get(name, "")
        if name.endswith("PATH"):
            entries = [os.path.join(context.cwd, entry) for entry in value.split(":") if entry]
            kept = (
                entry
                for entry in entries
                if not any(part in f"{entry}/" for part in _IMPLIED_PATHS)
            )
            value = ":".join(dict.fromkeys(map(os.path.normpath, kept)))
        if value:
            environ[name] = value
    if context.optimize:
        environ[_start_variables.OPTIMIZE] = str(context.optimize)
    if "CXX" not in environ and context.environ.get("CC"):  # as stock does
        environ["CXX"] = context.environ["CC"]
    if "/" not in (cxx := environ.get("CXX", "/").partition(" ")[0]):
        found = shutil.which(cxx, path=context.environ.get("PATH"))
        environ["CXX"] = environ["CXX"].replace(cxx, found or cxx, 1)
    return ServerSpec(frontend, _usual_name(python), tuple(environ.items()))


@lru_cache(maxsize=64)
def _programs_path(path: str) -> str:
    """Only the folders that supply compilers, so that different shells share a server."""
    found = (shutil.which(program, path=path) for program in _device_compiler.PROGRAMS)
    needed = {os.path.dirname(program) for program in found if program}
    return ":".join(
        dict.fromkeys(folder for folder in path.split(":") if folder.rstrip("/") in needed)
    )


def _usual_name(python: str) -> str:
    """`python`, `python3` and `python3.11` in one folder are one interpreter."""
    usual = os.path.join(os.path.dirname(python), "python3")
    try:
        return usual if os.path.samefile(usual, python) else python
    except OSError:
        return python


def _store_key(spec: ServerSpec) -> str:
    return fingerprints.key_of(_revision.current(), spec.frontend, spec.python, spec.environ)


def _holds(info: ToolchainInfo) -> bool:
    return all(fingerprints.holds(path, known) for path, known in info.witnesses.items())


def _identity(info: ToolchainInfo) -> tuple[str, ...]:
    return (info.python_identity, info.compiler_identity, info.device_identity, info.host_identity)


def _log_start(ready: asyncio.Future[ToolchainInfo]) -> None:
    if ready.exception():
        _log.warning("a toolchain did not start: %s", ready.exception())
        return
    info = ready.result()
    _log.info("%s %s is ready", info.frontend, info.version)
    for tool, problem in info.problems.items():
        _log.warning("%s: %s", tool, problem)
