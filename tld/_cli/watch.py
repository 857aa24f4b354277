"""`tld watch`."""

import sys
from collections.abc import Iterator

import click

from tld._cli.watch_views import LiveTable, PlainLines
from tld._client import connection
from tld._protocol.requests import Snapshot, Watch


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path())
def watch(paths: tuple[str, ...]) -> None:
    """Rebuild kernels as they change, and show how they stand.

    \b
    Example:
      tld watch kernels/
    """
    request = Watch(connection.current_context(), list(paths) or ["."])
    with LiveTable() if sys.stdout.isatty() else PlainLines() as view:
        for snapshot in _snapshots(request):
            view.show(snapshot)


def _snapshots(request: Watch) -> Iterator[Snapshot]:
    """Goes on with a new daemon if this one stops."""
    while True:
        daemon = connection.connect()
        try:
            daemon.send(request)
            while isinstance(snapshot := daemon.receive(), Snapshot):
                yield snapshot
        except connection.Disconnected:
            continue
