"""Implements `tld serve`, `tld status`, `tld stop` and `tld logs`."""

import contextlib
import signal
import time
from typing import Any

import click

from tld import _home
from tld._cli import options, output
from tld._cli.progress import Spinner
from tld._client import connection, watchdog
from tld._errors import ToolchainFault, UsageError
from tld._protocol.requests import Done, GetStatus, Serve, Status, Stop
from tld._rendering import printable


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path())
@click.option("--foreground", is_flag=True, help="Stay attached, and log to stderr.")
def serve(paths: tuple[str, ...], foreground: bool) -> None:
    """Start the daemon, and keep the kernels under each PATH built.

    With no PATH, that is the current folder.

    \b
    Example:
      tld serve kernels/
    """
    request = Serve(connection.current_context(), list(paths) or ["."])
    if not foreground:
        connection.ask(request, Done)
        pid = connection.ask(GetStatus(), Status).pid
        click.echo(f"serving {printable(', '.join(request.paths))} (process {pid})")
        return
    if connection.connect_if_running():
        raise UsageError("a daemon is already running; `tld stop` ends it")
    from tld._daemon import lifecycle

    lifecycle.serve_all(first=request)


@click.command()
@click.option(
    "--wait", is_flag=True, help="Return once the changes on disk are built and uploaded."
)
@options.json_option
def status(wait: bool, as_json: bool) -> None:
    """Show what the daemon is doing. This never starts one.

    \b
    Example:
      tld status --wait --json
    """
    running = connection.connect_if_running(may_kill=False)
    if running is None:
        if as_json:
            output.print_json({"running": False, "pid": None, "counters": {}})
        else:
            click.echo("the daemon is not running")
        return
    with Spinner("Waiting for builds"):
        reply = running.ask(GetStatus(wait), Status)
    if as_json:
        output.print_json(_status_json(reply))
        return
    rows = {
        "daemon": f"tld {reply.version}, process {reply.pid}, up for {reply.uptime:.0f} s",
        "compilers": ", ".join(reply.toolchains),
        "serving": ", ".join(reply.paths),
        "kernels": output.summary(reply.served) if reply.paths else "",
        "jobs": f"{reply.jobs_running} running, {reply.jobs_queued} waiting",
        "counters": ", ".join(
            f"{n} {name.replace('_', ' ')}" for name, n in reply.counters.items()
        ),
    }
    lines = [(name, text) for name, text in rows.items() if text]
    lines += [("to stock", f"{count} × {reason}") for reason, count in reply.fallbacks.items()]
    lines += [("failure", failure) for failure in reply.failures]
    output.print_labelled(lines, width=9)


@click.command()
def stop() -> None:
    """Stop the daemon. What it has built stays in the store.

    \b
    Example:
      tld stop
    """
    try:
        running = connection.connect_if_running(may_kill=False)
        if running is None:
            click.echo("the daemon is not running")
            return
        with contextlib.suppress(connection.Disconnected):
            running.ask(Stop(), Done)
        watchdog.wait_for_end(running.pid)
    except watchdog.Unresponsive as silent:
        if not silent.pid:
            raise ToolchainFault(
                "the daemon does not answer, and is in another container"
            ) from None
        watchdog.end(silent.pid, signal.SIGKILL)
        click.echo(f"the daemon, process {silent.pid}, did not answer, and has been killed")
    else:
        click.echo("stopped")


@click.command()
@click.option(
    "-n", "--lines", default=50, show_default=True, type=click.IntRange(1), help="How many lines."
)
@click.option("-f", "--follow", is_flag=True, help="Go on printing as the log grows.")
def logs(lines: int, follow: bool) -> None:
    """Print the end of the daemon's log.

    \b
    Example:
      tld logs -n 200 --follow
    """
    path = _home.current().log
    text = _read(path)
    click.echo(printable("".join(text.splitlines(keepends=True)[-lines:])), nl=False)
    while follow:
        time.sleep(0.25)
        before, text = text, _read(path)
        click.echo(printable(text.removeprefix(before)), nl=False)


def _status_json(reply: Status) -> dict[str, Any]:
    return {
        "running": True,
        "pid": reply.pid,
        "version": reply.version,
        "counters": reply.counters,
        "paths": reply.paths,
        "jobs": {"running": reply.jobs_running, "queued": reply.jobs_queued},
        "fallbacks": reply.fallbacks,
        "failures": reply.failures,
        **output.report_json(reply.served),
    }


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
