"""From the paths and addresses on a command line to the files and kernels that they mean."""

import asyncio
import os
from typing import NamedTuple

from tld._daemon.arguments.rehearsals import Rehearsals
from tld._daemon.arguments.sources import ArgumentSources
from tld._daemon.base.resolver import Resolver
from tld._daemon.base.scope import Asker, Scope, Scopes
from tld._daemon.base.source_files import SourceFiles
from tld._source import scan
from tld._source.addresses import Place
from tld._source.discovery import KernelDef, SourceFile


class Selected(NamedTuple):
    scope: Scope
    source: SourceFile
    kernels: list[KernelDef]


class Selector:
    def __init__(
        self,
        scopes: Scopes,
        sources: SourceFiles,
        resolver: Resolver,
        arguments: ArgumentSources,
        rehearsals: Rehearsals,
    ) -> None:
        self._scopes = scopes
        self._sources = sources
        self._resolver = resolver
        self._arguments = arguments
        self._rehearsals = rehearsals
        self._walker = scan.Walker()

    async def select(self, asker: Asker, addresses: list[str]) -> list[Selected]:
        places = []
        for address in addresses:
            place = await self._resolver.place(asker, address)
            if os.path.isdir(place.path):
                places += (await self.below(asker, place.path))[1]
            else:
                places += [place, *([] if place.name else await self._called_by(asker, place.path))]
        names: dict[str, list[str | None]] = {}
        for path, name in dict.fromkeys(places):
            names.setdefault(path, []).append(name)
        return [await self.in_file(asker, path, wanted) for path, wanted in names.items()]

    async def in_file(self, asker: Asker, path: str, names: list[str | None]) -> Selected:
        """A name of None stands for every kernel."""
        scope = self._scopes.at(path, asker)
        source = await self._sources.read(scope, path)
        named = [await self._resolver.kernel_at(scope, Place(path, n)) for n in names if n]
        kernels = [addressed.kernel for addressed in named if addressed.kernel]
        return Selected(scope, source, source.kernels if None in names else kernels)

    async def below(self, asker: Asker, folder: str) -> tuple[set[str], list[Place]]:
        """The folders and kernel files. A workspace's root also has all that its settings name."""
        scope = self._scopes.at(folder, asker)
        folders, paths = await asyncio.to_thread(self._walker.kernel_files, folder, scope.settings)
        places = [Place(path, None) for path in paths]
        if scope.settings.root == folder:
            places += await self._arguments.stated_places(scope)
        return folders, places

    async def _called_by(self, asker: Asker, path: str) -> list[Place]:
        """A file with no kernels of its own stands for those that it calls."""
        scope = self._scopes.at(path, asker)
        script = await self._sources.read(scope, path)
        if script.kernels:
            return []
        found = await self._rehearsals.of(scope, script)
        await self._rehearsals.remember_for_others(script.path, found)
        called = sorted({Place(seen.file, seen.kernel) for seen in found.calls})
        return [
            place
            for place in called
            if (await self._sources.read(scope, place.path)).kernel(place.name)
        ]
