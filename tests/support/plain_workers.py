"""Runs user code in real workers, with no daemon and no compiler. A job takes milliseconds.

The kernel language is that of `plain_language.py`.
"""

import ast
import contextlib
import os
import socket
import subprocess
import sys
import textwrap

from harness import SUPPORT
from tld._daemon.base.files import Files
from tld._daemon.stages.freshness import is_fresh
from tld._protocol import targets, wire
from tld._protocol.jobs import Elaborate, Elaborated, Program, Task
from tld._protocol.model import Specialization
from tld._protocol.rehearsal import ObservedCall, Rehearse, Rehearsed, ScriptRun
from tld._source import recognition

# As in a real server, the sandbox is made before anything large is imported.
_SERVER = """
import os, socket, sys
from tld_compiler.user_code.sandbox.guards import Sandbox
descriptor, scratch, support = sys.argv[1:]
sandbox = Sandbox(scratch)
sys.path.append(support)
import plain_language
sys.path.remove(support)
plain_language.serve(socket.socket(fileno=int(descriptor)), scratch, sandbox)
os._exit(0)
"""


def kernel(value, parameters="", inside="", name="scale"):
    """Returns the text of a kernel whose TIR is the repr of the expression `value`."""
    return f"""
import plain_language as T
def {name}({parameters}):
{textwrap.indent(inside, "    ")}
    @T.prim_func
    def main():
        return {value}
    return main
"""


@contextlib.contextmanager
def server(scratch):
    """Starts the fork server, and gives the socket on which it takes requests."""
    scratch.mkdir()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-Pc", _SERVER, str(theirs.fileno()), scratch, SUPPORT]
    environ = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=scratch, env=environ, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        yield ours


class PlainWorkers:
    """A folder of user code, with the client that runs it."""

    def __init__(self, root, control):
        self.root = root
        self.without = []  # the sandbox's layers that workers lack
        self.client = {}  # fields of the `Program` that differ from the usual
        self._control = control

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def elaborate(self, text=None, name="scale", specialization=None):
        """Elaborates a kernel of `k.py`, after giving the file this text if there is any."""
        task = Task(name, specialization or Specialization("cli"))
        answers = self._run(Elaborate(self._program(text), [task]))
        (result,) = (answer for answer in answers if isinstance(answer, Elaborated))
        return result

    def value(self, text=None, **options):
        return value_of(self.elaborate(text, **options))

    def is_reusable(self, result):
        """Returns whether the daemon would take the result for the client as it is now."""
        return is_fresh(result.inputs, self._program(), Files(), None)

    def rehearse(self, text=None, most_calls=0):
        """Returns the specializations that rehearsing `k.py` finds, and its failures by test."""
        program = self._program(text)
        answers = self._run(Rehearse(program, [ScriptRun(program.file, most_calls=most_calls)]))
        calls = {call.number: call for call in answers if isinstance(call, ObservedCall)}
        *_, last = (answer for answer in answers if isinstance(answer, Rehearsed))
        found = [call.specialization for call in calls.values() if call.specialization]
        return found, last.failures

    def rehearsed_values(self, text=None):
        """Returns the kernel's value for each call that a rehearsal finds."""
        found, _ = self.rehearse(text)
        return [self.value(specialization=specialization) for specialization in found]

    def _program(self, text=None):
        path = self.root / "k.py" if text is None else self.write("k.py", text)
        tree = ast.parse(path.read_bytes())
        kernels = recognition.kernels_in(tree, recognition.imported_names(tree))
        program = Program(
            file=str(path),
            module="k",
            source=path.read_bytes(),
            kernel_lines={found.name: found.node.lineno for found in kernels},
            search_path=[str(self.root)],
            leading_path=[],
            trailing_path=[],
            overlays={},
            cwd=str(self.root),
            environ={"PATH": os.environ["PATH"]},
            default_target="sm_90a",
            device=targets.usual_card("sm_90a"),
        )
        return program._replace(**self.client)

    def _run(self, job):
        ours, theirs = socket.socketpair()
        with theirs:
            request = " ".join(["without", *self.without]).encode()
            socket.send_fds(self._control, [request], [theirs.fileno()])
        answers = []
        with ours, contextlib.suppress(EOFError):
            wire.send(ours, job)
            while True:
                answers.append(wire.receive(ours))
        return answers


def value_of(result):
    assert result.unit, result.findings
    return ast.literal_eval(result.unit.script)
