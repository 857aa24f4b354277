"""Keeps the list of folders whose code the language server may run.

`trust.json` in the state folder is `{"format": 1, "folders": [real paths]}`. A folder's entry
covers all that is below it. Nothing inside a workspace can grant trust.
"""

import json
import os
from collections.abc import Callable
from typing import Any

from tld import _home, _paths
from tld._errors import ToolchainFault
from tld._store import atomic

FORMAT = 1


def path() -> str:
    return f"{_home.current().state}/trust.json"


def folders() -> list[str]:
    """Returns the trusted folders. Raises ToolchainFault if the list is damaged."""
    listed: list[str] = _read()["folders"]
    return listed


def grant(folder: str) -> None:
    _update(lambda listed: sorted({*listed, folder}))


def revoke(folder: str) -> None:
    """Removes a folder from the list, along with every folder below it."""
    _update(lambda listed: [other for other in listed if not _paths.is_within(other, folder)])


def _read() -> dict[str, Any]:
    try:
        with open(path(), "rb") as file:
            stored = json.load(file)
    except FileNotFoundError:
        return {"format": FORMAT, "folders": []}
    except (OSError, ValueError) as error:
        raise ToolchainFault(f"cannot read {path()}: {error}; mend or delete it") from None
    match stored:
        case {"format": int(version)} if version > FORMAT:
            raise ToolchainFault(f"{path()} is from a newer tld; upgrade tld")
        case {"format": int(), "folders": list(listed)} if all(
            isinstance(folder, str) and os.path.isabs(folder) for folder in listed
        ):
            return dict(stored)
    raise ToolchainFault(f"{path()} is not a list of trusted folders; mend or delete it")


def _update(change: Callable[[list[str]], list[str]]) -> None:
    from filelock import FileLock

    _home.current().create()
    try:
        with FileLock(f"{path()}.lock", timeout=10):
            stored = _read()
            stored["folders"] = change(stored["folders"])
            atomic.write(path(), json.dumps(stored, indent=1).encode() + b"\n", durable=True)
    except OSError as error:
        raise ToolchainFault(f"cannot write {path()}: {error}") from None
