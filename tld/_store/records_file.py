"""Reads and extends the records file, which lists recorded calls in TOML that is fit to commit.

Entries are only ever added, and the text that is there stays as it is, comments included. A file
that cannot be read, or is of another format, is never written.
"""

import contextlib
import errno
import fcntl
import functools
import itertools
import os
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tld import _settings
from tld._errors import UsageError
from tld._protocol import targets, wire
from tld._protocol.model import Device, Specialization
from tld._settings import StatedKernel
from tld._source.text import read_lines
from tld._store import atomic

FORMAT = 1
DEFAULT_NAME = "tld-kernels.toml"

_LOCK_SECONDS = 10
_ROOT = "${root}"  # stands for the file's folder inside an argument
_HEADING = """\
# Kernels that programs have asked for. `tld build` builds them, with no need of a GPU.
# tld adds entries and never removes any. Delete those that you no longer need.
"""
_OMITTED = "# not recorded: "
# The header of a table, with the comments right above it.
_TABLE_START = re.compile(
    rf"(?m)(?:^[ \t]*(?!{_OMITTED})#.*\n)*^[ \t]*(?P<header>\[\[\s*kernel\s*\]\]|\[device\b)"
)
_KEYS = {"address": str, "args": dict, "positional": list, "options": dict}
_KEYS |= {"target": str, "device": str}


def read(path: str) -> tuple[StatedKernel, ...]:
    """Returns the entries of a records file. Raises UsageError."""
    try:
        with open(path, "rb") as file:
            return parse(path, file.read())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def omissions(path: str) -> list[str]:
    """Returns the compiled kernels that the file cannot list, each with the reason."""
    return [line.removeprefix(_OMITTED) for line in read_lines(path) if line.startswith(_OMITTED)]


def omission_warning(omission: str) -> str:
    return (
        f"not recorded: {omission}. To deploy it, run `tld cache export` with no paths "
        "where the program has run, which carries it by its TIR."
    )


def holds(path: str, entries: list[StatedKernel], omitted: Collection[str] = ()) -> bool:
    """Returns whether the file already has all these entries and omissions."""
    if not os.path.exists(path):
        return False
    return all(map(read(path).__contains__, entries)) and set(omitted) <= set(omissions(path))


def merge(path: str, new: list[StatedKernel], omitted: Collection[str] = ()) -> int:
    """Adds entries and omissions, and returns how many entries were new. Raises UsageError."""
    folder = os.path.dirname(path)
    try:
        os.makedirs(folder, exist_ok=True)
        # The folder is the lock, so that no lock file turns up in the user's repository.
        lock = os.open(folder, os.O_RDONLY)
        try:
            _lock(lock)
            before = Path(path).read_bytes() if os.path.exists(path) else b""
            notes = sorted({*omitted} - {*omissions(path)})
            after, added = _extended(path, before, new, notes)
            if added or notes or not before:
                atomic.write(os.path.realpath(path), after, durable=True)
            return added
        finally:
            os.close(lock)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise OSError(errno.EAGAIN, "another process keeps its folder locked") from None
            time.sleep(0.01)


@functools.lru_cache(maxsize=8)
def parse(path: str, data: bytes) -> tuple[StatedKernel, ...]:
    """Returns the entries in the bytes of a records file. Raises UsageError."""
    document = _settings.parse_toml(path, data)
    version = document.get("format", None if document else FORMAT)
    if version is None:
        raise UsageError(f"{path} is not a records file: it has no `format`")
    if version != FORMAT:
        raise UsageError(f"{path} is of format {version!r}, and this tld reads format {FORMAT}")
    tables, devices = document.get("kernel", []), document.get("device", {})
    if unknown := document.keys() - {"format", "kernel", "device"}:
        raise UsageError(f"{path}: unknown key `{min(unknown)}`")
    if not isinstance(tables, list) or not isinstance(devices, dict):
        raise UsageError(f"{path}: expected [[kernel]] and [device.NAME] tables")
    found = []
    for number, table in enumerate(tables, 1):
        try:
            found.append(_entry(table, devices, os.path.dirname(path)))
        except (ValueError, TypeError, wire.ProtocolError) as error:
            raise UsageError(f"{path}: kernel {number}: {error}") from None
    return tuple(found)


def _entry(table: Any, devices: dict[str, Any], folder: str) -> StatedKernel:
    """Reads one `[[kernel]]` table. Raises ValueError."""

    def expression(value: Any) -> str:
        if not isinstance(value, str | int | float):
            raise ValueError(f"{value!r} must be a number, a boolean or an expression in a string")
        return value.replace(_ROOT, _escaped(folder)) if isinstance(value, str) else repr(value)

    if not isinstance(table, dict) or "address" not in table:
        raise ValueError("needs an `address`")
    for key, value in table.items():
        if key not in _KEYS:
            raise ValueError(f"unknown key `{key}`; the keys are {', '.join(_KEYS)}")
        if not isinstance(value, _KEYS[key]):
            raise ValueError(f"`{key}` cannot be {value!r}")
    options = {name: expression(value) for name, value in table.get("options", {}).items()}
    specialization = Specialization(
        "recorded",
        {name: expression(value) for name, value in table.get("args", {}).items()},
        [expression(value) for value in table.get("positional", [])],
        [options] if options else [],
        default_target=targets.canonical(table.get("target")) or "",
        device=_device(table["device"], devices) if "device" in table else None,
    )
    return StatedKernel(table["address"], specialization)


