"""Implements `tld run`."""

import contextlib
import ctypes
import importlib.util
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading

import click

from tld import _dropin
from tld._client import connection
from tld._dropin import run_summary
from tld._errors import ToolchainFault, UsageError
from tld._protocol.dropin import WarmUp
from tld._protocol.requests import Done
from tld._rendering import printable

_FROM_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_FROM_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="Run a module, as `python -m` does.")
@click.argument("program", metavar="SCRIPT|MODULE", type=click.Path())
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def run(is_module: bool, program: str, arguments: tuple[str, ...]) -> None:
    """Run an unchanged TileLang program, and serve its compiles.

    Its child processes are served too. The exit status is the program's.

    \b
    Examples:
      tld run train.py --steps 10
      tld run -m pytest -n 8
      tld run -m torch.distributed.run --nproc-per-node 8 serve.py
    """
    if not is_module and program != "-" and not os.path.exists(program):
        raise UsageError(f"no such script: {program}{_hint(program)}")
    command = [sys.executable, "-m", program] if is_module else [sys.executable, program]
    results = run_summary.start()
    try:
        status = _supervise([*command, *arguments], hooked_environment(results))
        for warning in run_summary.hidden_warnings(results):
            click.echo(warning, err=True)
        click.echo(f"tld: {printable(run_summary.summary(results))}", err=True)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(results)
    _end_as(status)


def _hint(program: str) -> str:
    """Returns a suggestion to append to the message about a script that does not exist."""
    if program in ("python", "python3"):
        return f"; leave out `{program}`, as in `tld run train.py`"
    module = "torch.distributed.run" if program == "torchrun" else program
    if module != program or (module.isidentifier() and importlib.util.find_spec(module)):
        return f"; did you mean `tld run -m {module}`?"
    path = shutil.which(program)
    return f"; did you mean `tld run {path}`?" if path else ""


def hooked_environment(results: str) -> dict[str, str]:
    """Returns an environment in which every Python process installs tld as it starts."""
    path = _dropin.inherited_path(os.environ.get("PYTHONPATH"))
    return {**os.environ, "PYTHONPATH": path, run_summary.VARIABLE: results}


def _supervise(command: list[str], environ: dict[str, str]) -> int:
    """Runs a command, passes signals on to it, and returns its status."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare_child() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def wake_the_compiler() -> None:
        """Starts the compiler while the program loads. The program reports any failure."""
        with contextlib.suppress(ToolchainFault, UsageError, OSError):
            connection.ask(WarmUp(connection.current_context()), Done)

    child = subprocess.Popen(command, env=environ, preexec_fn=prepare_child, close_fds=False)
    threading.Thread(target=wake_the_compiler, daemon=True).start()
    while (status := child.poll()) is None:
        # With a limit, because the other thread may have been handed the SIGCHLD.
        received = signal.sigtimedwait(awaited, 1)
        if received and received.si_signo in _PASSED_ON:
            from_terminal = received.si_signo in _FROM_KEYS and received.si_code == _SI_KERNEL
            if not from_terminal:  # the terminal signals the program itself
                child.send_signal(received.si_signo)
    return status


def _end_as(status: int) -> None:
    """Ends this process as the program ended, by the same status or signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
