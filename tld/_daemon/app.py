"""The parts of a running daemon, put together."""

import asyncio
import time
from collections import Counter

from tld._daemon.arguments.sources import Specializations
from tld._daemon.base.background import Background
from tld._daemon.base.files import Files
from tld._daemon.base.scope import Scopes
from tld._daemon.build.builder import Builder
from tld._daemon.build.history import History
from tld._daemon.caching.cache import Cache
from tld._daemon.execution.executor import Executor
from tld._daemon.execution.toolchains import Toolchains
from tld._daemon.incremental.workspaces import Workspaces
from tld._daemon.stages.compilation import Stages
from tld._daemon.stages.elaborations import Elaborations
from tld._home import Home
from tld._store.records import Records
from tld._store.store import Store

COUNTERS = ("elaborations", "rehearsals", "lowerings", "device_compiles", "hits", "misses")


class Daemon:
    def __init__(self, home: Home, scratch: str) -> None:
        self.home = home
        self.started = time.monotonic()
        self.stopping = asyncio.Event()
        self.counters = Counter(dict.fromkeys(COUNTERS, 0))
        self.fallbacks: Counter[str] = Counter()
        self.background = Background()
        self.files = Files()
        self.records = Records(home.state)
        self.scopes = Scopes(self.files)
        self.cache = Cache(Store(home.store), self.background, self.counters)
        self.toolchains = Toolchains(self.cache, scratch)
        self.executor = Executor(self.toolchains, self.counters)
        self.elaborations = Elaborations(self.files, self.cache, self.executor, self.counters)
        self.stages = Stages(self.files, self.cache, self.executor, self.counters)
        self.history = History(self.cache)
        self.specializations = Specializations(self)
        self.builder = Builder(self)
        self.workspaces = Workspaces(self)

    @property
    def keeps_running(self) -> bool:
        """Open requests count too, and an editor always has one."""
        return bool(self.workspaces.served)

    async def close(self) -> None:
        self.workspaces.close()
        await self.background.finish(seconds=3)
        await self.cache.close()
        await self.executor.close()
