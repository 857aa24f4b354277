"""This module finds the files and kernels that the paths and addresses of a command mean."""

import asyncio
import os
from functools import partial
from typing import NamedTuple

from tld._daemon.arguments import projects
from tld._daemon.arguments.callers import cut_short_warnings
from tld._daemon.arguments.projects import Projects
from tld._daemon.arguments.rehearsals import Rehearsals
from tld._daemon.arguments.sources import ArgumentSources, CallsByKernel
from tld._daemon.base.files import Files
from tld._daemon.base.resolver import Resolver
from tld._daemon.base.scope import Requester, Scope, Scopes
from tld._daemon.base.source_files import SourceFiles, UnreadableFile
from tld._daemon.diagnostics import locate
from tld._protocol.model import Diagnostic, Finding, RelatedSite
from tld._protocol.rehearsal import ObservedCall
from tld._source import addresses, scan
from tld._source.addresses import Place
from tld._source.discovery import KernelDef, SourceFile
from tld._source.usage import Definition, UsageGraph, is_test_code


class SelectedFile(NamedTuple):
    """Holds a parsed file, its scope, and the kernels that are wanted of it."""

    scope: Scope
    source: SourceFile
    kernels: list[KernelDef]
    only_for_calls: frozenset[str] = frozenset()  # see `BuildSpec`


class SelectedFiles(NamedTuple):
    """Holds all that a command has selected."""

    files: list[SelectedFile]
    calls: dict[
        str, CallsByKernel
    ] = {}  # by kernel file: what the scripts that were named ask of it
    diagnostics: list[Diagnostic] = []  # that belong to no kernel


class _Expansion(NamedTuple):
    """Holds what one address stands for."""

    places: list[Place]
    calls: list[ObservedCall] = []
    diagnostics: list[Diagnostic] = []
    called: list[Place] = []  # the kernels that are wanted only for those calls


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
        self, requester: Requester, named: list[str], options: dict[str, str]
    ) -> SelectedFiles:
        """Returns the files and kernels that the addresses mean, each of them once."""
        places, chosen = list[Place](), SelectedFiles([], {}, [])
        async with asyncio.TaskGroup() as group:
            finding = [group.create_task(self._expand(requester, a, options)) for a in named]
        direct: set[Place] = set()
        for found, calls, diagnostics, called in (task.result() for task in finding):
            direct.update(found)
            places += found + called
            chosen.diagnostics.extend(diagnostics)
            for call in calls:
                own = chosen.calls.setdefault(call.file, {}).setdefault(call.kernel, [])
                own += filter(None, [call.specialization])
        names: dict[str, list[str | None]] = {}
        for path, name in dict.fromkeys(places):
            names.setdefault(path, []).append(name)
        for path, wanted in names.items():
            try:
                file = await self.in_file(requester, path, wanted)
            except UnreadableFile as error:
                chosen.diagnostics.append(_unreadable(path, error))
                continue
            if Place(path, None) not in direct:
                called_only = (k.name for k in file.kernels if Place(path, k.name) not in direct)
                file = file._replace(only_for_calls=frozenset(called_only))
            chosen.files.append(file)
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
        scope = self._scopes.at(place.path, requester)
        if os.path.isdir(place.path):
            return await self._expand_folder(scope, place.path, options)
        source = await self._sources.read_if_there(scope, place.path)
        if source is None or place.name or source.kernels:
            return _Expansion([place])
        users = await self._kernels_among(scope, await self._macro_users(scope, source))
        script = await self._expand_script(scope, source, options)
        diagnostics = [] if users and not script.called else script.diagnostics
        return script._replace(places=[place, *users], diagnostics=diagnostics)

    async def _expand_folder(
        self, scope: Scope, folder: str, options: dict[str, str]
    ) -> _Expansion:
        """Expands a folder. One of tests also means the kernels elsewhere that those call."""
        _folders, places = await self.below(scope, folder)
        inside = f"{folder}/conftest.py"
        is_for_tests = not places or is_test_code(f"{folder}/_", inside)
        is_root = addresses.project_of(inside) == folder
        if is_root or not (is_for_tests and scope.takes_all_calls):
            return _Expansion(places)
        paths = await asyncio.to_thread(scan.test_files, folder, scope.settings)
        sources = [await self._sources.read_if_there(scope, path) for path in paths]
        async with asyncio.TaskGroup() as group:
            running = [
                group.create_task(self._expand_script(scope, source, options))
                for source in filter(None, sources)
            ]
        scripts = [task.result() for task in running]
        # A test that stops early may have nothing to do with kernels, if there are others.
        reaching = [script for script in scripts if script.called] or scripts
        return _Expansion(
            places,
            [call for script in reaching for call in script.calls],
            [found for script in reaching for found in script.diagnostics],
            [kernel for script in reaching for kernel in script.called],
        )

    async def _expand_script(
        self, scope: Scope, source: SourceFile, options: dict[str, str]
    ) -> _Expansion:
        """Rehearses a script or a file of tests, and finds the kernels elsewhere that it calls."""
        found = await self._rehearsals.of(scope.with_target_option(options), source)
        calls = [call for call in found.calls if call.file != source.path]
        called = await self._kernels_among(scope, [Place(c.file, c.kernel) for c in calls])
        warnings = cut_short_warnings(source.path, found) if scope.takes_all_calls else []
        failures = [
            (test, failure)
            for test, failure in found.failures.items()
            if not failure.exception.endswith(":Skipped")
        ]
        if failures and not found.calls:
            warnings = [_no_kernel_reached(source, *failures[0])]
        return _Expansion([], calls, locate.placed(warnings, source, scope, self._files), called)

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


def _unreadable(path: str, error: UnreadableFile) -> Diagnostic:
    found = locate.whole_line(path, 1, "", "unreadable", str(error))
    return found._replace(notes=["help: mend the file, or `exclude` it in the settings"])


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
