"""Notices that tld has been upgraded, so that the daemon gives way to the new code."""

import os
import time

from tld import _revision
from tld._protocol import fingerprints

_TRUST_SECONDS = 1.0  # within one connection; a new one always checks


class UpgradeCheck:
    def __init__(self) -> None:
        self._statuses = _statuses(_revision.source_files(_revision.PACKAGE_FOLDER))
        self._revision = _revision.current()
        self._checked = time.monotonic()

    def is_due(self, clients_folder: str | None = None) -> bool:
        """`clients_folder` is that of the package `tld` of a client that has just connected."""
        if clients_folder is None and time.monotonic() - self._checked < _TRUST_SECONDS:
            return False
        self._checked = time.monotonic()
        if (now := _statuses(list(self._statuses))) != self._statuses:
            if _revision.of_installation(_revision.PACKAGE_FOLDER) != self._revision:
                return True
            self._statuses = now
        return bool(clients_folder) and self._is_newer(str(clients_folder))

    def _is_newer(self, folder: str) -> bool:
        """Of two installations that differ, the later wins. So they never take turns."""
        if folder == _revision.PACKAGE_FOLDER:
            return False
        theirs = _last_change(_revision.source_files(folder))
        is_later = theirs > _last_change(list(self._statuses))
        return is_later and _revision.of_installation(folder) != self._revision


def _statuses(paths: list[str]) -> dict[str, str]:
    return {path: fingerprints.of_path(path) for path in paths}


def _last_change(paths: list[str]) -> float:
    return max((os.path.getctime(path) for path in paths if os.path.exists(path)), default=0)
