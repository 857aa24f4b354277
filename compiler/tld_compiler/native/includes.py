"""Asks the real preprocessor which of the user's headers a kernel includes."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from tld import _paths
from tld._protocol import fingerprints, targets
from tld._protocol.jobs import DeviceInput, Included, ListHeaders
from tld_compiler.frontend import Send, ToolchainError
from tld_compiler.native.device import preprocessor_command
from tld_compiler.native.messages import SOURCE_NAME
from tld_compiler.native.tools import NativeTools

_ENTERED_FILE = re.compile(rb'^# 1 "((?:[^"\\\n]|\\.)*)" 1', re.MULTILINE)
_LINE_MARKER = re.compile(rb"^# \d+ .*\n", re.MULTILINE)
_SEARCH_LIST = re.compile(r"search starts here:\n(.*?)End of search list", re.DOTALL)
_ABSENT_FOLDER = re.compile(r'ignoring nonexistent directory "(.*)"')
_MISSING_HEADER = re.compile(r"fatal error: '?([^\n:']+)(?:: No such file|' file not found)")
_ABSOLUTE_NAME = re.compile(rb'(?m)^.*(?:#|%:).*["<]/\w')
_CLOCK_TICK_NS = 20_000_000


class _Preprocessed(NamedTuple):
    output: bytes
    log: str
    files: list[str]  # each that was entered
    folders: list[str]  # each that was searched, or would have been
    succeeded: bool


def list_headers(job: ListHeaders, tools: NativeTools, send: Send) -> None:
    device = job.device
    tools.require("c++")
    if device.target != targets.CPU and "toolkit" in tools.problems:
        send(Included([], {}, is_complete=False))  # a kernel can be checked without one
        return
    bare = _preprocess(device._replace(source="", flags=[]), tools)
    own = {os.path.realpath(folder) for folder in [*bare.folders, *tools.device_includes]}
    while True:
        started = time.time_ns()
        found = _preprocess(device, tools)
        listed = _users_part(found, own, device)
        changed = max(map(_changed_at, listed.headers), default=0)
        if not started - _CLOCK_TICK_NS < changed <= time.time_ns():
            send(listed)
            return


def _users_part(found: _Preprocessed, own_folders: set[str], device: DeviceInput) -> Included:
    searched = [folder for folder in found.folders if os.path.realpath(folder) not in own_folders]
    toolchain = [folder for folder in found.folders if folder not in searched]

    def is_users(path: str) -> bool:
        above = [folder for folder in found.folders if _paths.is_within(path, folder)]
        return max(above, key=len, default="") not in toolchain

    headers = [path for path in found.files if is_users(path) and os.path.isfile(path)]
    texts = {path: Path(path).read_bytes() for path in headers}
    inputs = {path: fingerprints.of_bytes(text) for path, text in texts.items()}
    # A header that appears in any of these could take the place of one that was found later.
    beside = [*searched, *map(os.path.dirname, headers)]
    subfolders = {
        os.path.dirname(os.path.relpath(path, folder))
        for path in found.files
        for folder in [*found.folders, *beside]
        if _paths.is_within(path, folder)
    }
    written = b"\n".join([os.fsencode(device.source), *texts.values()])
    named = [
        *_MISSING_HEADER.findall(found.log),
        *re.findall(r'["<](.+?)[">]', _directives(written)),
    ]
    subfolders |= set(map(os.path.dirname, named))
    for folder in dict.fromkeys(beside):
        for subfolder in sorted({"", *subfolders}):
            inputs |= _nearest_listing(os.path.join(folder, subfolder).rstrip("/") or "/")
    outcome = ""
    if b"__has_include" in written:  # a header may then count without being included
        outcome = fingerprints.digest(_LINE_MARKER.sub(b"", found.output))
    in_place = bool(_ABSOLUTE_NAME.search(written) or outcome)
    in_place |= len(set(map(os.path.normpath, headers))) != len(set(map(os.path.realpath, headers)))
    return Included(headers, inputs, outcome, in_place, found.succeeded)


def _directives(text: bytes) -> str:
    return os.fsdecode(b"\n".join(re.findall(rb"(?m)^.*include.*", text)))


def _nearest_listing(folder: str) -> dict[str, str]:
    """That of the folder, or else of the one in which it would have to be made."""
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return {folder: fingerprints.look(folder, fingerprints.LISTING)}


def _changed_at(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_ctime_ns
    return 0


def _preprocess(device: DeviceInput, tools: NativeTools) -> _Preprocessed:
    source = os.path.abspath(SOURCE_NAME)
    Path(source).write_bytes(os.fsencode(device.source))
    command = [*preprocessor_command(device, tools), source]
    try:
        done = subprocess.run(command, capture_output=True, cwd=device.cwd, check=False)
    except OSError as error:
        raise ToolchainError(f"{command[0]} does not run: {error}") from None
    log = os.fsdecode(done.stderr)
    entered = (
        name.decode("unicode_escape").encode("latin-1")
        for name in _ENTERED_FILE.findall(done.stdout)
    )
    files = [os.path.join(device.cwd, os.fsdecode(name)) for name in entered if name[:1] != b"<"]
    listed = [
        line[1:]
        for text in _SEARCH_LIST.findall(log)
        for line in text.splitlines()
        if line[:1] == " "
    ]
    folders = [
        os.path.join(device.cwd, folder) for folder in [*listed, *_ABSENT_FOLDER.findall(log)]
    ]
    files = [path for path in dict.fromkeys(files) if path != source]
    return _Preprocessed(done.stdout, log, files, folders, done.returncode == 0)
