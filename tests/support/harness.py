"""Drives tld as its users do: real files, the real command, real processes."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from fork_server import ForkServer
from tld._cli import main
from tld._client import connection
from tld._codes import CODES

SUPPORT = Path(__file__).parent
REPOSITORY = SUPPORT.parent.parent
LIGHT_PYTHON = REPOSITORY / ".venv-tvm" / "bin" / "python"
EXAMPLES = REPOSITORY / "examples"
DATA = REPOSITORY / "tests" / "data"
TLD = [sys.executable, "-P", "-m", "tld"]
IMPORTS = "import tilelang\nimport tilelang.language as T\n"
TILELANG = tuple(map(int, importlib.metadata.version("tilelang").split(".")[:3]))
# For the CPU, 0.1.12 and 0.1.13 make vectors of a parallel loop that g++ may reject.
LOOP = "T.Parallel" if TILELANG > (0, 1, 13) else "T.serial"
EAGER = """
@tilelang.jit
def eager(x, factor: T.float32, offset=0):
    rows, cols = T.dynamic("rows"), T.const("cols")
    x: T.Tensor((rows, cols), T.float32)
    y = T.empty((rows, cols), T.float32)
    with T.Kernel(rows, threads=1) as row:
        for col in T.serial(cols):
            y[row, col] = x[row, col] * factor + offset
    return y
"""

_numbers = itertools.count(1)
_OWN_PATH = json.loads(
    subprocess.check_output(
        [sys.executable, "-Pc", "import sys, json; print(json.dumps(sys.path))"]
    )
)


def _plain_environ():
    """Returns this process's environment, less the variables that steer tld or a compiler."""
    steering = ("TLD_", "TILELANG_", "TL_", "TVM_", "NVCC_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(steering)}


_FORK_SERVERS = {name: ForkServer(name, _plain_environ()) for name in ("torch", "tilelang")}


def fresh_number():
    """Returns a constant that makes a kernel new to the shared daemon."""
    return next(_numbers) + 0.5


def scale_kernel(name="scale", factor=None, parameters="n=256", jit="out_idx=[-1]"):
    """Returns the text of a small kernel that builds for the CPU and for GPUs: y = x * factor."""
    return f"""

@tilelang.jit({jit})
def {name}({parameters}):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
            for i in {LOOP}(128):
                y[block * 128 + i] = x[block * 128 + i] * {factor or fresh_number()}

    return main
"""


def light_kernel(value=None, head=""):
    """Returns the text of a TVMScript file with one small kernel, for GPUs."""
    return f"""from tvm.script import tirx as T
{head}
@T.prim_func(s_tir=True)
def fill(A: T.Buffer((128,), "float32")):
    for tx in T.thread_binding(128, thread="threadIdx.x"):
        A[tx] = T.float32({value or fresh_number()})
"""


def wait_until(condition, what, seconds=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return value


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(workspace):
    """Commits all of a workspace's files to a git repository there."""
    identity = ("-c", "user.name=tld", "-c", "user.email=tld@localhost")
    for command in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "A state")):
        workspace.run(["git", *command])


def line_of(path, text):
    """Returns the number of the one line of a file that holds `text`."""
    lines = Path(path).read_text().split("\n")
    (number,) = (n for n, line in enumerate(lines, 1) if text in line)
    return number


@dataclass
class Workspace:
    """A user's folder, and the environment in which commands run there."""

    root: Path
    environ: dict

    @classmethod
    def at(cls, root, home):
        environ = _plain_environ()
        environ["TLD_HOME"] = str(home)
        environ["TILELANG_CACHE_DIR"] = str(Path(home).parent / "stock-cache")
        root.mkdir(parents=True, exist_ok=True)
        return cls(root.resolve(), environ)

    @property
    def home(self):
        return Path(self.environ["TLD_HOME"])

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    def edit(self, name, old, new):
        path = self.root / name
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new, 1))

    def start(self, command, env=None, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = {"cwd": self.root, "stdin": subprocess.DEVNULL} | pipes | options
        return subprocess.Popen(list(map(str, command)), env=self.environ | (env or {}), **options)

    def run(self, command, status=0, env=None, **options):
        """Runs a command to its end, and checks its exit status unless `status` is None."""
        with self.start(command, env, **options) as process:
            try:
                stdout, stderr = process.communicate()
            finally:
                process.kill()
        assert status in (None, process.returncode), f"{process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def tld(self, *arguments, **options):
        """Runs the real command in a process of its own."""
        done = self.run([*TLD, *arguments], **options)
        assert "/tld/_" not in str(done.stderr), f"tld printed a traceback:\n{done.stderr}"
        return done

    def here(self, *arguments, status=0, env=None):
        """Runs a command as `tld` does, but in this process, to save the time of its start."""
        environ = dict.fromkeys(os.environ) | self.environ | (env or {})
        extra = filter(None, (environ.get("PYTHONPATH") or "").split(":"))
        with (
            contextlib.chdir(self.root),
            mock.patch.object(sys, "path", list(dict.fromkeys([*extra, *_OWN_PATH]))),
            mock.patch.object(connection, "_shared", connection._PerThread()) as shared,
        ):
            result = CliRunner().invoke(
                main, list(map(str, arguments)), env=environ, catch_exceptions=False
            )
            if shared.connection:
                shared.connection.close()
        assert status in (None, result.exit_code), f"{result.exit_code}\n{result.output}"
        return subprocess.CompletedProcess(
            arguments, result.exit_code, result.stdout, result.stderr
        )

    def json(self, *arguments, **options):
        printed = json.loads(self.here(*arguments, "--json", **options).stdout)
        assert {found["code"] for found in printed.get("diagnostics", [])} <= CODES.keys()
        return printed

    def factor(self, file="k.py", **options):
        """Returns the factor in the TIR of a file's `scale_kernel`, without lowering it."""
        printed = self.here("inspect", file, "--stage", "tir", **options).stdout
        return float(re.search(r"\* T.float32\((.*)\)", printed)[1])

    def stop(self):
        self.here("stop")

    def python(self, code, **options):
        return self.run([sys.executable, "-c", textwrap.dedent(code)], **options)

    def python_with(self, package, code, status=0, env=None):
        """Runs code as `python` does, but seconds sooner: torch or tilelang is already imported."""
        environ = self.environ | (env or {})
        done = _FORK_SERVERS[package].run(textwrap.dedent(code), self.root, environ)
        assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def counters(self):
        """Returns the daemon's counters, once all changes on disk are built."""
        counted = self.json("status", "--wait")["counters"]
        counted.pop("verifications", None)  # it grows whenever the daemon is idle
        return counted

    def work_since(self, before):
        """Counts the lowerings and the device compiles since `before` was read."""
        now = self.counters()
        return tuple(now[name] - before.get(name, 0) for name in ("lowerings", "device_compiles"))

    def start_shared_daemon(self, without=()):
        """Starts shared_daemon.py, as on a Linux that lacks these features of restricted.py."""
        command = [sys.executable, "-X", "utf8", "-P", SUPPORT / "shared_daemon.py"]
        if without:
            command = [sys.executable, SUPPORT / "restricted.py", *without, "--", *command]
        self.run(command, start_new_session=True)

    def start_scripted_daemon(self):
        self.run([sys.executable, "-P", SUPPORT / "scripted.py"], start_new_session=True)

    def use_light_compiler(self, settings=""):
        """Selects the TVM for `light_kernel`, which has no torch and so starts sooner."""
        self.write("tld.toml", f'python.tvm = "{LIGHT_PYTHON}"\n{settings}')
