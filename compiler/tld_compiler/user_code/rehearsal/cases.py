"""Which of a file's test cases are worth running, and in what order."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from tld._protocol.rehearsal import RehearsalGoal

ENOUGH = 2  # calls of a kernel that a rehearsal goal at
_MOST_CASES = 16  # of one test
_CASES_FOR_VARIETY = 3  # of one test, once each kernel that it may reach has been called
_PATIENCE = 96  # cases in a row that reach no kernel for the first time


class Case(NamedTuple):
    file: str
    id: str  # pytest's, without the file
    test: str  # the top-level function or class
    is_uncertain: bool  # it is marked to be skipped, or to fail


class Agenda(Protocol):
    def wants_script(self) -> bool: ...

    def test_files(self) -> list[str]: ...

    def go_through(self, cases: list[Case], run: Callable[[Case], None]) -> None:
        """Run those that are needed."""


def select_cases(
    cases: list[Case], goal: RehearsalGoal | None, calls: Counter[str], fatal: list[str]
) -> Iterator[Case]:
    """`calls` counts those of each kernel, and grows as the cases are run."""
    in_vain = 0
    for turn, case in _in_turns([case for case in cases if case.test not in fatal]):
        if goal:
            reachable = goal.kernels.get(case.test, [])
            fewest = min((calls[kernel] for kernel in reachable), default=ENOUGH)
            if fewest >= ENOUGH or (fewest and (turn >= _CASES_FOR_VARIETY or case.is_uncertain)):
                continue
            if in_vain >= _PATIENCE:
                return
        reached = len(calls)
        yield case
        in_vain = 0 if len(calls) > reached else in_vain + 1


def _in_turns(cases: list[Case]) -> Iterator[tuple[int, Case]]:
    """The first case of each test comes before the second of any, and doubtful ones come last."""
    for doubtful in (False, True):
        by_function: dict[str, list[Case]] = {}
        for case in cases:
            if case.is_uncertain == doubtful:
                by_function.setdefault(case.id.partition("[")[0], []).append(case)
        for turn, row in enumerate(itertools.zip_longest(*map(_spread, by_function.values()))):
            yield from ((turn, case) for case in row if case)


def _spread(cases: list[Case]) -> list[Case]:
    """The first, the last, then ever closer between them: neighbours mostly take one path."""
    last, order = len(cases) - 1, dict[int, None]()
    for parts in (1, 2, 4, 8, 16, 32):
        order.update(dict.fromkeys(last * part // parts for part in range(parts + 1)))
    return [cases[index] for index in order][:_MOST_CASES]
