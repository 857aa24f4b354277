"""Remembers what programs ask for: in the home always, and in the records file if there is one."""

import asyncio
import contextlib
import logging
import os
from typing import TYPE_CHECKING

from tld._daemon.base.scope import Scope, module_folders
from tld._errors import UsageError
from tld._protocol import targets
from tld._protocol.model import Specialization
from tld._settings import StatedKernel
from tld._source import addresses
from tld._store import records_file
from tld._store.records import Remembered

if TYPE_CHECKING:
    from tld._daemon.app import Daemon

_log = logging.getLogger(__name__)


async def record(
    daemon: "Daemon", scope: Scope, file: str, name: str, call: Specialization, target: str
) -> None:
    """A record that cannot be written costs the program nothing."""
    device = scope.context.device
    if device and target != targets.CPU:
        usual = targets.usual_card(target)
        device = device if (device.major, device.minor) == (usual.major, usual.minor) else None
    layers = [layer for layer in call.options if layer]
    call = Specialization("recorded", call.kwargs, call.args, layers, None, target, device)
    news = await daemon.records.add(file, Remembered(name, call))
    if scope.settings.records:
        path = scope.settings.path(scope.settings.records)
        try:
            news |= bool(await write(scope, path, [(file, Remembered(name, call))]))
        except UsageError as error:
            _log.warning("cannot record `%s`: %s", name, error)
    if news:
        daemon.workspaces.notice(file)


async def write(scope: Scope, path: str, calls: list[tuple[str, Remembered]]) -> int:
    """Merge in those calls whose kernels have an address that holds on another machine."""
    entries = [
        StatedKernel(f"{address}:{call.kernel}", call.specialization)
        for file, call in calls
        if (address := _address(scope, file, os.path.dirname(path)))
        and len(call.specialization.options) <= 1
    ]
    if records_file.holds(path, entries):
        return 0
    return await asyncio.to_thread(records_file.merge, path, entries)


def _address(scope: Scope, file: str, folder: str) -> str | None:
    folder = os.path.realpath(folder)
    roots = [folder, *[os.path.realpath(scope.settings.root)] * bool(scope.settings.file)]
    installed = "/site-packages/" in file or "/dist-packages/" in file
    if not installed and any(file.startswith(os.path.join(root, "")) for root in roots):
        return os.path.relpath(file, folder)
    search_path = module_folders(scope.settings, scope.context)
    # Namespace packages have no `__init__.py` to show where their name begins.
    below = [os.path.relpath(file, os.path.realpath(each)) for each in search_path]
    modules = [each.removesuffix(".py").replace("/", ".") for each in sorted(below, key=len)]
    for module in [addresses.module_of(file)[0], *modules]:
        with contextlib.suppress(UsageError):
            if addresses.resolve(f"{module}:_", folder, search_path).path == file:
                return module
    return None
