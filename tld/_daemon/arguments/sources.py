"""Where arguments are stated or remembered: directives, the settings, records and rehearsals."""

import contextlib
import os

from tld._daemon.arguments.rehearsals import Rehearsals, is_from
from tld._daemon.base.files import Files
from tld._daemon.base.resolver import Resolver
from tld._daemon.base.scope import Scope, Scopes
from tld._daemon.base.source_files import SourceFiles
from tld._errors import UsageError
from tld._protocol.model import Specialization
from tld._settings import StatedKernel
from tld._source.addresses import Place
from tld._source.discovery import KernelDef, SourceFile
from tld._store import records_file
from tld._store.records import Records, Remembered

Tier = dict[str, list[Specialization]]  # by kernel name


class ArgumentSources:
    def __init__(
        self,
        files: Files,
        scopes: Scopes,
        sources: SourceFiles,
        resolver: Resolver,
        records: Records,
        rehearsals: Rehearsals,
    ) -> None:
        self._files = files
        self._scopes = scopes
        self._sources = sources
        self._resolver = resolver
        self._records = records
        self._rehearsals = rehearsals

    async def known(self, scope: Scope, source: SourceFile, kernels: list[KernelDef]) -> Tier:
        """Those that were stated, and those that programs and other files' rehearsals asked for."""
        calls = await self._stated(scope, source)
        self._files.read_as_input(self._records.path(source.path), scope.note_inputs)
        remembered = self._records.of(source.path)
        calls += [call for call in remembered if call.specialization.args_from != "rehearsal"]
        if scope.settings.rehearse:
            calls += await self._from_scripts(scope, source, remembered)
        tier = {kernel.name: list(kernel.directives) for kernel in kernels}
        for call in calls:
            if call.kernel in tier:
                tier[call.kernel].append(call.specialization)
        return tier

    async def stated_places(self, scope: Scope) -> list[Place]:
        """Raises UsageError for one that the settings name, but not for one that was recorded."""
        try:
            places = [
                await self._resolver.place(scope, entry.address, scope.settings.root)
                for entry in scope.settings.kernel
            ]
        except UsageError as error:
            raise UsageError(f"{scope.settings.file}: `kernel`: {error}") from None
        for place in await self._by_place(scope, *self._records_file(scope)):
            source = await self._sources.read_if_there(scope, place.path)
            if source and source.kernel(place.name):
                places.append(place)
        return places

    async def _stated(self, scope: Scope, source: SourceFile) -> list[Remembered]:
        only_kernel = source.kernels[0].name if len(source.kernels) == 1 else ""
        calls = []
        for entries, folder in [
            (scope.settings.kernel, scope.settings.root),
            self._records_file(scope),
        ]:
            for place, stated in (await self._by_place(scope, entries, folder)).items():
                if place.path == source.path:
                    calls += [Remembered(place.name or only_kernel, call) for call in stated]
        return calls

    def _records_file(self, scope: Scope) -> tuple[tuple[StatedKernel, ...], str]:
        """Its entries, and the folder at which their addresses start."""
        if not scope.settings.records:
            return (), ""
        path = scope.settings.path(scope.settings.records)
        data = self._files.read_as_input(path, scope.note_inputs)
        return records_file.parse(path, data or b""), os.path.dirname(path)

    async def _by_place(
        self, scope: Scope, entries: tuple[StatedKernel, ...], folder: str
    ) -> dict[Place, list[Specialization]]:
        """An address that is wrong must not stop the kernels that it is not about."""
        by_address: Tier = {}
        for entry in entries:
            by_address.setdefault(entry.address, []).append(entry.specialization)
        by_place: dict[Place, list[Specialization]] = {}
        for address, stated in by_address.items():
            with contextlib.suppress(UsageError):
                place = await self._resolver.place(scope, address, folder)
                by_place.setdefault(place, []).extend(stated)
        return by_place

    async def _from_scripts(
        self, scope: Scope, source: SourceFile, remembered: list[Remembered]
    ) -> list[Remembered]:
        found = [call.specialization for call in remembered]
        origins = (call.origin for call in found if call.args_from == "rehearsal")
        calls = []
        for path in dict.fromkeys(origin.file for origin in origins if origin):
            script = await self._sources.read_if_there(scope, path)
            if script is None:
                continue
            if scope.in_editor or not script.parses:  # an editor runs only kernel files
                calls += [call for call in remembered if is_from(call, path)]
                continue
            rehearsal = await self._rehearsals.of(self._scopes.at(path, scope), script)
            calls += rehearsal.calls_of(source.path)
        return calls
