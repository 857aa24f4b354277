"""Workspace folders: which may run, with which interpreter and settings."""

import glob
import json
import os
import shutil
from typing import Any, NamedTuple

from tld import _paths, _trust
from tld._client import connection
from tld._errors import ToolchainFault
from tld._protocol import fingerprints
from tld._protocol.model import Context

_NOT_SETTINGS = ("trusted", "interpreter")


class Surroundings(NamedTuple):
    context: Context
    settings: str


class Folders:
    def __init__(self) -> None:
        self.stated: dict[str, dict[str, Any]] = {}  # by real path: the editor's settings for it
        self.options: dict[str, Any] = {}  # the editor's settings for all
        self.pushed: dict[str, Any] = {}  # those that it has sent since it started us
        self.vouched = False  # the editor has asked its user
        self.problem = ""  # why the trust list cannot be read
        self._has_had_folders = False
        self._listed: list[str] = []
        self._listed_as: str | None = None
        self._context = connection.current_context()

    def add(self, folder: str) -> None:
        self.stated.setdefault(folder, {})
        self._has_had_folders = True

    def reread_trust(self) -> bool:
        """Returns whether the list may have changed."""
        signature = fingerprints.of_path(_trust.path())
        if signature == self._listed_as:
            return False
        self._listed_as = signature
        try:
            self._listed, self.problem = _trust.folders(), ""
        except ToolchainFault as error:
            self._listed, self.problem = [], str(error)
        return True

    def folder_of(self, path: str) -> str:
        """The workspace folder of a file, or else the one that it is in."""
        return _paths.enclosing(path, self.stated) or os.path.dirname(path)

    def surroundings(self, path: str) -> Surroundings | None:
        """None if the file is not trusted. A link and its target must both be."""
        return self._surroundings(os.path.realpath(path)) and self._surroundings(path)

    def folder_to_trust(self, path: str) -> str:
        """Return the next folder that the user must trust before this file may run."""
        real = os.path.realpath(path)
        return self.folder_of(path if self._surroundings(real) else real)

    def _surroundings(self, path: str) -> Surroundings | None:
        folder = _paths.enclosing(path, self.stated)
        vouched = self.vouched and (folder or not self._has_had_folders)
        if vouched or (folder and _paths.enclosing(folder, self._listed)):
            root = self.folder_of(path)
            options = self.options | self.pushed | self.stated.get(root, {})
        elif listed := _paths.enclosing(path, self._listed):
            # An untrusted folder around it may have given the editor its settings.
            root, options = listed, {} if folder else self.options | self.pushed
        else:
            return None
        context = self._context._replace(cwd=root)
        python = _interpreter(root, options.get("interpreter")) or context.python
        if os.path.dirname(python) != os.path.dirname(context.python):
            context = context._replace(python=python, search_path=[])
        settings = {k: v for k, v in options.items() if k not in _NOT_SETTINGS and v is not None}
        return Surroundings(context, json.dumps(settings))


def table(value: object) -> dict[str, Any]:
    """Lua cannot tell an empty table from an empty list, and editors send null for nothing."""
    return value if isinstance(value, dict) else {}


def _interpreter(root: str, stated: object) -> str | None:
    if stated and isinstance(stated, str):
        named = None if "/" in stated else shutil.which(stated)
        return named or os.path.normpath(os.path.join(root, os.path.expanduser(stated)))
    packages = f"{glob.escape(root)}/.venv/lib/python*/site-packages"
    has_compiler = any(glob.glob(f"{packages}/{name}") for name in ("tilelang", "tvm"))
    return f"{root}/.venv/bin/python" if has_compiler else None
