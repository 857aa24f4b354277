"""Models barriers, mbarriers, and the commit and wait of asynchronous work."""

from functools import partial

import numpy

from tld._protocol.model import Finding
from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, pointer, uniform_int
from tld_compiler.checking.dry_run.machine import faults
from tld_compiler.checking.dry_run.machine.barriers import WARP, BarrierPhase, MBarrier
from tld_compiler.checking.dry_run.machine.clocks import MOST_MBARRIERS, THREAD_MASK, Engine
from tld_compiler.checking.dry_run.machine.faults import ThreadAccess
from tld_compiler.checking.dry_run.machine.warp_sets import Pointer, Wait, Waits, WarpSet
from tld_compiler.checking.dry_run.models.registry import models, models_blocking
from tld_compiler.checking.dry_run.tir import Node
from tld_compiler.checking.dry_run.values import Dependence, Value

_COMMITS = {
    "ptx_commit_group": Engine.CP_ASYNC,
    "warpgroup_commit_batch": Engine.WGMMA,
    "tma_store_arrive": Engine.TMA_STORE,
}
_WAITS = {
    "ptx_wait_group": Engine.CP_ASYNC,
    "warpgroup_wait": Engine.WGMMA,
    "wait_wgmma": Engine.WGMMA,
    "tma_store_wait": Engine.TMA_STORE,
}


def arrive_at_barrier(
    warp_set: WarpSet, numbers: Value, threads: int | None, waits: bool = True
) -> Waits:
    """Lets the active warps arrive at the hardware barrier that each one's first thread names.

    `threads` is the barrier's count, or None for the whole block.
    """
    if warp_set.has_partial_warp() and threads is None and warp_set.dependence == Dependence.NONE:
        _divergent_lanes(warp_set)
    by_number: dict[int, list[int]] = {}
    if values.is_uniform(numbers):
        by_number[int(values.as_integers(numbers))] = warp_set.active_warps()
    else:
        for warp in warp_set.active_warps():
            first = numbers[numpy.searchsorted(warp_set.threads, warp * WARP)]
            by_number.setdefault(int(values.as_integers(first)), []).append(warp)
    joined = [
        phase
        for one, warps in by_number.items()
        for phase in warp_set.block.barriers.arrive(one, threads, list(warps), waits, warp_set.site)
    ]
    for phase in joined if waits else []:
        if not phase.is_over:
            yield Wait(partial(_is_over, phase), phase)


def _is_over(phase: BarrierPhase) -> bool:
    return phase.is_over


def _divergent_lanes(warp_set: WarpSet) -> None:
    absent = int(warp_set.threads[~warp_set.mask][0])
    finding = Finding(
        "deadlock",
        "only some threads of a warp reach this barrier, so the block may hang",
        "warning",
        warp_set.site,
        notes=[
            f"thread {warp_set.active_threads()[0]} waits here, and thread {absent} does not",
            "help: move the sync out of the condition",
        ],
    )
    warp_set.block.observations.fault(("deadlock", warp_set.site), finding)


@models_blocking("tvm_storage_sync")
def _storage_sync(warp_set: WarpSet, call: Node, scope: Node, *named: Node) -> Waits:
    if scope.value != "warp":
        threads = uniform_int(warp_set, named[1]) if len(named) > 1 else None
        yield from arrive_at_barrier(
            warp_set, evaluate(warp_set, named[0]) if named else 0, threads
        )


@models_blocking("__syncthreads", "sync_grid", "cluster_sync", "cluster_wait")
@models_blocking("syncthreads_count", "syncthreads_and", "syncthreads_or")
def _sync_block(warp_set: WarpSet, call: Node, *_: Node) -> Waits:
    yield from arrive_at_barrier(warp_set, 0, None)


@models("cluster_arrive", "cluster_arrive_relaxed")
def _cluster_arrive(warp_set: WarpSet, call: Node) -> None:
    """Does nothing, since the `cluster_wait` that follows is modelled as a whole barrier."""


@models("named_barrier_arrive")
def _arrive_named(warp_set: WarpSet, call: Node, barrier: Node, threads: Node) -> None:
    list(
        arrive_at_barrier(
            warp_set, evaluate(warp_set, barrier), uniform_int(warp_set, threads), waits=False
        )
    )


@models(*_COMMITS)
def _commit(warp_set: WarpSet, call: Node) -> None:
    warp_set.block.clocks.commit(warp_set.active_warps(), _COMMITS[call.callee])


@models(*_WAITS)
def _wait_for_groups(warp_set: WarpSet, call: Node, *arguments: Node) -> None:
    pending = uniform_int(warp_set, arguments[0]) if arguments else 0
    warp_set.block.clocks.wait(warp_set.active_warps(), _WAITS[call.callee], pending)


