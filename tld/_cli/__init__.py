"""Runs the `tld` command. Each command's module loads only when it is used, for a quick start."""

import errno
import importlib
import io
import os
import sys
from typing import Any

import click

import tld
from tld._errors import ToolchainFault, UsageError
from tld._rendering import printable

_MODULES = {
    "serve": "daemon",
    "status": "daemon",
    "stop": "daemon",
    "logs": "daemon",
    "build": "build",
    "check": "check",
    "inspect": "inspection",
    "explain": "inspection",
    "watch": "watch",
    "run": "run",
    "bench": "measuring.bench",
    "profile": "measuring.profile",
    "diff": "diff",
    "cache": "cache",
    "lsp": "editor",
    "trust": "editor",
    "doctor": "doctor",
}


class _Commands(click.Group):
    """Loads commands on demand, and turns their errors into messages and exit statuses."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"{__name__}.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Suggests the nearest command for a typo. Click knows only those that are loaded."""
        if args[0] not in _MODULES and not ctx.resilient_parsing:
            import difflib

            for nearest in difflib.get_close_matches(args[0], _MODULES, n=1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {nearest!r}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if sys.getfilesystemencoding() != "utf-8":  # paths travel as UTF-8, whatever the locale
            os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
        _make_streams_usable()
        try:
            return super().invoke(ctx)
        except (UsageError, ToolchainFault) as error:
            click.echo(
                f"{click.style('error', fg='red', bold=True)}: {printable(str(error))}", err=True
            )
            sys.exit(2 if isinstance(error, UsageError) else 3)
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError:
            os._exit(141)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            click.echo(f"error: cannot write the output: {error.strerror}", err=True)
            os._exit(3)  # a normal exit would try to flush it again


def _make_streams_usable() -> None:
    """Replaces a closed stdout or stderr, and makes both escape what they cannot encode."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tld.__version__, prog_name="tld")
def main() -> None:
    """A build daemon for TileLang and TVMScript kernels.

    \b
    Example:
      tld watch kernels/

    Exit status: 0 fine or warnings only, 1 a kernel has errors, 2 bad usage or settings, 3 the
    toolchain or the daemon is at fault.
    """
