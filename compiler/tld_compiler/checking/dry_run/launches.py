"""Runs a sample of one launch's blocks."""

import math
from collections.abc import Set

from tld_compiler.checking.dry_run import blocks, values
from tld_compiler.checking.dry_run.calls import HostCall
from tld_compiler.checking.dry_run.execution import OutOfSteps
from tld_compiler.checking.dry_run.machine.clocks import WARP, Clocks
from tld_compiler.checking.dry_run.machine.memories import GlobalMemory
from tld_compiler.checking.dry_run.machine.observations import Access, Observations
from tld_compiler.checking.dry_run.machine.warp_sets import Block, Pointer, WarpSet
from tld_compiler.checking.dry_run.models.copies import TensorMap
from tld_compiler.checking.dry_run.program import DeviceFunction
from tld_compiler.checking.dry_run.tir import Node
from tld_compiler.checking.dry_run.values import Value


class LaunchRun:
    """The dry run of one launch, with its grid and block evaluated for one call."""

    def __init__(self, call: HostCall, kernel: DeviceFunction) -> None:
        self.call, self.kernel = call, kernel
        self.grid, self.shape = self._extents("blockIdx"), self._extents("threadIdx")
        self.threads = math.prod(self.shape)
        self.warps = -(-self.threads // WARP)
        self.tensors: dict[str, GlobalMemory] = {}  # as the last run left them
        self._warp_sets = [list(range(self.warps))]

    def sample(self) -> list[tuple[int, ...]]:
        """Returns the first block, the last, and the first one's neighbour along each axis."""
        if min(self.grid) <= 0:
            return []
        axes = range(len(self.grid))
        beside = [tuple(int(one == axis) for one in axes) for axis in axes if self.grid[axis] > 1]
        return list(dict.fromkeys([(0,) * len(axes), tuple(n - 1 for n in self.grid), *beside]))

    def run(
        self,
        most_steps: int,
        may_skip: bool,
        suspects: Set[object] = frozenset(),
        most_blocks: int | None = None,
    ) -> Observations:
        """Runs the sampled blocks, and returns what was observed.

        If `suspects` holds the keys of faults, the run stops as soon as all of them are confirmed.
        """
        steps = 0
        while True:
            observations = Observations()
            observations.steps = steps
            try:
                self._run_blocks(
                    self.sample()[:most_blocks], observations, most_steps, may_skip, suspects
                )
            except OutOfSteps:
                observations.gap(f"what follows the first {most_steps:,} steps", gave_up=True)
                self.tensors = {}
            except blocks.WarpSetMustSplit as split:
                inside = [[w for w in warp_set if w in split.warps] for warp_set in self._warp_sets]
                outside = [
                    [w for w in warp_set if w not in split.warps] for warp_set in self._warp_sets
                ]
                self._warp_sets, steps = sorted(filter(None, inside + outside)), observations.steps
                continue
            return observations

    def warp_set(
        self, block: Block, warps: list[int], given: dict[Node, Value], index: Value
    ) -> WarpSet:
        """Creates a warp set with its parameters, block index and thread indices bound."""
        warp_set = WarpSet(block, warps, dict(given))
        places = {f"blockIdx.{axis}": place for axis, place in zip("xyz", index, strict=False)}
        rest = warp_set.threads
        for axis, extent in zip("xyz", self.shape, strict=False):
            places[f"threadIdx.{axis}"] = rest % extent if extent > 1 else 0
            rest = rest // extent
        for variable, axis in self.kernel.launched.items():
            warp_set.variables[variable] = places.get(axis, 0 if "Idx" in axis else values.UNKNOWN)
        return warp_set

    def block(
        self,
        index: tuple[int, ...],
        clocks: Clocks,
        observations: Observations,
        most_steps: int = 0,
        may_skip: bool = False,
    ) -> Block:
        call = self.call
        is_real = not call.sampled and call.function.has_plain_host and self.has_exact_extents()
        return Block(
            self.kernel, index, self.threads, clocks, observations, is_real, most_steps, may_skip
        )

    def has_exact_extents(self) -> bool:
        """Returns whether the grid and the block depend on no scalar that was made up."""
        return all(values.is_exact(self.call.value(extent)) for extent in self.kernel.axes.values())

    def _run_blocks(
        self,
        indices: list[tuple[int, ...]],
        observations: Observations,
        most_steps: int,
        may_skip: bool,
        suspects: Set[object],
    ) -> None:
        given, accesses = self.call.arguments(self.kernel, self.warps), list[Access]()
        pointers = [one.tensor if isinstance(one, TensorMap) else one for one in given.values()]
        self.tensors = {p.name: p.memory for p in pointers if isinstance(p, Pointer) and p.memory}
        for index in indices:
            block = self.block(
                index, Clocks(self.warps, accesses), observations, most_steps, may_skip
            )
            blocks.run(
                block, [self.warp_set(block, warps, given, index) for warps in self._warp_sets]
            )
            is_ordered = self.kernel.orders_its_blocks or not block.clocks.are_reliable
            if self.kernel.orders_its_blocks and math.prod(self.grid) > 1:
                observations.gap("races between blocks, since they may wait for each other")
            for memory in self.tensors.values():
                memory.shadow.end_block(is_ordered)
            if suspects and suspects <= observations.faults.keys():
                return

    def _extents(self, kind: str) -> list[int]:
        """Returns the extents of `blockIdx` or `threadIdx`, up to the last axis that is used."""
        stated = [self.kernel.axes.get(f"{kind}.{axis}") for axis in "xyz"]
        while len(stated) > 1 and stated[-1] is None:
            stated.pop()
        return [1 if extent is None else self.call.count(extent) for extent in stated]
