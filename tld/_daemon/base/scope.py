"""A scope says on whose behalf a build runs: the client, its settings, buffers and urgency."""

import ast
import contextlib
import enum
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any

from tld import _paths, _settings
from tld._daemon.base import gpu, notices
from tld._daemon.base.files import Files, NoteInputs, Overlays
from tld._daemon.base.scheduler import Urgency
from tld._errors import UsageError
from tld._protocol import targets
from tld._protocol.jobs import Purpose
from tld._protocol.model import Context, Device, Specialization
from tld._settings import Settings

_SETTINGS_WITH_PATHS = ("python", "exclude", "kernel", "records")


_parse_settings = lru_cache(maxsize=64)(_settings.parse)


def _ignore(news: object) -> None:
    pass


class Client(enum.Enum):
    """Says what kind of client a build is for."""

    COMMAND = enum.auto()  # a command or the watcher
    PROGRAM = enum.auto()  # `tld.load` or `tld.install`, to which the `no-compile` setting applies
    EDITOR = enum.auto()  # its text may be unsaved, so its results are never served or shared


@dataclass(frozen=True)
class Requester:
    """Describes a client, and how it wants its request to be carried out."""

    context: Context
    urgency: Urgency = Urgency.CLIENT
    overlays: Overlays = field(default_factory=dict)
    guesses: bool = False  # whether arguments may be guessed
    takes_all_calls: bool = False  # of the tests and scripts; otherwise a few of each kernel do
    purpose: Purpose = "run"
    client: Client = Client.COMMAND
    overrides: Mapping[str, Any] = field(default_factory=dict)  # laid over the settings on disk
    overrides_from: str = "the command line"
    originals: Mapping[str, str] = field(default_factory=dict)  # see `Build.originals`
    note_inputs: NoteInputs = _ignore  # told of each file that a result depends on
    # Inputs that one command has found unchanged. A library's kernels share thousands.
    verified: set[tuple[str, str]] | None = None
    rehearsed: dict[str, Any] | None = None  # the rehearsals that one command has looked up
    note_job: Callable[[str], None] = _ignore  # told, in words, of work that is under way


@dataclass(frozen=True, kw_only=True)
class Scope(Requester):
    """Adds to a requester the settings that hold for one file."""

    settings: Settings
    recorded_target: str = ""  # the target of the call that is being repeated

    @property
    def in_editor(self) -> bool:
        return self.client is Client.EDITOR

    @property
    def may_compile(self) -> bool:
        return not (self.client is Client.PROGRAM and self.settings.no_compile)

    @property
    def most_calls(self) -> int:
        """Returns `ScriptRun.most_calls`. One more than the limit shows that there are too many."""
        return self.settings.max_specializations + 1 if self.takes_all_calls else 0

    def python(self, frontend: str) -> str:
        """Returns the interpreter that runs this frontend's files. It may not exist."""
        stated = self.settings.python.get(frontend)
        if not stated:
            return self.context.python
        if "/" in stated:
            return self.settings.path(stated)
        return shutil.which(stated, path=self.context.environ.get("PATH")) or stated

    def as_recorded(self, call: Specialization) -> "Scope":
        """Returns this scope with the target and the GPU of the machine that recorded a call."""
        if not call.default_target:
            return self
        context = self.context._replace(device=call.device or self.context.device)
        return replace(self, context=context, recorded_target=call.default_target)

    def with_target_option(self, options: Mapping[str, str]) -> "Scope":
        """Returns this scope with the target that `options` state, if they state one.

        A script may choose its arguments by the GPU, so its rehearsal must see that target's GPU.
        """
        with contextlib.suppress(KeyError, ValueError, SyntaxError):
            if target := targets.canonical(ast.literal_eval(options["target"])):
                return replace(self, recorded_target=target)
        return self

    async def default_target(self) -> str:
        """Returns the target for a kernel that states none."""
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
        """Returns a real GPU of the target's architecture, or else that target's usual card."""
        usual = targets.usual_card(target)
        real = self.context.device or await gpu.local_device(self.context)
        if real and (
            target == targets.CPU or (real.major, real.minor) == (usual.major, usual.minor)
        ):
            return real
        stated = {name.replace("-", "_"): value for name, value in self.settings.device.items()}
        stated.pop("count", None)  # the number of GPUs is not a property of a `Device`
        return usual._replace(**stated)  # type: ignore[arg-type]


class Scopes:
    """Makes scopes, by finding the settings that hold at a path."""

    def __init__(self, files: Files) -> None:
        self._files = files

    def at(self, path: str, requester: Requester) -> Scope:
        """Returns the scope for a file or a folder.

        Its settings are the nearest above `path`, or else above its real path, or else above the
        client's folder.
        """
        folder, cwd = path if os.path.isdir(path) else os.path.dirname(path), requester.context.cwd
        settings = None if _paths.is_installed(path) else self._nearest(folder, requester)
        if not settings and (real := os.path.realpath(path)) != path:
            real_folder = real if path == folder else os.path.dirname(real)
            settings = None if _paths.is_installed(real) else self._nearest(real_folder, requester)
        settings = settings or self._nearest(cwd, requester) or Settings(folder)
        if requester.overrides:
            if not settings.file and any(map(requester.overrides.get, _SETTINGS_WITH_PATHS)):
                settings = Settings(cwd, requester.overrides_from)
            settings = settings.updated(requester.overrides, requester.overrides_from)
        if settings.poll:
            self._files.polled.add(folder)
        for warning in settings.warnings():
            notices.warn(warning)
        return Scope(
            **{f.name: getattr(requester, f.name) for f in fields(Requester)}, settings=settings
        )

    def _nearest(self, folder: str, requester: Requester) -> Settings | None:
        while True:
            for name in _settings.FILE_NAMES:
                path = os.path.join(folder, name)
                data = self._files.read_as_input(path, requester.note_inputs)
                if data is not None and (found := _parse_settings(path, data)):
                    return found
            if folder == (folder := os.path.dirname(folder)):
                return None


def settings_at(path: str) -> Settings:
    """Returns the settings that hold at a path, for a command that needs no daemon."""
    return Scopes(Files()).at(path, Requester(Context("", path, {}))).settings


def _target_in(environ: dict[str, str], variable: str) -> str | None:
    try:
        return targets.canonical(environ.get(variable) or None)
    except targets.TargetError as error:
        raise UsageError(f"{variable}: {error}") from None
