"""Decides when `tld watch --run` runs its script again.

The script starts as soon as a source changes, so that its run and the build overlap.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Self

from tld import _paths
from tld._cli.run import hooked_environment
from tld._daemon.base.scope import settings_at
from tld._daemon.incremental.watcher import Watcher
from tld._errors import UsageError
from tld._protocol import fingerprints
from tld._protocol.requests import Snapshot
from tld._source import scan

_SOURCES = (".py", ".h", ".hpp", ".cuh", ".cu", ".inc", ".inl")
_QUIET_SECONDS = 0.02  # one save is several events
_SAME_CHANGE_SECONDS = 0.5  # how much later than this module the daemon may see a change
_EXIT_SECONDS = 3
# `-c` puts the working directory on the path, where a script has its own folder.
_BOOT = """\
import sys
sys.path[:] = filter(None, sys.path)
from tld._dropin.rerun_server import main
main(int(sys.argv[1]), sys.argv[2:])
"""


class Reruns:
    """Starts the process that forks each run, and asks it for a run after each change."""

    def __init__(self, command: list[str], paths: list[str]) -> None:
        self._command = command
        self._paths = [_paths.absolute(path) for path in paths]
        self._keys: dict[object, str] = {}
        self._asked_at = 0.0
        self._building_since: float | None = None

    def __enter__(self) -> Self:
        theirs, ours = os.pipe()
        self._control = open(ours, "wb", buffering=0)
        self._server = subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(theirs), *self._command],
            env=hooked_environment(""),
            pass_fds=[theirs],
        )
        os.close(theirs)
        threading.Thread(target=asyncio.run, args=[self._follow_sources()], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._control.close()
        try:
            self._server.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._server.kill()

    def show(self, snapshot: Snapshot) -> None:
        """Asks for a run if a kernel has changed though no watched source has.

        A data file, or a module outside the paths, can cause that.
        """
        since = self._building_since or time.monotonic()
        self._building_since = None if snapshot.settled else since
        if not snapshot.settled:
            return
        keys: dict[object, str] = {
            (kernel.file, kernel.name, str(kernel.args), kernel.target): kernel.key
            for kernel in snapshot.report.kernels
            if kernel.key
        }
        known = set(self._keys.values())
        changed = any(name in self._keys and key not in known for name, key in keys.items())
        if changed and self._asked_at < since - _SAME_CHANGE_SECONDS:
            self._ask_for_run()
        if changed:  # that run is accounted for, and must not stand for the next change too
            self._asked_at = 0.0
        self._keys |= keys

    def _ask_for_run(self) -> None:
        self._asked_at = time.monotonic()
        with contextlib.suppress(OSError, ValueError):  # the server has said why it left
            self._control.write(b"!")

    async def _follow_sources(self) -> None:
        """Asks for a first run, and for another whenever a source file changes."""
        has_event = asyncio.Event()

        def notice(path: str | None) -> None:
            if path is None or path.endswith(_SOURCES) or path in entries:
                has_event.set()

        entries: set[str] = set()  # the links on the way to the sources, and their targets
        watcher, last = Watcher(notice), None
        must_poll = settings_at(os.getcwd()).poll
        while True:
            has_event.clear()
            folders = set(self._folders())
            paths = map(_paths.absolute, self._sources(folders))
            entries = {entry for path in paths for entry in _paths.deciding_entries(path)}
            watcher.watch(folders | set(map(os.path.dirname, entries)), must_poll)
            sources = {path: fingerprints.of_path(path) for path in self._sources(folders)}
            if sources != last:
                self._ask_for_run()
            last = sources
            await has_event.wait()
            await asyncio.sleep(_QUIET_SECONDS)

    def _folders(self) -> Iterator[str]:
        yield os.path.dirname(os.path.realpath(self._command[0]))
        for path in self._paths:
            if not os.path.isdir(path):
                yield os.path.dirname(path)
                continue
            with contextlib.suppress(UsageError):  # bad settings, which the daemon reports
                yield from (folder for folder, _ in scan.walk(path, settings_at(path)))

    def _sources(self, folders: set[str]) -> Iterator[str]:
        yield self._command[0]
        for folder in folders:
            with contextlib.suppress(OSError):
                names = [name for name in os.listdir(folder) if not name.startswith(".")]
                yield from (f"{folder}/{name}" for name in names if name.endswith(_SOURCES))
