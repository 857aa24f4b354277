"""Does the jobs that run user code: `Elaborate`, which gets kernels' TIR, and `Rehearse`."""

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

_Work = Callable[[Task, dict[str, Any]], Elaborated]  # adds arguments to the dict as it binds them

_NO_IMPORT = "Python cannot import the file, so none of its kernels can be built"
_UNCONFINED = (
    "this machine has neither seccomp nor Landlock to keep a script from changing files; "
    "`unconfined = true` in the settings runs it anyway"
)


def rehearse(job: Rehearse, toolchain: LoadedToolchain, send: Send) -> None:
    """Does a `Rehearse` job, unless this machine cannot confine a script."""
    frontend = _argument_finder(toolchain.frontend)
    kernels = {name.partition(".")[0] for name in job.program.kernel_lines}
    if any(toolchain.sandbox.guards) or job.program.unconfined:
        log = session.enter(job.program, toolchain, kernels)
        frontend.rehearse(log, job, send)
    else:
        at = Position(job.program.file, 1)
        send(Rehearsed(Inputs(), {AS_SCRIPT: Finding("elaboration", _UNCONFINED, position=at)}))


def run(job: Elaborate, toolchain: LoadedToolchain, send: Send) -> None:
    """Does an `Elaborate` job: imports the file once, and then answers each task.

    A replay runs the file itself and needs a fresh process, so the daemon sends each one in a job
    of its own.
    """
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
        result = _run_task(task, work, frontend, log)
        log.note_volatile_read(
            log.take_volatile_read()
            or (module.volatile_read_reaching(_names(task)) if module else "")
        )
        send(result._replace(inputs=log.snapshot()))

    # Every task but the last gets a fork, so that no kernel sees what another did to the module.
    for task in job.tasks[:-1]:
        if status := process.in_fork(partial(answer, task)):
            process.die_as(status)
        log.skip_forks_entries()
    process.restart_clock()
    answer(job.tasks[-1])


def _names(task: Task) -> set[str]:
    """Returns the module's top-level names from which a task starts."""
    return {task.kernel.partition(".")[0]} | arguments.names_in(task.specialization)


def _run_task(task: Task, work: _Work, frontend: Frontend, log: InputLog) -> Elaborated:
    """Does `work` for a task, and turns any failure that is not the toolchain's into findings."""
    specialization = task.specialization
    bound: dict[str, Any] = {}
    try:
        return work(task, bound)
    except (BadRequest, TargetError) as error:
        log.note_error(error)
        code = error.code if isinstance(error, BadRequest) else "bad-option"
        # A kernel that only a script defines, or that is for another vendor's GPU, is not at fault.
        is_unstated = specialization.args_from in ("rehearsal", "defaults", "guess")
        is_excused = is_unstated and (code == "undefined-kernel" or isinstance(error, TargetError))
        finding = Finding(code, str(error), position=specialization.args_at)
        return Elaborated(findings=[finding], unfit=is_excused or code == "bad-argument")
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
            findings=[_finding_for(error, frontend, log)],
            args={name: binding.shown(value) for name, value in bound.items()},
        )


def _elaborate(
    module: KernelModule, frontend: Frontend, log: InputLog, task: Task, bound: dict[str, Any]
) -> Elaborated:
    """Elaborates a task from the imported module, and notes whether the result may be served."""
    specialization, names = task.specialization, _names(task)
    if failure := module.failure_reaching(names):
        raise failure
    values = arguments.Evaluator(specialization, module.namespace, frontend.expression_scope())
    if expansion := values.expansion():
        return Elaborated(expansion=expansion)
    kernel = _find_kernel(
        task.kernel, module, bind_self=not values.args and "self" not in values.kwargs
    )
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
        result = _elaborate_or_find_typos(frontend, call)
    if not result.unit:
        return result
    if binding.canonical(given) != as_given:  # the kernel has changed its own arguments
        result = result._replace(canonical=None)
    unservable = log.take_pretence() or module.pretence_reaching(names)
    result = result._replace(unservable=unservable)
    if failure := module.import_failure:
        finding = _finding_for(failure, frontend, log)
        result = result._replace(
            import_failure=finding._replace(notes=[*finding.notes, _NO_IMPORT])
        )
    if reportable := module.reportable_failure():
        warning = failures.finding_for(reportable, log)._replace(
            code="module-error", severity="warning", notes=[_NO_IMPORT]
        )
        result = result._replace(findings=[*result.findings, warning])
    return result


def _elaborate_or_find_typos(frontend: Frontend, call: Call) -> Elaborated:
    """Elaborates a call. If it lacks arguments, reports the errors that need none to show."""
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


def _finding_for(error: BaseException, frontend: Frontend, log: InputLog) -> Finding:
    finding = frontend.explain(error, failures.finding_for(error, log))
    return failures.on_leading_import(finding, error, log)


def _replay(frontend: Frontend, log: InputLog, task: Task, bound: dict[str, Any]) -> Elaborated:
    specialization = task.specialization
    point = specialization.marks.replay
    assert point is not None
    # The `kwargs` of a replay are only text for reports, and may not be expressions.
    values = arguments.Evaluator(
        specialization._replace(kwargs={}), {}, frontend.expression_scope()
    )
    call = Call(task.kernel, None, [], {}, values.options(), "rehearsal", log.program, bound)
    return _argument_finder(frontend).replay(log, call, point)


def _find_kernel(name: str, module: KernelModule, bind_self: bool) -> Any:
    """Returns the kernel with this dotted name. With `bind_self`, a method gets a new instance."""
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
