"""This module puts the daemon's parts together. Only the handlers see all of them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from tld._daemon.arguments.callers import CallerSearch
from tld._daemon.arguments.projects import Projects
from tld._daemon.arguments.rehearsals import Rehearsals
from tld._daemon.arguments.search import SearchTools
from tld._daemon.arguments.sources import ArgumentSources
from tld._daemon.base.background import Background
from tld._daemon.base.files import Files
from tld._daemon.base.resolver import Resolver
from tld._daemon.base.scope import Scopes
from tld._daemon.base.source_files import SourceFiles
from tld._daemon.build.builder import Builder
from tld._daemon.build.history import History
from tld._daemon.build.record_writer import RecordWriter
from tld._daemon.build.selection import Selector
from tld._daemon.caching.cache import Cache
from tld._daemon.delivery.archive_match import PrebuiltLibraries
from tld._daemon.delivery.by_address import LibrarySources
from tld._daemon.delivery.recording import Recorder
from tld._daemon.execution.executor import Executor
from tld._daemon.execution.toolchains import Toolchains
from tld._daemon.incremental.editor import EditorSession
from tld._daemon.incremental.watched_file import BuildTools
from tld._daemon.incremental.workspaces import Workspaces
from tld._daemon.stages.compilation import Compilation
from tld._daemon.stages.dry_runs import DryRuns
from tld._daemon.stages.elaborations import Elaborations
from tld._daemon.stages.fix_search import FixSearch
from tld._daemon.stages.lowerings import Lowerings
from tld._daemon.stages.machine_code import MachineCode
from tld._daemon.stages.verification import Verifier
from tld._home import Home
from tld._store import build_records
from tld._store.records import Records
from tld._store.store import Store

COUNTERS = ("elaborations", "rehearsals", "lowerings", "device_compiles", "hits", "misses")

MakeExecutor = Callable[[Toolchains, Counter[str]], Executor]


class Daemon:
    """Creates each part of a running daemon, and hands it the other parts that it needs."""

    def __init__(self, home: Home, scratch: str, make_executor: MakeExecutor = Executor) -> None:
        self.started = time.monotonic()
        self.stopping = asyncio.Event()
        self.counters = counters = Counter(dict.fromkeys(COUNTERS, 0))
        self.fallbacks: Counter[str] = Counter()
        self.background = Background()
        self.files = files = Files()
        self.records = records = Records(home.state)
        self.scopes = scopes = Scopes(files)
        self.sources = sources = SourceFiles(files)
        self.resolver = resolver = Resolver(scopes, sources)

        self.cache = cache = Cache(Store(home.store), self.background, counters)
        toolchains = Toolchains(cache, scratch, home.header_indexes)
        self.executor = executor = make_executor(toolchains, counters)
        elaborations = Elaborations(files, cache, executor, counters)
        lowerings = Lowerings(cache, executor, counters)
        self.verifier = verifier = Verifier(cache, executor, lowerings, self.background, counters)
        self.compilation = compilation = Compilation(
            files, cache, executor, lowerings, verifier, counters
        )

        rehearsals = Rehearsals(files, sources, cache, executor, elaborations, counters)
        arguments = ArgumentSources(files, sources, resolver, records)
        projects = Projects()
        callers = CallerSearch(files, sources, rehearsals, projects, self.background, scratch)
        search = SearchTools(
            files, arguments, sources, rehearsals, callers, elaborations, compilation
        )
        dry_runs = DryRuns(cache, executor, compilation, counters)
        self.history = History(cache)
        fix_search = FixSearch(cache, elaborations, compilation, counters)
        self.builder = Builder(
            executor, search, dry_runs, fix_search, self.history, RecordWriter(files, cache)
        )
        self.selector = Selector(scopes, sources, resolver, arguments, rehearsals, projects, files)

        self.libraries = LibrarySources(
            files=files,
            imported=PrebuiltLibraries(
                build_records.imported_store(home), files, executor, compilation
            ),
            stored=PrebuiltLibraries(cache.store, files, executor, compilation),
            builder=self.builder,
            recorder=Recorder(records, resolver),
        )
        self.machine_code = MachineCode(cache, compilation)
        self.tools = BuildTools(
            files, self.selector, self.builder, compilation, executor, self.machine_code
        )
        self.editors: set[EditorSession] = set()
        self.workspaces = Workspaces(self.tools)

    @property
    def keeps_running(self) -> bool:
        """Tells whether the daemon must stay though no request is open, as for `tld serve`."""
        return bool(self.workspaces.served)

    def on_connection(self) -> None:
        self.executor.invalidate_toolchains()

    def count_request(self, was_ready: bool) -> None:
        self.counters["hits" if was_ready else "misses"] += 1

    async def close(self) -> None:
        self.workspaces.close()
        self.verifier.close()
        await self.background.finish(seconds=3)
        await self.cache.close()
        await self.executor.close()