def mbarriers(warp_set: WarpSet, node: Node) -> list[tuple[MBarrier, Value]]:
    """Returns each mbarrier that active threads name, with a mask of the threads that do."""
    at, found = pointer(warp_set, node), []
    if warp_set.dependence_of(at.offset) == Dependence.UNKNOWN:
        at = at._replace(memory=None)
    offsets = warp_set.of_active(values.as_integers(at.offset))
    for offset in dict.fromkeys(offsets.tolist()):
        if barrier := warp_set.block.mbarriers.get((at.memory, offset)):
            found.append((barrier, offsets == offset))
            _check_set_up(warp_set, barrier, warp_set.active_threads()[offsets == offset])
        else:
            warp_set.give_up_ordering("an mbarrier that cannot be followed")
    return found


def _check_set_up(warp_set: WarpSet, barrier: MBarrier, threads: Value) -> None:
    """Reports a use of an mbarrier that is not ordered after its initialization."""
    clocks, setter = warp_set.block.clocks, barrier.set_up & THREAD_MASK
    is_early = clocks.seen[threads // WARP, clocks.agent(setter // WARP)] < barrier.set_up
    if is_early.any():
        setting = ThreadAccess(clocks.access_at(barrier.set_up), setter)
        using = ThreadAccess(warp_set.access(setting.access.name), int(threads[is_early][0]))
        faults.race(warp_set, setting, using, f"`{barrier.name}`")


@models("ptx_init_barrier_thread_count")
def _init(warp_set: WarpSet, call: Node, barrier: Node, count: Node) -> None:
    at, block = pointer(warp_set, barrier), warp_set.block
    counts = warp_set.of_active(values.as_integers(evaluate(warp_set, count))).tolist()
    offsets = warp_set.of_active(values.as_integers(at.offset)).tolist()
    stamps = block.clocks.stamps(warp_set.access(at.name, True), warp_set.active_threads()).tolist()
    for offset, expected, stamp in zip(offsets, counts, stamps, strict=True):
        if at.memory is not None and len(block.mbarriers) < MOST_MBARRIERS:
            agent = block.clocks.readers + len(block.mbarriers)
            block.mbarriers[at.memory, offset] = MBarrier(
                _name(at, offset), block.site_of(at.name), expected, agent, block.clocks, stamp
            )


def _name(at: Pointer, offset: int) -> str:
    return f"{at.name}[{(offset - at.start) // 64}]"


@models("ptx_arrive_barrier", "ptx_cp_async_barrier_noinc")
def _arrive(warp_set: WarpSet, call: Node, barrier: Node) -> None:
    clocks = warp_set.block.clocks
    for mbarrier, users in mbarriers(warp_set, barrier):
        warps = (warp_set.active_threads()[users] // WARP).tolist()
        for warp in dict.fromkeys(warps):
            clock = clocks.release([warp])
            if "cp_async" in call.callee:
                clock[clocks.agent(warp, Engine.CP_ASYNC)] = clocks.now
            mbarrier.arrive(warps.count(warp), clock)


@models("ptx_cp_async_barrier")
def _signal_copies(warp_set: WarpSet, call: Node, barrier: Node) -> None:
    """Makes an mbarrier's phase cover the warps' earlier cp.async copies, without an arrival."""
    clocks = warp_set.block.clocks
    for mbarrier, _ in mbarriers(warp_set, barrier):
        clock = numpy.zeros_like(clocks.seen[0])
        clock[clocks.agent(numpy.array(warp_set.active_warps()), Engine.CP_ASYNC)] = clocks.now
        mbarrier.gathered = numpy.maximum(mbarrier.gathered, clock)


@models("mbarrier_expect_tx", "ptx_arrive_barrier_expect_tx")
def _expect(warp_set: WarpSet, call: Node, barrier: Node, count: Node, *remote: Node) -> None:
    if remote:
        warp_set.give_up_ordering("an arrival in another block")
    amounts = warp_set.of_active(values.as_integers(evaluate(warp_set, count)))
    for mbarrier, users in mbarriers(warp_set, barrier):
        mbarrier.add_bytes(int(amounts[users].sum()))
    if "arrive" in call.callee:
        _arrive(warp_set, call, barrier)


@models_blocking("mbarrier_wait_parity")
def _wait(warp_set: WarpSet, call: Node, barrier: Node, parity: Node) -> Waits:
    stated, clocks = evaluate(warp_set, parity), warp_set.block.clocks
    if warp_set.dependence_of(stated) == Dependence.UNKNOWN:
        warp_set.give_up_ordering("a parity that cannot be followed")
    parities = warp_set.of_active(values.as_integers(stated))
    for mbarrier, users in mbarriers(warp_set, barrier):
        has_passed = partial(mbarrier.has_passed, int(parities[users][0]))
        if not has_passed():
            yield Wait(has_passed, mbarrier)
        warps = sorted(set((warp_set.active_threads()[users] // WARP).tolist()))
        clocks.acquire(warps, mbarrier.published)
