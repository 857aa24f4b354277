"""From the paths and addresses on a command line to the files and kernels that they mean."""

import asyncio
import difflib
import os
from typing import TYPE_CHECKING

from tld._daemon.base.scope import Scope
from tld._errors import UsageError
from tld._protocol.model import Context
from tld._source import addresses, scan
from tld._source.discovery import MAX_FILE_BYTES, Kernel, SourceFile, may_hold_kernels

if TYPE_CHECKING:
    from tld._daemon.app import Daemon


async def resolve(daemon: "Daemon", context: Context, address: str) -> addresses.Place:
    search_path = []
    if not os.path.exists(os.path.join(context.cwd, address.rpartition(":")[0] or address)):
        search_path = await daemon.specializations.search_path(
            daemon.scopes.at(context.cwd, context)
        )
    return addresses.resolve(address, context.cwd, search_path)


async def select(
    daemon: "Daemon", context: Context, places: list[str]
) -> dict[SourceFile, list[Kernel]]:
    names: dict[str, list[str | None]] = {}
    for address in places:
        place = await resolve(daemon, context, address)
        found = [place]
        if os.path.isdir(place.path):
            found = await places_in(daemon, daemon.scopes.at(place.path, context), place.path)
        elif not place.name:
            found += await _called_by(daemon, context, daemon.files.source(place.path, {}))
        for path, name in found:
            names.setdefault(path, []).append(name)
    selected = {}
    for path, wanted in names.items():
        source = daemon.files.source(path, {})
        chosen = [
            kernel_named(source, name) for name in dict.fromkeys(wanted) if name and parses(source)
        ]
        selected[source] = source.kernels if None in wanted else chosen
    return selected


async def _called_by(
    daemon: "Daemon", context: Context, script: SourceFile
) -> list[addresses.Place]:
    """A file with no kernels of its own stands for those that it calls."""
    if script.kernels:
        return []
    rehearsals = daemon.specializations.rehearsals
    found = await rehearsals.of(daemon.scopes.at(script.path, context), script)
    await rehearsals.remember_for_others(script.path, found)
    called = {addresses.Place(each.file, each.kernel) for each in found.calls}
    return [
        place
        for place in sorted(called)
        if any(each.name == place.name for each in daemon.files.source(place.path, {}).kernels)
    ]


async def places_in(daemon: "Daemon", scope: Scope, folder: str) -> list[addresses.Place]:
    """The kernel files in a folder. A workspace's root also has all that its settings name."""
    files = await asyncio.to_thread(_kernel_files, scope, folder)
    places = [addresses.Place(path, None) for path in files]
    if scope.settings.root == folder:
        places += [place for place, _ in await daemon.specializations.stated_places(scope)]
    return places


def parses(source: SourceFile) -> bool:
    return not any(finding.code == "syntax" for finding in source.findings)


def kernel_named(source: SourceFile, name: str | None) -> Kernel:
    """`name` may be left out where the file has one kernel."""
    kernels = {kernel.name: kernel for kernel in source.kernels}
    if name in kernels:
        return kernels[name]
    if not kernels:
        raise UsageError(f"{source.path} has no kernels")
    if name is None and len(kernels) == 1:
        return source.kernels[0]
    if name is None:
        raise UsageError(f"{source.path} has several kernels; name one of {', '.join(kernels)}")
    nearest = difflib.get_close_matches(name, kernels, n=1)
    hint = f"did you mean `{nearest[0]}`?" if nearest else f"it has {', '.join(kernels)}"
    raise UsageError(f"{source.path} has no kernel `{name}`; {hint}")


def is_kernel_file(path: str) -> bool:
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return may_hold_kernels(file.read(MAX_FILE_BYTES))
    except OSError:
        return False


def _kernel_files(scope: Scope, folder: str) -> list[str]:
    files = (path for _, paths in scan.walk(folder, scope.settings) for path in paths)
    return list(dict.fromkeys(map(os.path.realpath, filter(is_kernel_file, files))))
