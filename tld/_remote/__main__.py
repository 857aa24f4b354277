"""Moves bytes to and from the team cache, in a helper started as `python -m tld._remote FD`.

It never sees the team's secret: the daemon signs and checks.
"""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

from tld import _helper_process
from tld._protocol.remote import Download, Downloaded, Failed, Upload, Uploaded
from tld._remote import storage


class _Transfers:
    """Runs downloads and uploads in threads, since the back ends block."""

    def __init__(self, url: str) -> None:
        self._storage = storage.connect(url)
        self._threads = ThreadPoolExecutor(storage.DOWNLOADS + storage.UPLOADS)

    async def answer(self, request: Download | Upload) -> object:
        return await asyncio.wrap_future(self._threads.submit(self._transfer, request))

    def close(self) -> None:
        pass

    def _transfer(self, request: Download | Upload) -> Downloaded | Uploaded:
        if isinstance(request, Download):
            data = self._storage.read(request.name)
            return Downloaded(data and data[: storage.MAX_ENTRY_BYTES])
        wanted = request.replace or not self._storage.has(request.name)
        if wanted:
            self._storage.write(request.name, request.data)
        return Uploaded(wanted)


def _without_secrets(error: Exception) -> Failed:
    """Describes an error without its message, which may quote a URL, a header or a key."""
    if isinstance(error, storage.Unusable):
        return Failed(str(error))
    cause: BaseException | None = error
    while cause:
        if isinstance(response := getattr(cause, "response", None), dict):
            return Failed(f"the server said {response.get('Error', {}).get('Code')}")
        if type(cause).__module__ == "builtins" and (number := getattr(cause, "errno", None)):
            return Failed(os.strerror(number))
        cause = cause.__cause__ or cause.__context__
    return Failed(type(error).__name__)


if __name__ == "__main__":
    _helper_process.serve(_Transfers, _without_secrets)
