"""This module runs the jobs whose results are needed only once the job has ended."""

from typing import Any

from tld._daemon.base.scheduler import Ticket
from tld._daemon.base.scope import Scope
from tld._daemon.diagnostics import crashes
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied
from tld._errors import ToolchainFault


async def results_of(
    executor: Executor,
    scope: Scope,
    toolchain: Toolchain,
    job: object,
    ticket: Ticket,
    doing: str,
    may_be_partial: bool = False,
) -> list[Any]:
    """Runs a job and returns its results, in order.

    If the worker dies, this raises a ToolchainFault that says what it was `doing`. With
    `may_be_partial`, it does so only if there are no results at all.
    """
    results: list[Any] = []
    try:
        await executor.run(scope, toolchain, job, ticket, results.append)
    except JobDied as death:
        if not (results and may_be_partial):
            finding = crashes.finding_for(death, doing, scope, toolchain)
            raise ToolchainFault(finding.message) from None
    return results
