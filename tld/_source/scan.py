"""Walks a workspace, leaving out virtual environments and hidden, ignored and excluded paths."""

import os
from collections.abc import Iterator
from pathlib import PurePath

from pathspec import GitIgnoreSpec

from tld import _paths
from tld._protocol import fingerprints
from tld._settings import Settings
from tld._source.discovery import MAX_FILE_BYTES, may_hold_kernels

_Rules = list[tuple[str, GitIgnoreSpec]]  # each with the folder that its patterns start from
_NEVER = ("__pycache__", "node_modules", "site-packages")


class Walker:
    """Finds the kernel files under a folder, reading only those changed since its last walk."""

    def __init__(self) -> None:
        self._holds_kernels: dict[str, tuple[str, bool]] = {}  # with the file's status

    def kernel_files(self, root: str, settings: Settings) -> tuple[set[str], list[str]]:
        """Returns the folders that were searched, and the files in them that may hold kernels."""
        found = dict(walk(root, settings))
        paths = (path for paths in found.values() for path in paths if self._holds(path))
        return set(found), [path for path in paths if not _is_alias(path, found)]

    def _holds(self, path: str) -> bool:
        try:
            status = os.stat(path)
        except OSError:
            return False
        signature = fingerprints.of_status(status)
        known_signature, held = self._holds_kernels.get(path, ("", False))
        if known_signature == signature:
            return held
        holds = is_kernel_file(path)
        if fingerprints.is_settled(status):
            self._holds_kernels[path] = signature, holds
        return holds


def _is_alias(path: str, found: dict[str, list[str]]) -> bool:
    """Returns whether a file is a link to another one that was found in the same folder."""
    if not os.path.islink(path):
        return False
    folder, (real_folder, name) = os.path.dirname(path), os.path.split(os.path.realpath(path))
    return real_folder == os.path.realpath(folder) and os.path.join(folder, name) in found[folder]


def is_kernel_file(path: str) -> bool:
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return may_hold_kernels(file.read(MAX_FILE_BYTES))
    except OSError:
        return False


def test_files(root: str, settings: Settings) -> list[str]:
    """Returns the files under a folder that pytest collects by default."""
    paths = (path for _, paths in walk(root, settings) for path in paths)
    return [p for p in paths if os.path.basename(p).startswith("test_") or p.endswith("_test.py")]


def walk(root: str, settings: Settings) -> Iterator[tuple[str, list[str]]]:
    """Yields each folder with its Python files. Links to files and to packages are followed."""
    excluded = [(settings.root, GitIgnoreSpec.from_lines(settings.exclude))]
    # A folder that was asked for by name is searched even if it is ignored.
    inherited = [] if _is_ignored(f"{root}/", _rules_above(root)) else _rules_above(root)
    pending = [(root, inherited)]
    while pending:
        folder, rules = pending.pop()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            continue
        names = {entry.name for entry in entries}
        if folder != root and not names.isdisjoint(("pyvenv.cfg", "conda-meta")):
            continue
        if ".gitignore" in names:
            rules = rules + _rules_in(folder, ".gitignore")
        files, folders = [], []
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _NEVER:
                continue
            if entry.is_dir(follow_symlinks=False) or _is_linked_package(entry):
                if not _is_ignored(f"{entry.path}/", rules + excluded):
                    folders.append((entry.path, rules))
            elif entry.name.endswith(".py") and not _is_ignored(entry.path, rules + excluded):
                files.append(entry.path)
        yield folder, files
        pending += reversed(folders)


def _is_linked_package(entry: os.DirEntry[str]) -> bool:
    """Returns whether an entry is a link to a package that the walk has not come through."""
    if not (entry.is_symlink() and os.path.isfile(f"{entry.path}/__init__.py")):
        return False
    target = os.path.realpath(entry.path)
    above = map(os.path.realpath, PurePath(entry.path).parents)
    return not any(_paths.is_within(folder, target) for folder in above)


def _rules_above(folder: str) -> _Rules:
    """Returns the ignore rules that a folder inherits from the git checkout around it, if any."""
    rules: _Rules = []
    while not os.path.exists(f"{folder}/.git"):
        if folder == "/":
            return []
        folder = os.path.dirname(folder)
        rules = _rules_in(folder, ".gitignore") + rules
    return _rules_in(folder, ".git/info/exclude") + rules


def _rules_in(folder: str, name: str) -> _Rules:
    try:
        with open(f"{folder}/{name}", encoding="utf-8-sig", errors="replace") as file:
            return [(folder, GitIgnoreSpec.from_lines(file.read().splitlines()))]
    except (OSError, ValueError):
        return []


def _is_ignored(path: str, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        prefix = folder.rstrip("/") + "/"
        if path.startswith(prefix) and path != prefix:
            verdict = spec.check_file(path[len(prefix) :]).include
            if verdict is not None:
                return verdict
    return False
