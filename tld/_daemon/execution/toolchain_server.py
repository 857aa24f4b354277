"""This module starts a toolchain server, asks it for forked workers, and runs jobs in them."""

import asyncio
import contextlib
import itertools
import logging
import os
import shutil
import signal
import socket
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tld._daemon.base import interpreter, notices
from tld._daemon.execution.job_watch import JobWatch
from tld._errors import ToolchainFault
from tld._protocol import access_log, jobs, streams, wire

Deliver = Callable[[Any], None]

_START_SECONDS = 600
_SILENCE_SECONDS = 10  # for a fork, which takes milliseconds
_EDIT_JOBS = (jobs.Elaborate, jobs.Lower, jobs.Compile)  # a spare worker is kept for each
_QUIET_SECONDS = 0.1  # forking any sooner after a job's start would slow the short ones down

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerSpec:
    """A spec holds all that a toolchain server is started with. Equal specs share a server."""

    frontend: str
    python: str
    environ: tuple[tuple[str, str], ...]


@dataclass
class JobDied(Exception):
    """The worker ended before its job did."""

    status: int  # an exit status, or minus a signal
    stack: str  # as faulthandler prints it
    output: str
    inputs: jobs.Inputs = field(default_factory=jobs.Inputs)  # what user code had looked at

    @property
    def is_timeout(self) -> bool:
        """Tells whether the job used up its CPU time (SIGPROF) or stalled (SIGALRM)."""
        return -self.status in (signal.SIGPROF, signal.SIGALRM)


class ServerLost(Exception):
    """The server ended or lost its scratch folder, so the job can be retried on a new one."""


