"""The `Elaborate` job: import a file once, then run each kernel's Python to get its TIR."""

from functools import partial, reduce
from typing import Any

from tld._protocol.jobs import Elaborate, Elaborated, Imported, Task
from tld._protocol.model import Finding
from tld._protocol.targets import TargetError
from tld_compiler import process
from tld_compiler.frontend import BadRequest, Call, Frontend, Send, ToolchainError
from tld_compiler.toolchain import Toolchain
from tld_compiler.user import arguments, failures, session
from tld_compiler.user.inputs import Ledger
from tld_compiler.user.module import KernelModule


def run(job: Elaborate, toolchain: Toolchain, send: Send) -> None:
    ledger = session.enter(job.program, toolchain)
    module = KernelModule(ledger, {name for task in job.tasks for name in _names(task)})
    module.load()
    send(Imported(ledger.snapshot()))

    def answer(task: Task) -> None:
        result = _elaborate(task, module, toolchain.frontend, ledger)
        send(result._replace(inputs=ledger.snapshot()))

    # Each in a fork, so that no kernel sees what another did to the module.
    for task in job.tasks[:-1]:
        if status := process.in_fork(partial(answer, task)):
            process.die_as(status)
    process.restart_clock()
    answer(job.tasks[-1])


def _names(task: Task) -> set[str]:
    return {task.kernel.partition(".")[0]} | arguments.names_in(task.specialization)


def _elaborate(task: Task, module: KernelModule, frontend: Frontend, ledger: Ledger) -> Elaborated:
    specialization = task.specialization
    try:
        if failure := module.failure_behind(_names(task)):
            raise failure
        values = arguments.Evaluator(specialization, module.namespace, frontend.expression_scope())
        if expansion := values.expansion():
            return Elaborated(expansion=expansion)
        return frontend.elaborate(
            Call(
                task.kernel,
                _find(task.kernel, module),
                values.args,
                values.kwargs,
                values.options(),
                specialization.args_from,
                module.program,
            )
        )
    except (BadRequest, TargetError) as error:
        code = error.code if isinstance(error, BadRequest) else "bad-option"
        finding = Finding(code, str(error), position=specialization.origin)
        return Elaborated(findings=[finding], unfit=code == "bad-argument")
    except ToolchainError:
        raise
    except BaseException as error:
        return Elaborated(findings=[frontend.explain(error, failures.finding_for(error, ledger))])


def _find(name: str, module: KernelModule) -> Any:
    first, *rest = name.split(".")
    if first not in module.namespace:
        raise BadRequest("undefined-kernel", f"importing the file does not define `{first}`")
    return reduce(getattr, rest, module.namespace[first])
