"""Runs one block: schedules its warp sets in turn, and reports a deadlock if none can go on."""

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.checking.dry_run import execution
from tld_compiler.checking.dry_run.machine.barriers import (
    CLUSTER_BARRIER,
    BarrierPhase,
    MBarrier,
    RegisterRequest,
)
from tld_compiler.checking.dry_run.machine.clocks import WARP
from tld_compiler.checking.dry_run.machine.observations import block_name, when
from tld_compiler.checking.dry_run.machine.warp_sets import RETURNED, Block, Wait, WarpSet


class WarpSetMustSplit(Exception):
    """Raised when some warps of a set wait for something that its other warps would do later.

    The launch is then run again with these warps in a set of their own.
    """

    def __init__(self, warps: list[int]) -> None:
        self.warps = warps


def run(block: Block, warp_sets: list[WarpSet]) -> None:
    """Runs the warp sets of a block until all have ended or the block is deadlocked."""
    running = {warp_set: execution.run(warp_set, block.kernel.body) for warp_set in warp_sets}
    waits: dict[WarpSet, Wait] = {}
    ended: list[int] = []
    while running:
        ready = [
            warp_set for warp_set in running if warp_set not in waits or waits[warp_set].is_over()
        ]
        for warp_set in ready:
            waits.pop(warp_set, None)
            if wait := next(running[warp_set], None):
                waits[warp_set] = wait
            else:
                del running[warp_set]
                ended += warp_set.warps
        if ready:
            continue
        _split_if_divergent(waits)
        if not block.clocks.are_reliable:
            waits.clear()  # what has no model may have signalled
        elif not _release_ended_warps(block, waits, ended):
            _report_deadlock(block, waits)
            return


def _split_if_divergent(waits: dict[WarpSet, Wait]) -> None:
    """Raises WarpSetMustSplit if a blocked warp set has live warps that are not at its wait."""
    for warp_set in waits:
        live = (
            warp_set.threads
            if warp_set.exits is None
            else warp_set.threads[warp_set.exits != RETURNED]
        )
        if not set(warp_set.active_warps()).issuperset((live // WARP).tolist()):
            raise WarpSetMustSplit(warp_set.active_warps())


def _release_ended_warps(block: Block, waits: dict[WarpSet, Wait], ended: list[int]) -> bool:
    """Stops counting the ended warps at barriers, and returns whether that frees a waiting warp.

    The hardware lets a barrier pass once the other warps have ended, but CUDA does not promise it,
    so this is reported as a possible hang.
    """
    absent = sorted(block.barriers.live.intersection(ended))
    block.barriers.leave(absent)
    freed = [warp_set for warp_set, wait in waits.items() if wait.is_over()]
    at_fault = [warp_set for warp_set in freed if _is_block_barrier(waits[warp_set].barrier)]
    # Under warp specialization, TileLang itself leaves a grid's sync to the consumers.
    if at_fault and not block.waits_on_data and "sync_grid" not in block.kernel.callees:
        warp_set = at_fault[0]
        site = block.barriers.first_mismatch.get(warp_set.warps[0], warp_set.site)
        finding = Finding(
            "deadlock",
            "only some threads reach this barrier, so the block may hang",
            "warning",
            site,
            notes=[
                f"{_threads(warp_set)} wait more often than thread {absent[0] * WARP}",
                "help: move the sync out of the condition or the loop that the others skip",
            ],
        )
        block.observations.fault(("deadlock", site), finding)
    return bool(freed)


def _report_deadlock(block: Block, waits: dict[WarpSet, Wait]) -> None:
    """Reports the likeliest cause among the waits that never end."""
    if block.waits_on_data or any(warp_set.has_partial_warp() for warp_set in waits):
        what = "what follows a wait that depends on data, or on a warp's own lanes"
        block.observations.gap(what, next(iter(waits)).site, gave_up=True)
        return
    warp_set, *others = sorted(waits, key=lambda one: _unlikeliness(waits[one]))
    barrier = waits[warp_set].barrier
    related = [
        RelatedSite(f"{_threads(other)} wait here", other.site) for other in others if other.site
    ]
    if isinstance(barrier, MBarrier) and barrier.site:
        related.insert(0, RelatedSite("its count is set here", barrier.site))
    fix = "match each count to the threads that arrive, and each parity to its phase"
    if isinstance(barrier, RegisterRequest):
        fix = "ask for fewer registers, or let other warp groups give up more"
    finding = Finding(
        "deadlock",
        f"this wait never ends: {barrier.shortfall()}",
        "warning",
        warp_set.site,
        related=related,
        notes=[
            f"{_threads(warp_set)} of {block_name(block.index)} wait here{when(warp_set.trips)}",
            *(f"{_threads(one)} wait too: {waits[one].barrier.shortfall()}" for one in others[:2]),
            f"help: {fix}",
        ],
    )
    block.observations.fault(("deadlock", warp_set.site), finding)


def _is_block_barrier(barrier: object) -> bool:
    return isinstance(barrier, BarrierPhase) and barrier.number != CLUSTER_BARRIER


def _unlikeliness(wait: Wait) -> int:
    """Ranks a wait as the cause of a deadlock, with the likeliest cause lowest."""
    barrier = wait.barrier
    if isinstance(barrier, RegisterRequest):
        return 0
    is_partly_complete = isinstance(barrier, MBarrier) and (barrier.arrivals or barrier.bytes_due)
    return 1 if is_partly_complete else 2


def _threads(warp_set: WarpSet) -> str:
    threads = warp_set.active_threads()
    return f"threads {threads[0]} to {threads[-1]}"
