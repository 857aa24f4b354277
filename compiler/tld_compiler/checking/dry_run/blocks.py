"""Runs one block: takes turns among its crews, and says so when none can go on."""

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.checking.dry_run import execution
from tld_compiler.checking.dry_run.machine.barriers import WARP, Gathering, MBarrier
from tld_compiler.checking.dry_run.machine.crews import RETURNED, Block, Crew, Wait
from tld_compiler.checking.dry_run.machine.observations import block_name, when


class CrewsMustSplit(Exception):
    """Some warps of a crew wait for what its other warps would do further on."""

    def __init__(self, warps: list[int]) -> None:
        self.warps = warps


def run(block: Block, crews: list[Crew]) -> None:
    running = {crew: execution.run(crew, block.kernel.body) for crew in crews}
    waits: dict[Crew, Wait] = {}
    ended: list[int] = []
    while running:
        ready = [crew for crew in running if crew not in waits or waits[crew].is_over()]
        for crew in ready:
            waits.pop(crew, None)
            if wait := next(running[crew], None):
                waits[crew] = wait
            else:
                del running[crew]
                ended += crew.warps
        if ready:
            continue
        _split_if_divergent(waits)
        if not block.clocks.are_reliable:
            waits.clear()  # what has no model may have signalled
        elif not _ends_by_exits(block, waits, ended):
            _report_deadlock(block, waits)
            return


def _split_if_divergent(waits: dict[Crew, Wait]) -> None:
    for crew in waits:
        live = crew.threads if crew.gone is None else crew.threads[crew.gone != RETURNED]
        if not set(crew.active_warps()).issuperset((live // WARP).tolist()):
            raise CrewsMustSplit(crew.active_warps())


def _ends_by_exits(block: Block, waits: dict[Crew, Wait], ended: list[int]) -> bool:
    """The hardware lets a barrier pass once the others have ended, but CUDA does not promise it."""
    absent = sorted(block.barriers.live.intersection(ended))
    block.barriers.leave(absent)
    freed = [crew for crew, wait in waits.items() if wait.is_over()]
    # Under warp specialization, TileLang itself leaves a grid's sync to the consumers.
    if freed and not block.waits_on_data and "sync_grid" not in block.kernel.callees:
        crew = freed[0]
        site = block.barriers.first_mismatch.get(crew.warps[0], crew.site)
        finding = Finding(
            "deadlock",
            "only some threads reach this barrier, so the block may hang",
            "warning",
            site,
            notes=[
                f"{_threads(crew)} wait more often than thread {absent[0] * WARP}",
                "help: move the sync out of the condition or the loop that the others skip",
            ],
        )
        block.found.fault(("deadlock", site), finding)
    return bool(freed)


def _report_deadlock(block: Block, waits: dict[Crew, Wait]) -> None:
    if block.waits_on_data or any(crew.has_partial_warp() for crew in waits):
        block.found.gap("what follows a wait that rests on data, or on a warp's own lanes")
        return
    crew, *others = sorted(waits, key=lambda crew: not _has_begun(waits[crew].barrier))
    barrier = waits[crew].barrier
    remarks = [
        RelatedSite(f"{_threads(other)} wait here", other.site) for other in others if other.site
    ]
    if isinstance(barrier, MBarrier) and barrier.site:
        remarks.insert(0, RelatedSite("its count is set here", barrier.site))
    finding = Finding(
        "deadlock",
        f"this wait never ends: {barrier.shortfall()}",
        "warning",
        crew.site,
        related=remarks,
        notes=[
            f"{_threads(crew)} of {block_name(block.index)} wait here{when(crew.trips)}",
            *(f"{_threads(one)} wait too: {waits[one].barrier.shortfall()}" for one in others[:2]),
            "help: match each count to the threads that arrive, and each parity to its phase",
        ],
    )
    block.found.fault(("deadlock", crew.site), finding)


def _has_begun(barrier: Gathering | MBarrier) -> bool:
    """A barrier that is partly served is the likelier cause."""
    return isinstance(barrier, MBarrier) and bool(barrier.arrivals or barrier.bytes_due)


def _threads(crew: Crew) -> str:
    threads = crew.active_threads()
    return f"threads {threads[0]} to {threads[-1]}"
