"""Implements `tld doctor`, which prints one line for each part of the toolchain."""

import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

import click

import tld
from tld import _home
from tld._cli import options, output
from tld._cli.progress import Spinner
from tld._client import connection, driver
from tld._errors import ToolchainFault
from tld._protocol.jobs import Guards
from tld._protocol.requests import CheckToolchain, ToolchainReport
from tld._rendering import printable
from tld._settings import FRONTENDS

_COLORS = {"ok": "green", "note": "cyan", "warning": "yellow", "error": "red"}


class _Check(NamedTuple):
    status: str
    name: str
    detail: str


@click.command()
@options.json_option
def doctor(as_json: bool) -> None:
    """Check the toolchain, and say whether the fast path is on.

    \b
    Example:
      tld doctor
    """
    with Spinner("Starting the compilers"):
        checks = list(_checks())
    if as_json:
        output.print_json({"checks": [check._asdict() for check in checks]})
    else:
        for status, name, detail in checks:
            mark = click.style(f"{status:>7}", fg=_COLORS[status], bold=True)
            click.echo(f"{mark}  {name:<10} {printable(detail)}")
    if any(check.status == "error" for check in checks):
        sys.exit(3)


def _checks() -> Iterator[_Check]:
    yield _Check("ok", "tld", f"{tld.__version__} at {os.path.dirname(tld.__file__)}")
    try:
        connection.connect().close()
        yield _Check("ok", "daemon", _home.current().socket)
    except ToolchainFault as error:
        yield _Check("error", "daemon", str(error))
    store = _home.current().cache
    if os.access(store, os.W_OK):
        yield _Check("ok", "store", store)
    else:
        yield _Check("warning", "store", f"{store} is read-only")

    native: ToolchainReport | None = None
    for frontend in FRONTENDS:
        try:
            request = CheckToolchain(connection.current_context(), frontend)
            report = connection.ask(request, ToolchainReport, private_fallback=True)
        except ToolchainFault as error:
            yield _Check("error" if frontend == "tilelang" else "note", frontend, str(error))
        else:
            yield _compiler_check(report)
            native = native or report
    if native:
        yield from _native_checks(native)


def _compiler_check(report: ToolchainReport) -> _Check:
    frontend, version = report.toolchain.frontend, report.toolchain.version
    if not version:
        missing = f"not installed in {report.python}; install tld's `{frontend}` extra"
        return _Check("note", frontend, missing)
    found, tested = f"{version} in {report.python}", report.toolchain.tested_versions
    if f"{version.partition('+')[0]}.".startswith(tuple(f"{v}." for v in tested)):
        return _Check("ok", frontend, found)
    supported = ", ".join(tested)
    return _Check("warning", frontend, f"{found} is not supported; tld is tested with {supported}")


def _native_checks(report: ToolchainReport) -> Iterator[_Check]:
    tools, problems = report.toolchain.tools, report.toolchain.problems
    needed = {"c++", "toolkit", report.device_compiler}
    if report.device_compiler == "auto" and "nvrtc" in problems:
        needed.add("nvcc")
    for name in ("c++", "toolkit", "nvcc", "nvrtc"):
        if name in tools:
            yield _Check("ok", name, tools[name])
        elif name == "toolkit" or problems[name] != problems.get("toolkit"):
            lesser = "note" if name == "nvrtc" else "warning"
            yield _Check("error" if name in needed else lesser, name, problems[name])
    version = re.match(r"CUDA (\d+)", tools.get("toolkit", ""))
    if version and (objection := driver.why_cannot_run_cuda(int(version[1]))):
        yield _Check("error", "driver", objection)
    yield _fast_path_check(report)
    yield _z3_memo_check(report)
    yield from _guard_checks(report.toolchain.guards)
    gpu = report.gpu or "no GPU here, which only running kernels needs"
    yield _Check("ok", "target", f"{report.target}; {gpu}")


def _fast_path_check(report: ToolchainReport) -> _Check:
    trial, chosen = report.trial, report.device_compiler
    assert trial is not None
    if not trial.code:
        return _Check("error", "fast path", f"off: {trial.messages[0].message}")
    if chosen != "auto":
        caveat = ", whose code differs from stock's" if chosen == "nvrtc" else ""
        return _Check(
            "note", "fast path", f'off: the settings say device-compiler = "{chosen}"{caveat}'
        )
    if trial.cut:
        return _Check("ok", "fast path", f"on: {trial.compiler}")
    return _Check("warning", "fast path", f"off: {trial.why_slow or trial.notice}")


def _z3_memo_check(report: ToolchainReport) -> _Check:
    if not report.z3_memo:
        return _Check("note", "z3 memo", "off: the settings say z3-memo = false")
    if problem := report.toolchain.z3_memo_problem:
        return _Check("note", "z3 memo", f"off: {problem}")
    return _Check("ok", "z3 memo", "on: Z3 is asked only what is new, and has no counterexample")


def _guard_checks(guards: Guards) -> Iterator[_Check]:
    if guards.observer:
        yield _Check("ok", "inputs", "seen at the system call, so unchanged kernels are not run")
    else:
        lack = "cannot be observed (that takes seccomp's listener, in Linux 5.5 or later)"
        yield _Check("warning", "inputs", f"{lack}, so each request runs the kernel's Python")
    states = {
        "seccomp": guards.seccomp,
        "its listener": guards.observer,
        "Landlock": guards.landlock,
    }
    listed = ", ".join(f"{name} {'on' if is_on else 'off'}" for name, is_on in states.items())
    if guards.seccomp:
        yield _Check("ok", "guards", f"{listed}: kernel files change no file and reach no network")
    elif guards.landlock:
        yield _Check("warning", "guards", f"{listed}: native code can reach the network")
    else:
        unless = "unless the settings say `unconfined = true`"
        yield _Check("warning", "guards", f"{listed}: no script or test is rehearsed, {unless}")
