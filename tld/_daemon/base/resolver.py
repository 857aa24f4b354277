"""This module finds the place or the kernel that an address, such as `ops.py:gemm`, means."""

import asyncio
import difflib
import os
from typing import NamedTuple

from tld._daemon.base import interpreter, module_path
from tld._daemon.base.scope import Requester, Scope, Scopes
from tld._daemon.base.source_files import SourceFiles
from tld._errors import UsageError
from tld._source import addresses
from tld._source.addresses import Place, UnknownModule
from tld._source.discovery import KernelDef, SourceFile
from tld._source.interpreter_queries import FindPackage, PackageFolders

_TRUST_SECONDS = 1.0  # shorter than any installation, and long enough for one request's addresses


class ResolvedKernel(NamedTuple):
    """Holds a kernel with its parsed file, and the scope that holds there."""

    scope: Scope
    source: SourceFile
    kernel: KernelDef | None  # None if the file does not parse


class Resolver:
    """Resolves addresses, and asks the client's interpreters for a module that it cannot find."""

    def __init__(self, scopes: Scopes, sources: SourceFiles) -> None:
        self._scopes = scopes
        self._sources = sources
        self._searches: dict[object, asyncio.Task[PackageFolders]] = {}

    async def place(self, requester: Requester, address: str, base: str = "") -> Place:
        """Resolves an address. A relative path starts at `base`, or else at the client's folder."""
        base = base or requester.context.cwd
        try:
            return addresses.resolve(address, base, [])
        except UnknownModule as unknown:
            package, scope = unknown.package, self._scopes.at(base, requester)
        try:
            return addresses.resolve(address, base, module_path.for_addresses(scope))
        except UnknownModule:
            return addresses.resolve(address, base, await self._ask_interpreters(scope, package))

    async def kernel(self, requester: Requester, address: str, base: str = "") -> ResolvedKernel:
        """Returns the one kernel that an address means, or raises UsageError."""
        place = await self.place(requester, address, base)
        if os.path.isdir(place.path):
            raise UsageError(f"{address} is a folder; name a kernel, as in file.py:name")
        return await self.kernel_at(requester, place)

    async def kernel_at(self, requester: Requester, place: Place) -> ResolvedKernel:
        scope = self._scopes.at(place.path, requester)
        source = await self._sources.read(scope, place.path)
        return ResolvedKernel(
            scope, source, _kernel_named(source, place.name) if source.parses else None
        )

    async def _ask_interpreters(self, scope: Scope, package: str) -> list[str]:
        folders = []
        pythons = [scope.context.python, *map(scope.python, scope.settings.python)]
        for python in filter(os.path.isfile, dict.fromkeys(pythons)):
            key = (python, package, scope.context.cwd, frozenset(scope.context.environ.items()))
            if key not in self._searches:
                asking = interpreter.ask(python, scope, FindPackage(package), PackageFolders)
                self._searches[key] = asyncio.create_task(asking)
                asyncio.get_running_loop().call_later(_TRUST_SECONDS, self._searches.pop, key)
            folders += (await asyncio.shield(self._searches[key])).folders
        return folders


def _kernel_named(source: SourceFile, name: str | None) -> KernelDef:
    """Returns the named kernel, or the only one if `name` is None. Raises UsageError otherwise."""
    names = [kernel.name for kernel in source.kernels]
    if kernel := source.kernel(name):
        return kernel
    if not names:
        raise UsageError(f"{source.path} has no kernels")
    if name is None and len(names) == 1:
        return source.kernels[0]
    if name is None:
        raise UsageError(f"{source.path} has several kernels; name one of {', '.join(names)}")
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"did you mean `{nearest[0]}`?" if nearest else f"it has {', '.join(names)}"
    raise UsageError(f"{source.path} has no kernel `{name}`; {hint}")
