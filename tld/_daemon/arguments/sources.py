"""Which arguments a kernel is built with."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from tld._daemon.arguments.rehearsals import Rehearsal, Rehearsals, is_from
from tld._daemon.base.scope import Scope
from tld._errors import UsageError
from tld._protocol import rehearsal
from tld._protocol.model import Finding, Remark, Specialization
from tld._source import addresses
from tld._source.discovery import Kernel, SourceFile
from tld._store.records import Remembered

if TYPE_CHECKING:
    from tld._daemon.app import Daemon

Tier = dict[str, list[Specialization]]  # by kernel name


class Specializations:
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon
        self.rehearsals = Rehearsals(daemon)

    async def known(self, scope: Scope, source: SourceFile, kernels: list[Kernel]) -> Tier:
        """Those that were stated, and those that programs and other files' rehearsals asked for."""
        stated = await self._from_settings(scope, source)
        remembered = self._daemon.records.of(source.path)
        calls = [each for each in remembered if each.specialization.args_from != "rehearsal"]
        if scope.settings.rehearse:
            calls += await self._from_scripts(scope, source, remembered)
        return {
            kernel.name: [
                *kernel.directives,
                *stated.get(kernel.name, []),
                *(each.specialization for each in calls if each.kernel == kernel.name),
            ]
            for kernel in kernels
        }

    async def _from_scripts(
        self, scope: Scope, source: SourceFile, remembered: list[Remembered]
    ) -> list[Remembered]:
        found = [each.specialization for each in remembered]
        origins = (each.origin for each in found if each.args_from == "rehearsal")
        calls = []
        for path in dict.fromkeys(origin.file for origin in origins if origin):
            try:
                script = self._daemon.files.source(path, {})
            except UsageError:
                continue  # it has gone
            if scope.guesses or not script.outline.digest:  # an editor runs only kernel files
                calls += [each for each in remembered if is_from(each, path)]
                continue
            own = replace(scope, settings=self._daemon.scopes.settings(path, scope.context.cwd))
            seen = (await self.rehearsals.of(own, script)).calls
            calls += [
                Remembered(each.kernel, each.specialization)
                for each in seen
                if each.file == source.path and each.specialization
            ]
        return calls

    async def stated_places(self, scope: Scope) -> list[tuple[addresses.Place, Specialization]]:
        """The kernels that the settings name. Raises UsageError for one that does not exist."""
        return [
            (await self._resolve(scope, each.address), each.specialization)
            for each in scope.settings.kernel
        ]

    async def search_path(self, scope: Scope) -> list[str]:
        """Where module addresses are looked up."""
        root = scope.settings.root
        folders = [scope.context.cwd, root, f"{root}/src", *scope.context.search_path]
        for frontend in scope.settings.python:
            folders += (await self._daemon.executor.toolchain(scope, frontend)).info.search_path
        return folders

    async def _from_settings(
        self, scope: Scope, source: SourceFile
    ) -> Mapping[str, list[Specialization]]:
        found: Tier = {}
        for each in scope.settings.kernel:
            # One entry that is wrong must not stop the kernels that it is not about.
            with contextlib.suppress(UsageError):
                place = await self._resolve(scope, each.address)
                if place.path == source.path:
                    for kernel in source.kernels:
                        if place.name == kernel.name or (
                            not place.name and len(source.kernels) == 1
                        ):
                            found.setdefault(kernel.name, []).append(each.specialization)
        return found

    async def _resolve(self, scope: Scope, address: str) -> addresses.Place:
        try:
            return addresses.resolve(address, scope.settings.root, await self.search_path(scope))
        except UsageError as error:
            raise UsageError(f"{scope.settings.file}: `kernel`: {error}") from None


def rehearsed(found: Rehearsal, source: SourceFile) -> Tier:
    tier: Tier = {}
    for each in found.calls:
        if each.file == source.path and each.specialization:
            tier.setdefault(each.kernel, []).append(each.specialization)
    return tier


def guess(variant: int) -> Specialization:
    return Specialization("guess", options=[{rehearsal.GUESS: str(variant)}])


def unspecialized(kernel: Kernel, reasons: list[str], stumble: Finding | None) -> Finding:
    example = ", ".join(f"{name}=..." for name in kernel.parameters)
    remarks = []
    if stumble and stumble.position:
        cause = stumble.message.partition("\n")[0]
        remarks = [Remark(f"rehearsing the file failed here: {cause}", position=stumble.position)]
    return Finding(
        "unspecialized",
        f"`{kernel.name}` is not checked, because tld has no arguments for it",
        severity="info",
        remarks=remarks,
        notes=[*reasons, f"help: add a directive above it: # tld: {example}"],
    )
