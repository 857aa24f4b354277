"""An executor that needs no compiler, under the real daemon. Run as a script, it is that daemon.

It runs a kernel file against a `tilelang` that only writes down what is stored. The text of that
is the TIR, the device code and the library alike. In a file, `crash()` and `hang()` end the job as
a segfault and a time-out do, and `T.lowering_error()`, `T.race()`, `T.device_error()` and
`T.hang()` give findings of their stage.
"""

import asyncio
import builtins
import inspect
import os
import signal
import sys
import traceback
import types

from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied, ServerSpec
from tld._protocol import fingerprints, jobs, targets
from tld._protocol.dry_runs import DryRun, DryRunReport, Gap, Listing
from tld._protocol.model import Finding, Launch, Position, Signature, Site
from tld._protocol.rehearsal import Rehearse, Rehearsed
from tld_compiler.user_code.arguments import Evaluator

INFO = jobs.ToolchainInfo("tilelang", "scripted", "", "", "", "", {}, [], [], {}, {}, {})
FINDINGS = {
    "lowering_error": ("lowering", "error"),
    "fails_with_plain_z3": ("lowering", "error"),
    "race": ("data-race", "warning"),
}
GAPS = ("gather", "foreign")  # statements that a dry run cannot follow. It gives up at the second.


