"""Parses device compiler flags, and holds all else that the daemon knows of those compilers."""

import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tld._errors import UsageError

INCLUDE, PRE_INCLUDE, OPTIONS_FILE = "-I", "--pre-include=", "--options-file="
OWN_FOLDERS = "--toolchain-folders"  # where they are searched among the user's, if not first
CUT = "nvcc on cut headers"  # the name of the fast path
VERIFICATIONS = {
    "pending": "not yet verified against stock's build",
    "same": "verified against stock's build",
    "replaced": "in place of a fast build, whose code differed from stock's",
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
# Stock's own command line states these after NVCC_PREPEND_FLAGS, and so overrides them.
_RESTATED = re.compile(r"-ccbin=.*|-O\d+|(?:-O|--optimize|--?std|-arch|--gpu-architecture)(?:=.*)?")
# The value of each of these is for another tool, even if it looks like a flag of nvcc's.
_FOR_ANOTHER_TOOL = re.compile(r"-X[a-z]+|--[a-z]+-options")
_MAY_NAME_FILE = re.compile(r"/|(?:^|[=,])(?:-I|-i|@)|include")
_MACRO_FLAG = re.compile(r"(?:^|[\s=,\"'])(?:-[DU]|--(?:un)?define)")
# These choose among parts of the toolchain's headers, and bring in no text of the user's.
_TOOLCHAIN_SWITCH = re.compile(
    r"-DNDEBUG|-DENABLE_BF16|-U__CUDA_NO_(?:HALF|BFLOAT16)2?_(?:OPERATORS|CONVERSIONS)__"
)
_FOLDER_FLAG = "(?:-I|-isystem|-iquote|-idirafter)"
_FOLDER_LIST = re.compile(rf"(?:^|[\0=,]){_FOLDER_FLAG}[\0,]?(/[^\0]*)")
_FORCED = re.compile(r"(?:^|[\0=,])-(?:include|imacros)[\0,=]?(/[^\0,]*)")
_PATH_IN_FLAG = re.compile(r"(^|^-I|[\s=]|\s-I)(/[^\s]*)")


class Flags(NamedTuple):
    """The flags of a kernel and of the environment, each in one spelling."""

    plain: list[str]
    folders: list[str]  # absolute, in the order of the search
    pre_includes: list[str]  # as they were named
    leading: int = 0  # how many of the folders are searched before the toolchain's

    def command_line(self, cwd: str) -> list[str]:
        """Returns the flags as a worker takes them."""
        near = (os.path.join(cwd, name) for name in self.pre_includes)
        forced = (
            path if os.path.isfile(path) else name
            for path, name in zip(near, self.pre_includes, strict=True)
        )
        searched = [INCLUDE + folder for folder in self.folders]
        if self.leading:
            searched.insert(self.leading, OWN_FOLDERS)
        return [*self.plain, *searched, *(PRE_INCLUDE + path for path in forced)]

    def for_key(self, processor: Callable[[], str]) -> list[str]:
        """Returns the flags for a key, in which the headers' contents replace include paths."""
        portable = []
        for flag in self.plain:
            portable += [flag, processor()] if means_this_machine([flag]) else [flag]
        return portable

    def change_macros(self) -> bool:
        """Returns whether a flag defines or removes a macro that is not the toolchain's own."""
        others = (flag for flag in self.plain if not _TOOLCHAIN_SWITCH.fullmatch(flag))
        return any(map(_MACRO_FLAG.search, others))

    def may_add_headers(self) -> bool:
        return bool(self.folders or self.pre_includes) or self.name_other_files()

    def name_other_files(self) -> bool:
        """Returns whether a path is handed through to a compiler, where tld cannot redirect it."""
        return any(map(_MAY_NAME_FILE.search, self.plain))

    def other_folders(self) -> Iterator[str]:
        """Yields every include folder, even those spelled `-I/a,/b` or `-Xcompiler=-iquote,/a`."""
        for text in _FOLDER_LIST.findall("\0".join(self.command_line("/"))):
            for item in text.split(","):
                if folder := re.fullmatch(f"{_FOLDER_FLAG}?(/.*)", item):
                    yield os.path.normpath(folder[1])

    def other_pre_includes(self) -> list[str]:
        """Returns the headers that are forced in through another tool's flags."""
        return _FORCED.findall("\0".join(self.plain))


def resolve(
    given: list[str],
    environ: Mapping[str, str],
    cwd: str,
    own_folders: list[str],
    read: Callable[[str], bytes | None],
) -> Flags:
    """Merges a kernel's flags with the environment's, in the order in which nvcc reads them.

    `own_folders` are the toolchain's include folders. `read` returns the bytes of a file of
    options.
    """
    searched = [folder for name in SEARCH_VARIABLES for folder in environ.get(name, "").split(":")]
    tokens = [
        *given,
        *_split(environ, "NVCC_APPEND_FLAGS"),
        *(f"--ptxas-options={flag}" for flag in _split(environ, "PTXAS_FLAGS")),
        *(f"-Xcudafe={flag}" for flag in _split(environ, "CUDAFE_FLAGS")),
        *(INCLUDE + folder for folder in searched if folder),
    ]
    flags = Flags([], [], [])

    def add(options: Iterator[list[str]]) -> None:
        for flag, *value in options:
            if flag.startswith(INCLUDE):
                folders = _folders(flag.removeprefix(INCLUDE), cwd)
                flags.folders.extend(folder for folder in folders if folder not in own_folders)
            elif flag.startswith(PRE_INCLUDE):
                flags.pre_includes.append(flag.removeprefix(PRE_INCLUDE))
            else:
                flags.plain.extend([flag, *value])

    add(_without_restated(_expanded(_split(environ, "NVCC_PREPEND_FLAGS"), cwd, read, set())))
    leading = len(flags.folders)
    add(_expanded(tokens, cwd, read, set()))
    return flags._replace(leading=leading)


def why_missing(problems: Mapping[str, str]) -> str | None:
    """Returns why no GPU kernel can be compiled, given a toolchain's problems by tool."""
    return problems.get("c++") or (problems.get("nvcc") if "nvrtc" in problems else None)


def means_this_machine(flags: list[str]) -> bool:
    """Returns whether a flag's meaning depends on the CPU, as that of `-march=native` does."""
    return any(flag.endswith("=native") for flag in flags)


def with_paths(flags: list[str], change: Callable[[str], str]) -> list[str]:
    """Returns the flags with each absolute path normalized, and then passed through `change`."""

    def changed(match: re.Match[str]) -> str:
        return match[1] + change(os.path.normpath(match[2]))

    return [_PATH_IN_FLAG.sub(changed, str(flag)) for flag in flags]


def _folders(value: str, cwd: str) -> Iterator[str]:
    """Makes the value of one `-I` absolute. Commas separate folders, unless one has that name."""
    for name in [value] if os.path.isdir(os.path.join(cwd, value)) else value.split(","):
        folder = os.path.join(cwd, name)
        plain = os.path.normpath(folder)
        # After a link, `..` does not lead back.
        is_same = ".." not in folder or os.path.realpath(plain) == os.path.realpath(folder)
        yield plain if is_same else folder


def _without_restated(options: Iterator[list[str]]) -> Iterator[list[str]]:
    for option in options:
        if not _RESTATED.fullmatch(option[0]):
            yield option
        elif "=" not in option[0] and not option[0][-1].isdigit():
            next(options, None)  # its value


def _expanded(
    tokens: list[str], cwd: str, read: Callable[[str], bytes | None], seen: set[str]
) -> Iterator[list[str]]:
    """Yields each option, with those in a file of options in that file's place."""
    for option in _options(tokens):
        if not option[0].startswith(OPTIONS_FILE):
            yield option
        elif (path := os.path.join(cwd, option[0].removeprefix(OPTIONS_FILE))) not in seen:
            seen.add(path)
            if (text := read(path)) is None:
                yield option
            else:
                yield from _expanded(os.fsdecode(text).split(), cwd, read, seen)


def _options(tokens: list[str]) -> Iterator[list[str]]:
    """Yields each flag in its usual spelling, and with it a value that is for another tool."""
    remaining = iter(tokens)
    for token in remaining:
        name, equals, value = token.partition("=")
        if usual := next((usual for usual, names in _SPELLINGS.items() if name in names), None):
            yield [usual + (value if equals else next(remaining, ""))]
        elif _FOR_ANOTHER_TOOL.fullmatch(token):
            yield [token, *itertools.islice(remaining, 1)]
        else:
            yield [token]


def _split(environ: Mapping[str, str], variable: str) -> list[str]:
    try:
        return shlex.split(environ[variable]) if environ.get(variable) else []
    except ValueError as error:
        raise UsageError(f"cannot read {variable}: {error}") from None
