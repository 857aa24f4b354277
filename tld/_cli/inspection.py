"""Implements `tld inspect` and `tld explain`."""

import sys
from typing import Any

import click

from tld._cli import options, output, tables
from tld._cli.progress import Spinner
from tld._client import connection
from tld._errors import UsageError
from tld._protocol.requests import Explain, Inspect, Printed
from tld._rendering import printable

_STAGES = ("tir", "lowered", "cuda", "host", "ptx", "sass", "cubin", "passes", "resources", "key")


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
      tld inspect kernels/gemm.py:matmul --stage resources --target sm_80 --target sm_90a
    """
    if stage == "cubin" and sys.stdout.isatty():
        raise UsageError("a cubin is no text; send it to a file, with `> kernel.cubin`")
    if stage != "resources":
        _show(_ask(Inspect(options.selection([address], **chosen), stage)))
        return
    replies = [_ask(Inspect(one, stage)) for one in options.selections([address], **chosen)]
    kernels = [kernel for reply in replies for kernel in reply.kernels]
    if len(kernels) > 1:
        click.echo(tables.resources(kernels))
        sys.exit(int(any(kernel.error for kernel in kernels)))
    _show(replies[0])


@click.command()
@options.address_argument
@options.specialization_options
def explain(address: str, **chosen: Any) -> None:
    """Say why a kernel was last rebuilt.

    \b
    Example:
      tld explain kernels/gemm.py:matmul
    """
    for selection in options.selections([address], **chosen):
        _show(_ask(Explain(selection)))


def _ask(request: object) -> Printed:
    with Spinner("Compiling"):
        return connection.ask(request, Printed, private_fallback=True)


def _show(reply: Printed) -> None:
    if reply.note:
        click.echo(f"note: {printable(reply.note)}", err=True)
    output.print_diagnostics(reply.diagnostics, err=True)
    if reply.text:
        click.echo(printable(reply.text), nl=not reply.text.endswith("\n"))
    if reply.data:
        click.echo(reply.data, nl=False)
    output.exit_on_errors(reply.diagnostics)
