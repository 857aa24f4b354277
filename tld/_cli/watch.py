"""Implements `tld watch`."""

import contextlib
import sys
from collections.abc import Iterator

import click

from tld._cli import options, output
from tld._cli.watch_views import LiveTable, PlainLines
from tld._client import connection
from tld._protocol.remote import Notice
from tld._protocol.requests import Snapshot, Watch


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path())
@click.option(
    "--run",
    "script",
    metavar="SCRIPT",
    help="Run this script now and after each change. Quote it together with any arguments.",
)
def watch(paths: tuple[str, ...], script: str | None) -> None:
    """Rebuild kernels as they change, and show how they stand.

    With --run, the script starts with torch and TileLang already imported, and its compiles are
    served as under `tld run`. A change stops a run that is still going.

    \b
    Examples:
      tld watch kernels/
      tld watch --run "check.py --size 4096"
    """
    request = Watch(connection.current_context(), list(paths) or ["."])
    with contextlib.ExitStack() as stack:
        # A script has the terminal, so nothing may be redrawn over its output.
        is_live = sys.stdout.isatty() and script is None
        view = stack.enter_context(LiveTable()) if is_live else PlainLines()
        views = [view.show]
        if script is not None:
            from tld._cli.reruns import Reruns

            reruns = Reruns(options.script_words(script), request.paths)
            views.append(stack.enter_context(reruns).show)
        for snapshot in _snapshots(request):
            for show in views:
                show(snapshot)


def _snapshots(request: Watch) -> Iterator[Snapshot]:
    """Yields each snapshot, and goes on with a new daemon if the present one stops."""
    while True:
        daemon = connection.connect()
        try:
            daemon.send(request)
            while True:
                if isinstance(reply := daemon.receive(), Snapshot):
                    yield reply
                elif isinstance(reply, Notice):
                    output.print_warning(reply.message)
        except connection.Disconnected:
            continue
