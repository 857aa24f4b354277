"""Selects which of a file's test cases a rehearsal runs, and in what order."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from tld._protocol.rehearsal import RehearsalGoal

ENOUGH = 2  # how many calls of a kernel a rehearsal with a goal looks for
_MOST_CASES = 16  # of one test
_CASES_FOR_VARIETY = 3  # of one test, once each kernel that it may reach has been called
_MOST_FRUITLESS_CASES = 96  # cases in a row that reach no kernel for the first time


class Case(NamedTuple):
    """One test with one set of parameters."""

    file: str
    id: str  # pytest's node id, without the file
    test: str  # the top-level function or class
    is_uncertain: bool  # it is marked to be skipped, or to fail


class RunPlan(Protocol):
    """Says which parts of a file a rehearsal runs."""

    def wants_script(self) -> bool:
        """Returns whether to run the file as `__main__`."""

    def test_files(self) -> list[str]:
        """Returns the files whose tests are to be collected."""

    def run_cases(self, cases: list[Case], run_case: Callable[[Case], None]) -> None:
        """Calls `run_case` for those of the collected cases that are needed."""


def select_cases(
    cases: list[Case], goal: RehearsalGoal | None, calls: Counter[str], fatal: list[str]
) -> Iterator[Case]:
    """Yields the cases to run, skipping those that can add nothing to the goal.

    `calls` counts the calls of each kernel. The caller updates it as it runs the cases.
    """
    fruitless = 0
    for turn, case in _round_robin([case for case in cases if case.test not in fatal]):
        if goal:
            reachable = goal.kernels.get(case.test, [])
            fewest = min((calls[kernel] for kernel in reachable), default=ENOUGH)
            is_unpromising = turn >= _CASES_FOR_VARIETY or case.is_uncertain
            if fewest >= ENOUGH or (fewest > 0 and is_unpromising):
                continue
            if fruitless >= _MOST_FRUITLESS_CASES:
                return
        reached = len(calls)
        yield case
        fruitless = 0 if len(calls) > reached else fruitless + 1


def every_case(cases: list[Case], fatal: list[str]) -> Iterator[Case]:
    """Yields each case that a real run would run, then a few that are marked to skip or fail."""
    cases = [case for case in cases if case.test not in fatal]
    yield from (case for case in cases if not case.is_uncertain)
    marked = _round_robin([case for case in cases if case.is_uncertain])
    yield from (case for turn, case in marked if turn < _CASES_FOR_VARIETY)


def _round_robin(cases: list[Case]) -> Iterator[tuple[int, Case]]:
    """Yields the first case of each test before the second of any, with the round's number.

    Cases that are marked to be skipped or to fail come after all others.
    """
    for uncertain in (False, True):
        by_function: dict[str, list[Case]] = {}
        for case in cases:
            if case.is_uncertain == uncertain:
                by_function.setdefault(case.id.partition("[")[0], []).append(case)
        for turn, row in enumerate(itertools.zip_longest(*map(_spread, by_function.values()))):
            yield from ((turn, case) for case in row if case)


def _spread(cases: list[Case]) -> list[Case]:
    """Returns a test's first and last cases, then ever closer ones, as neighbours are alike."""
    last, order = len(cases) - 1, dict[int, None]()
    for parts in (1, 2, 4, 8, 16, 32):
        order.update(dict.fromkeys(last * part // parts for part in range(parts + 1)))
    return [cases[index] for index in order][:_MOST_CASES]
