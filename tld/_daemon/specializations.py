"""Which arguments a kernel is built with."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING

from tld._daemon.scope import Scope
from tld._errors import UsageError
from tld._protocol.model import Finding, Specialization
from tld._source import addresses
from tld._source.discovery import Kernel, SourceFile

if TYPE_CHECKING:
    from tld._daemon.state import Daemon

STATED = ("cli", "directive", "settings")

Tier = dict[str, list[Specialization]]  # by kernel name


class Specializations:
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon

    async def tiers(
        self, scope: Scope, source: SourceFile, kernels: list[Kernel]
    ) -> AsyncIterator[Tier]:
        """The best sources first. A later tier is for kernels that no earlier one fits."""
        stated = await self._from_settings(scope, source)
        remembered = self._daemon.records.of(source.path)
        yield {
            kernel.name: [
                *kernel.directives,
                *stated.get(kernel.name, []),
                *(each.specialization for each in remembered if each.kernel == kernel.name),
            ]
            for kernel in kernels
        }
        yield {kernel.name: [Specialization("defaults")] for kernel in kernels}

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


def unspecialized(kernel: Kernel, reason: str) -> Finding:
    example = ", ".join(f"{name}=..." for name in kernel.parameters)
    return Finding(
        "unspecialized",
        f"`{kernel.name}` is not checked, because tld has no arguments for it",
        severity="info",
        notes=[reason, f"help: add a directive above it: # tld: {example}"],
    )
