"""Models barriers, mbarriers, and the commit and wait of asynchronous work."""

from functools import partial

import numpy

from tld._protocol.model import Finding
from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, pointer, uniform_int
from tld_compiler.checking.dry_run.machine import faults
from tld_compiler.checking.dry_run.machine.barriers import BarrierPhase, MBarrier, RegisterRequest
from tld_compiler.checking.dry_run.machine.clocks import MOST_MBARRIERS, WARP, Engine
from tld_compiler.checking.dry_run.machine.faults import ThreadAccess
from tld_compiler.checking.dry_run.machine.warp_sets import Pointer, Wait, Waits, WarpSet
from tld_compiler.checking.dry_run.models.registry import models, models_blocking
from tld_compiler.checking.dry_run.tir import Node
from tld_compiler.checking.dry_run.values import Dependence, Value

_COMMITS = {
    "ptx_commit_group": [Engine.CP_ASYNC],
    "warpgroup_commit_batch": [Engine.WGMMA],
    "tma_store_arrive": [Engine.TMA_STORE, Engine.TMA_STORE_WRITES],
}
_BARRIER_NUMBERS = range(16)
_REGISTER_COUNTS = range(24, 257, 8)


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
    if not _are_valid_operands(warp_set, list(by_number), threads, values.is_exact(numbers)):
        warp_set.give_up_ordering("a barrier whose number or count is not valid")
        return
    joined = [
        phase
        for one, warps in by_number.items()
        for phase in warp_set.block.barriers.arrive(one, threads, list(warps), waits, warp_set.site)
    ]
    for phase in joined if waits else []:
        if not phase.is_over:
            yield Wait(partial(_is_over, phase), phase)


def _are_valid_operands(
    warp_set: WarpSet, numbers: list[int], threads: int | None, is_exact: bool
) -> bool:
    """Reports a barrier's number or count that PTX does not allow."""
    invalid = [number for number in numbers if number not in _BARRIER_NUMBERS]
    if invalid and is_exact:
        message = f"this names barrier {invalid[0]}, and a block has only barriers 0 to 15"
        faults.invalid_operand(warp_set, message, "reuse a free number, or use an mbarrier")
    elif threads and threads % WARP:
        message = f"this barrier's count is {threads}, which is no multiple of {WARP}"
        faults.invalid_operand(warp_set, message, "let whole warps take part, and count them all")
    return not invalid and not (threads and threads % WARP)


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
def _storage_sync(
    warp_set: WarpSet,
    call: Node,
    scope: Node,
    number: Node | None = None,
    count: Node | None = None,
) -> Waits:
    if scope.value == "cluster":
        yield from _cluster_sync(warp_set, call)
    elif scope.value != "warp":
        numbers = evaluate(warp_set, number) if number else 0
        yield from arrive_at_barrier(warp_set, numbers, _thread_count(warp_set, count))


def _thread_count(warp_set: WarpSet, count: Node | None) -> int | None:
    """Evaluates a barrier's count. Returns None for the whole block, which 0 means too."""
    if count is None:
        return None
    if not values.is_exact(evaluate(warp_set, count)):
        warp_set.give_up_ordering("a barrier whose count depends on data")
    return uniform_int(warp_set, count) or None


@models_blocking("__syncthreads", "sync_grid")
@models_blocking("syncthreads_count", "syncthreads_and", "syncthreads_or")
def _sync_block(warp_set: WarpSet, call: Node, *_: Node) -> Waits:
    yield from arrive_at_barrier(warp_set, 0, None)


@models("cluster_arrive", "cluster_arrive_relaxed")
def _cluster_arrive(warp_set: WarpSet, call: Node) -> None:
    """Arrives at the cluster's barrier. A relaxed arrival orders memory only with a fence."""
    block = warp_set.block
    has_fence = block.kernel.has_fence or "ptx_fence_barrier_init" in block.kernel.callees
    releases = has_fence or "relaxed" not in call.callee
    block.barriers.arrive_at_cluster(warp_set.active_warps(), releases)


@models_blocking("cluster_wait")
def _cluster_wait(warp_set: WarpSet, call: Node) -> Waits:
    """Waits until the other warps have arrived. They need not have reached their own waits."""
    for warp in warp_set.active_warps():
        phase = warp_set.block.barriers.cluster_phase_of(warp)
        if not phase.is_over:
            yield Wait(partial(_is_over, phase), phase)
        warp_set.block.clocks.acquire([warp], phase.clock)


@models_blocking("cluster_sync")
def _cluster_sync(warp_set: WarpSet, call: Node) -> Waits:
    _cluster_arrive(warp_set, call)
    yield from _cluster_wait(warp_set, call)


@models_blocking("set_max_nreg")
def _set_register_limit(warp_set: WarpSet, call: Node, count: Node, increases: Node) -> Waits:
    """Models `setmaxnreg`, whose increase blocks until the block's pool has the registers."""
    request = RegisterRequest(warp_set.block.registers, warp_set.active_warps(), count.value)
    if count.value not in _REGISTER_COUNTS:
        message = f"`setmaxnreg` takes a multiple of 8 from 24 to 256, and not {count.value}"
        faults.invalid_operand(warp_set, message, "round the count down to a multiple of 8")
    while increases.value and not request.fits() and warp_set.block.clocks.are_reliable:
        yield Wait(request.fits, request)
    request.grant()


@models_blocking("named_barrier_arrive")
def _arrive_named(warp_set: WarpSet, call: Node, number: Node, count: Node) -> Waits:
    numbers, threads = evaluate(warp_set, number), _thread_count(warp_set, count)
    yield from arrive_at_barrier(warp_set, numbers, threads, waits=False)


@models(*_COMMITS)
def _commit(warp_set: WarpSet, call: Node) -> None:
    for engine in _COMMITS[call.callee]:
        warp_set.block.clocks.commit(warp_set.active_warps(), engine)


@models("ptx_wait_group")
def _wait_for_copies(warp_set: WarpSet, call: Node, count: Node) -> None:
    """Waits for cp.async groups. With 0 this is `cp.async.wait_all`, which commits by itself."""
    clocks, warps = warp_set.block.clocks, warp_set.active_warps()
    if (pending := uniform_int(warp_set, count)) == 0:
        clocks.commit(warps, Engine.CP_ASYNC)
    clocks.wait(warps, Engine.CP_ASYNC, pending)


@models("warpgroup_wait", "wait_wgmma")
def _wait_for_wgmma(warp_set: WarpSet, call: Node, count: Node) -> None:
    warp_set.block.clocks.wait(warp_set.active_warps(), Engine.WGMMA, uniform_int(warp_set, count))


@models("tma_store_wait")
def _wait_for_stores(
    warp_set: WarpSet, call: Node, count: Node | None = None, only_reads: Node | None = None
) -> None:
    """Waits for TMA stores. The default form, `wait_group.read`, waits only for their reads."""
    clocks, warps = warp_set.block.clocks, warp_set.active_warps()
    pending = uniform_int(warp_set, count) if count else 0
    clocks.wait(warps, Engine.TMA_STORE, pending)
    if only_reads and not only_reads.value:
        clocks.wait(warps, Engine.TMA_STORE_WRITES, pending)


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
    clocks = warp_set.block.clocks
    is_early = ~clocks.have_seen(threads // WARP, barrier.set_up)
    if is_early.any():
        setting = ThreadAccess(clocks.access_at(barrier.set_up), barrier.set_up)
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