class ScriptedExecutor(Executor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.jobs = []  # all that have started
        self.anticipated = []
        self.gate = asyncio.Event()  # while it is clear, jobs wait after reading their inputs
        self.gate.set()

    async def toolchain(self, scope, frontend):
        return Toolchain(ServerSpec(frontend, scope.context.python, ()), INFO)

    def warm(self, scope, frontend):
        pass

    async def toolchain_of(self, spec):
        return Toolchain(spec, INFO)

    def anticipate(self, scope, toolchain, earlier):
        self.anticipated.append(earlier.source)

    async def _run_here(self, toolchain, job, assignment, deliver, watch):
        self.jobs.append(job)
        results = list(SCRIPTS[type(job)](job))
        if isinstance(job, jobs.Lower) and assignment.z3_memo:
            results[0] = with_the_prover(results[0])
        await asyncio.sleep(0)
        await self.gate.wait()
        for result in results:
            if isinstance(result, JobDied):
                raise result
            deliver(result)


class Term(str):
    """Whatever is done with one gives another, which says what was done."""

    stores = []

    def __getattr__(self, name):
        if name.startswith("_") or name.endswith("_misspelt"):
            raise AttributeError(name)
        return Term(name)

    def __call__(self, *args, **kwargs):
        if self in (
            *FINDINGS,
            *GAPS,
            "device_error",
            "hang",
            "needs_proof",
            "differs_with_plain_z3",
        ):
            Term._note(self)
        return Term(f"{self}{args}")

    def __getitem__(self, index):
        return Term(f"{self}[{index}]")

    def __setitem__(self, index, value):
        Term._note(f"{self}[{index}] = {value}")

    def __add__(self, other):
        return Term(f"({self} + {other})")

    def __mul__(self, other):
        return Term(f"({self} * {other})")

    def __iter__(self):
        yield Term("i")

    def __enter__(self):
        return Term("block")

    def __exit__(self, *_):
        pass

    @staticmethod
    def _note(text):
        caller = sys._getframe(2)
        Term.stores.append((str(text), Site(caller.f_code.co_filename, caller.f_lineno)))


class Language:
    def __getattr__(self, name):
        return getattr(Term("T"), name)

    def macro(self, function):
        return function

    def prim_func(self, function):
        Term.stores = []
        function(*map(Term, inspect.signature(function).parameters))
        return Term.stores, str(function.__annotations__)


def jit(function=None, target=None, **_):
    if function is None:
        return lambda decorated: jit(decorated, target)
    function.target = target
    return function


class Died(BaseException):
    pass


class Import:
    def __init__(self, program):
        self.program, self.files = program, {}

    def run(self, path, source):
        def die(number):
            raise Died(-number)

        provided = {
            "__import__": self._import,
            "crash": lambda: die(signal.SIGSEGV),
            "hang": lambda: die(signal.SIGALRM),
        }
        module = types.ModuleType("module")
        module.__builtins__ = vars(builtins) | provided
        exec(compile(source, path, "exec"), vars(module))
        return module

    def _import(self, name, *arguments):
        if name.startswith("tilelang"):
            return types.SimpleNamespace(jit=jit, language=Language())
        if name in sys.stdlib_module_names:
            return __import__(name, *arguments)
        for folder in [*self.program.search_path, *self.program.leading_path]:
            path = f"{folder}/{name.replace('.', '/')}.py"
            source = self.program.overlays.get(path)
            if source is None and os.path.exists(path):
                with open(path, "rb") as file:
                    source = file.read()
            self.files[path] = "absent" if source is None else fingerprints.of_bytes(source)
            if source is not None:
                return self.run(path, source)
        raise ImportError(name)


def elaborate(job):
    for task in job.tasks:
        run, module, death = Import(job.program), None, None
        try:
            module = run.run(job.program.file, job.program.source)
            result = _call(vars(module), task, job.program)
        except Died as died:
            death = JobDied(died.args[0], "", "", jobs.Inputs(run.files, unkeyed="it died"))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = [frame for frame in frames if frame.filename != __file__][-1]
            at = Position(frame.filename, frame.lineno)
            result = jobs.Elaborated(findings=[Finding("elaboration", repr(error), position=at)])
        if task is job.tasks[0] and (module or not death):
            yield jobs.Imported()
        yield death or result._replace(inputs=jobs.Inputs(run.files))


def _call(namespace, task, program):
    values, kernel = Evaluator(task.specialization, namespace, {}), namespace[task.kernel]
    if expansion := values.expansion():
        return jobs.Elaborated(expansion=expansion)
    try:
        bound = inspect.signature(kernel).bind(*values.args, **values.kwargs)
    except TypeError as error:
        return jobs.Elaborated(findings=[Finding("bad-argument", str(error))], unfit=True)
    bound.apply_defaults()
    stores, shapes = kernel(*bound.args)
    script = "\n".join([*(text for text, _ in stores), shapes])
    target = targets.canonical(values.options().target or kernel.target) or program.default_target
    unit = jobs.Unit("main", b"", fingerprints.key_of(script), script, target)
    args = {name: repr(value) for name, value in bound.arguments.items()}
    return jobs.Elaborated(args=args, canonical=args, unit=unit, sites=[s for _, s in stores])


def lower(job):
    lines = job.unit.script.split("\n")
    findings = [
        Finding(FINDINGS[line][0], line, FINDINGS[line][1], site)
        for site, line in enumerate(lines, 1)
        if line in FINDINGS
    ]
    yield jobs.Lowered(
        findings=findings,
        signature=None
        if {"lowering_error", "fails_with_plain_z3"} & {*lines}
        else Signature("main", "main", "cpu", []),
        device_source=job.unit.script,
        device_sites=list(range(1, len(lines))),
        launches=[Launch("main_kernel", ["1"], ["128"], 0)],
        script=job.unit.script,
    )
    yield jobs.Facts()
    yield Listing(job.unit.script.encode())


def with_the_prover(lowered):
    """A kernel's statements say whether it needs a proof, and what comes of that."""
    lines = set(lowered.script.split("\n"))
    if "differs_with_plain_z3" in lines:
        lowered = lowered._replace(device_source=lowered.device_source + "// fast")
    if "fails_with_plain_z3" in lines:
        lowered = lowered._replace(findings=[], signature=Signature("main", "main", "cpu", []))
    needs_proof = bool(lines & {"needs_proof", "differs_with_plain_z3", "fails_with_plain_z3"})
    return lowered._replace(is_unverified=needs_proof)


def dry_run(job):
    lines = list(enumerate(job.listing.graph.decode().split("\n"), 1))
    hangs = [Finding("deadlock", line, "warning", site) for site, line in lines if line == "hang"]
    gaps = [
        Gap(f"what follows {line}", site, line == "foreign") for site, line in lines if line in GAPS
    ]
    yield DryRunReport(hangs, covered="every trip", gaps=gaps)


def compile_device(job):
    lines = job.device.source.split("\n")
    if "device_error" in lines:
        error = jobs.CompilerMessage("error", "device_error", lines.index("device_error") + 1)
        yield jobs.DeviceBinary("scripted", b"", [error])
        return
    if job.binary is None:
        yield jobs.DeviceBinary("scripted", b"code", [], {"main_kernel": jobs.RegisterUsage(32, 0)})
    if job.host_object is None:
        yield jobs.HostObject(b"host")
    yield jobs.Linked(job.device.source.encode())


SCRIPTS = {
    jobs.Elaborate: elaborate,
    Rehearse: lambda job: [Rehearsed(jobs.Inputs())],
    jobs.Lower: lower,
    DryRun: dry_run,
    jobs.Compile: compile_device,
    jobs.CompileDevice: lambda job: [jobs.DeviceBinary("scripted", b"code", cut="all")],
}

if __name__ == "__main__":
    from tld._daemon import lifecycle

    if os.fork() == 0:
        ready = os.dup(1)  # whoever started it reads until it listens
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        lifecycle.serve_all(ready, make_executor=ScriptedExecutor)
