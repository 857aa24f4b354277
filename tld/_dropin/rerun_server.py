"""Reruns a script for `tld watch --run`, each time in a fork of this process.

The process imports torch and TileLang once, but no user code, and never touches the GPU. For each
byte on its control pipe it stops the last run and forks a new one. It exits when the pipe closes.
"""

import builtins
import contextlib
import gc
import importlib
import os
import select
import signal
import sys
import termios
import time
import types
from typing import Any, NoReturn

import psutil

from tld import _dropin
from tld._dropin import run_summary
from tld._rendering import printable

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 1.0
_NO_DRIVER = "PYTORCH_NVML_BASED_CUDA_CHECK"  # a fork cannot use a driver that has been started


class _Run:
    """Tracks one run of the script. Creating it forks, and `pid` is 0 in the child."""

    def __init__(self, script: str) -> None:
        self._script = printable(script)
        self._started = time.monotonic()
        self._terminal = termios.tcgetattr(0) if os.isatty(0) else None
        self.results = run_summary.start()
        _say(f"running {self._script}")
        self.pid = os.fork()

    def has_ended(self) -> bool:
        """Says whether the run has ended, and reports how if it has."""
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid:
            code = os.waitstatus_to_exitcode(status)
            how = f"exited with status {code}" if code > 0 else "finished"
            self._report(f"died ({signal.strsignal(-code)})" if code < 0 else how)
        return bool(pid)

    def stop(self) -> None:
        """Stops the run and all processes that it has started, which may hold the GPU or a port."""
        root = psutil.Process(self.pid)
        processes = [root, *root.children(recursive=True)]
        for send in (psutil.Process.terminate, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    send(process)
            deadline = time.monotonic() + _GRACE_SECONDS
            while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 4)
        os.waitpid(self.pid, 0)
        self._report("was stopped")

    def _report(self, how: str) -> None:
        if self._terminal:  # a debugger may have been stopped in raw mode
            with contextlib.suppress(termios.error):
                if termios.tcgetattr(0) != self._terminal:
                    termios.tcsetattr(0, termios.TCSADRAIN, self._terminal)
        seconds = time.monotonic() - self._started
        compiles = printable(run_summary.summary(self.results))
        _say(f"{self._script} {how} after {seconds:.2f} s; {compiles}")
        with contextlib.suppress(OSError):
            os.unlink(self.results)


def main(control: int, argv: list[str]) -> NoReturn:
    """Serves the control pipe, and runs the script in each fork."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the run and `tld watch` too
    os.set_inheritable(control, False)
    _preload()
    run = _fork_on_request(control, argv[0])
    os.close(control)
    os.environ[run_summary.VARIABLE] = run.results
    _run_as_main(argv)


def _preload() -> None:
    given = os.environ.get(_NO_DRIVER)
    os.environ[_NO_DRIVER] = "1"
    _dropin.install()
    importlib.import_module("tilelang")
    del os.environ[_NO_DRIVER]
    os.environ.update({} if given is None else {_NO_DRIVER: given})
    gc.freeze()


def _fork_on_request(control: int, script: str) -> _Run:
    """Forks a run for each request, and returns only in the fork."""
    run = None
    while True:
        if select.select([control], [], [], _POLL_SECONDS if run else None)[0]:
            wanted = os.read(control, 4096)
            if run and not run.has_ended():
                run.stop()
            if not wanted:
                os._exit(0)
            run = _Run(script)
            if run.pid == 0:
                return run
        elif run and run.has_ended():
            run = None


def _run_as_main(argv: list[str]) -> NoReturn:
    """Runs the script as `python SCRIPT` does."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["numpy"].random.seed()
    # A .pyc file hides an edit of the same size within the same second.
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    path = os.path.abspath(argv[0])
    module: Any = types.ModuleType("__main__")
    module.__file__ = path
    sys.modules["__main__"], sys.argv = module, argv
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    _restart_if_variables_change(list(argv))
    try:
        with open(path, "rb") as file:
            exec(compile(file.read(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
    sys.exit(0)


def _restart_if_variables_change(argv: list[str]) -> None:
    """Starts the script in a new interpreter if it sets a variable and then imports a package.

    The package would have read the variable as it loaded, and here it is loaded already.
    """
    environ, cwd, stock_import = dict(os.environ), os.getcwd(), builtins.__import__
    waiting = {"tilelang", "torch"}

    def checked_import(name: str, *args: Any, **kwargs: Any) -> Any:
        package = name.partition(".")[0]
        if package in waiting:
            if os.environ != environ:
                _say(f"{printable(argv[0])} sets variables before it imports {package}: restarting")
                os.chdir(cwd)
                os.execve(sys.executable, [sys.executable, "-B", *argv], environ)
            waiting.difference_update({package, "torch"})  # TileLang imports torch
            if not waiting and builtins.__import__ is checked_import:
                builtins.__import__ = stock_import
        return stock_import(name, *args, **kwargs)

    builtins.__import__ = checked_import


def _is_alive(process: Any) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _say(text: str) -> None:
    sys.stdout.flush()
    # In one write, because the watcher prints too.
    print(f"tld: {text}\n", end="", file=sys.stderr, flush=True)
