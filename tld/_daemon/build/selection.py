"""This module finds the files and kernels that the paths and addresses of a command mean."""

import asyncio
import os
from functools import partial
from typing import NamedTuple

from tld._daemon.arguments import projects
from tld._daemon.arguments.projects import Projects
from tld._daemon.arguments.rehearsals import Rehearsals
from tld._daemon.arguments.sources import ArgumentSources, CallsByKernel
from tld._daemon.base.files import Files
from tld._daemon.base.resolver import Resolver
from tld._daemon.base.scope import Requester, Scope, Scopes
from tld._daemon.base.source_files import SourceFiles
from tld._daemon.diagnostics import locate
from tld._protocol.model import Diagnostic, Finding, RelatedSite
from tld._protocol.rehearsal import ObservedCall
from tld._source import scan
from tld._source.addresses import Place
from tld._source.discovery import KernelDef, SourceFile
from tld._source.usage import Definition, UsageGraph


class SelectedFile(NamedTuple):
    """Holds a parsed file, its scope, and the kernels that are wanted of it."""

    scope: Scope
    source: SourceFile
    kernels: list[KernelDef]


class SelectedFiles(NamedTuple):
    """Holds all that a command has selected."""

    files: list[SelectedFile]
    calls: dict[
        str, CallsByKernel
    ] = {}  # by kernel file: what the scripts that were named ask of it
    warnings: list[Diagnostic] = []


class _Expansion(NamedTuple):
    """Holds what one address stands for."""

    places: list[Place]
    calls: list[ObservedCall] = []
    warnings: list[Diagnostic] = []


class Selector:
    """Expands files, folders and addresses into kernels."""

    def __init__(
        self,
        scopes: Scopes,
        sources: SourceFiles,
        resolver: Resolver,
        arguments: ArgumentSources,
        rehearsals: Rehearsals,
        index: Projects,
        files: Files,
    ) -> None:
        self._scopes = scopes
        self._sources = sources
        self._resolver = resolver
        self._arguments = arguments
        self._rehearsals = rehearsals
        self._projects = index
        self._files = files
        self._walker = scan.Walker()

    async def select(
        self, requester: Requester, addresses: list[str], options: dict[str, str]
    ) -> SelectedFiles:
        """Returns the files and kernels that the addresses mean, each of them once."""
        places, chosen = list[Place](), SelectedFiles([], {}, [])
        async with asyncio.TaskGroup() as group:
            finding = [group.create_task(self._expand(requester, a, options)) for a in addresses]
        for found, calls, warnings in (task.result() for task in finding):
            places += found
            chosen.warnings.extend(warnings)
            for call in calls:
                own = chosen.calls.setdefault(call.file, {}).setdefault(call.kernel, [])
                own += filter(None, [call.specialization])
        names: dict[str, list[str | None]] = {}
        for path, name in dict.fromkeys(places):
            names.setdefault(path, []).append(name)
        chosen.files.extend(
            [await self.in_file(requester, path, wanted) for path, wanted in names.items()]
        )
        return chosen

    async def in_file(
        self, requester: Requester, path: str, names: list[str | None]
    ) -> SelectedFile:
        """Selects kernels of one file by name. A name of None stands for every kernel."""
        scope = self._scopes.at(path, requester)
        source = await self._sources.read(scope, path)
        named = [await self._resolver.kernel_at(scope, Place(path, n)) for n in names if n]
        kernels = [resolved.kernel for resolved in named if resolved.kernel]
        return SelectedFile(scope, source, source.kernels if None in names else kernels)

    async def below(self, requester: Requester, folder: str) -> tuple[set[str], list[Place]]:
        """Returns the folders and kernel files below a folder.

        At a workspace's root, the kernels that its settings name are included, wherever they are.
        """
        scope = self._scopes.at(folder, requester)
        folders, paths = await asyncio.to_thread(self._walker.kernel_files, folder, scope.settings)
        places = [Place(path, None) for path in paths]
        if scope.settings.root == folder:
            places += await self._arguments.stated_places(scope)
        return folders, places

    async def _expand(
        self, requester: Requester, address: str, options: dict[str, str]
    ) -> _Expansion:
        """Expands one address. A file without kernels means those that it calls, or that use it."""
        place = await self._resolver.place(requester, address)
        if os.path.isdir(place.path):
            _folders, places = await self.below(requester, place.path)
            return _Expansion(places)
        scope = self._scopes.at(place.path, requester)
        source = await self._sources.read(scope, place.path)
        if place.name or source.kernels:
            return _Expansion([place])
        found = await self._rehearsals.of(scope.with_target_option(options), source)
        called = [Place(call.file, call.kernel) for call in found.calls]
        kernels = await self._kernels_among(scope, called + await self._macro_users(scope, source))
        if kernels or not found.failures:
            return _Expansion([place, *kernels], found.calls)
        warning = _no_kernel_reached(source, *next(iter(found.failures.items())))
        return _Expansion([place], [], locate.placed([warning], source, scope, self._files))

    async def _macro_users(self, scope: Scope, source: SourceFile) -> list[Place]:
        """Returns the definitions in the project that may use a file of macros."""
        root = projects.root_of(scope, source.path)
        if root is None or not (b"tilelang" in source.data or b".macro" in source.data):
            return []
        users = await self._projects.ask(scope, root, partial(_users_of, source.path))
        return [Place(*user) for user in users]

    async def _kernels_among(self, scope: Scope, places: list[Place]) -> list[Place]:
        """Keeps the places that are kernels. The name of a class stands for its methods."""
        found = []
        for path, name in sorted(set(places)):
            source = (
                await self._sources.read_if_there(scope, path)
                if scan.is_kernel_file(path)
                else None
            )
            names = [kernel.name for kernel in source.kernels] if source else []
            found += [Place(path, n) for n in names if name in (n, n.partition(".")[0])]
        return found


def _users_of(file: str, usage: UsageGraph) -> set[Definition]:
    file = projects.as_walked(file, usage)
    module = usage.modules.get(file)
    own = [name for name, item in module.items.items() if not item.is_import] if module else []
    return {user for name in own for user in usage.leading_to(Definition(file, name))}


def _no_kernel_reached(script: SourceFile, test: str, failure: Finding) -> Finding:
    """Returns the warning, on a line of the script, that it failed before calling a kernel."""
    places = [failure.position, *(related.position for related in failure.related)]
    own = next((at for at in places if at and at.file == script.path), None)
    elsewhere = failure.position and failure.position != own
    cause = failure.message.partition("\n")[0]
    return Finding(
        "no-kernel-reached",
        f"{f'`{test}`' if test else 'the file'} stops before it calls a kernel: {cause}",
        severity="warning",
        position=own,
        related=[RelatedSite("it fails here", position=failure.position)] if elsewhere else [],
    )
