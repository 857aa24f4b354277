"""Proposes edits that often fix a TileLang kernel. The daemon tries each before it offers it."""

import ast
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tld._source.kernel_text import KernelText, Rewrite, Tunable, together

_POLICIES = ("FullRow", "FullCol", "Square")
_THREADS = (128, 256, 64, 512, 32)
_ACCUMULATORS = ("float32", "int32")
_MOST_STAGES_TRIED = 6
_MOST_TUNABLES = 3


class CandidateFix(NamedTuple):
    """An edit that has not been tried yet."""

    words: str
    change: Rewrite


class Failure(NamedTuple):
    """The error that a fix is wanted for."""

    code: str  # of the diagnostic
    lines: set[int]  # the lines that the diagnostic names
    kernel_lines: set[int]  # the lines that the kernel's statements come from
    room: float = 1.0  # the target's shared memory, divided by what the kernel needs


def candidate_fixes(text: KernelText, failure: Failure) -> list[list[CandidateFix]]:
    """Returns candidates grouped by kind, starting with the kind that costs least at run time.

    One working candidate of a kind is enough.
    """
    kernel = _Proposer(text, failure)
    for_layouts = [kernel.policies, kernel.threads, kernel.larger_tiles, kernel.shared_memory]
    kinds: dict[str, list[Callable[[], Iterator[CandidateFix]]]] = {
        "layout": [*for_layouts, kernel.accumulators],
        "lowering": [
            kernel.accumulators,
            *(for_layouts if kernel.blames_tiles else []),
            kernel.no_pipeline,
        ],
        "device-compile": [kernel.accumulators],
        "shared-memory-limit": [kernel.fewer_stages, kernel.smaller_tiles],
        "thread-limit": [kernel.threads],
    }
    found = ([one for one in kind() if one.change.tried] for kind in kinds.get(failure.code, []))
    return list(filter(None, found))


