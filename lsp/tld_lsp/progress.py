"""Shows LSP's work-done progress for checks that take a noticeable time."""

import asyncio
import itertools
from collections.abc import Callable

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

_DELAY_SECONDS = 0.25


class ProgressBar:
    """Shows what `describe` returns: a message and a percentage, or None when there is no work."""

    def __init__(self, server: LanguageServer, describe: Callable[[], tuple[str, int] | None]):
        self._server = server
        self._describe = describe
        self._changed = asyncio.Event()

    def touch(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        progress = self._server.work_done_progress
        for number in itertools.count():
            await self._changed.wait()
            await asyncio.sleep(_DELAY_SECONDS)
            self._changed.clear()
            if not (last := self._describe()):
                continue
            token = f"tld-{number}"
            try:
                await progress.create_async(token)
            except JsonRpcException:
                return
            message, percentage = last
            begin = types.WorkDoneProgressBegin("tld", message=message, percentage=percentage)
            progress.begin(token, begin)
            while now := self._describe():
                if now != last:
                    message, percentage = last = now
                    report = types.WorkDoneProgressReport(message=message, percentage=percentage)
                    progress.report(token, report)
                await self._changed.wait()
                self._changed.clear()
            progress.end(token, types.WorkDoneProgressEnd())
