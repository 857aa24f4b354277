"""This module notices that tld has been upgraded, so that a new daemon can replace this one."""

import os
import time

from tld import _revision
from tld._protocol import fingerprints

_TRUST_SECONDS = 1.0  # within one connection; a new one always checks


class UpgradeCheck:
    """Compares the daemon's code with what is installed now, and with each new client's."""

    def __init__(self) -> None:
        self._statuses = _statuses(_revision.source_files(_revision.PACKAGE_FOLDER))
        self._revision = _revision.current()
        self._checked = time.monotonic()

    def is_outdated(self, clients_folder: str | None = None) -> bool:
        """Tells whether the daemon should stop. A new client gives its `tld` package's folder."""
        if clients_folder is None and time.monotonic() - self._checked < _TRUST_SECONDS:
            return False
        self._checked = time.monotonic()
        if (now := _statuses(list(self._statuses))) != self._statuses:
            if _revision.of_installation(_revision.PACKAGE_FOLDER) != self._revision:
                return True
            self._statuses = now
        return bool(clients_folder) and self._is_newer(str(clients_folder))

    def _is_newer(self, folder: str) -> bool:
        """Tells whether another installation differs and is later, so two never take turns."""
        if folder == _revision.PACKAGE_FOLDER:
            return False
        theirs = _last_change(_revision.source_files(folder))
        is_later = theirs > _last_change(list(self._statuses))
        return is_later and _revision.of_installation(folder) != self._revision


def _statuses(paths: list[str]) -> dict[str, str]:
    return {path: fingerprints.of_path(path) for path in paths}


def _last_change(paths: list[str]) -> float:
    return max((os.path.getctime(path) for path in paths if os.path.exists(path)), default=0)