def _device(label: str, devices: dict[str, Any]) -> Device:
    if not isinstance(facts := devices.get(label), dict):
        raise ValueError(f'there is no table [device."{label}"]')
    fields = {name.replace("-", "_"): value for name, value in facts.items()}
    return wire.unpack(wire.pack(fields), Device)


def _extended(
    path: str, data: bytes, new: list[StatedKernel], notes: list[str]
) -> tuple[bytes, int]:
    """Returns the file with these entries and notes in it, and how many entries it lacked.

    tomlkit writes each new table, which is then put into the text. Editing the whole document with
    it would move comments away from entries that follow a device's table.
    """
    import tomlkit  # slow to import, and needed only to write

    folder, known = os.path.dirname(path), list(parse(path, data))
    document, text = _settings.parse_toml(path, data), _settings.decode_toml(path, data)
    newline = "\r\n" if "\r\n" in text else "\n"
    text = text.replace("\r\n", "\n")
    if not document:
        text = _appended(text, f"{_HEADING}format = {FORMAT}\n")
    devices, entries = document.get("device", {}), []
    for kernel in new:
        table = _table(kernel, folder)
        if device := kernel.specialization.device:
            facts = {name.replace("_", "-"): fact for name, fact in device._asdict().items()}
            label = table["device"] = _label(device.name, facts, devices)
            if label not in devices:
                devices[label] = facts
                text = _appended(text, tomlkit.dumps({"device": {label: facts}}))
        if (entry := _entry(table, devices, folder)) not in known:
            known.append(entry)
            entries.append(_entry_text(table))
    text = _with_entries(text, entries)
    for note in notes:
        text = _appended(text, f"{_OMITTED}{note}\n")
    written = text.replace("\n", newline).encode(errors="backslashreplace")
    with contextlib.suppress(UsageError):
        if sorted(map(repr, parse(path, written))) == sorted(map(repr, known)):
            return written, len(entries)
    raise UsageError(f"cannot add to {path}: write it as [[kernel]] and [device.NAME] tables")


def _appended(text: str, block: str) -> str:
    return f"{text.rstrip()}\n\n{block}" if text.strip() else block


def _with_entries(text: str, entries: list[str]) -> str:
    """Puts each entry before the first table that sorts after it. Devices come last."""
    waiting, result, start = sorted(entries, key=_natural), "", 0
    for table, following in itertools.pairwise([*_TABLE_START.finditer(text), None]):
        if not (table and waiting):
            break
        result, start = result + text[start : table.start()], table.start()
        key = _natural(text[table.start("header") : following.start() if following else None])
        while waiting and (table["header"] == "[device" or _natural(waiting[0]) < key):
            result += waiting.pop(0) + "\n"
    return functools.reduce(_appended, waiting, result + text[start:])


def _label(name: str, facts: dict[str, Any], devices: dict[str, Any]) -> str:
    """Returns the label of the table with these facts, or else one that is free."""
    same = (label for label, known in devices.items() if known == facts)
    numbered = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
    return next(itertools.chain(same, (label for label in numbered if label not in devices)))


def _table(kernel: StatedKernel, folder: str) -> dict[str, Any]:
    """Returns the `[[kernel]]` table of an entry, with `${root}` in place of its file's folder."""
    inside = re.compile(rf"(?:(?<=[\s'\"=:])|(?<=-I)){re.escape(_escaped(folder))}(?=[/\s'\"])")

    def value(text: str) -> str | int:
        if text in ("True", "False"):
            return text == "True"
        if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
            return int(text)
        text = text.replace(_ROOT, "\\x24{root}")  # a string that happens to hold these characters
        return text if folder == "/" else inside.sub(_ROOT, text)

    call = kernel.specialization
    options = sorted(item for layer in call.options for item in layer.items())
    table = {
        "address": kernel.address,
        "positional": [value(text) for text in call.args],
        # In the call's order, which a factory that takes `**kwargs` can see.
        "args": {name: value(text) for name, text in call.kwargs.items()},
        "options": {name: value(text) for name, text in options},
        "target": call.default_target,
    }
    return {key: given for key, given in table.items() if given}


def _entry_text(table: dict[str, Any]) -> str:
    import tomlkit

    written = tomlkit.table()
    for key, value in table.items():
        if isinstance(value, dict):
            inline = tomlkit.inline_table().add(tomlkit.ws(" "))
            inline.update(value)
            value = inline.add(tomlkit.ws(" "))
        written[key] = value
    return f"[[kernel]]\n{written.as_string()}"


def _natural(text: str) -> list[str]:
    """Returns a sort key by which 512 comes before 1024."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", text)]


def _escaped(folder: str) -> str:
    """Returns a folder as it reads inside a Python string with either kind of quotes."""
    return repr(folder.replace("'", "\0"))[1:-1].replace("\\x00", "\\x27").replace('"', "\\x22")
