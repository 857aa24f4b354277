"""The jobs that run user code: `Elaborate`, which gets each kernel's TIR, and `Rehearse`."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from tld._protocol.jobs import Elaborate, Elaborated, Imported, Inputs, Task
from tld._protocol.model import Finding, Position
from tld._protocol.rehearsal import AS_SCRIPT, Rehearse, Rehearsed
from tld._protocol.targets import TargetError
from tld_compiler.frontends.interface import (
    ArgumentFinder,
    BadRequest,
    Call,
    Frontend,
    NoKernel,
    ReturnsJit,
    Send,
    ToolchainError,
)
from tld_compiler.serving import process
from tld_compiler.serving.toolchain import LoadedToolchain
from tld_compiler.user_code import arguments, binding, failures, session
from tld_compiler.user_code.importing.module import KernelModule
from tld_compiler.user_code.reads import client, clock, randomness
from tld_compiler.user_code.reads.input_log import InputLog

_Work = Callable[[Task, dict[str, Any]], Elaborated]  # fills in the arguments as it binds them

_NO_IMPORT = "Python cannot import the file, so none of its kernels can be built"
_UNCONFINED = (
    "this machine has neither seccomp nor Landlock to keep a script from changing files; "
    "`unconfined = true` in the settings runs it anyway"
)


def rehearse(job: Rehearse, toolchain: LoadedToolchain, send: Send) -> None:
    frontend = _argument_finder(toolchain.frontend)
    kernels = {name.partition(".")[0] for name in job.program.kernel_lines}
    if any(toolchain.sandbox.guards) or job.program.unconfined:
        log = session.enter(job.program, toolchain, kernels)
        frontend.rehearse(log, job, send)
    else:
        at = Position(job.program.file, 1)
        send(Rehearsed(Inputs(), {AS_SCRIPT: Finding("elaboration", _UNCONFINED, position=at)}))


def run(job: Elaborate, toolchain: LoadedToolchain, send: Send) -> None:
    """The file is imported once. Replays, which must start afresh, come in jobs of their own."""
    wanted = {name for task in job.tasks for name in _names(task)}
    log, frontend = session.enter(job.program, toolchain, wanted), toolchain.frontend
    work: _Work
    module = None
    if job.tasks[0].specialization.marks.replay:
        work = partial(_replay, frontend, log)
    else:
        for inputs in (clock, randomness, client):
            inputs.install()
        module = KernelModule(log, wanted)
        module.load()
        work = partial(_elaborate, module, frontend, log)
    log.snapshot()  # a fork cannot tell what native code has read before it
    send(Imported())

    def answer(task: Task) -> None:
        result = _explained(task, work, frontend, log)
        log.note_unkeyed(
            log.take_unkeyed() or (module.unkeyed_behind(_names(task)) if module else "")
        )
        send(result._replace(inputs=log.snapshot()))

    # Each in a fork, so that no kernel sees what another did to the module.
    for task in job.tasks[:-1]:
        if status := process.in_fork(partial(answer, task)):
            process.die_as(status)
        log.skip_forks_entries()
    process.restart_clock()
    answer(job.tasks[-1])


def _names(task: Task) -> set[str]:
    return {task.kernel.partition(".")[0]} | arguments.names_in(task.specialization)


def _explained(task: Task, work: _Work, frontend: Frontend, log: InputLog) -> Elaborated:
    specialization = task.specialization
    bound: dict[str, Any] = {}
    try:
        return work(task, bound)
    except (BadRequest, TargetError) as error:
        log.note_error(error)
        code = error.code if isinstance(error, BadRequest) else "bad-option"
        # A kernel that only a script defines, or that is for another vendor's GPU, is not at fault.
        unstated = specialization.args_from in ("rehearsal", "defaults", "guess")
        excused = unstated and (code == "undefined-kernel" or isinstance(error, TargetError))
        finding = Finding(code, str(error), position=specialization.args_at)
        return Elaborated(findings=[finding], unfit=excused or code == "bad-argument")
    except NoKernel:
        finding = Finding("undefined-kernel", f"`{task.kernel}` is a macro, not a kernel")
        return Elaborated(findings=[finding], unfit=True, is_no_kernel=True)
    except ReturnsJit as returned:
        finding = Finding("bad-argument", f"`{task.kernel}` returns a jit function, not a kernel")
        return Elaborated(findings=[finding], unfit=True, calling=returned.calling)
    except ToolchainError:
        raise
    except BaseException as error:
        return Elaborated(
            findings=[_located(error, frontend, log)],
            args={name: binding.shown(value) for name, value in bound.items()},
        )


def _elaborate(
    module: KernelModule, frontend: Frontend, log: InputLog, task: Task, bound: dict[str, Any]
) -> Elaborated:
    specialization, names = task.specialization, _names(task)
    if failure := module.failure_behind(names):
        raise failure
    values = arguments.Evaluator(specialization, module.namespace, frontend.expression_scope())
    if expansion := values.expansion():
        return Elaborated(expansion=expansion)
    kernel = _find(task.kernel, module, bind_self=not values.args and "self" not in values.kwargs)
    call = Call(
        task.kernel,
        kernel,
        values.args,
        values.kwargs,
        values.options(),
        specialization.args_from,
        module.program,
        bound,
    )
    given = {"args": call.args, "kwargs": call.kwargs}
    as_given = binding.canonical(given)
    if (variant := specialization.marks.guess) is not None:
        result = _argument_finder(frontend).guess(call, variant)
    else:
        result = _unless_mistyped(frontend, call)
    if not result.unit:
        return result
    if binding.canonical(given) != as_given:  # the kernel has changed its own arguments
        result = result._replace(canonical=None)
    unservable = log.take_pretence() or module.pretence_behind(names)
    result = result._replace(unservable=unservable)
    if failure := module.import_failure:
        finding = _located(failure, frontend, log)
        result = result._replace(
            import_failure=finding._replace(notes=[*finding.notes, _NO_IMPORT])
        )
    if mistake := module.own_mistake():
        warning = failures.finding_for(mistake, log)._replace(
            code="module-error", severity="warning", notes=[_NO_IMPORT]
        )
        result = result._replace(findings=[*result.findings, warning])
    return result


def _unless_mistyped(frontend: Frontend, call: Call) -> Elaborated:
    """A kernel that gets no arguments at all can still be wrong."""
    try:
        return frontend.elaborate(call)
    except BadRequest as error:
        lacks_arguments = error.code == "bad-argument" and call.args_from == "defaults"
        if not (lacks_arguments and isinstance(frontend, ArgumentFinder)):
            raise
        if typos := frontend.typos(call):
            return Elaborated(findings=typos)
        finding = Finding(error.code, str(error))
        return Elaborated(findings=[finding], unfit=True, missing=frontend.needs(call))


def _located(error: BaseException, frontend: Frontend, log: InputLog) -> Finding:
    finding = frontend.explain(error, failures.finding_for(error, log))
    return failures.on_leading_import(finding, error, log)


def _replay(frontend: Frontend, log: InputLog, task: Task, bound: dict[str, Any]) -> Elaborated:
    specialization = task.specialization
    point = specialization.marks.replay
    assert point is not None
    # Its `kwargs` are only for show.
    values = arguments.Evaluator(
        specialization._replace(kwargs={}), {}, frontend.expression_scope()
    )
    call = Call(task.kernel, None, [], {}, values.options(), "rehearsal", log.program, bound)
    return _argument_finder(frontend).replay(log, call, point)


def _find(name: str, module: KernelModule, bind_self: bool) -> Any:
    first, *rest = name.split(".")
    if first not in module.namespace:
        raise BadRequest("undefined-kernel", f"importing the file does not define `{first}`")
    found = module.namespace[first]
    for part in rest:
        if bind_self and inspect.isfunction(inspect.getattr_static(found, part, None)):
            # Failing this, the method is reported as needing a value for `self`.
            with contextlib.suppress(TypeError):
                found = found()
        found = getattr(found, part)
    return found


def _argument_finder(frontend: Any) -> ArgumentFinder:
    if not isinstance(frontend, ArgumentFinder):
        raise BadRequest("bad-argument", "this kernel language needs its arguments stated")
    return frontend
