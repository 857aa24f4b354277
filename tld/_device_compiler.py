"""All that is known of the device compilers outside a worker. The daemon asks here."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tld._errors import UsageError

INCLUDE, PRE_INCLUDE, OPTIONS_FILE = "-I", "--pre-include=", "--options-file="
CUT = "nvcc on cut headers"  # the name of the fast path
VERIFICATIONS = {
    "pending": "not yet verified against whole nvcc",
    "same": "verified against whole nvcc",
    "replaced": "in place of a build on cut headers, whose code differed",
}
LINE_TABLE = "-lineinfo"
HOST_COMPILER = "-ccbin="
SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
# nvcc reads these, and hands the flags of the last two to one of its tools.
FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PTXAS_FLAGS", "CUDAFE_FLAGS")
TOOLCHAIN_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CXX")
PROGRAMS = ("nvcc", "g++", "gcc", "clang++", "c++", "as", "ld", "sh")  # looked up on PATH

_SPELLINGS = {
    INCLUDE: ("-I", "--include-path", "-isystem", "--system-include"),
    PRE_INCLUDE: ("-include", "--pre-include"),
    OPTIONS_FILE: ("-optf", "--options-file"),
    HOST_COMPILER: ("-ccbin", "--compiler-bindir"),
    "-D": ("-D", "--define-macro"),
    "-U": ("-U", "--undefine-macro"),
}
_RESTATED = (HOST_COMPILER, "-O")  # stock's own command line comes later, and wins
_MAY_NAME_FILE = re.compile(r"/|(?:^|[=,])(?:-I|-i|@)|include")
_FOLDER_FLAG = "(?:-I|-isystem|-iquote|-idirafter)"
_FOLDER_LIST = re.compile(rf"(?:^|[\0=,]){_FOLDER_FLAG}[\0,]?(/[^\0]*)")
_FORCED = re.compile(r"(?:^|[\0=,])-(?:include|imacros)[\0,=]?(/[^\0,]*)")
_PATH_IN_FLAG = re.compile(r"(^|^-I|[\s=]|\s-I)(/[^\s]*)")


class Flags(NamedTuple):
    """A kernel's flags and the environment's, each in one spelling."""

    plain: list[str]
    folders: list[str]  # absolute, in the order of the search
    pre_includes: list[str]  # as they were named

    def command_line(self, cwd: str) -> list[str]:
        near = (os.path.join(cwd, name) for name in self.pre_includes)
        forced = (
            path if os.path.isfile(path) else name
            for path, name in zip(near, self.pre_includes, strict=True)
        )
        return [
            *self.plain,
            *(INCLUDE + folder for folder in self.folders),
            *(PRE_INCLUDE + path for path in forced),
        ]

    def for_key(self, processor: Callable[[], str]) -> list[str]:
        """Without the paths, for which the headers' contents stand."""
        portable = []
        for flag in self.plain:
            portable += [flag, processor()] if means_this_machine([flag]) else [flag]
        return portable

    def may_add_headers(self) -> bool:
        return bool(self.folders or self.pre_includes) or self.name_other_files()

    def name_other_files(self) -> bool:
        """Whether a path is handed through to a compiler, where tld cannot redirect it."""
        return any(map(_MAY_NAME_FILE.search, self.plain)) or any("," in f for f in self.folders)

    def other_folders(self) -> Iterator[str]:
        """Those that are spelled as in `-I/a,/b` or `-Xcompiler=-iquote,/a`."""
        for text in _FOLDER_LIST.findall("\0".join(self.command_line("/"))):
            for item in text.split(","):
                if folder := re.fullmatch(f"{_FOLDER_FLAG}?(/.*)", item):
                    yield os.path.normpath(folder[1])

    def other_pre_includes(self) -> list[str]:
        return _FORCED.findall("\0".join(self.plain))


def resolve(
    given: list[str],
    environ: Mapping[str, str],
    cwd: str,
    own_folders: list[str],
    read: Callable[[str], bytes | None],
) -> Flags:
    """`own_folders` are the toolchain's. `read` gets the files of options."""
    searched = [folder for name in SEARCH_VARIABLES for folder in environ.get(name, "").split(":")]
    prepended = _joined(_split(environ, "NVCC_PREPEND_FLAGS"))
    tokens = [
        *(flag for flag in prepended if not flag.startswith(_RESTATED)),
        *given,
        *_split(environ, "NVCC_APPEND_FLAGS"),
        *(f"--ptxas-options={flag}" for flag in _split(environ, "PTXAS_FLAGS")),
        *(f"-Xcudafe={flag}" for flag in _split(environ, "CUDAFE_FLAGS")),
        *(INCLUDE + folder for folder in searched if folder),
    ]
    flags = Flags([], [], [])
    for flag in _expanded(tokens, cwd, read, set()):
        if flag.startswith(INCLUDE):
            folder = os.path.join(cwd, flag.removeprefix(INCLUDE))
            plain = os.path.normpath(folder)
            if ".." not in folder or os.path.realpath(plain) == os.path.realpath(folder):
                folder = plain  # after a link, `..` does not lead back
            if folder not in own_folders:
                flags.folders.append(folder)
        elif flag.startswith(PRE_INCLUDE):
            flags.pre_includes.append(flag.removeprefix(PRE_INCLUDE))
        else:
            flags.plain.append(flag)
    return flags


def means_this_machine(flags: list[str]) -> bool:
    """As `-march=native` does."""
    return any(flag.endswith("=native") for flag in flags)


def with_paths(flags: list[str], change: Callable[[str], str]) -> list[str]:
    """With each absolute path normalized, and then changed."""

    def changed(match: re.Match[str]) -> str:
        return match[1] + change(os.path.normpath(match[2]))

    return [_PATH_IN_FLAG.sub(changed, str(flag)) for flag in flags]


def _expanded(
    tokens: list[str], cwd: str, read: Callable[[str], bytes | None], seen: set[str]
) -> Iterator[str]:
    for flag in _joined(tokens):
        if not flag.startswith(OPTIONS_FILE):
            yield flag
        elif (path := os.path.join(cwd, flag.removeprefix(OPTIONS_FILE))) not in seen:
            seen.add(path)
            if (text := read(path)) is None:
                yield flag
            else:
                yield from _expanded(os.fsdecode(text).split(), cwd, read, seen)


def _joined(tokens: list[str]) -> Iterator[str]:
    remaining = iter(tokens)
    for token in remaining:
        name, equals, value = token.partition("=")
        usual = next((usual for usual, names in _SPELLINGS.items() if name in names), None)
        yield usual + (value if equals else next(remaining, "")) if usual else token


def _split(environ: Mapping[str, str], variable: str) -> list[str]:
    try:
        return shlex.split(environ[variable]) if environ.get(variable) else []
    except ValueError as error:
        raise UsageError(f"cannot read {variable}: {error}") from None
