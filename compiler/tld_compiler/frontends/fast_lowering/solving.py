"""Gets the answers that take the real Z3: from the answer file, at once, or in the background.

A hard query takes Z3 up to a second, and many end in "unknown". So a fork solves each, while the
pass that asked goes on as if that were the answer. If a fork proves its query, the pass runs again.
"""

import os
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from tld_compiler.frontends.fast_lowering.answers import UNKNOWN, UNSATISFIABLE, AnswerFile
from tld_compiler.serving import process

Result = TypeVar("Result")


class Solving:
    """Answers the queries of one lowering."""

    def __init__(self, answers: AnswerFile) -> None:
        self.remembered = 0
        self.forked = 0
        self._answers = answers
        self._may_assume = False
        self._forks: deque[process.Fork] = deque()
        self._is_refuted = False

    def run_pass(self, run: Callable[[], Result]) -> Result:
        """Runs a pass with its hard queries in the background, and again if one is proved."""
        self._may_assume = True
        try:
            result = run()
        except Exception:
            if self._assumptions_hold():
                raise
        else:
            if self._assumptions_hold():
                return result
        return run()

    def answer(self, query: bytes, solve: Callable[[], int], is_hard: bool) -> int:
        """Returns a query's answer. Within `run_pass`, that of a hard one may be an assumption."""
        if (known := self._answers.recall(query)) is not None:
            self.remembered += 1
            return known
        if not (is_hard and self._may_assume):
            return self._solve(query, solve)

        def fail_if_proved() -> None:
            if self._solve(query, solve) == UNSATISFIABLE:
                os._exit(1)

        if len(self._forks) >= process.forks_at_once():
            self._wait_for_oldest()
        self._forks.append(process.Fork(fail_if_proved))
        self.forked += 1
        return UNKNOWN

    def _assumptions_hold(self) -> bool:
        """Stops assuming, waits for the forks, and returns whether none proved its query."""
        self._may_assume = False
        while self._forks:
            self._wait_for_oldest()
        was_refuted, self._is_refuted = self._is_refuted, False
        return not was_refuted

    def _wait_for_oldest(self) -> None:
        self._is_refuted |= self._forks.popleft().wait() != 0

    def _solve(self, query: bytes, solve: Callable[[], int]) -> int:
        answer = solve()
        self._answers.remember(query, answer)
        return answer
