"""On whose behalf a build runs: their surroundings, settings, unsaved buffers and urgency."""

import contextlib
import glob
import os
from dataclasses import dataclass, field, replace

from tld import _settings
from tld._daemon.base import gpu
from tld._daemon.base.files import Files, Overlays
from tld._daemon.base.lru import Lru
from tld._daemon.base.scheduler import Urgency
from tld._errors import UsageError
from tld._protocol import targets
from tld._protocol.model import Context, Device, Specialization
from tld._settings import Settings, StatedKernel
from tld._source import addresses
from tld._store import records_file


@dataclass(frozen=True)
class Scope:
    context: Context
    settings: Settings
    urgency: Urgency = Urgency.CLIENT
    overlays: Overlays = field(default_factory=dict)
    guesses: bool = False  # whether arguments may be guessed, as for an editor
    may_compile: bool = True
    recorded_target: str = ""  # the target of the call that is being repeated

    def repeating(self, call: Specialization) -> "Scope":
        """As on the machine where a call was recorded."""
        if not call.default_target:
            return self
        context = self.context._replace(device=call.device or self.context.device)
        return replace(self, context=context, recorded_target=call.default_target)

    async def default_target(self) -> str:
        """The target of a kernel for which nobody states one."""
        environ = self.context.environ
        if self.recorded_target:
            return self.recorded_target
        if self.context.device:
            return targets.of_device(self.context.device)
        stated = (
            _target_in(environ, "TLD_TARGET")
            or self.settings.target
            or _target_in(environ, "TILELANG_DEFAULT_TARGET")
        )
        if stated:
            return stated
        local = await gpu.local_device(self.context)
        return targets.of_device(local) if local else targets.DEFAULT

    async def device_for(self, target: str) -> Device:
        """A real GPU of the target's architecture if there is one, or else the usual card."""
        usual = targets.usual_card(target)
        real = self.context.device or await gpu.local_device(self.context)
        if real and (
            target == targets.CPU or (real.major, real.minor) == (usual.major, usual.minor)
        ):
            return real
        stated = {name.replace("-", "_"): value for name, value in self.settings.device.items()}
        return usual._replace(**stated)  # type: ignore[arg-type]


class Scopes:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._parsed: Lru[tuple[str, bytes], list[Settings | None]] = Lru(64)

    def at(self, path: str, context: Context, urgency: Urgency = Urgency.CLIENT) -> Scope:
        settings = self.settings(path, context.cwd)
        if settings.records:
            recorded = self._recorded(settings, settings.path(settings.records), context)
            if os.path.isfile(path):
                recorded = [each for each in recorded if each.address.startswith(f"{path}:")]
            settings = replace(settings, kernel=(*settings.kernel, *recorded))
        return Scope(context, settings, urgency)

    def for_program(self, path: str, context: Context) -> Scope:
        """For a running program, which the `no-compile` setting is about."""
        settings = self.settings(path, context.cwd)
        return Scope(context, settings, may_compile=not settings.no_compile)

    def settings(self, path: str, cwd: str) -> Settings:
        """Those nearest above `path`, or else above `cwd`, as for an installed package."""
        folder = path if os.path.isdir(path) else os.path.dirname(path)
        own = None if "/site-packages/" in path else self._nearest(folder)
        return own or self._nearest(cwd) or Settings(folder)

    def _recorded(self, settings: Settings, path: str, context: Context) -> list[StatedKernel]:
        """The entries of the records file, less those whose kernels are gone."""
        entries = records_file.parse(path, self._files.read(path, {}) or b"")
        search_path, found = module_folders(settings, context), {}
        for address in {each.address for each in entries}:
            with contextlib.suppress(UsageError):
                file, name = addresses.resolve(address, os.path.dirname(path), search_path)
                if any(each.name == name for each in self._files.source(file, {}).kernels):
                    found[address] = f"{file}:{name}"
        return [
            StatedKernel(found[each.address], each.specialization)
            for each in entries
            if each.address in found
        ]

    def _nearest(self, folder: str) -> Settings | None:
        while True:
            for name in _settings.FILE_NAMES:
                path = os.path.join(folder, name)
                data = self._files.read(path, {})
                if data is not None and (found := self._parse(path, data)):
                    return found
            if folder == (folder := os.path.dirname(folder)):
                return None

    def _parse(self, path: str, data: bytes) -> Settings | None:
        parsed = self._parsed.get((path, data)) or [_settings.parse(path, data)]
        self._parsed.put((path, data), parsed)
        return parsed[0]


def module_folders(settings: Settings, context: Context) -> list[str]:
    """Where modules are found, worked out without starting an interpreter."""
    folders = [context.cwd, settings.root, f"{settings.root}/src", *context.search_path]
    return folders + [each for name in settings.python for each in packages_of(settings, name)]


def packages_of(settings: Settings, frontend: str) -> list[str]:
    """The `site-packages` of the interpreter that the settings name for a frontend."""
    python = settings.python.get(frontend, "")
    prefix = os.path.dirname(os.path.dirname(settings.path(python)))
    return glob.glob(f"{glob.escape(prefix)}/lib/python*/site-packages") if "/" in python else []


def _target_in(environ: dict[str, str], variable: str) -> str | None:
    try:
        return targets.canonical(environ.get(variable) or None)
    except targets.TargetError as error:
        raise UsageError(f"{variable}: {error}") from None
