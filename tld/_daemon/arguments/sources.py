"""This module reads the arguments that are written down: in directives, settings and records."""

import contextlib
import os

from tld import _paths
from tld._daemon.base import notices
from tld._daemon.base.files import Files
from tld._daemon.base.resolver import Resolver
from tld._daemon.base.scope import Scope
from tld._daemon.base.source_files import SourceFiles
from tld._errors import UsageError
from tld._protocol.model import Specialization
from tld._settings import StatedKernel
from tld._source.addresses import Place, canonical
from tld._source.discovery import SourceFile
from tld._store import records_file
from tld._store.records import RecordedCall, Records

CallsByKernel = dict[str, list[Specialization]]  # by kernel name


class ArgumentSources:
    """Finds the specializations that are known without running any code."""

    def __init__(
        self,
        files: Files,
        sources: SourceFiles,
        resolver: Resolver,
        records: Records,
    ) -> None:
        self._files = files
        self._sources = sources
        self._resolver = resolver
        self._records = records

    async def stated(self, scope: Scope, source: SourceFile) -> CallsByKernel:
        """Returns each kernel's specializations from directives, settings and the records file."""
        calls_by_kernel = {kernel.name: list(kernel.directives) for kernel in source.kernels}
        for call in await self._stated(scope, source):
            calls_by_kernel.get(call.kernel, []).append(call.specialization)
        return calls_by_kernel

    def recorded(self, scope: Scope, source: SourceFile) -> CallsByKernel:
        """Returns the specializations that programs have asked for on this machine."""
        calls_by_kernel: CallsByKernel = {}
        path = source.path
        for copy, original in scope.originals.items():
            if _paths.is_within(path, copy):
                path = original + path.removeprefix(copy)
        for file in dict.fromkeys([canonical(path), os.path.realpath(path)]):
            self._files.read_as_input(self._records.path(file), scope.note_inputs)
            for call in self._records.of(file):
                found = call.specialization
                if scope.takes_all_calls and (sizes := self._records.sizes(file, call)):
                    found = found._replace(marks=found.marks._replace(sizes=sizes))
                if found.args_from == "recorded":
                    calls_by_kernel.setdefault(call.kernel, []).append(found)
        return calls_by_kernel

    async def stated_places(self, scope: Scope) -> list[Place]:
        """Returns the kernels that the settings and the records file name.

        A wrong address raises UsageError if it is in the settings, and is skipped if it was
        recorded.
        """
        try:
            places = [
                await self._resolver.place(scope, entry.address, scope.settings.root)
                for entry in scope.settings.kernel
            ]
        except UsageError as error:
            raise UsageError(f"{scope.settings.file}: `kernel`: {error}") from None
        if scope.settings.records:
            for omission in records_file.omissions(scope.settings.path(scope.settings.records)):
                notices.warn(records_file.omission_warning(omission))
        for place in await self._by_place(scope, *self._records_file(scope)):
            source = await self._sources.read_if_there(scope, place.path)
            if source and source.kernel(place.name):
                places.append(place)
        return places

    async def _stated(self, scope: Scope, source: SourceFile) -> list[RecordedCall]:
        only_kernel = source.kernels[0].name if len(source.kernels) == 1 else ""
        calls, real = [], os.path.realpath(source.path)
        for entries, folder in [
            (scope.settings.kernel, scope.settings.root),
            self._records_file(scope),
        ]:
            for place, stated in (await self._by_place(scope, entries, folder)).items():
                if os.path.realpath(place.path) == real:
                    calls += [RecordedCall(place.name or only_kernel, call) for call in stated]
        return calls

    def _records_file(self, scope: Scope) -> tuple[tuple[StatedKernel, ...], str]:
        """Returns the records file's entries, and the folder at which their addresses start."""
        if not scope.settings.records:
            return (), ""
        path = scope.settings.path(scope.settings.records)
        data = self._files.read_as_input(path, scope.note_inputs)
        return records_file.parse(path, data or b""), os.path.dirname(path)

    async def _by_place(
        self, scope: Scope, entries: tuple[StatedKernel, ...], folder: str
    ) -> dict[Place, list[Specialization]]:
        """Groups entries by kernel. A wrong address is skipped, so it stops no other kernel."""
        by_address: CallsByKernel = {}
        for entry in entries:
            by_address.setdefault(entry.address, []).append(entry.specialization)
        by_place: dict[Place, list[Specialization]] = {}
        for address, stated in by_address.items():
            with contextlib.suppress(UsageError):
                place = await self._resolver.place(scope, address, folder)
                by_place.setdefault(place, []).extend(stated)
        return by_place
