"""Runs nvcc's front end and ptxas on headers that are cut down to what the kernel reaches.

The commands are those that `nvcc --dryrun` prints. They are no documented interface, so only tested
releases come this way.
"""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tld._device_compiler import CUT, INCLUDE, PRE_INCLUDE
from tld._protocol import fingerprints, targets
from tld._protocol.jobs import CompilerMessage, DeviceBinary, DeviceInput, Log
from tld_compiler.native import messages
from tld_compiler.native.compilers import CompileContext, head_start, nvcc
from tld_compiler.native.compilers.common import split_prelude
from tld_compiler.native.cutting import header_cache
from tld_compiler.native.cutting.declarations import ParseError
from tld_compiler.native.cutting.header_cache import Cut, HeaderCache
from tld_compiler.native.messages import SOURCE_NAME
from tld_compiler.native.tools import NativeTools

NAME = CUT
TESTED = ("13.0", "13.1", "13.2", "13.3", "13.4", "13.5")

# cicc expands plain macros by itself. A body with any of these needs the real preprocessor.
_NEEDS_THE_PREPROCESSOR = re.compile(
    r"(?m)^\s*(?:#|%:)(?!pragma unroll[ \d]*$|line )|\b(?:_Pragma|__COUNTER__|__has_\w+)\b"
)
_ENTERS_THE_BODY = "#pragma tld body\n"
_FEWER_PAGE_FAULTS = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432"


class _Plan(NamedTuple):
    """Holds the commands that nvcc would run, and their environment."""

    preprocessor: list[str]
    compilers: list[list[str]]  # cicc, then ptxas
    environ: dict[str, str]


class _CannotCut(Exception):
    """Says that this kernel cannot be built on cut headers."""


def why_unusable(device: DeviceInput, tools: NativeTools) -> str | None:
    """Returns why the kernel cannot be built on cut headers, if that is known without trying."""
    if problem := nvcc.why_unusable(device, tools):
        return problem
    if tools.nvcc_version.rpartition(".")[0] not in TESTED:
        return f"tld has not been tested with nvcc {tools.nvcc_version}"
    if "code" in targets.config(device.target):
        return "the target lists `code` architectures"
    if nvcc.garbles_paths(device, tools):
        return "the path of its headers has a comma or a quote"
    return "its headers must be read in place" if device.cwd else None


def compile(device: DeviceInput, context: CompileContext) -> DeviceBinary:
    """Compiles on cut headers. A failure does not show that the kernel is wrong."""
    try:
        plan = _plan(device, context)
        cut, body = _cut(device, context, plan)
        cicc, *later = plan.compilers
        log = head_start.finish(head_start.FrontEnd(cicc, plan.environ, cut.text), body)
        if log is None:
            Path(plan.preprocessor[-1]).write_bytes(os.fsencode(cut.text + body))
            log = _run(cicc, plan.environ)
        else:
            context.send(Log("cicc read its headers during the lowering"))
        log += "".join(_run(command, plan.environ) for command in later)
        code = Path(plan.compilers[-1][-1]).read_bytes()
    except (_CannotCut, ParseError, OSError) as error:
        errors = re.findall(r".*\berror\b.*", str(error)) or [str(error).strip()]
        return DeviceBinary(NAME, messages=[CompilerMessage("error", errors[0][-300:], 0)])
    return messages.read(NAME, code, log, device)._replace(cut=cut.key)


def anticipate(earlier: DeviceInput, context: CompileContext) -> None:
    """Starts cicc on the headers of the kernel's earlier version, which most edits keep."""
    with contextlib.suppress(_CannotCut, ParseError, OSError):
        plan = _plan(earlier, context)
        cut, _ = _cut(earlier, context, plan)
        head_start.begin(head_start.FrontEnd(plan.compilers[0], plan.environ, cut.text))


def _plan(device: DeviceInput, context: CompileContext) -> _Plan:
    """Asks `nvcc --dryrun` for its commands, once for each command line."""
    command = [
        *nvcc.command(device, context),
        "--dryrun",
        "--keep",
        SOURCE_NAME,
        "-o",
        "kernel.out",
    ]
    plan_file = Path(context.tools.scratch, f"plan-{fingerprints.key_of(command)}")
    if not plan_file.exists():
        Path("plan").write_text(_run(command, dict(os.environ)))
        os.replace("plan", plan_file)
    lines = re.findall(r"(?m)^#\$ (.*)", plan_file.read_text())
    variables = dict(line.strip().split("=", 1) for line in lines if re.match(r"\w+=", line))
    steps = [
        [word.replace("$CICC_PATH", variables.get("CICC_PATH", "")) for word in shlex.split(line)]
        for line in lines
        if not re.match(r"\w+=|rm ", line)
    ]
    expected = ["cicc"] if context.ptx else ["cicc", "ptxas"]
    if [os.path.basename(step[0]) for step in steps[1:]] != expected or "-E" not in steps[0]:
        raise _CannotCut("with these flags, nvcc takes other steps")
    return _Plan(
        steps[0], steps[1:], {**os.environ, **variables, "GLIBC_TUNABLES": _FEWER_PAGE_FAULTS}
    )


def _cut(device: DeviceInput, context: CompileContext, plan: _Plan) -> tuple[Cut, str]:
    """Returns the cut headers, and the body of the source that follows them."""
    tools = context.tools
    head, body = split_prelude(device.source, tools)
    body = f'# {head.count(chr(10)) + 1} "{SOURCE_NAME}"\n{body}'
    # The user's folders play no part in the toolchain's headers, or else the texts will differ.
    own = [
        word for word in plan.preprocessor if not word.startswith(INCLUDE + messages.HEADER_FOLDER)
    ]
    if any(flag.startswith(PRE_INCLUDE) for flag in device.flags):
        raise _CannotCut("a header of the user's comes before the toolchain's")
    key = fingerprints.key_of(
        tools.identity, sys.version_info[:2], own, head, device.system_headers
    )
    headers = HeaderCache(
        tools.header_cache, key, lambda: _preprocess(own, head + _ENTERS_THE_BODY, plan)
    )
    is_plain = not (
        device.headers
        or "push_macro" in head  # the printed definitions do not show what it restores
        or _NEEDS_THE_PREPROCESSOR.search(body.partition("\n")[2])
    )
    if not is_plain:
        printed = _preprocess(plan.preprocessor, head + _ENTERS_THE_BODY + body, plan)
        before, marker, body = header_cache.without_definitions(printed).partition(_ENTERS_THE_BODY)
        if before + marker != headers.text():
            raise _CannotCut("a header of the user's takes the place of one of the toolchain's")
    if (cut := headers.cut_for(body, with_macros=is_plain)) is None:
        raise _CannotCut("this cut has been retired")
    return cut._replace(text=cut.text.replace(_ENTERS_THE_BODY, "")), body


def _preprocess(command: list[str], source: str, plan: _Plan) -> str:
    Path(SOURCE_NAME).write_bytes(os.fsencode(source))
    _run([command[0], "-dD", *command[1:]], plan.environ)
    return os.fsdecode(Path(command[-1]).read_bytes())


def _run(command: list[str], environ: dict[str, str]) -> str:
    done = subprocess.run(
        command, env=environ, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode != 0:
        raise _CannotCut(done.stdout + done.stderr or f"{command[0]} was killed")
    return done.stdout + done.stderr
