"""Implements `tld lsp` and `tld trust`."""

import os

import click

from tld import _paths, _trust
from tld._errors import UsageError
from tld._rendering import printable


@click.command()
@click.option(
    "--stdio", is_flag=True, expose_value=False, help="The default, for editors that pass it."
)
def lsp() -> None:
    """Run the language server on stdio. An editor starts this.

    \b
    Example:
      tld lsp
    """
    from tld_lsp import server

    server.main()


@click.command()
@click.argument("path", required=False, type=click.Path())
@click.option("--revoke", is_flag=True, help="Take the trust back, from the folders below too.")
def trust(path: str | None, revoke: bool) -> None:
    """Let the language server run a folder's kernel files.

    It then follows the folder's settings too. Without PATH, list the trusted folders.

    \b
    Example:
      tld trust ~/src/kernels
    """
    if path is None:
        if revoke:
            raise UsageError("--revoke needs a folder")
        for trusted in _trust.folders():
            click.echo(printable(trusted))
        return
    folder = os.path.realpath(os.path.expanduser(path))
    if revoke:
        _trust.revoke(folder)
        if above := _paths.enclosing(folder, _trust.folders()):
            raise UsageError(f"{folder} stays trusted as a part of {above}; revoke that instead")
        click.echo(f"{printable(folder)} is not trusted")
        return
    if not path or not os.path.isdir(folder):
        raise UsageError(f"{'not a' if os.path.isfile(folder) else 'no such'} folder: {path}")
    _trust.grant(folder)
    click.echo(f"{printable(folder)} is trusted")