@dataclass
class _Worker:
    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class ToolchainServer:
    """Controls one server process, which imports a compiler and forks a worker for each job."""

    def __init__(self, spec: ServerSpec, scratch: str, header_cache: str, store: str) -> None:
        os.makedirs(scratch, mode=0o700, exist_ok=True)
        self.spec = spec
        self.scratch = tempfile.mkdtemp(dir=scratch)
        self.active_jobs = 0
        self._header_cache = header_cache
        self._store = store
        self._closed = False
        self._retired = False
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._spares: defaultdict[type, list[asyncio.Task[_Worker]]] = defaultdict(list)
        self._spares_timer: asyncio.TimerHandle | None = None
        self._is_stuck = False
        self._process: asyncio.subprocess.Process | None = None
        self._control, self._their_control = socket.socketpair()
        self.ready: asyncio.Future[jobs.ToolchainInfo] = asyncio.get_running_loop().create_future()
        self._supervisor = asyncio.create_task(self._supervise())

    @property
    def is_usable(self) -> bool:
        return not self._closed and not self._retired and os.path.isdir(self.scratch)

    @property
    def has_ended(self) -> bool:
        return self._supervisor.done()

    async def run(
        self, job: object, assignment: jobs.Assignment, deliver: Deliver, watch: JobWatch
    ) -> None:
        """Runs a job in a worker of its own, which is killed if this call is cancelled.

        Raises JobDied, ServerLost or ToolchainFault.
        """
        self.active_jobs += 1
        try:
            await asyncio.shield(self.ready)
            self._fork_spares_when_quiet()
            worker = await self._take_worker(type(job))
            try:
                await self._exchange(worker, job, assignment, deliver, watch)
            finally:
                self._release_worker(worker)
        except ServerLost:
            if self._is_stuck:  # a spare's fork may have noticed, for a client that has left
                self._warn_of_silence()
            raise
        finally:
            self.active_jobs -= 1
            if self._retired and not self.active_jobs:
                self._supervisor.cancel()

    def anticipate(self, earlier: jobs.DeviceInput) -> None:
        """Tells the spare worker for the next `Compile`, if one is ready, what to expect."""
        for spare in self._spares[jobs.Compile][-1:]:
            if (worker := _ready_worker(spare)) and not worker.reader.at_eof():
                worker.writer.write(wire.encode_frame(0, jobs.ExpectCompile(earlier)))

    def retire(self) -> None:
        """Takes no more jobs, and ends the server once those under way are done."""
        self._retired = True
        if not self.active_jobs and self.ready.done():
            self._supervisor.cancel()

    async def close(self) -> None:
        self._supervisor.cancel()
        await asyncio.wait([self._supervisor])

    async def _exchange(
        self,
        worker: _Worker,
        job: object,
        assignment: jobs.Assignment,
        deliver: Deliver,
        watch: JobWatch,
    ) -> None:
        """Sends a job to a worker, and delivers its results until it finishes or dies."""
        folder = f"{self.scratch}/{worker.pid}"
        reporting = asyncio.create_task(watch.report_steps(folder))
        limiting = asyncio.create_task(_kill_past_limits(watch, worker.pid))
        worker.writer.write(wire.encode_frame(0, assignment) + wire.encode_frame(0, job))
        try:
            while True:
                _, result = await streams.receive(worker.reader)
                watch.note_result()
                if isinstance(result, jobs.Finished):
                    return
                if isinstance(result, jobs.Unavailable):
                    raise ToolchainFault(result.message)
                if isinstance(result, jobs.Log):
                    _log.info("%s", result.message)
                else:
                    deliver(result)
        except ToolchainFault:
            if self._has_folder(worker):
                raise
            raise ServerLost from None
        except (EOFError, wire.ProtocolError):
            try:
                status = await asyncio.wait_for(asyncio.shield(self._exit_of(worker.pid)), 5)
            except TimeoutError:
                status = 1  # user code closed or wrote to the worker's socket
            if limiting.done():
                status = -limiting.result()
        finally:
            reporting.cancel()
            limiting.cancel()
        if self._closed or not self._has_folder(worker):
            raise ServerLost
        stack, output = _excerpt(f"{folder}/stack", 0), _excerpt(f"{folder}/output", -4000)
        raise JobDied(status, stack, output, access_log.left_behind(folder))

    async def _take_worker(self, kind: type) -> _Worker:
        """Returns a spare worker for this kind of job, or forks a new one."""
        spares = self._spares[kind]
        while not self._closed:
            spare = spares.pop() if spares else self._start_fork(kind)
            try:
                worker = await asyncio.shield(spare)
            except asyncio.CancelledError:
                spares.append(spare)
                raise
            except (EOFError, OSError):
                await asyncio.wait([self._supervisor], timeout=1)
                break
            if not worker.reader.at_eof() and self._has_folder(worker):
                return worker
            self._release_worker(worker)
        raise ServerLost

    def _has_folder(self, worker: _Worker) -> bool:
        """Tells whether the worker's folder still exists. A cleaner of old files may delete it."""
        return os.path.exists(f"{self.scratch}/{worker.pid}/output")

    async def _await_reply(self, reading: Awaitable[Any], seconds: float) -> Any:
        """Returns what `reading` reads, or raises TimeoutError if the server seems stuck."""
        task, stopped_for = asyncio.ensure_future(reading), 0
        try:
            for _ in range(int(seconds)):
                if (await asyncio.wait([task], timeout=1))[0]:
                    return task.result()
                stopped_for = stopped_for + 1 if self._is_stopped() else 0
                if stopped_for >= _SILENCE_SECONDS:
                    break
        finally:
            task.cancel()
        self._is_stuck = True
        self._warn_of_silence()
        raise TimeoutError

    def _warn_of_silence(self) -> None:
        notices.warn(f"the {self.spec.frontend} server does not answer, so another is started")

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            status = self._process and psutil.Process(self._process.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def _fork_spares_when_quiet(self) -> None:
        if self._spares_timer:
            self._spares_timer.cancel()
        self._spares_timer = asyncio.get_running_loop().call_later(
            _QUIET_SECONDS, self._fork_spares
        )

    def _fork_spares(self) -> None:
        for kind in _EDIT_JOBS:
            if self.is_usable and not self._spares[kind]:
                self._spares[kind].append(self._start_fork(kind))

    def _start_fork(self, kind: type) -> asyncio.Task[_Worker]:
        forking = asyncio.create_task(self._fork(kind))
        forking.add_done_callback(lambda task: task.cancelled() or task.exception())
        return forking

    async def _fork(self, kind: type) -> _Worker:
        ours, theirs = socket.socketpair()
        wire.send(ours, jobs.Prepare(kind.__name__))
        with theirs:
            socket.send_fds(self._control, [b"!"], [theirs.fileno()])
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            _, started = await self._await_reply(streams.receive(reader), _SILENCE_SECONDS)
        except BaseException as error:
            writer.transport.abort()
            if isinstance(error, TimeoutError):
                self._supervisor.cancel()
            raise
        assert isinstance(started, jobs.Started)
        self._exit_of(started.pid)
        return _Worker(started.pid, reader, writer)

    def _release_worker(self, worker: _Worker) -> None:
        """Kills a worker if it still runs, and deletes its folder once it has ended."""
        worker.writer.transport.abort()
        ended = self._exit_of(worker.pid)
        if not ended.done():
            _kill_group(worker.pid)

        def clean_up(_: object) -> None:
            self._exits.pop(worker.pid, None)
            shutil.rmtree(f"{self.scratch}/{worker.pid}", ignore_errors=True)

        ended.add_done_callback(clean_up)

    def _exit_of(self, pid: int) -> asyncio.Future[int]:
        """Returns the future exit status of a worker, which the server reports."""
        if pid not in self._exits:
            self._exits[pid] = asyncio.get_running_loop().create_future()
            if self._closed:
                self._exits[pid].set_result(-signal.SIGKILL)
        return self._exits[pid]

    async def _supervise(self) -> None:
        """Starts the server, and reads its reports of ended workers for as long as it runs."""
        failure: Exception = ServerLost()
        writer = None
        try:
            await self._spawn()
            reader, writer = await asyncio.open_unix_connection(sock=self._control.dup())
            _, first = await self._await_reply(streams.receive(reader), _START_SECONDS)
            if isinstance(first, jobs.Unavailable):
                raise ToolchainFault(first.message)
            assert isinstance(first, jobs.ToolchainInfo)
            self.ready.set_result(first)
            if self._retired and not self.active_jobs:
                return
            self._fork_spares()
            while True:
                _, exited = await streams.receive(reader)
                assert isinstance(exited, jobs.Exited)
                self._exit_of(exited.pid).set_result(exited.status)
        except ToolchainFault as error:
            failure = error
        except (EOFError, TimeoutError):
            output = _excerpt(f"{self.scratch}/output", -1000).strip()
            _log.warning("the %s server has ended. %s", self.spec.frontend, output)
            if output and not self.ready.done():
                failure = ToolchainFault(f"{self.spec.python} cannot start a compiler: {output}")
        finally:
            if writer:
                writer.transport.abort()
            await self._shut_down(failure)

    async def _spawn(self) -> None:
        descriptor = self._their_control.fileno()
        arguments = (
            str(descriptor),
            self.spec.frontend,
            self.scratch,
            self._header_cache,
            self._store,
        )
        try:
            with self._their_control, open(f"{self.scratch}/output", "wb") as output:
                self._process = await asyncio.create_subprocess_exec(
                    *interpreter.command(
                        self.spec.python, "tld_compiler.serving.server", *arguments
                    ),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=dict(self.spec.environ),
                    pass_fds=[descriptor],
                    start_new_session=True,
                )
        except OSError as error:
            raise ToolchainFault(f"cannot run {self.spec.python}: {error.strerror}") from None

    async def _shut_down(self, failure: Exception) -> None:
        """Kills the server and its workers, and gives `failure` to those who wait for its start."""
        self._closed = True
        self._control.close()
        if not self.ready.done():
            self.ready.set_exception(failure)
            self.ready.exception()  # nobody need be waiting
        for spare in itertools.chain(*self._spares.values()):
            if worker := _ready_worker(spare):
                worker.writer.transport.abort()
        for pid, ended in list(self._exits.items()):
            if not ended.done():
                _kill_group(pid)
                ended.set_result(-signal.SIGKILL)
        if self._process:
            if self._process.returncode is None:
                _kill_group(self._process.pid)
            await self._process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)


def _ready_worker(spare: asyncio.Task[_Worker]) -> _Worker | None:
    is_ready = spare.done() and not spare.cancelled() and not spare.exception()
    return spare.result() if is_ready else None


async def _kill_past_limits(watch: JobWatch, pid: int) -> int:
    ignored = await watch.enforce_limits(pid)
    _kill_group(pid)
    return ignored


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _excerpt(path: str, start: int) -> str:
    """Returns up to 64 KiB from the start of a file, or its last `-start` bytes."""
    try:
        with Path(path).open("rb") as file:
            file.seek(max(0, os.path.getsize(path) + start) if start else 0)
            return file.read(1 << 16).decode(errors="replace")
    except OSError:
        return ""
