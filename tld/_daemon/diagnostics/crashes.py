"""This module turns a worker's crash or time-out into a finding."""

import re
import signal

from tld import _paths
from tld._daemon.base.scope import Scope
from tld._daemon.execution.executor import Toolchain
from tld._daemon.execution.toolchain_server import JobDied
from tld._protocol.jobs import ToolchainInfo
from tld._protocol.model import Finding, Position, RelatedSite

_MAX_CALLERS = 7
_FRAME = re.compile(r'^  File "(/.*)", line (\d+) in ', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def finding_for(death: JobDied, doing: str, scope: Scope, toolchain: Toolchain) -> Finding:
    """Describes how a worker died while `doing` something, at the user's innermost frame."""
    if death.is_timeout:
        code, message = "timeout", f"timed out while {doing}"
        if death.status == -signal.SIGALRM:
            cause = f"it has waited for {scope.settings.stall_seconds:g} s, and done nothing"
        else:
            cause = f"it has used {scope.settings.cpu_seconds:g} s of CPU time"
        notes = [cause, "help: if it is only slow, raise `timeout`"]
    elif death.status < 0:
        name = signal.Signals(-death.status).name if -death.status < signal.SIGRTMIN else "a signal"
        code, notes = "crash", []
        message = f"crashed with {name} ({signal.strsignal(-death.status)}) while {doing}"
    else:
        code, notes = "crash", []
        message = f"the process exited with status {death.status} while {doing}"
    frames = [place for place in _frames(death.stack) if _is_users(place.file, toolchain.info)]
    callers = [
        RelatedSite("called from here", position=frame)
        for frame in dict.fromkeys(frames[1 : 1 + _MAX_CALLERS])
    ]
    return Finding(code, message, position=next(iter(frames), None), related=callers, notes=notes)


def _frames(stack: str) -> list[Position]:
    """Parses a stack from faulthandler, innermost frame first, and unescapes its paths."""
    return [
        Position(_ESCAPE.sub(lambda m: chr(int(m[1] or m[2] or m[3], 16)), file), int(line))
        for file, line in _FRAME.findall(stack)
    ]


def _is_users(file: str, toolchain: ToolchainInfo) -> bool:
    packages = [*toolchain.tools, "tld_compiler", "tld/_protocol"]
    standard = "/lib/python3" in file and not _paths.is_installed(file)
    roots = [f"{folder}/{package}/" for folder in toolchain.search_path for package in packages]
    return not standard and not file.startswith(tuple(roots)) and "/tld_compiler/" not in file
