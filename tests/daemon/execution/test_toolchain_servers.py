"""No toolchain server outlives its eviction or the daemon."""

import asyncio

import pytest

from harness import LIGHT_PYTHON
from rig import until
from tld._daemon.execution.toolchain_server import ServerSpec, ToolchainServer
from tld._daemon.execution.toolchains import Toolchains
from tld._errors import ToolchainFault


@pytest.mark.slow
async def test_a_server_that_is_evicted_while_it_starts_leaves(tmp_path):
    spec = ServerSpec("tvm", str(LIGHT_PYTHON), (("PATH", "/usr/bin:/bin"),))
    server = ToolchainServer(spec, str(tmp_path), "", "")
    server.retire()
    await asyncio.shield(server.ready)
    await until(lambda: server.has_ended, "it has left")
    assert list(tmp_path.iterdir()) == []


async def test_no_server_starts_once_the_daemon_is_stopping(tmp_path):
    toolchains = Toolchains(None, str(tmp_path))
    await toolchains.close()
    with pytest.raises(ToolchainFault, match="stopping"):
        toolchains.server(ServerSpec("tvm", str(LIGHT_PYTHON), ()))
