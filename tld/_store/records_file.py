"""The records file: the specializations that programs have asked for, in TOML fit to commit.

Entries are only ever added. A file that cannot be read, or is of another format, is never written.
"""

import errno
import fcntl
import json
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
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
_KEYS = {"address": str, "args": dict, "positional": list, "options": dict}
_KEYS |= {"target": str, "device": str}


def read(path: str) -> tuple[StatedKernel, ...]:
    try:
        with open(path, "rb") as file:
            return parse(path, file.read())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def omissions(path: str) -> list[str]:
    """What programs have compiled that the file cannot list, each with the reason."""
    return [line.removeprefix(_OMITTED) for line in read_lines(path) if line.startswith(_OMITTED)]


def omission_warning(omission: str) -> str:
    return (
        f"not recorded: {omission}. To deploy it, run `tld cache export` with no paths "
        "where the program has run, which carries it by its TIR."
    )


def holds(path: str, entries: list[StatedKernel], omitted: Collection[str] = ()) -> bool:
    if not os.path.exists(path):
        return False
    return all(map(read(path).__contains__, entries)) and set(omitted) <= set(omissions(path))


def merge(path: str, new: list[StatedKernel], omitted: Collection[str] = ()) -> int:
    """Returns how many were not there yet. Raises UsageError."""
    folder = os.path.dirname(path)
    try:
        os.makedirs(folder, exist_ok=True)
        # The folder is the lock, so that no lock file turns up in the user's repository.
        lock = os.open(folder, os.O_RDONLY)
        try:
            _lock(lock)
            known = read(path) if os.path.exists(path) else ()
            before, text = _text(list(known), folder), _text([*known, *new], folder)
            added = len(parse(path, text)) - len(parse(path, before))
            notes = sorted({*omissions(path), *omitted})
            text += "".join(f"\n{_OMITTED}{note}\n" for note in notes).encode(errors="replace")
            if added or omitted or not known:
                atomic.write(os.path.realpath(path), text, durable=True)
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


@lru_cache(maxsize=8)
def parse(path: str, data: bytes) -> tuple[StatedKernel, ...]:
    """Raises UsageError."""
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
        raise ValueError(f"there is no table [device.{_string(label)}]")
    fields = {name.replace("-", "_"): value for name, value in facts.items()}
    return wire.unpack(wire.pack(fields), Device)


def _text(kernels: list[StatedKernel], folder: str) -> bytes:
    labels: dict[Device, str] = {}
    for device in sorted({found for kernel in kernels if (found := kernel.specialization.device)}):
        namesakes = sum(other.name == device.name for other in labels)
        labels[device] = f"{device.name} ({namesakes + 1})" if namesakes else device.name
    entries = {"\n".join(_entry_lines(kernel, labels, folder)) for kernel in kernels}
    devices = [
        "\n".join([f"[device.{_string(label)}]", *_facts(device)])
        for device, label in labels.items()
    ]
    blocks = [f"{_HEADING}format = {FORMAT}", *sorted(entries, key=_natural), *devices]
    return "\n\n".join(blocks).encode(errors="backslashreplace") + b"\n"


def _entry_lines(kernel: StatedKernel, labels: dict[Device, str], folder: str) -> Iterator[str]:
    inside = re.compile(rf"(?:(?<=[\s'\"=:])|(?<=-I)){re.escape(_escaped(folder))}(?=[/\s'\"])")

    def value(text: str) -> str:
        if text in ("True", "False") or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
            return text.lower()
        return _string(text if folder == "/" else inside.sub(_ROOT, text))

    def table(items: Iterable[tuple[str, str]]) -> str:
        return "{ " + ", ".join(f"{_key(name)} = {value(text)}" for name, text in items) + " }"

    call = kernel.specialization
    yield "[[kernel]]"
    yield f"address = {_string(kernel.address)}"
    if call.args:
        yield f"positional = [{', '.join(map(value, call.args))}]"
    if call.kwargs:
        yield f"args = {table(sorted(call.kwargs.items()))}"
    for layer in filter(None, call.options):
        yield f"options = {table(sorted(layer.items()))}"
    if call.default_target:
        yield f"target = {_string(call.default_target)}"
    if call.device:
        yield f"device = {_string(labels[call.device])}"


def _facts(device: Device) -> Iterator[str]:
    for name, fact in device._asdict().items():
        yield f"{name.replace('_', '-')} = {_string(fact) if isinstance(fact, str) else fact}"


def _natural(text: str) -> list[str]:
    """So that 512 comes before 1024."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", text)]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_]+", name) else _string(name)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _escaped(folder: str) -> str:
    """As it reads inside a Python string with either kind of quotes."""
    return repr(folder.replace("'", "\0"))[1:-1].replace("\\x00", "\\x27").replace('"', "\\x22")
