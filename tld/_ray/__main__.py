"""Runs Ray's driver in a helper process, started as `python -m tld._ray FD`."""

import contextlib
from typing import TYPE_CHECKING

from tld import _helper_process
from tld._protocol.remote import Dispatch, Failed, JobResult
from tld._ray import session

if TYPE_CHECKING:
    from tld._ray.pool import Pool


class _Driver:
    """Holds the Ray session, and a pool of actors for each toolchain."""

    def __init__(self, address: str) -> None:
        self._session = contextlib.ExitStack()
        self._session.enter_context(session.connected(address))
        self._pools: dict[tuple[str, ...], Pool] = {}

    async def answer(self, request: Dispatch) -> JobResult:
        from tld._ray.pool import Pool  # it imports Ray, which `session` must be the first to do

        info = request.toolchain
        key = (info.compiler_identity, info.device_identity, info.host_identity)
        if key not in self._pools:
            self._pools[key] = Pool(info, request.python)
        return await self._pools[key].run(request)

    def close(self) -> None:
        self._session.close()


def _explain(error: Exception) -> Failed:
    return Failed(" ".join(str(error).split())[-500:] or type(error).__name__)


if __name__ == "__main__":
    _helper_process.serve(_Driver, _explain)
