"""Decides which workspace folders may run code, and with which interpreter and settings."""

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


class BuildSetup(NamedTuple):
    """The context of a file's builds, and the editor's settings for it in JSON."""

    context: Context
    settings: str


class Folders:
    """The workspace folders, with their settings and the list of trusted folders."""

    def __init__(self) -> None:
        self.stated: dict[str, dict[str, Any]] = {}  # by real path: the editor's settings for it
        self.options: dict[str, Any] = {}  # the editor's settings for all
        self.pushed: dict[str, Any] = {}  # settings that the editor has sent since its start
        self.editor_trusts = False  # the editor has asked its user
        self.problem = ""  # why the trust list cannot be read
        self._has_had_folders = False
        self._listed: list[str] = []
        self._list_fingerprint: str | None = None
        self._context = connection.current_context()

    def add(self, folder: str) -> None:
        self.stated.setdefault(folder, {})
        self._has_had_folders = True

    def reread_trust(self) -> bool:
        """Reads the trust list again if its file has changed, and returns whether it has."""
        signature = fingerprints.of_path(_trust.path())
        if signature == self._list_fingerprint:
            return False
        self._list_fingerprint = signature
        try:
            self._listed, self.problem = _trust.folders(), ""
        except ToolchainFault as error:
            self._listed, self.problem = [], str(error)
        return True

    def folder_of(self, path: str) -> str:
        """Returns the workspace folder of a file, or else the folder that it is in."""
        return _paths.enclosing(path, self.stated) or os.path.dirname(path)

    def build_setup(self, path: str) -> BuildSetup | None:
        """Returns how to build a file, or None if it is not trusted.

        For a symbolic link, the target must be trusted too.
        """
        return self._build_setup(os.path.realpath(path)) and self._build_setup(path)

    def folder_to_trust(self, path: str) -> str:
        """Returns the next folder that the user must trust before this file may run."""
        real = os.path.realpath(path)
        return self.folder_of(path if self._build_setup(real) else real)

    def _build_setup(self, path: str) -> BuildSetup | None:
        folder = _paths.enclosing(path, self.stated)
        editor_trusts = self.editor_trusts and (folder or not self._has_had_folders)
        if editor_trusts or (folder and _paths.enclosing(folder, self._listed)):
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
        return BuildSetup(context, json.dumps(settings))


def table(value: object) -> dict[str, Any]:
    """Returns a JSON object as it is, and an empty one for any other value.

    Lua cannot tell an empty table from an empty list, and editors send null for nothing.
    """
    return value if isinstance(value, dict) else {}


def _interpreter(root: str, stated: object) -> str | None:
    """Returns the stated interpreter, or else that of the folder's `.venv` if it has a compiler."""
    if stated and isinstance(stated, str):
        named = None if "/" in stated else shutil.which(stated)
        return named or os.path.normpath(os.path.join(root, os.path.expanduser(stated)))
    packages = f"{glob.escape(root)}/.venv/lib/python*/site-packages"
    has_compiler = any(glob.glob(f"{packages}/{name}") for name in ("tilelang", "tvm"))
    return f"{root}/.venv/bin/python" if has_compiler else None
