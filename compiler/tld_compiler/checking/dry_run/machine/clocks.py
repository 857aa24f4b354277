"""Which accesses are ordered before which: a vector clock for each warp.

An agent is whatever touches memory in an order of its own: a warp, each kind of background work
that a warp starts, and the copies that signal an mbarrier. A stamp is the number of a visit with
that of a thread. An access is ordered before what a warp does now if its stamp is no later than
what that warp has seen of its agent. The lanes of one warp are taken to run in step.
"""

import enum

import numpy

from tld_compiler.checking.dry_run.machine.observations import Visit
from tld_compiler.checking.dry_run.values import Value

THREAD_BITS = 10
THREAD_MASK = (1 << THREAD_BITS) - 1
OTHER_BLOCKS = 0  # the agent of earlier blocks, which no warp ever sees
_ALWAYS = numpy.iinfo(numpy.int32).max
MOST_MBARRIERS = 128


class Engine(enum.IntEnum):
    """Background work that a warp commits in groups, and waits for."""

    CP_ASYNC = 1
    WGMMA = 2
    TMA_STORE = 3


class Clocks:
    def __init__(self, warps: int, visits: list[Visit]) -> None:
        self.warps = warps
        self.visits = visits  # of all blocks of the launch; a stamp's visit is counted from 1
        self.readers = 1 + warps * (1 + len(Engine))  # the agents before the mbarriers
        self.seen = numpy.zeros((warps, self.readers + MOST_MBARRIERS), numpy.int32)
        self.seen[range(warps), range(1, warps + 1)] = _ALWAYS
        self._groups: dict[tuple[Engine, int], list[int]] = {}
        self.are_reliable = True  # until something that has no model may have synchronized

    @property
    def now(self) -> int:
        return len(self.visits) << THREAD_BITS | THREAD_MASK

    def stamps(self, visit: Visit, threads: Value) -> Value:
        self.visits.append(visit)
        return len(self.visits) << THREAD_BITS | threads

    def visit_at(self, stamp: int) -> Visit:
        return self.visits[(stamp >> THREAD_BITS) - 1]

    def agent(self, warps: Value, engine: int = 0) -> Value:
        return warps + (1 + engine * self.warps)

    def release(self, warps: list[int]) -> Value:
        """All that these warps have done or seen."""
        clock = self.seen[warps].max(axis=0)
        clock[self.agent(numpy.array(warps))] = self.now
        return clock

    def acquire(self, warps: list[int], clock: Value) -> None:
        self.seen[warps] = numpy.maximum(self.seen[warps], clock)

    def commit(self, warps: list[int], engine: Engine) -> None:
        for warp in warps:
            self._groups.setdefault((engine, warp), []).append(self.now)

    def wait(self, warps: list[int], engine: Engine, pending: int) -> None:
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
