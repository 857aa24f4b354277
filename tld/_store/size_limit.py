"""Decides the size that the store may grow to.

All workspaces share one store, and most state no `cache-size`. So the settings files that do are
listed beside the store, and the default holds only where none of them states a size any more.
"""

import contextlib
import json
import sys
from pathlib import Path

from tld import _settings
from tld._errors import UsageError
from tld._settings import Settings
from tld._store import atomic
from tld._store.store import DEFAULT_LIMIT, Store

UNLIMITED = sys.maxsize


def remember(store: Store, settings_file: str) -> None:
    """Puts a file that states a size at the head of the list."""
    files = _listed(store)
    if files[:1] != [settings_file]:
        others = [file for file in files if file != settings_file and Path(file).exists()]
        with contextlib.suppress(OSError):
            atomic.write(_path(store), json.dumps([settings_file, *others]).encode())


def limit_for(store: Store, settings: Settings) -> int:
    """Returns the size in these settings, or else in the last ones used that state any.

    While a file that stated one cannot be read, there is no limit.
    """
    if settings.cache_size:
        return settings.cache_size
    for file in _listed(store):
        try:
            stated = _settings.parse(file, Path(file).read_bytes())
        except FileNotFoundError:
            continue
        except (OSError, UsageError):
            return UNLIMITED
        if stated and stated.cache_size:
            return stated.cache_size
    return DEFAULT_LIMIT


def _path(store: Store) -> str:
    return f"{store.folder}/size-settings.json"


def _listed(store: Store) -> list[str]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [
            file for file in json.loads(Path(_path(store)).read_bytes()) if isinstance(file, str)
        ]
    return []
