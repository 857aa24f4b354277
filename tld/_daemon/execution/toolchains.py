"""This module finds the toolchain that a client means, its identity, and the server that runs it.

An identity is stored with the fingerprints of the toolchain's files. So a request that hits the
store is answered without starting a compiler, and an upgrade under a running daemon is noticed.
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
_RECHECK_SECONDS = 1.0  # a new connection also causes a check of the toolchain's files

# Importing tilelang adds the first two to the environment's paths, and `tld run` adds the last.
# The user did not choose them, so they must not select another server.
_IMPLIED_PATHS = ("/tilelang/3rdparty/", "/tilelang/lib/", "/tld/_dropin/")

_log = logging.getLogger(__name__)


class ToolchainChanged(ToolchainFault):
    """The toolchain was replaced during a build, so its keys are stale and it must start again."""


class Toolchains:
    """Starts, reuses and retires toolchain servers, and remembers the identity of each."""

    def __init__(self, cache: Cache, scratch: str, header_cache: str = "") -> None:
        """Takes the header cache's folder. Without one, each server indexes headers for itself."""
        self._header_cache = header_cache
        self._cache = cache
        self.scratch = scratch
        self._servers: dict[ServerSpec, ToolchainServer] = {}  # least recently used first
        self._alive: list[ToolchainServer] = []  # includes retired servers that still run
        self._is_closed = False
        self._checked: dict[ServerSpec, tuple[ToolchainInfo, float]] = {}

    def invalidate(self) -> None:
        """Forgets which toolchains were found unchanged, so that each is checked again."""
        self._checked.clear()
        _programs_path.cache_clear()

    def running(self) -> list[ToolchainInfo]:
        """Returns the info of each server that is ready for jobs."""
        ready = (server.ready for server in self._servers.values() if server.is_usable)
        return [future.result() for future in ready if future.done()]

    async def info(self, spec: ServerSpec) -> ToolchainInfo:
        """Returns a toolchain's info, from the store if its files are unchanged."""
        if (checked := self._checked.get(spec)) and time.monotonic() < checked[1]:
            return checked[0]
        info = self._stored(spec)
        if info is None or not _is_unchanged(info):
            info = await self._from_server(spec)
            self._cache.put("toolchain", _store_key(spec), info)
        self._checked[spec] = (info, time.monotonic() + _RECHECK_SECONDS)
        return info

    def with_import_variables(self, spec: ServerSpec, environ: Mapping[str, str]) -> ServerSpec:
        """Returns the spec plus the client's variables that the server's imports read."""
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
        """Returns the server for a spec, starting one if needed. It may not be ready yet."""
        if self._is_closed:  # a job that has lost its server must not keep the daemon alive
            raise ToolchainFault("the daemon is stopping")
        server = self._servers.pop(spec, None)
        if server is None or not server.is_usable:
            if server:
                server.retire()
            _log.info("starting %s in %s", spec.frontend, spec.python)
            server = ToolchainServer(spec, self.scratch, self._header_cache, self._cache.store.root)
            server.ready.add_done_callback(_log_start)
            self._alive = [*(other for other in self._alive if not other.has_ended), server]
        self._servers[spec] = server
        if len(self._servers) > MAX_SERVERS:
            self._servers.pop(next(iter(self._servers))).retire()
        return server

    async def current_server(self, spec: ServerSpec, info: ToolchainInfo) -> ToolchainServer:
        """Returns a server with the identity in `info`, or raises ToolchainChanged.

        Keys are made from `info`, so a result from any other server would be stored under a wrong
        key.
        """
        server = self.server(spec)
        if _identity(await asyncio.shield(server.ready)) != _identity(info):
            self.invalidate()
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
        """Asks a server for its info, and replaces a server whose files have changed."""
        for _ in range(4):
            server = self.server(spec)
            try:
                info = await asyncio.shield(server.ready)
            except ServerLost:
                continue
            if _is_unchanged(info):
                return info
            _log.info("the toolchain of %s has changed", spec.python)
            server.retire()
        raise ToolchainFault(
            f"{spec.frontend} in {spec.python} keeps dying or changing as it starts"
        )


def spec_for(scope: Scope, frontend: str) -> ServerSpec:
    """Returns the interpreter and the environment with which to start a client's server."""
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
    return ServerSpec(frontend, _canonical_interpreter(python), tuple(environ.items()))


@lru_cache(maxsize=64)
def _programs_path(path: str) -> str:
    """Reduces PATH to the folders with compilers, so that different shells share a server."""
    found = (shutil.which(program, path=path) for program in _device_compiler.PROGRAMS)
    needed = {os.path.dirname(program) for program in found if program}
    return ":".join(
        dict.fromkeys(folder for folder in path.split(":") if folder.rstrip("/") in needed)
    )


def _canonical_interpreter(python: str) -> str:
    """Returns one path for `python`, `python3` and `python3.11` if they are the same file."""
    usual = os.path.join(os.path.dirname(python), "python3")
    try:
        return usual if os.path.samefile(usual, python) else python
    except OSError:
        return python


def _store_key(spec: ServerSpec) -> str:
    return fingerprints.key_of(_revision.current(), spec.frontend, spec.python, spec.environ)


def _is_unchanged(info: ToolchainInfo) -> bool:
    return all(fingerprints.holds(path, known) for path, known in info.file_fingerprints.items())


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
