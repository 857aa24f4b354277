"""Runs Python programs in forks of a process that has already imported torch or TileLang.

Run as a script, it is that process. It reads a program from each line of its input, and answers
with the exit status. No part of tld is imported before a fork.
"""

import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from subprocess import PIPE


class ForkServer:
    """Starts the process when it is first needed. It ends with this one, as its input closes."""

    def __init__(self, package, environ):
        self._command = [sys.executable, "-P", __file__, package]
        # A fork cannot use a CUDA driver that has been started.
        self._environ = environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        self._process = None

    def run(self, code, cwd, environ):
        """Runs code as `python -c` does."""
        server = self._process = self._process or subprocess.Popen(
            self._command, stdin=PIPE, stdout=PIPE, text=True, env=self._environ
        )
        with tempfile.TemporaryDirectory() as folder:
            outputs = [f"{folder}/stdout", f"{folder}/stderr"]
            try:
                print(json.dumps([code, str(cwd), environ, outputs]), file=server.stdin, flush=True)
                status = int(server.stdout.readline())
            except BaseException:  # or the next program would get this one's status
                server.kill()
                self._process = None
                raise
            stdout, stderr = (Path(path).read_text() for path in outputs)
        return subprocess.CompletedProcess(code, status, stdout, stderr)


def _fork_for_each_request(replies):
    """Returns a request, and only in the fork that is to run it."""
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            replies.close()
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=replies, flush=True)
    os._exit(0)


def _serve(package):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    before = dict(os.environ)
    gc.disable()
    importlib.import_module(package)
    gc.freeze()  # as a serving stack does, so `tld.install` has to cope with it
    gc.enable()
    set_by_import = dict(os.environ.items() - before.items())

    code, cwd, environ, outputs = _fork_for_each_request(replies)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environ | set_by_import)
    sys.path.insert(0, "")
    sys.argv = ["-c"]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    exec(compile(code, "<string>", "exec"), vars(main))


if __name__ == "__main__":
    _serve(sys.argv[1])
