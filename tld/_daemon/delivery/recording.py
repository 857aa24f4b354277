"""This module records what programs ask for, in the home and in any records file."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Awaitable, Callable

from tld import _paths
from tld._daemon.base import module_path, notices
from tld._daemon.base.resolver import Resolver
from tld._daemon.base.scope import Scope
from tld._errors import UsageError
from tld._protocol import targets
from tld._protocol.model import Specialization
from tld._settings import StatedKernel
from tld._source.addresses import canonical, module_of
from tld._store import records_file
from tld._store.records import MAX_PER_KERNEL, Entry, OmittedKernel, RecordedCall, Records

_FORGOTTEN = f"any calls before its last {MAX_PER_KERNEL}, which only the `records` setting keeps"


class Recorder:
    """Records calls of kernels, so that a later build can repeat them without the program."""

    def __init__(self, records: Records, resolver: Resolver) -> None:
        self._records = records
        self._resolver = resolver

    async def record(
        self,
        scope: Scope,
        file: str,
        name: str,
        call: Specialization,
        target: str,
        why_not_repeatable: Callable[[Specialization], Awaitable[str]] | None = None,
    ) -> str:
        """Records one call, unless it is new to the records file and cannot be repeated.

        Returns the file in which the program may note the sizes of a launch, or "".
        `why_not_repeatable` returns why the call would not give its kernel again, or "" if it
        would.
        """
        device = scope.context.device
        if device and target != targets.CPU:
            usual = targets.usual_card(target)
            device = device if (device.major, device.minor) == (usual.major, usual.minor) else None
        call = call._replace(
            args_from="recorded",
            options=[layer for layer in call.options if layer],
            args_at=None,
            default_target=target,
            device=device,
        )
        recorded = RecordedCall(name, call)
        is_new = scope.settings.records and recorded not in self._records.of(canonical(file))
        if is_new and why_not_repeatable and (why := await why_not_repeatable(call)):
            await self.omit(scope, file, name, why)
            return ""
        await self._keep(scope, file, recorded)
        return self._records.sizes_path(canonical(file), recorded)

    async def omit(self, scope: Scope, file: str, name: str, why: str) -> None:
        """Records a kernel that cannot be asked for again, so that no export silently lacks it."""
        if scope.settings.records:
            notices.warn(records_file.omission_warning(f"{file}:{name}: {why}"))
        await self._keep(scope, file, OmittedKernel(name, " ".join(why.split())))

    async def write(self, scope: Scope, path: str, calls: list[tuple[str, Entry]]) -> int:
        """Merges calls into a records file, and returns how many were new.

        A call is left out if its kernel has no address that holds on another machine.
        """
        entries, omitted = [], []
        counts = Counter((file, call.kernel) for file, call in calls)
        for file, entry in calls:
            name = entry.kernel
            address = await self._address(scope, file, os.path.dirname(path))
            if not address:
                continue
            if counts[file, name] >= MAX_PER_KERNEL and not scope.settings.records:
                omitted.append(f"{address}:{name}: {_FORGOTTEN}")
            match entry:
                case OmittedKernel(_, reason):
                    omitted.append(f"{address}:{name}: {reason}")
                case RecordedCall(_, call) if call.args_from == "recorded":
                    if len(call.options) <= 1:
                        entries.append(StatedKernel(f"{address}:{name}", call))
        if records_file.holds(path, entries, omitted):
            return 0
        return await asyncio.to_thread(records_file.merge, path, entries, omitted)

    async def _keep(self, scope: Scope, file: str, call: Entry) -> None:
        """Stores an entry. A records file that cannot be written gives a warning, and no error."""
        await self._records.add(canonical(file), call)
        if scope.settings.records:
            path = scope.settings.path(scope.settings.records)
            if not await self._address(scope, file, os.path.dirname(path)):
                why = "it is outside the project, and cannot be imported as a module"
                notices.warn(records_file.omission_warning(f"{file}:{call.kernel}: {why}"))
            try:
                await self.write(scope, path, [(file, call)])
            except UsageError as error:
                notices.warn(f"cannot record `{call.kernel}`: {error}")

    async def _address(self, scope: Scope, file: str, folder: str) -> str | None:
        """Returns a file's path from `folder` if it is in the project, or else its module name."""
        settings, real = scope.settings, os.path.realpath(file)
        roots = [folder, settings.root] if settings.file else [folder]
        for path in (file, canonical(file), real) if not _paths.is_installed(file) else ():
            for spelled in (str, os.path.realpath):
                if any(_paths.is_within(path, spelled(root)) for root in roots):
                    return os.path.relpath(path, spelled(folder))
        # Namespace packages have no `__init__.py` to show where their name begins.
        searched = module_path.for_addresses(scope)
        searched += list(map(os.path.realpath, searched))
        below = [os.path.relpath(file, top) for top in searched if _paths.is_within(file, top)]
        modules = [path.removesuffix(".py").replace("/", ".") for path in sorted(below, key=len)]
        for module in [module_of(file).name, *modules]:
            with contextlib.suppress(UsageError):
                place = await self._resolver.place(scope, f"{module}:_", folder)
                if os.path.realpath(place.path) == real:
                    return module
        return None
