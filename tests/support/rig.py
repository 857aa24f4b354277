"""Runs the real daemon's parts in the test's own event loop, over the scripted executor."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from harness import Workspace
from scripted import ScriptedExecutor
from tld._daemon.app import Daemon
from tld._daemon.handlers import routes
from tld._home import Home
from tld._protocol.model import Context, Stage
from tld._protocol.requests import Build, Selection


async def until(condition, what):
    """Returns the condition's first true value."""
    try:
        async with asyncio.timeout(30):
            while not (value := condition()):
                await asyncio.sleep(0.002)
    except TimeoutError:
        pytest.fail(f"gave up waiting until {what}")
    return value


class Rig:
    def __init__(self, folder):
        self.workspace = Workspace.at(folder / "work", folder / "home")
        self.root, self.write, self.edit = (
            self.workspace.root,
            self.workspace.write,
            self.workspace.edit,
        )
        self.context = Context(sys.executable, str(self.root), {"TLD_TARGET": "sm_90a"})
        home = str(self.workspace.home)
        self.daemon = Daemon(Home(home, home, home), str(folder), ScriptedExecutor)
        self.executor, self.counters = self.daemon.executor, self.daemon.counters
        self.replies = []  # all but the last of each request
        self._answer = routes.answering(self.daemon)
        self._exchange = SimpleNamespace(send=self.replies.append, peer=SimpleNamespace(state={}))
        self._requests = []

    def ask(self, request):
        self._requests.append(asyncio.create_task(self._answer(request, self._exchange)))
        return self._requests[-1]

    def build(self, *places, goal=Stage.LINK, **kwargs):
        return self.ask(Build(Selection(self.context, list(places) or ["."], kwargs), goal))

    def received(self, kind):
        return [reply for reply in self.replies if isinstance(reply, kind)]

    async def close(self):
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
        await self.daemon.close()
