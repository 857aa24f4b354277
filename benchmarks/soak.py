"""Many clients, constant edits and random kills: is any result ever wrong?

    python -m benchmarks.soak [--clients 64] [--requests 10000] [--kills 100] [--minutes 20]

Each kernel multiplies by a factor that its file states, and each edit raises the factor. A client
reads the factor before and after a request, runs the kernel that it gets, and checks that the
result lies between the two. Some requests are instead for a GPU kernel whose library is rejected;
see soak_rejections.py. The daemon's memory and descriptors are sampled throughout.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import re
import sys
import time
from pathlib import Path

import psutil

from benchmarks import harness, soak_rejections
from tld._client import connection
from tld._protocol.requests import GetStatus, Status

_FILES = 8
_SHARE_OF_REJECTIONS = 0.02
_EDITS_PER_REJECTION = 10  # each costs a run of whole nvcc
_KERNEL = """import tilelang
import tilelang.language as T
from factor{number} import FACTOR

@tilelang.jit(out_idx=[-1], target="c")
def scale(n=64):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=1):
            for i in T.serial(n):
                y[i] = x[i] * FACTOR + {number}
    return main
"""


def _factor(number: int) -> int:
    return int(re.search(r"\d+", Path(f"factor{number}.py").read_text())[0])


def _set_factor(number: int, factor: int) -> None:
    Path("factor.tmp").write_text(f"FACTOR = {factor:6}\n")
    os.replace("factor.tmp", f"factor{number}.py")


def _client(
    tickets: list[int],
    wrong: list[int],
    failed: list[int],
    rejected: list[int],
    slot: int,
    allowed: object,
) -> None:
    """Each counter has one writer and no lock, which a killed client could be holding."""
    import torch

    import tld

    random.seed()
    ones = torch.ones(64)
    while True:
        if tickets[slot] >= allowed.value:
            time.sleep(0.05)
            continue
        number = random.randrange(_FILES)
        before = _factor(number)
        try:
            if random.random() < _SHARE_OF_REJECTIONS:
                right, was_rejected = soak_rejections.request()
                rejected[slot] += was_rejected
            else:
                result = tld.load(f"kernel{number}.py").compile()(ones) - number
                is_even = bool((result == result[0]).all())
                right = is_even and before <= result[0] <= _factor(number)
        except Exception as error:
            print(f"a request failed: {error}", file=sys.stderr)
            failed[slot] += 1
        else:
            wrong[slot] += not right
        tickets[slot] += 1


class _Soak:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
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
        with contextlib.suppress(psutil.NoSuchProcess):
            daemon = self._daemon()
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
        arguments = (self.done, self.wrong, self.failed, self.rejected, slot, self.allowed)
        client = self.context.Process(target=_client, args=arguments, daemon=True)
        client.start()
        return client

    def _daemon(self) -> psutil.Process:
        return psutil.Process(connection.ask(GetStatus(), Status).pid)

    def _edit(self) -> None:
        number = random.randrange(_FILES)
        _set_factor(number, _factor(number) + 1)
        self.edits += 1
        if self.edits % _EDITS_PER_REJECTION == 0:
            soak_rejections.edit(self.edits)

    def _kill(self) -> None:
        kind = random.choices(list(self.kills), weights=(10, 2, 2, 6))[0]
        if kind == "client":
            slot = random.randrange(len(self.clients))
            self.clients[slot].kill()
            self.clients[slot].join()
            self.clients[slot] = self._start_client(slot)
            self.kills[kind] += 1
            return
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            daemon = self._daemon()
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
    parser.add_argument("--edit-seconds", type=float, default=1, help="the time between edits")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch  # noqa: F401  (once, for every forked client)
    import tvm_ffi  # noqa: F401

    started = time.monotonic()
    with harness.fresh_workspace():
        for number in range(_FILES):
            Path(f"kernel{number}.py").write_text(_KERNEL.format(number=number))
            _set_factor(number, 2)
        soak_rejections.edit(0)
        with contextlib.closing(_Soak(options)) as soak:
            soak.run()
            soak.sample()
        harness.tld("stop")
        leftovers = [
            path for path in Path(os.environ["TLD_HOME"], "scratch").glob("*/*") if path.is_dir()
        ]
    done, wrong, failed = sum(soak.done), sum(soak.wrong), sum(soak.failed)
    print(f"{done} requests from {options.clients} clients in {time.monotonic() - started:.0f} s")
    print(f"{soak.edits} edits; killed: {soak.kills}")
    print(f"{sum(soak.rejected)} requests got a library that was then rejected")
    print(f"{wrong} wrong, {failed} failed, {len(leftovers)} scratch folders left")
    return int(bool(wrong or failed or leftovers or done < options.requests))


if __name__ == "__main__":
    sys.exit(main())
