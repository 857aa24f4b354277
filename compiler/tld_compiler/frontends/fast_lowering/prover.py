"""Speeds up lowering by sending a compiler's calls of the Z3 solver to the prover in `prover.cc`.

TVM asks Z3 whether formulas can be satisfied, and most can. The prover shows that by finding values
that satisfy them, and asks the real Z3 only about the others.
"""

import ctypes
import itertools
from functools import partial
from typing import Any, NamedTuple

from tld_compiler.frontends.fast_lowering.linking import LoadedLibrary
from tld_compiler.frontends.fast_lowering.solving import Solving
from tld_compiler.serving import process

TESTED_Z3 = "4.15.4"
PREFIXES = ("Z3_",)  # of the names of the functions whose calls are redirected

_Solve = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_FindAnswer = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool, _Solve, ctypes.c_void_p
)


class Counts(NamedTuple):
    """Counts how this process answered its queries."""

    witnessed: int = 0  # by finding values that satisfy the formula
    solved: int = 0  # by a new Z3 solver
    replayed: int = 0  # by Z3, after repeating all earlier calls on its context
    unconfirmed: int = 0  # answers that stock's Z3 might not have found within its budget
    inconclusive: int = 0  # queries that stock's Z3 might have settled, and a new solver did not


def problem_with(caller: LoadedLibrary) -> str:
    """Returns why the prover cannot replace Z3 for this shared library, or "" if it can."""
    if not caller.slots:
        return "this compiler loads no Z3"
    numbers = [ctypes.c_uint() for _ in range(4)]
    caller.functions.Z3_get_version(*map(ctypes.byref, numbers))
    version = ".".join(str(number.value) for number in numbers[:3])
    return "" if version == TESTED_Z3 else f"it has not been tested with Z3 {version}"


class Prover:
    """Redirects a library's calls of Z3 to the prover, which passes them on until switched on."""

    def __init__(self, native: ctypes.CDLL, caller: LoadedLibrary) -> None:
        """Takes the compiled `prover.cc` as `native`, and the library that calls Z3 as `caller`."""
        self._native = native
        native.function_name.restype = ctypes.c_char_p
        native.stand_in_for.restype = ctypes.c_size_t
        native.answer_counts.restype = ctypes.POINTER(ctypes.c_uint64)
        known = itertools.takewhile(bool, map(native.function_name, itertools.count()))
        names = [name.decode() for name in known]
        for number, name in enumerate(names):
            caller.redirect(name, native.stand_in_for(number, caller.functions[name]))
        self._caller = caller
        self._unknown_functions = caller.slots.keys() - names
        self._give_up = native.stand_in_for(len(names), None)

    def switch_on(self, solving: Solving) -> None:
        """Has the prover answer every call, until the process ends.

        `solving` supplies the answers that need the real Z3, and remembers them.
        """

        def find_answer(key: int, size: int, is_hard: bool, solve: Any, closure: int) -> int:
            # ctypes would swallow an exception, and return an arbitrary answer.
            try:
                return solving.answer(ctypes.string_at(key, size), partial(solve, closure), is_hard)
            except BaseException as error:
                process.give_up(f"the prover gives up: {error!r}")

        for name in self._unknown_functions:
            self._caller.redirect(name, self._give_up)
        self._callback = _FindAnswer(find_answer)
        self._native.switch_on(self._callback)

    def counts(self) -> Counts:
        return Counts(*self._native.answer_counts()[: len(Counts._fields)])
