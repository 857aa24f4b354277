"""Reads and validates the settings in `tld.toml` or the `[tool.tld]` table of `pyproject.toml`."""

import codecs
import difflib
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pathspec import GitIgnoreSpec

from tld._codes import CODES
from tld._errors import UsageError
from tld._protocol import targets, values
from tld._protocol.model import Specialization

FILE_NAMES = ("tld.toml", "pyproject.toml")
FRONTENDS = ("tilelang", "tvm")

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)b?", re.IGNORECASE)


@dataclass(frozen=True)
class StatedKernel:
    """A specialization that the settings or the records file state for an address."""

    address: str
    specialization: Specialization


@dataclass(frozen=True)
class Settings:
    """The settings that hold in a folder. Each field but the first two is a key of the file."""

    root: str  # relative paths start here
    file: str | None = None
    target: str | None = None
    exclude: tuple[str, ...] = ()
    device_compiler: str = "auto"
    z3_memo: bool = True
    jobs: int | None = None
    timeout: float | None = None
    cache_size: int | None = None
    rehearse: bool = True
    max_specializations: int = 256
    unconfined: bool = False
    poll: bool = False
    line_info: bool = False
    ignore: tuple[str, ...] = ()
    records: str | None = None
    no_compile: bool = False
    python: Mapping[str, str] = field(default_factory=dict)
    device: Mapping[str, int] = field(default_factory=dict)
    remote_cache: str | None = None
    remote_read_only: bool = False
    executor: str = "local"
    kernel: tuple[StatedKernel, ...] = ()

    @property
    def cpu_seconds(self) -> float:
        """Returns the CPU time that a job may use. Stock takes a minute for the largest kernels."""
        return float(self.timeout or 600)

    @property
    def stall_seconds(self) -> float:
        """Returns how long a job may wait while it does nothing."""
        return float(self.timeout or 120)

    def path(self, relative: str) -> str:
        return os.path.normpath(os.path.join(self.root, os.path.expanduser(relative)))

    def warnings(self) -> list[str]:
        """Returns a warning for each unknown code in `ignore`.

        These are not errors, which would stop a running program that reads the same settings.
        """
        return [
            f"{self.file or 'the settings'}: `ignore`: unknown code `{code}`; "
            f"did you mean `{_nearest(code, CODES)}`?"
            for code in self.ignore
            if code not in CODES
        ]

    def updated(self, table: Mapping[str, Any], where: str) -> "Settings":
        """Returns these settings with a table's laid over them.

        Raises UsageError, which names `where` and the key at fault.
        """
        try:
            _check_keys(table, _READERS)
            return replace(self, **{key.replace("-", "_"): _read(key, table[key]) for key in table})
        except ValueError as error:
            raise UsageError(f"{where}: {error}") from None


def parse(path: str, data: bytes) -> Settings | None:
    """Reads a settings file. Returns None for a `pyproject.toml` that says nothing about tld."""
    shared = os.path.basename(path) == "pyproject.toml"
    if shared and b"tld" not in data.replace(b"\0", b""):
        return None
    document = parse_toml(path, data)
    tools = document.get("tool")
    table = tools.get("tld") if isinstance(tools, dict) else None
    if table is None and shared:
        return None
    if not isinstance(table := document if table is None else table, dict):
        raise UsageError(f"{path}: `tool.tld` must be a table")
    return Settings(os.path.dirname(path), path).updated(table, path)


