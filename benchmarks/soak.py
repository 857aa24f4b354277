"""Many clients, constant edits and random kills: is any result ever wrong?

    python -m benchmarks.soak [--clients 64] [--requests 10000] [--kills 100] [--minutes 20]
                              [--daemons 1] [--edit-seconds 1]

Each kernel multiplies by a factor that its file states, and each edit raises the factor. A client
reads the factor before and after a request, runs the kernel that it gets, and checks that the
result lies between the two. Some edits move a symbolic link, and most requests pass a dataclass
that its constructor would not give again; see soak_files.py. Some are instead for a GPU kernel
whose library is rejected; see soak_rejections.py. One daemon's memory and descriptors are sampled.

A daemon answers on one core. To use more, `--daemons` shares the clients among several homes.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

from benchmarks import harness, soak_files, soak_rejections
from benchmarks.soak_files import KernelFile
from tld._client import connection
from tld._protocol.requests import GetStatus, Status

_SHARE_OF_REJECTIONS = 0.02
_EDITS_PER_REJECTION = 10  # each costs a run of whole nvcc


def _client(
    files: list[KernelFile],
    home: str,
    tickets: list[int],
    wrong: list[int],
    failed: list[int],
    rejected: list[int],
    slot: int,
    allowed: object,
) -> None:
    """Each counter has one writer and no lock, which a killed client could be holding."""
    random.seed()
    os.environ["TLD_HOME"] = home
    caller = soak_files.Caller(files)
    while True:
        if tickets[slot] >= allowed.value:
            time.sleep(0.05)
            continue
        try:
            if random.random() < _SHARE_OF_REJECTIONS:
                right, was_rejected = soak_rejections.request()
                rejected[slot] += was_rejected
            else:
                right = caller.request()
        except Exception as error:
            print(f"a request failed: {error}", file=sys.stderr)
            failed[slot] += 1
        else:
            wrong[slot] += not right
        tickets[slot] += 1


def _in_home(home: str) -> contextlib.AbstractContextManager[object]:
    return mock.patch.dict(os.environ, TLD_HOME=home)


class _Soak:
    def __init__(self, options: argparse.Namespace, homes: list[str]) -> None:
        self.options = options
        self.homes = homes
        self.files = soak_files.create_all()
        soak_rejections.edit(0, homes)
        self.context = multiprocessing.get_context("fork")
        self.done, self.wrong, self.failed, self.rejected = (
            self.context.RawArray("i", options.clients) for _ in range(4)
        )
        self.allowed = self.context.RawValue("i", 0)  # requests for each client so far
        self.clients = [self._start_client(slot) for slot in range(options.clients)]
        self.kills = dict.fromkeys(("job", "server", "daemon", "client"), 0)
        self.edits = 0

    def run(self) -> None:
        options, deadline = self.options, time.monotonic() + 60 * self.options.minutes
        share = -(-options.requests // options.clients)
        last_edit, sampled = 0.0, 0
        while (done := sum(self.done)) < options.requests and time.monotonic() < deadline:
            # Requests are let out in step with the kills, so that those fall among them.
            killed = sum(self.kills.values())
            self.allowed.value = min(share, share * (killed + 2) // (options.kills + 1) + 1)
            if (
                killed < options.kills
                and done * (options.kills + 1) >= (killed + 1) * options.requests
            ):
                self._edit()
                time.sleep(random.uniform(0, 0.5))
                self._kill()
            elif time.monotonic() - last_edit > options.edit_seconds:
                self._edit()
                last_edit = time.monotonic()
            if done >= (sampled + 1) * options.requests / 10:
                sampled += 1
                self.sample()
            time.sleep(0.02)

    def sample(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess, connection.Disconnected):
            daemon = self._daemon(self.homes[0])
            memory, descriptors = daemon.memory_info().rss / 1e6, daemon.num_fds()
            print(
                f"{sum(self.done):>8} requests: daemon {memory:.0f} MB, {descriptors} descriptors",
                flush=True,
            )

    def close(self) -> None:
        for client in self.clients:
            client.kill()
            client.join()

    def _start_client(self, slot: int) -> multiprocessing.Process:
        home = self.homes[slot % len(self.homes)]
        arguments = (
            self.files,
            home,
            self.done,
            self.wrong,
            self.failed,
            self.rejected,
            slot,
            self.allowed,
        )
        client = self.context.Process(target=_client, args=arguments, daemon=True)
        client.start()
        return client

    def _daemon(self, home: str) -> psutil.Process:
        with _in_home(home), contextlib.closing(connection.connect()) as daemon:
            return psutil.Process(daemon.ask(GetStatus(), Status).pid)

    def _edit(self) -> None:
        file = random.choice(self.files)
        file.set_factor(file.factor() + 1)
        self.edits += 1
        if self.edits % _EDITS_PER_REJECTION == 0:
            soak_rejections.edit(self.edits, self.homes)

    def _kill(self) -> None:
        kind = random.choices(list(self.kills), weights=(10, 2, 2, 6))[0]
        if kind == "client":
            slot = random.randrange(len(self.clients))
            self.clients[slot].kill()
            self.clients[slot].join()
            self.clients[slot] = self._start_client(slot)
            self.kills[kind] += 1
            return
        with contextlib.suppress(psutil.NoSuchProcess, connection.Disconnected, IndexError):
            daemon = self._daemon(random.choice(self.homes))
            jobs = [job for server in daemon.children() for job in server.children()]
            random.choice(
                {"daemon": [daemon], "server": daemon.children(), "job": jobs}[kind]
            ).kill()
            self.kills[kind] += 1


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name, default in (("clients", 64), ("requests", 10_000), ("kills", 100), ("minutes", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--daemons", type=int, default=1, help="each has a home of its own")
    parser.add_argument("--edit-seconds", type=float, default=1, help="the time between edits")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch  # noqa: F401  (once, for every forked client)
    import tvm_ffi  # noqa: F401

    started = time.monotonic()
    with harness.fresh_workspace():
        homes = [f"{os.environ['TLD_HOME']}{number}" for number in range(options.daemons)]
        try:
            with contextlib.closing(_Soak(options, homes)) as soak:
                soak.run()
                soak.sample()
        finally:
            for home in homes:
                with _in_home(home):
                    harness.tld("stop")
        scratch = [path for home in homes for path in Path(home, "scratch").glob("*/*")]
        leftovers = list(filter(Path.is_dir, scratch))
    done, wrong, failed = sum(soak.done), sum(soak.wrong), sum(soak.failed)
    print(f"{done} requests from {options.clients} clients in {time.monotonic() - started:.0f} s")
    print(f"{soak.edits} edits; killed: {soak.kills}")
    print(f"{sum(soak.rejected)} requests got a library that was then rejected")
    print(f"{wrong} wrong, {failed} failed, {len(leftovers)} scratch folders left")
    return int(bool(wrong or failed or leftovers or done < options.requests))


if __name__ == "__main__":
    sys.exit(main())
