"""The jobs that run user code: `Elaborate`, which gets each kernel's TIR, and `Rehearse`."""

import ast
import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from tld._protocol import rehearsal
from tld._protocol.jobs import Elaborate, Elaborated, Imported, Task
from tld._protocol.model import Finding
from tld._protocol.rehearsal import Rehearse
from tld._protocol.targets import TargetError
from tld_compiler import binding, process
from tld_compiler.frontend import BadRequest, Call, Frontend, Resourceful, Send, ToolchainError
from tld_compiler.toolchain import Toolchain
from tld_compiler.user import arguments, failures, session
from tld_compiler.user.inputs import Ledger
from tld_compiler.user.module import KernelModule

_Work = Callable[[Task, dict[str, Any]], Elaborated]  # fills in the arguments as it binds them


def rehearse(job: Rehearse, toolchain: Toolchain, send: Send) -> None:
    _resourceful(toolchain.frontend).rehearse(
        session.enter(job.program, toolchain), job.fatal, send
    )


def run(job: Elaborate, toolchain: Toolchain, send: Send) -> None:
    """The file is imported once. Replays, which must start afresh, come in jobs of their own."""
    ledger, frontend = session.enter(job.program, toolchain), toolchain.frontend
    work: _Work
    if rehearsal.mark(job.tasks[0].specialization, rehearsal.REPLAY):
        work = partial(_replay, frontend, ledger)
    else:
        module = KernelModule(ledger, {name for task in job.tasks for name in _names(task)})
        module.load()
        work = partial(_elaborate, module, frontend, ledger)
    send(Imported(ledger.snapshot()))

    def answer(task: Task) -> None:
        result = _explained(task, work, frontend, ledger)
        send(result._replace(inputs=ledger.snapshot()))

    # Each in a fork, so that no kernel sees what another did to the module.
    for task in job.tasks[:-1]:
        if status := process.in_fork(partial(answer, task)):
            process.die_as(status)
    process.restart_clock()
    answer(job.tasks[-1])


def _names(task: Task) -> set[str]:
    return {task.kernel.partition(".")[0]} | arguments.names_in(task.specialization)


def _explained(task: Task, work: _Work, frontend: Frontend, ledger: Ledger) -> Elaborated:
    specialization = task.specialization
    bound: dict[str, Any] = {}
    try:
        return work(task, bound)
    except (BadRequest, TargetError) as error:
        code = error.code if isinstance(error, BadRequest) else "bad-option"
        # A kernel that only a script defines, or that is for another vendor's GPU, is not at fault.
        unstated = specialization.args_from in ("rehearsal", "defaults", "guess")
        excused = unstated and (code == "undefined-kernel" or isinstance(error, TargetError))
        finding = Finding(code, str(error), position=specialization.origin)
        return Elaborated(findings=[finding], unfit=excused or code == "bad-argument")
    except ToolchainError:
        raise
    except BaseException as error:
        finding = frontend.explain(error, failures.finding_for(error, ledger))
        return Elaborated(
            findings=[failures.on_leading_import(finding, error, ledger)],
            args={name: binding.shown(value) for name, value in bound.items()},
        )


def _elaborate(
    module: KernelModule, frontend: Frontend, ledger: Ledger, task: Task, bound: dict[str, Any]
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
    if variant := rehearsal.mark(specialization, rehearsal.GUESS):
        result = _resourceful(frontend).guess(call, int(variant))
    else:
        result = frontend.elaborate(call)
    return result._replace(
        findings=result.findings + _module_errors(module, ledger),
        unservable=ledger.take_pretence() or module.pretence_behind(names),
    )


def _module_errors(module: KernelModule, ledger: Ledger) -> list[Finding]:
    note = "the kernel does not depend on this, but Python could not import the file"
    return [
        failures.finding_for(error, ledger)._replace(
            code="module-error", severity="warning", notes=[note]
        )
        for error in module.own_mistakes()
    ]


def _replay(frontend: Frontend, ledger: Ledger, task: Task, bound: dict[str, Any]) -> Elaborated:
    specialization = task.specialization
    which = ast.literal_eval(str(rehearsal.mark(specialization, rehearsal.REPLAY)))
    # Its `kwargs` are only for show.
    values = arguments.Evaluator(
        specialization._replace(kwargs={}), {}, frontend.expression_scope()
    )
    call = Call(task.kernel, None, [], {}, values.options(), "rehearsal", ledger.program, bound)
    return _resourceful(frontend).replay(ledger, call, which)


def _find(name: str, module: KernelModule, bind_self: bool) -> Any:
    first, *rest = name.split(".")
    if first not in module.namespace:
        raise BadRequest("undefined-kernel", f"importing the file does not define `{first}`")
    found = module.namespace[first]
    for part in rest:
        if bind_self and inspect.isfunction(inspect.getattr_static(found, part, None)):
            # Failing this, the method is reported as needing a value for `self`.
            with contextlib.suppress(TypeError):
                found = found()  # type: ignore[operator]
        found = getattr(found, part)
    return found


def _resourceful(frontend: Any) -> Resourceful:
    if not isinstance(frontend, Resourceful):
        raise BadRequest("bad-argument", "this kernel language needs its arguments stated")
    return frontend
