"""`tld inspect` and `tld explain`."""

from typing import Any

import click

from tld._cli import options, output
from tld._cli.progress import Spinner
from tld._client import connection
from tld._protocol.requests import Explain, Inspect, Printed
from tld._rendering import printable

_STAGES = ("tir", "lowered", "cuda", "host", "ptx", "passes", "resources", "key")


@click.command()
@options.address_argument
@click.option(
    "--stage", type=click.Choice(_STAGES), default="cuda", show_default=True, help="What to print."
)
@options.specialization_options
def inspect(address: str, stage: str, **chosen: Any) -> None:
    """Print a kernel as it is at one stage.

    \b
    Example:
      tld inspect kernels/gemm.py:matmul --stage cuda --target sm_80
    """
    _show(Inspect(options.selection([address], **chosen), stage))


@click.command()
@options.address_argument
@options.specialization_options
def explain(address: str, **chosen: Any) -> None:
    """Say why a kernel was last rebuilt.

    \b
    Example:
      tld explain kernels/gemm.py:matmul
    """
    _show(Explain(options.selection([address], **chosen)))


def _show(request: object) -> None:
    with Spinner("Compiling"):
        reply = connection.ask(request, Printed, private_fallback=True)
    if reply.note:
        click.echo(f"note: {printable(reply.note)}", err=True)
    output.print_diagnostics(reply.diagnostics, err=True)
    if reply.text:
        click.echo(printable(reply.text), nl=not reply.text.endswith("\n"))
    output.exit_on_errors(reply.diagnostics)
