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
from tld_compiler.frontends.interface import Send, ToolchainError
from tld_compiler.native.device import preprocessor_command
from tld_compiler.native.messages import SOURCE_NAME
from tld_compiler.native.tools import NativeTools

_ENTERS_OR_RETURNS = re.compile(rb'^# \d+ "((?:[^"\\\n]|\\.)*)" ([12])', re.MULTILINE)
_LINE_MARKER = re.compile(rb"^# \d+ .*\n", re.MULTILINE)
_SEARCH_LIST = re.compile(r"search starts here:\n(.*?)End of search list", re.DOTALL)
_ABSENT_FOLDER = re.compile(r'ignoring nonexistent directory "(.*)"')
_MISSING_HEADER = re.compile(r"fatal error: '?([^\n:']+)(?:: No such file|' file not found)")
_ABSOLUTE_NAME = re.compile(rb'(?m)^.*(?:#|%:).*["<]/\w')
_COMPILERS_FOLDER = re.compile(r"/c\+\+/|/lib\w*/(?:gcc|clang)/")
_VENDORS_NOTICE = re.compile(rb"(?i)NVIDIA Corporation|GNU C Library|Linux-syscall-note")
_CLOCK_TICK_NS = 20_000_000


class _Preprocessed(NamedTuple):
    """Holds the result of one run of the preprocessor."""

    output: bytes
    log: str
    files: dict[str, str]  # each that was entered, with the header that first included it, if any
    folders: list[str]  # each that was searched, or would have been
    succeeded: bool


def list_headers(job: ListHeaders, tools: NativeTools, send: Send) -> None:
    """Sends the list of a kernel's headers. Lists them again if one changed meanwhile."""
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
        listed = _user_headers(found, own, device)
        on_system_path = _system_headers(found, listed.headers, bare, tools)
        listed = _with_system_headers(listed, on_system_path, found, device, tools)
        changed = max(map(_changed_at, [*listed.headers, *on_system_path]), default=0)
        if not started - _CLOCK_TICK_NS < changed <= time.time_ns():
            send(listed)
            return


def _user_headers(found: _Preprocessed, own_folders: set[str], device: DeviceInput) -> Included:
    """Returns the user's headers, with the files and folders on which that list depends."""
    searched = [folder for folder in found.folders if os.path.realpath(folder) not in own_folders]
    toolchain = [folder for folder in found.folders if folder not in searched]

    def is_user_header(path: str) -> bool:
        above = [folder for folder in found.folders if _paths.is_within(path, folder)]
        return max(above, key=len, default="") not in toolchain

    headers = [path for path in found.files if is_user_header(path) and os.path.isfile(path)]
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
    subfolders |= set(map(os.path.dirname, _names_included(written, found.log)))
    for folder in dict.fromkeys(beside):
        for subfolder in sorted({"", *subfolders}):
            inputs |= _nearest_listing(os.path.join(folder, subfolder).rstrip("/") or "/")
    outcome = ""
    if b"__has_include" in written:  # a header may then count without being included
        outcome = fingerprints.digest(_LINE_MARKER.sub(b"", found.output))
    in_place = bool(_ABSOLUTE_NAME.search(written) or outcome)
    in_place |= len(set(map(os.path.normpath, headers))) != len(set(map(os.path.realpath, headers)))
    return Included(headers, inputs, outcome, in_place, found.succeeded)


def _system_headers(
    found: _Preprocessed, users: list[str], bare: _Preprocessed, tools: NativeTools
) -> list[str]:
    """Lists what the kernel includes from folders that anyone may add to, as /usr/local/include.

    Whatever the toolchain's headers include is the toolchain's, wherever it lies.
    """
    includers, headers = {"", *users}, []
    for path, includer in found.files.items():
        is_new = includer in includers and path not in includers and path not in bare.files
        if is_new and os.path.isfile(path) and not _is_in_toolchain(path, tools):
            includers.add(path)
            headers.append(path)
    return headers


def _is_in_toolchain(path: str, tools: NativeTools) -> bool:
    """Says whether a path is in a folder that holds nothing but the toolchain's headers."""
    real = os.path.realpath(path)
    folders = map(os.path.realpath, [*tools.installed.device_includes, *tools.late_includes])
    return bool(_COMPILERS_FOLDER.search(f"{real}/")) or any(
        _paths.is_within(real, folder) for folder in folders
    )


def _with_system_headers(
    listed: Included,
    headers: list[str],
    found: _Preprocessed,
    device: DeviceInput,
    tools: NativeTools,
) -> Included:
    """Adds system headers to the inputs and the key, and names those that may be the user's."""
    texts = {path: Path(path).read_bytes() for path in headers}
    contents = {path: fingerprints.of_bytes(text) for path, text in texts.items()}
    own = [path for path, text in texts.items() if not _VENDORS_NOTICE.search(text[:2000])]
    written = [Path(path).read_bytes() for path in [*listed.headers, *own]]
    names = _names_included(b"\n".join([os.fsencode(device.source), *written]), found.log)
    # A header that appears at one of these could be found in place of another, or of none.
    places = [
        os.path.join(folder, name)
        for folder in found.folders
        if not _is_in_toolchain(folder, tools)
        for name in names
    ]
    absent = {path: fingerprints.ABSENT for path in places if not os.path.exists(path)}
    outcome = listed.outcome
    if contents:
        outcome = fingerprints.key_of(outcome, list(contents.values()))
    return listed._replace(
        inputs=absent | listed.inputs | contents, outcome=outcome, system_headers=own
    )


def _names_included(text: bytes, log: str) -> set[str]:
    """Returns the names in a text's include directives, and those that the log calls missing."""
    directives = os.fsdecode(b"\n".join(re.findall(rb"(?m)^.*include.*", text)))
    return {*_MISSING_HEADER.findall(log), *re.findall(r'["<](.+?)[">]', directives)}


def _nearest_listing(folder: str) -> dict[str, str]:
    """Returns the fingerprint of a folder's listing, or of its nearest ancestor that exists."""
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
    listed = [
        line[1:]
        for text in _SEARCH_LIST.findall(log)
        for line in text.splitlines()
        if line[:1] == " "
    ]
    folders = [
        os.path.join(device.cwd, folder) for folder in [*listed, *_ABSENT_FOLDER.findall(log)]
    ]
    files = _entered_files(done.stdout, device.cwd, source)
    return _Preprocessed(done.stdout, log, files, folders, done.returncode == 0)


def _entered_files(output: bytes, cwd: str, source: str) -> dict[str, str]:
    """Maps each header in preprocessed output to the header that first included it, if any."""
    not_headers = ("<", source, f"/proc/{os.getpid()}/cwd/")
    files, stack = dict[str, str](), [""]
    for spelled, flag in _ENTERS_OR_RETURNS.findall(output):
        name = os.fsdecode(spelled.decode("unicode_escape").encode("latin-1"))
        if flag == b"2":
            stack = stack[:-1] or [""]
        elif name.startswith(not_headers):
            stack.append("")
        else:
            files.setdefault(path := os.path.join(cwd, name), stack[-1])
            stack.append(path)
    return files
