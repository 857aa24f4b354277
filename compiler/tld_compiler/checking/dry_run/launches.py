"""Runs a sample of one launch's blocks."""

import math
from collections.abc import Set

from tld_compiler.checking.dry_run import blocks, values
from tld_compiler.checking.dry_run.calls import HostCall
from tld_compiler.checking.dry_run.execution import OutOfSteps
from tld_compiler.checking.dry_run.machine.barriers import WARP
from tld_compiler.checking.dry_run.machine.clocks import Clocks
from tld_compiler.checking.dry_run.machine.crews import Block, Crew, Pointer
from tld_compiler.checking.dry_run.machine.memories import GlobalMemory
from tld_compiler.checking.dry_run.machine.observations import Observations, Visit
from tld_compiler.checking.dry_run.models.copies import BoxMap
from tld_compiler.checking.dry_run.program import DeviceFunction
from tld_compiler.checking.dry_run.terms import Term
from tld_compiler.checking.dry_run.values import Value


class LaunchRun:
    def __init__(self, call: HostCall, kernel: DeviceFunction) -> None:
        self.call, self.kernel = call, kernel
        self.grid, self.shape = self._extents("blockIdx"), self._extents("threadIdx")
        self.threads = math.prod(self.shape)
        self.warps = -(-self.threads // WARP)
        self.tensors: dict[str, GlobalMemory] = {}  # as the last run left them
        self._crews = [list(range(self.warps))]

    def sample(self) -> list[tuple[int, ...]]:
        """The first block, the last, and the first one's neighbour along each axis."""
        if min(self.grid) <= 0:
            return []
        axes = range(len(self.grid))
        beside = [tuple(int(one == axis) for one in axes) for axis in axes if self.grid[axis] > 1]
        return list(dict.fromkeys([(0,) * len(axes), tuple(n - 1 for n in self.grid), *beside]))

    def run(
        self, most_steps: int, may_skip: bool, suspects: Set[object] = frozenset()
    ) -> Observations:
        """With `suspects`, it ends after the block in which the last of them is found."""
        steps = 0
        while True:
            found = Observations()
            found.steps = steps
            try:
                self._run_blocks(found, most_steps, may_skip, suspects)
            except OutOfSteps:
                found.gap(f"what follows the first {most_steps:,} steps")
                self.tensors = {}
            except blocks.CrewsMustSplit as split:
                inside = [[w for w in crew if w in split.warps] for crew in self._crews]
                outside = [[w for w in crew if w not in split.warps] for crew in self._crews]
                self._crews, steps = sorted(filter(None, inside + outside)), found.steps
                continue
            return found

    def crew(self, block: Block, warps: list[int], given: dict[Term, Value], index: Value) -> Crew:
        crew = Crew(block, warps, dict(given))
        places = {f"blockIdx.{axis}": place for axis, place in zip("xyz", index, strict=False)}
        rest = crew.threads
        for axis, extent in zip("xyz", self.shape, strict=False):
            places[f"threadIdx.{axis}"] = rest % extent if extent > 1 else 0
            rest = rest // extent
        for variable, axis in self.kernel.launched.items():
            crew.variables[variable] = places.get(axis, 0 if "Idx" in axis else values.OPAQUE)
        return crew

    def block(
        self, index: tuple[int, ...], clocks: Clocks, found: Observations, *limits: Value
    ) -> Block:
        is_real = not self.call.sampled and self.call.function.has_plain_host
        is_real = is_real and all(
            values.is_known(self.call.value(n)) for n in self.kernel.axes.values()
        )
        return Block(self.kernel, index, self.threads, clocks, found, is_real, *limits)

    def _run_blocks(
        self, found: Observations, most_steps: int, may_skip: bool, suspects: Set[object]
    ) -> None:
        given, visits = self.call.arguments(self.kernel, self.warps), list[Visit]()
        pointers = [one.tensor if isinstance(one, BoxMap) else one for one in given.values()]
        self.tensors = {p.name: p.memory for p in pointers if isinstance(p, Pointer) and p.memory}
        for index in self.sample():
            block = self.block(index, Clocks(self.warps, visits), found, most_steps, may_skip)
            blocks.run(block, [self.crew(block, warps, given, index) for warps in self._crews])
            is_ordered = self.kernel.orders_its_blocks or not block.clocks.are_reliable
            for memory in self.tensors.values():
                memory.shadow.end_block(is_ordered)
            if suspects and suspects <= found.faults.keys():
                return

    def _extents(self, kind: str) -> list[int]:
        stated = [self.kernel.axes.get(f"{kind}.{axis}") for axis in "xyz"]
        while len(stated) > 1 and stated[-1] is None:
            stated.pop()
        return [1 if extent is None else self.call.count(extent) for extent in stated]
