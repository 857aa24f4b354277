"""What `tld.load` and `tld.install` share: getting a running program its library."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tld._daemon.scope import Scope
from tld._daemon.stages import NotBuilt
from tld._protocol.jobs import Library, Lowered, Unit
from tld._protocol.model import Finding, Specialization
from tld._store.records import Remembered

if TYPE_CHECKING:
    from tld._daemon.state import Daemon


@dataclass(frozen=True)
class Call:
    """The kernel function that a program called, with the arguments that it gave and no defaults."""

    file: str
    name: str
    specialization: Specialization


@dataclass(frozen=True)
class Provided:
    """Without a library, the findings say why. One of code `no-compile` forbids any fallback."""

    findings: list[Finding]
    key: str = ""
    lowered: Lowered | None = None
    library: Library | None = None
    ready: bool = False


async def provide(daemon: "Daemon", scope: Scope, unit: Unit, call: Call | None) -> Provided:
    """For TIR that a client has elaborated. Counts the hit or the miss, and records the call."""
    stages = daemon.stages
    toolchain = await daemon.executor.toolchain(scope, "tilelang")
    try:
        lowered, _ = await stages.lower(scope, toolchain, unit)
        provided = Provided(lowered.findings, lowered=lowered)
        if lowered.signature and not any(each.severity == "error" for each in lowered.findings):
            plan = stages.plan(scope, toolchain, unit, lowered)
            library, findings, ready = await stages.link(scope, toolchain, lowered, plan)
            provided = Provided(lowered.findings + findings, plan.key, lowered, library, ready)
    except NotBuilt:
        provided = Provided([Finding("no-compile", f"`{unit.name}` has not been built")])
    daemon.counters["hits" if provided.ready else "misses"] += 1
    remembered = provided.library and call and Remembered(call.name, call.specialization)
    if call and remembered and daemon.records.add(call.file, remembered):
        daemon.workspaces.notice(call.file)
    return provided
