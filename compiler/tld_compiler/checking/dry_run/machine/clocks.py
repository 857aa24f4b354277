"""Orders memory accesses with a vector clock for each warp.

An agent is whatever accesses memory in an order of its own: a warp, each kind of asynchronous work
that a warp starts, and the copies that signal an mbarrier. A stamp is a logical time, made of an
access's number and its thread's. An access happens before what a warp does now if its stamp is no
later than the warp's clock for its agent. The lanes of one warp are taken to run in step.
"""

import enum

import numpy

from tld_compiler.checking.dry_run.machine.observations import Access
from tld_compiler.checking.dry_run.values import Value

WARP = 32
THREAD_BITS = 10
THREAD_MASK = (1 << THREAD_BITS) - 1
OTHER_BLOCKS = 0  # the agent of earlier blocks, which no warp ever sees
_ALWAYS = numpy.iinfo(numpy.int32).max
MOST_MBARRIERS = 128


class Engine(enum.IntEnum):
    """A kind of asynchronous work, which a warp commits in groups and then waits for."""

    CP_ASYNC = 1
    WGMMA = 2
    TMA_STORE = 3  # its reads of shared memory
    TMA_STORE_WRITES = 4  # its writes to global memory, which complete later


ENGINE_NAMES: dict[Engine | None, str] = {
    Engine.CP_ASYNC: "cp.async",
    Engine.WGMMA: "WGMMA",
    Engine.TMA_STORE: "TMA store",
    Engine.TMA_STORE_WRITES: "TMA store",
}


class Clocks:
    """The vector clocks of one block.

    `seen[warp, agent]` is the agent's latest stamp that is ordered before the warp.
    """

    def __init__(self, warps: int, accesses: list[Access]) -> None:
        self.warps = warps
        self.accesses = accesses  # of all blocks of the launch; stamps number them from 1
        self.readers = 1 + warps * (1 + len(Engine))  # how many agents can read; mbarriers' follow
        self.seen = numpy.zeros((warps, self.readers + MOST_MBARRIERS), numpy.int32)
        self.seen[range(warps), range(1, warps + 1)] = _ALWAYS
        self._groups: dict[tuple[Engine, int], list[int]] = {}
        self.are_reliable = True  # until something that has no model may have synchronized

    @property
    def now(self) -> int:
        """Returns a stamp that no access so far is later than."""
        return len(self.accesses) << THREAD_BITS | THREAD_MASK

    def stamps(self, access: Access, threads: Value) -> Value:
        """Records an access, and returns its stamp for each thread."""
        self.accesses.append(access)
        return len(self.accesses) << THREAD_BITS | threads

    def access_at(self, stamp: int) -> Access:
        return self.accesses[(stamp >> THREAD_BITS) - 1]

    def agent(self, warps: Value, engine: int = 0) -> Value:
        """Returns the agent of each warp, or of its asynchronous work on an engine."""
        return warps + (1 + engine * self.warps)

    def have_seen(self, warps: Value, stamp: int, engine: int = 0) -> Value:
        """Returns whether an access is ordered before each of these warps."""
        return self.seen[warps, self.agent((stamp & THREAD_MASK) // WARP, engine)] >= stamp

    def release(self, warps: list[int]) -> Value:
        """Returns a clock of all that these warps have done or seen."""
        clock = self.seen[warps].max(axis=0)
        clock[self.agent(numpy.array(warps))] = self.now
        return clock

    def acquire(self, warps: list[int], clock: Value) -> None:
        """Orders all that a clock holds before what these warps do next."""
        self.seen[warps] = numpy.maximum(self.seen[warps], clock)

    def commit(self, warps: list[int], engine: Engine) -> None:
        """Closes each warp's current group of asynchronous work."""
        for warp in warps:
            self._groups.setdefault((engine, warp), []).append(self.now)

    def wait(self, warps: list[int], engine: Engine, pending: int) -> None:
        """Completes all but the newest `pending` groups of each warp."""
        for warp in warps:
            groups = self._groups.get((engine, warp), [])
            if len(groups) > pending:
                # Four warps do a WGMMA together, and it is complete for all of them at once.
                first = warp - warp % 4
                ours = (
                    range(first, min(first + 4, self.warps)) if engine == Engine.WGMMA else [warp]
                )
                agents = [self.agent(one, engine) for one in ours]
                self.seen[warp, agents] = numpy.maximum(
                    self.seen[warp, agents], groups[-1 - pending]
                )
                del groups[: len(groups) - pending]