def decode_toml(path: str, data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None


def parse_toml(path: str, data: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_toml(path, data))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def parse_size(value: object) -> int:
    """Returns the bytes in a size such as "10 GiB". Raises ValueError."""
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise ValueError(f'must be a size such as "10 GiB", not {value!r}')
    power = " kmgt".index(match[2].lower() or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _stated_kernel(table: Any) -> StatedKernel:
    """Reads one `[[kernel]]` table. Raises ValueError."""
    _check_keys(_typed(dict, "a table")(table), _KERNEL_KEYS)
    if not isinstance(table.get("address"), str):
        raise ValueError("needs an `address`")
    args = _typed(dict, "a table of arguments")(table.get("args", {}))
    kwargs = {name: _expression(value) for name, value in args.items()}
    options = {key.replace("-", "_"): table[key] for key in table.keys() - {"address", "args"}}
    if "target" in options:
        options["target"] = targets.canonical(options["target"])
    if isinstance(options.get("pass_configs"), dict):
        options["pass_configs"] = _undotted(options["pass_configs"])
    layer = {name: values.describe(value) for name, value in sorted(options.items())}
    return StatedKernel(table["address"], Specialization("settings", kwargs, [], [layer]))


def _expression(value: Any) -> str:
    if isinstance(value, list):
        return "(" + "".join(f"{_expression(item)}, " for item in value) + ")"
    return value if isinstance(value, str) else values.describe(value)


def _undotted(configs: dict[str, Any]) -> dict[str, Any]:
    """Flattens pass configs, since TOML reads an unquoted `tl.enable_fast_math` as a table."""
    flat: dict[str, Any] = {}
    for name, value in configs.items():
        nested = isinstance(value, dict) and "." not in name
        flat |= {f"{name}.{key}": item for key, item in value.items()} if nested else {name: value}
    return flat


def _check_keys(table: Mapping[str, Any], known: Any) -> None:
    for key in table:
        if key not in known:
            raise ValueError(f"unknown key `{key}`; did you mean `{_nearest(key, known)}`?")


def _nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0)[0]


def _pattern(value: Any) -> str:
    pattern: str = _text(value)
    try:
        GitIgnoreSpec.from_lines([pattern])
    except (ValueError, re.error):
        raise ValueError(f"{pattern!r} is not a pattern as in .gitignore") from None
    return pattern


def _read(key: str, value: Any) -> Any:
    try:
        return _READERS[key](value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"`{key}`: {error}") from None


def _typed(kind: Any, wording: str, accept: Callable[[Any], bool] = lambda value: True) -> Any:
    """Returns a reader that takes values of one type, and else says what they must be."""

    def read(value: Any) -> Any:
        if isinstance(value, kind) and isinstance(value, bool) == (kind is bool) and accept(value):
            return value
        raise ValueError(f"must be {wording}, not {value!r}")

    return read


def _table(keys: tuple[str, ...], read: Callable[[Any], Any]) -> Any:
    def read_table(value: Any) -> dict[str, Any]:
        _check_keys(_typed(dict, f"a table with any of {', '.join(keys)}")(value), keys)
        return {key: read(item) for key, item in value.items()}

    return read_table


def _list(read: Callable[[Any], Any]) -> Any:
    return lambda value: tuple(map(read, _typed(list, "a list")(value)))


_text = _typed(str, "a string")
_flag = _typed(bool, "true or false")
_count = _typed(int, "a whole number above 0", lambda value: value > 0)
_KERNEL_KEYS = (
    *("address", "args", "target", "out-idx", "pass-configs", "compile-flags"),
    *("out_idx", "pass_configs", "compile_flags"),
)
_READERS: dict[str, Callable[[Any], Any]] = {
    "target": targets.canonical,
    "exclude": _list(_pattern),
    "device-compiler": lambda value: _typed(
        str, '"auto", "nvcc" or "nvrtc"', ("auto", "nvcc", "nvrtc").__contains__
    )(_text(value).lower()),
    "z3-memo": _flag,
    "jobs": _count,
    "timeout": _typed(int | float, "a number of seconds above 0", lambda value: 0 < value < 1e6),
    "cache-size": parse_size,
    "rehearse": _flag,
    "max-specializations": _count,
    "unconfined": _flag,
    "poll": _flag,
    "line-info": _flag,
    "ignore": _list(_text),
    "records": _text,
    "no-compile": _flag,
    "python": _table(FRONTENDS, _text),
    "device": _table(("count", "sm-count", "shared-per-block", "shared-per-sm"), _count),
    "remote-cache": _text,
    "remote-read-only": _flag,
    "executor": _typed(
        str, '"local", "ray" or "ray://ADDRESS"', lambda v: v.split("://")[0] in ("local", "ray")
    ),
    "kernel": _list(_stated_kernel),
}
