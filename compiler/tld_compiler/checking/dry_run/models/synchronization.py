"""Barriers, mbarriers, and the groups in which background work is waited for."""

from functools import partial

import numpy

from tld._protocol.model import Finding
from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, number, pointer
from tld_compiler.checking.dry_run.machine import witnesses
from tld_compiler.checking.dry_run.machine.barriers import WARP, Gathering, MBarrier
from tld_compiler.checking.dry_run.machine.clocks import MOST_MBARRIERS, THREAD_MASK, Engine
from tld_compiler.checking.dry_run.machine.crews import Crew, Pointer, Wait, Waits
from tld_compiler.checking.dry_run.machine.witnesses import Party
from tld_compiler.checking.dry_run.models.registry import models, models_waiting
from tld_compiler.checking.dry_run.terms import Term
from tld_compiler.checking.dry_run.values import Doubt, Value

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


def gather(crew: Crew, numbers: Value, threads: int | None, waits: bool = True) -> Waits:
    """The active warps arrive at hardware barriers, each at that of its first thread."""
    if crew.has_partial_warp() and threads is None and crew.doubt == Doubt.NONE:
        _divergent_lanes(crew)
    by_number: dict[int, list[int]] = {}
    if values.is_uniform(numbers):
        by_number[int(values.as_integers(numbers))] = crew.active_warps()
    else:
        for warp in crew.active_warps():
            first = numbers[numpy.searchsorted(crew.threads, warp * WARP)]
            by_number.setdefault(int(values.as_integers(first)), []).append(warp)
    joined = [
        gathering
        for one, warps in by_number.items()
        for gathering in crew.block.barriers.arrive(one, threads, list(warps), waits, crew.site)
    ]
    for gathering in joined if waits else []:
        if not gathering.is_over:
            yield Wait(partial(_is_over, gathering), gathering)


def _is_over(gathering: Gathering) -> bool:
    return gathering.is_over


def _divergent_lanes(crew: Crew) -> None:
    absent = int(crew.threads[~crew.mask][0])
    finding = Finding(
        "deadlock",
        "only some threads of a warp reach this barrier, so the block may hang",
        "warning",
        crew.site,
        notes=[
            f"thread {crew.active_threads()[0]} waits here, and thread {absent} does not",
            "help: move the sync out of the condition",
        ],
    )
    crew.block.found.fault(("deadlock", crew.site), finding)


@models_waiting("tvm_storage_sync")
def _storage_sync(crew: Crew, call: Term, scope: Term, *named: Term) -> Waits:
    if scope.value != "warp":
        threads = number(crew, named[1]) if len(named) > 1 else None
        yield from gather(crew, evaluate(crew, named[0]) if named else 0, threads)


@models_waiting("__syncthreads", "sync_grid", "cluster_sync", "cluster_wait")
@models_waiting("syncthreads_count", "syncthreads_and", "syncthreads_or")
def _sync_block(crew: Crew, call: Term, *_: Term) -> Waits:
    yield from gather(crew, 0, None)


@models("cluster_arrive", "cluster_arrive_relaxed")
def _half_of_a_cluster_sync(crew: Crew, call: Term) -> None:
    """The wait that follows stands for both."""


@models("named_barrier_arrive")
def _arrive_named(crew: Crew, call: Term, barrier: Term, threads: Term) -> None:
    list(gather(crew, evaluate(crew, barrier), number(crew, threads), waits=False))


@models(*_COMMITS)
def _commit(crew: Crew, call: Term) -> None:
    crew.block.clocks.commit(crew.active_warps(), _COMMITS[call.callee])


@models(*_WAITS)
def _wait_for_groups(crew: Crew, call: Term, *arguments: Term) -> None:
    pending = number(crew, arguments[0]) if arguments else 0
    crew.block.clocks.wait(crew.active_warps(), _WAITS[call.callee], pending)


def mbarriers(crew: Crew, term: Term) -> list[tuple[MBarrier, Value]]:
    """Each that the active threads name, with which of them name it."""
    at, found = pointer(crew, term), []
    if crew.doubt_about(at.offset) == Doubt.OPAQUE:
        at = at._replace(memory=None)
    offsets = crew.of_active(values.as_integers(at.offset))
    for offset in dict.fromkeys(offsets.tolist()):
        if barrier := crew.block.mbarriers.get((at.memory, offset)):
            found.append((barrier, offsets == offset))
            _check_set_up(crew, barrier, crew.active_threads()[offsets == offset])
        else:
            crew.block.lose_order("an mbarrier that cannot be followed")
    return found