class _Proposer:
    """Proposes fixes for one failure, with a method for each kind of fix."""

    def __init__(self, text: KernelText, failure: Failure) -> None:
        self._text = text
        self._failure = failure
        self._calls = _calls_on(text.tree, failure.kernel_lines)
        self._blamed = _calls_on(text.tree, failure.lines)
        self._allocations = {
            node.value: node.targets[0].id
            for node in ast.walk(text.tree)
            if isinstance(node, ast.Assign)
            and isinstance(node.targets[0], ast.Name)
            and isinstance(node.value, ast.Call)
            and node.value in self._calls
            and _name(node.value) in ("alloc_fragment", "alloc_shared")
            and node.value.args
        }
        self._blamed_tiles = [call for call in self._allocations if call in self._blamed]
        self.blames_tiles = any(_name(call).startswith(("gemm", "reduce")) for call in self._blamed)

    def policies(self) -> Iterator[CandidateFix]:
        gemms = [call for call in self._calls if _name(call) == "gemm" and call.args]
        for name in _POLICIES if gemms else ():
            policy = f"{_module(gemms[0])}GemmWarpPolicy.{name}"
            changes = []
            for gemm in gemms:
                stated = _keyword(gemm, "policy")
                if stated is None:
                    last = gemm.keywords[-1].value if gemm.keywords else gemm.args[-1]
                    if name != "Square":  # the default
                        changes.append(self._text.appending(last, f", policy={policy}"))
                elif ast.unparse(stated) != policy:
                    changes.append(self._text.replacing(stated, policy))
            where = "the gemm" if len(gemms) == 1 else "each gemm"
            yield CandidateFix(f"policy={policy} on {where}", together(changes))

    def threads(self) -> Iterator[CandidateFix]:
        for stated in self._stated("Kernel", "threads"):
            for count in _THREADS:
                yield CandidateFix(f"threads={count}", self._with_value(stated, count))

    def fewer_stages(self) -> Iterator[CandidateFix]:
        for stated in self._stated("Pipelined", "num_stages"):
            tunable = self._text.tunable(stated)
            # Some of the memory does not shrink with the stages, so no more than this can fit.
            most = int(tunable.value * self._failure.room) if tunable else _MOST_STAGES_TRIED
            for count in range(most, 0, -1)[:_MOST_STAGES_TRIED]:
                yield CandidateFix(f"num_stages={count}", self._with_value(stated, count))

    def no_pipeline(self) -> Iterator[CandidateFix]:
        for stated in self._stated("Pipelined", "num_stages"):
            for count in (1, 0):
                yield CandidateFix(f"num_stages={count}", self._with_value(stated, count))

    def larger_tiles(self) -> Iterator[CandidateFix]:
        # An extent that is odd or small is the likelier cause.
        for tunable in sorted(self._extents(), key=lambda one: math.gcd(one.value, 64))[
            :_MOST_TUNABLES
        ]:
            is_power_of_two = tunable.value.bit_count() == 1
            if not is_power_of_two:
                sizes = {math.ceil(tunable.value / 16) * 16, 1 << tunable.value.bit_length()}
            else:
                sizes = {tunable.value * 2, max(tunable.value * 2, 16)}
            for size in sorted(sizes - {tunable.value}):
                yield self._resized(tunable, size)

    def smaller_tiles(self) -> Iterator[CandidateFix]:
        for tunable in sorted(self._extents(), key=lambda one: -one.value)[:_MOST_TUNABLES]:
            if tunable.value % 32 == 0:
                yield self._resized(tunable, tunable.value // 2)

    def shared_memory(self) -> Iterator[CandidateFix]:
        accumulators = self._accumulators(self._calls)
        for call in self._blamed_tiles:
            if _name(call) == "alloc_fragment" and call not in accumulators:
                function = f"{_module(call)}alloc_shared"
                words = f"`{self._allocations[call]}` in {function}"
                yield CandidateFix(words, self._text.replacing(call.func, function))

    def accumulators(self) -> Iterator[CandidateFix]:
        for call in self._accumulators(self._blamed):
            stated = _keyword(call, "dtype") or next(iter(call.args[1:]), None)
            for dtype in _ACCUMULATORS:
                if stated and dtype not in ast.unparse(stated):
                    words = f"{dtype} for the accumulator `{self._allocations[call]}`"
                    yield CandidateFix(words, self._text.replacing(stated, f'"{dtype}"'))

    def _accumulators(self, calls: list[ast.Call]) -> list[ast.Call]:
        gemms = (call for call in calls if "gemm" in _name(call) and len(call.args) > 2)
        names = {ast.unparse(gemm.args[2]) for gemm in gemms}
        return [call for call, name in self._allocations.items() if name in names]

    def _stated(self, function: str, keyword: str) -> list[ast.expr]:
        """Returns the values of a keyword in at most two calls of a function, blamed ones first."""
        calls = [call for call in self._calls if _name(call) == function]
        blamed_first = sorted(calls, key=lambda call: call not in self._blamed)
        return [value for call in blamed_first if (value := _keyword(call, keyword))][:2]

    def _with_value(self, stated: ast.expr, value: int) -> Rewrite:
        tunable = self._text.tunable(stated)
        if tunable is None:
            return self._text.replacing(stated, str(value))
        return Rewrite([], []) if tunable.value == value else self._text.setting(tunable, value)

    def _extents(self) -> list[Tunable]:
        """Returns the tunables in the shapes of the blamed tiles."""
        shapes = (call.args[0] for call in self._blamed_tiles)
        extents = (one for shape in shapes for one in getattr(shape, "elts", [shape]))
        tunables = (tunable for extent in extents for tunable in self._text.tunables_behind(extent))
        distinct = {tunable.name or tunable.value: tunable for tunable in tunables}
        return [
            tunable for tunable in distinct.values() if tunable.value > (0 if tunable.name else 1)
        ]

    def _resized(self, tunable: Tunable, size: int) -> CandidateFix:
        if tunable.name:
            return CandidateFix(f"{tunable.name}={size}", self._text.setting(tunable, size))
        # The loops and the slices over a tile spell out the same number.
        same = [
            node
            for block in ast.walk(self._text.tree)
            if isinstance(block, ast.With) and block.items[0].context_expr in self._calls
            for node in ast.walk(block)
            if isinstance(node, ast.Constant)
            and node.value == tunable.value
            and node not in self._stated("Kernel", "threads")
        ]
        changes = [self._text.replacing(node, str(size)) for node in same]
        return CandidateFix(
            f"{size} in place of each {tunable.value} in the kernel", together(changes)
        )


def _calls_on(tree: ast.Module, lines: set[int]) -> list[ast.Call]:
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.lineno in lines]
    return sorted(calls, key=lambda call: call.lineno)


def _name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _module(call: ast.Call) -> str:
    """Returns the prefix of a call's function: `T.`, or whatever the file calls that module."""
    return ast.unparse(call.func).removesuffix(_name(call))


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
