"""nvcc's own front end and ptxas, on headers that are cut down to what the kernel reaches.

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
from tld_compiler.native.compilers import Workbench, head_start, nvcc
from tld_compiler.native.compilers.common import split
from tld_compiler.native.cutting import shelf
from tld_compiler.native.cutting.declarations import Unreadable
from tld_compiler.native.cutting.shelf import Cut, Shelf
from tld_compiler.native.messages import SOURCE_NAME
from tld_compiler.native.tools import NativeTools

NAME = CUT
TESTED = ("13.0", "13.1", "13.2", "13.3", "13.4", "13.5")

# What cicc, which expands the plain macros of a body by itself, must not be left with.
_NEEDS_THE_PREPROCESSOR = re.compile(
    r"(?m)^\s*(?:#|%:)(?!pragma unroll[ \d]*$|line )|\b(?:_Pragma|__COUNTER__|__has_\w+)\b"
)
_ENTERS_THE_BODY = "#pragma tld body\n"
_FEWER_PAGE_FAULTS = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432"


class _Plan(NamedTuple):
    preprocessor: list[str]
    compilers: list[list[str]]  # cicc, then ptxas
    environ: dict[str, str]


class _Refused(Exception):
    pass


def obstacle(device: DeviceInput, tools: NativeTools) -> str | None:
    if problem := nvcc.obstacle(device, tools):
        return problem
    if tools.nvcc_version.rpartition(".")[0] not in TESTED:
        return f"tld has not been tested with nvcc {tools.nvcc_version}"
    if "code" in targets.config(device.target):
        return "the target lists `code` architectures"
    if nvcc.garbles_paths(device, tools):
        return "the path of its headers has a comma or a quote"
    return "its headers must be read in place" if device.cwd else None


def compile(device: DeviceInput, bench: Workbench) -> DeviceBinary:
    """A failure here says nothing about the kernel."""
    try:
        plan = _plan(device, bench)
        cut, body = _cut(device, bench, plan)
        cicc, *later = plan.compilers
        log = head_start.finish(head_start.FrontEnd(cicc, plan.environ, cut.text), body)
        if log is None:
            Path(plan.preprocessor[-1]).write_bytes(os.fsencode(cut.text + body))
            log = _run(cicc, plan.environ)
        else:
            bench.send(Log("cicc read its headers during the lowering"))
        log += "".join(_run(command, plan.environ) for command in later)
        code = Path(plan.compilers[-1][-1]).read_bytes()
    except (_Refused, Unreadable, OSError) as error:
        errors = re.findall(r".*\berror\b.*", str(error)) or [str(error).strip()]
        return DeviceBinary(NAME, messages=[CompilerMessage("error", errors[0][-300:], 0)])
    return messages.read(NAME, code, log, device)._replace(cut=cut.key)


def anticipate(earlier: DeviceInput, bench: Workbench) -> None:
    """Start on the headers of an earlier version, which most edits leave as they are."""
    with contextlib.suppress(_Refused, Unreadable, OSError):
        plan = _plan(earlier, bench)
        cut, _ = _cut(earlier, bench, plan)
        head_start.begin(head_start.FrontEnd(plan.compilers[0], plan.environ, cut.text))


def _plan(device: DeviceInput, bench: Workbench) -> _Plan:
    command = [*nvcc.command(device, bench), "--dryrun", "--keep", SOURCE_NAME, "-o", "kernel.out"]
    remembered = Path(bench.tools.scratch, f"plan-{fingerprints.key_of(command)}")
    if not remembered.exists():
        Path("plan").write_text(_run(command, dict(os.environ)))
        os.replace("plan", remembered)
    lines = re.findall(r"(?m)^#\$ (.*)", remembered.read_text())
    told = dict(line.strip().split("=", 1) for line in lines if re.match(r"\w+=", line))
    steps = [
        [word.replace("$CICC_PATH", told.get("CICC_PATH", "")) for word in shlex.split(line)]
        for line in lines
        if not re.match(r"\w+=|rm ", line)
    ]
    expected = ["cicc"] if bench.ptx else ["cicc", "ptxas"]
    if [os.path.basename(step[0]) for step in steps[1:]] != expected or "-E" not in steps[0]:
        raise _Refused("with these flags, nvcc takes other steps")
    return _Plan(steps[0], steps[1:], {**os.environ, **told, "GLIBC_TUNABLES": _FEWER_PAGE_FAULTS})


def _cut(device: DeviceInput, bench: Workbench, plan: _Plan) -> tuple[Cut, str]:
    """The headers, and the text that follows them."""
    tools = bench.tools
    head, body = split(device.source, tools)
    body = f'# {head.count(chr(10)) + 1} "{SOURCE_NAME}"\n{body}'
    # The user's folders play no part in the toolchain's headers, or else the texts will differ.
    own = [
        word for word in plan.preprocessor if not word.startswith(INCLUDE + messages.HEADER_FOLDER)
    ]
    if any(flag.startswith(PRE_INCLUDE) for flag in device.flags):
        raise _Refused("a header of the user's comes before the toolchain's")
    key = fingerprints.key_of(
        tools.identity, sys.version_info[:2], own, head, device.system_headers
    )
    headers = Shelf(tools.shelf, key, lambda: _preprocess(own, head + _ENTERS_THE_BODY, plan))
    is_plain = not (
        device.headers
        or "push_macro" in head  # the printed definitions do not show what it restores
        or _NEEDS_THE_PREPROCESSOR.search(body.partition("\n")[2])
    )
    if not is_plain:
        printed = _preprocess(plan.preprocessor, head + _ENTERS_THE_BODY + body, plan)
        before, marker, body = shelf.without_definitions(printed).partition(_ENTERS_THE_BODY)
        if before + marker != headers.text():
            raise _Refused("a header of the user's takes the place of one of the toolchain's")
    if (cut := headers.cut_for(body, with_macros=is_plain)) is None:
        raise _Refused("this cut has been retired")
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
        raise _Refused(done.stdout + done.stderr or f"{command[0]} was killed")
    return done.stdout + done.stderr