def _check_set_up(crew: Crew, barrier: MBarrier, threads: Value) -> None:
    clocks, setter = crew.block.clocks, barrier.set_up & THREAD_MASK
    is_early = clocks.seen[threads // WARP, clocks.agent(setter // WARP)] < barrier.set_up
    if is_early.any():
        setting = Party(clocks.visit_at(barrier.set_up), setter)
        using = Party(crew.visit(setting.visit.name), int(threads[is_early][0]))
        witnesses.race(crew, setting, using, f"`{barrier.name}`")


@models("ptx_init_barrier_thread_count")
def _init(crew: Crew, call: Term, barrier: Term, count: Term) -> None:
    at, block = pointer(crew, barrier), crew.block
    counts = crew.of_active(values.as_integers(evaluate(crew, count))).tolist()
    offsets = crew.of_active(values.as_integers(at.offset)).tolist()
    stamps = block.clocks.stamps(crew.visit(at.name, True), crew.active_threads()).tolist()
    for offset, expected, stamp in zip(offsets, counts, stamps, strict=True):
        if at.memory is not None and len(block.mbarriers) < MOST_MBARRIERS:
            agent = block.clocks.readers + len(block.mbarriers)
            block.mbarriers[at.memory, offset] = MBarrier(
                _name(at, offset), block.site_of(at.name), expected, agent, block.clocks, stamp
            )


def _name(at: Pointer, offset: int) -> str:
    return f"{at.name}[{(offset - at.start) // 64}]"


@models("ptx_arrive_barrier", "ptx_cp_async_barrier_noinc")
def _arrive(crew: Crew, call: Term, barrier: Term) -> None:
    clocks = crew.block.clocks
    for mbarrier, naming in mbarriers(crew, barrier):
        warps = (crew.active_threads()[naming] // WARP).tolist()
        for warp in dict.fromkeys(warps):
            clock = clocks.release([warp])
            if "cp_async" in call.callee:
                clock[clocks.agent(warp, Engine.CP_ASYNC)] = clocks.now
            mbarrier.arrive(warps.count(warp), clock)


@models("ptx_cp_async_barrier")
def _signal_copies(crew: Crew, call: Term, barrier: Term) -> None:
    """It counts as no arrival, but holds the phase open until the copies are there."""
    clocks = crew.block.clocks
    for mbarrier, _ in mbarriers(crew, barrier):
        clock = numpy.zeros_like(clocks.seen[0])
        clock[clocks.agent(numpy.array(crew.active_warps()), Engine.CP_ASYNC)] = clocks.now
        mbarrier.gathered = numpy.maximum(mbarrier.gathered, clock)


@models("mbarrier_expect_tx", "ptx_arrive_barrier_expect_tx")
def _expect(crew: Crew, call: Term, barrier: Term, count: Term, *remote: Term) -> None:
    if remote:
        crew.block.lose_order("an arrival in another block")
    amounts = crew.of_active(values.as_integers(evaluate(crew, count)))
    for mbarrier, naming in mbarriers(crew, barrier):
        mbarrier.add_bytes(int(amounts[naming].sum()))
    if "arrive" in call.callee:
        _arrive(crew, call, barrier)


@models_waiting("mbarrier_wait_parity")
def _wait(crew: Crew, call: Term, barrier: Term, parity: Term) -> Waits:
    stated, clocks = evaluate(crew, parity), crew.block.clocks
    if crew.doubt_about(stated) == Doubt.OPAQUE:
        crew.block.lose_order("a parity that cannot be followed")
    parities = crew.of_active(values.as_integers(stated))
    for mbarrier, naming in mbarriers(crew, barrier):
        has_passed = partial(mbarrier.has_passed, int(parities[naming][0]))
        if not has_passed():
            yield Wait(has_passed, mbarrier)
        warps = sorted(set((crew.active_threads()[naming] // WARP).tolist()))
        clocks.acquire(warps, mbarrier.published)
