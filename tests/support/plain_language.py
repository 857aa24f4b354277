"""A kernel language with no compiler, for testing how tld runs user code.

A kernel is any function, and its "TIR" is the repr of what it returns. Everything else is real: the
import, the input log, the sandbox, the pretend GPU and the rehearsal. `plain_workers.py` starts and
drives the fork server here.
"""

import builtins
import gc
import inspect
import os
import signal
import socket
import sys
import traceback
from functools import partial
from types import SimpleNamespace

import torch

from tld._protocol import wire
from tld._protocol.jobs import Elaborate, Elaborated, Unit
from tld._protocol.model import Parameter, Signature
from tld_compiler import pretend_gpu
from tld_compiler.pretend_gpu import cuda
from tld_compiler.serving import process
from tld_compiler.user_code import binding, elaboration, session
from tld_compiler.user_code.importing import reach
from tld_compiler.user_code.rehearsal import calls, replay, reporter, rewriting

_VECTORS = [Parameter(name, "float32", ["n"], "torch.float32") for name in "xy"]


def prim_func(body):
    """Marks the function around it as a kernel, and gives the value of `body`."""
    return Tir(body())


class Tir:
    def __init__(self, value):
        self.text = repr(value)

    def __repr__(self):
        return self.text


def launch(x):
    """Launches a kernel that returns a vector as long as `x`."""
    cuda.replace_dynamo()  # which arithmetic on the result would spend a second importing
    (y,) = pretend_gpu.launch(Signature("copy", "", "cuda", _VECTORS, outputs=[1]), (x,))
    return y


def checked_launch(*inputs, accumulated=()):
    """Launches a kernel on two vectors as a rehearsal does, which reports their faults."""
    signature = Signature("copy", "", "cuda", _VECTORS)
    for fault in pretend_gpu.faults_of_launch(signature, inputs, accumulated):
        getattr(builtins, rewriting.SUPERVISOR).note_fault(fault)
    pretend_gpu.launch(signature, inputs)


def launch_in_place(x, y):
    pretend_gpu.launch(Signature("copy", "", "cuda", _VECTORS), (x, y))


class _Tracker(calls.CallTracker):
    def is_tir(self, value):
        return isinstance(value, Tir)

    def describe_options(self, call, options):
        return {}


class _Frontend:
    def enter_program(self, program, wanted):
        pretend_gpu.switch_on()

    def expression_scope(self):
        return {"torch": torch, "tensor": pretend_gpu.tensor}

    def elaborate(self, call):
        binding.bind(call, inspect.signature(call.kernel), set(), extras_allowed=False)
        return _elaborated(call, call.kernel(*call.args, **call.kwargs))

    def explain(self, error, finding):
        return finding

    def rehearse(self, log, job, send):
        reporter.rehearse(log, job, send, _Tracker)

    def replay(self, log, call, point):
        replayed = replay.replay(log, call.name, point, _Tracker, lambda: None)
        return _elaborated(call, replayed.func)._replace(unservable=replay.UNSERVABLE)

    # The rest of `ArgumentFinder`, which no test of this language reaches
    guess = needs = typos = NotImplemented


def _elaborated(call, value):
    return Elaborated(unit=Unit(call.name, b"", "", repr(value), call.program.default_target))


def serve(control, scratch, sandbox):
    """Forks a worker for each socket that arrives, along with the layers that it must lack."""
    preloaded = dict.fromkeys(["torch", "numpy", __name__], "")
    native = SimpleNamespace(installed=SimpleNamespace(preloaded=preloaded))
    toolchain = SimpleNamespace(
        frontend=_Frontend(), native=native, scratch=scratch, sandbox=sandbox
    )
    reach._STATELESS |= {__name__}  # as the real compilers are
    pretend_gpu.prepare()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        without, descriptors, _, _ = socket.recv_fds(control, 100, 1)
        if not descriptors:
            return
        server = os.getpid()
        with socket.socket(fileno=descriptors[0]) as channel:
            if os.fork() == 0:
                try:
                    _work(channel, toolchain, server, without.decode().split())
                except BaseException:
                    traceback.print_exc(file=sys.__stderr__)
                os._exit(0)


def _work(channel, toolchain, server, without):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel.set_inheritable(False)
    process.isolate(toolchain.scratch, server)
    process.limit(timeout=60, memory_bytes=2 << 30)
    guards = toolchain.sandbox.guards
    toolchain.sandbox.guards = guards._replace(**{n: False for n in guards._fields if n in without})
    if "audit" in without:
        session.audit.install = lambda *_: None
    if "mirror" in without:
        session.Mirror.install = lambda _: None
    job = wire.receive(channel)
    handle = elaboration.run if isinstance(job, Elaborate) else elaboration.rehearse
    handle(job, toolchain, partial(wire.send, channel))
