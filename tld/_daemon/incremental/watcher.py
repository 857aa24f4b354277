"""This module gets file-system events from watchdog, and polls where there are none to be had."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable

from watchdog import events
from watchdog.observers.api import BaseObserver, ObservedWatch
from watchdog.observers.inotify import InotifyObserver

from tld._daemon.base import mounts

Listener = Callable[[str | None], None]  # a path, or None if anything may have changed

POLL_SECONDS = 1.0
# Reads are left out: the daemon's own would wake it for ever.
_CHANGES = [
    *(events.FileCreatedEvent, events.FileModifiedEvent, events.FileClosedEvent),
    *(events.FileDeletedEvent, events.FileMovedEvent),
    *(events.DirCreatedEvent, events.DirDeletedEvent, events.DirMovedEvent),
    events.EventsLostEvent,
]

_log = logging.getLogger(__name__)


class Watcher(events.FileSystemEventHandler):
    """Watches single folders, so that virtual environments and ignored trees cost nothing."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._observer: BaseObserver | None = None
        self._watches: dict[str, tuple[ObservedWatch, int]] = {}
        self._poll: asyncio.TimerHandle | None = None

    def watch(self, folders: set[str], must_poll: bool = False) -> bool:
        """Watches exactly these folders, and returns whether any of them was not watched yet."""
        inodes = {folder: inode for folder in folders if (inode := _inode(folder))}
        for folder, (watch, inode) in list(self._watches.items()):
            if inodes.get(folder) != inode and self._observer:
                del self._watches[folder]
                with contextlib.suppress(KeyError, OSError):
                    self._observer.unschedule(watch)
        added = [] if self._poll else sorted(inodes.keys() - self._watches.keys())
        if not self._poll and (must_poll or (added and mounts.any_on_network(added))):
            _log.info("files are polled, for a network file system or the setting `poll`")
            self._poll_now()
        try:
            for folder in added:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    watch = self._started().schedule(self, folder, event_filter=_CHANGES)
                    self._watches[folder] = (watch, inodes[folder])
        except (OSError, RuntimeError) as error:
            _log.warning("inotify has run out, so files are polled instead: %s", error)
            if not self._poll:
                self._poll_now()
        return not self._watches.keys().isdisjoint(added)

    def close(self) -> None:
        if self._poll:
            self._poll.cancel()
        if self._observer:
            self._observer.stop()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        """Passes an event from watchdog's thread to the event loop."""
        paths = [os.fsdecode(path) for path in (event.src_path, event.dest_path) if path]
        may_be_anywhere = event.is_directory or isinstance(event, events.EventsLostEvent)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            if isinstance(event, events.DirDeletedEvent):
                self._loop.call_soon_threadsafe(self._forget, paths[0])
            for path in [None] if may_be_anywhere else paths:
                self._loop.call_soon_threadsafe(self._listener, path)

    def _forget(self, folder: str) -> None:
        """Marks a deleted folder's watch as stale, since a new folder may get the same inode."""
        if folder in self._watches:
            self._watches[folder] = (self._watches[folder][0], -1)

    def _started(self) -> BaseObserver:
        if self._observer is None:
            self._observer = InotifyObserver(timeout=3600)
            self._observer.start()
        return self._observer

    def _poll_now(self) -> None:
        self._poll = self._loop.call_later(POLL_SECONDS, self._poll_now)
        self._listener(None)


def _inode(folder: str) -> int | None:
    try:
        return os.stat(folder).st_ino
    except OSError:
        return None
