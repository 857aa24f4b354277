"""Has headers precompiled for watched kernels that came from the store.

Precompiled headers last only as long as their server. Without this, the first edit after a restart
would wait for them.
"""

import contextlib
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tld._daemon.base.scope import Scope
from tld._daemon.execution.first_compiles import head_of, header_key
from tld._daemon.execution.toolchain_server import ToolchainServer
from tld._daemon.stages.outcome import Outcome
from tld._errors import ToolchainFault
from tld._protocol.jobs import EmitPtx

if TYPE_CHECKING:
    from tld._daemon.app import Daemon

_MOST_PER_SERVER = 4

_made: WeakKeyDictionary[ToolchainServer, set[str]] = WeakKeyDictionary()


async def prepare_for_edits(daemon: "Daemon", scope: Scope, outcome: Outcome) -> None:
    if outcome.status != "cached" or not outcome.plan or not outcome.library:
        return
    device, toolchain = outcome.plan.device, outcome.toolchain
    if outcome.library.compiler != "nvrtc":
        return
    job = EmitPtx(device._replace(source=head_of(device)))
    key = header_key(job)
    made = _made.setdefault(daemon.toolchains.server(toolchain.spec), set())
    if key not in made and len(made) < _MOST_PER_SERVER:
        made.add(key)
        with contextlib.suppress(ToolchainFault):
            await daemon.stages.collect(scope, toolchain, job)
