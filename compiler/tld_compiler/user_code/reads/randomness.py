"""Notices user code that draws random numbers which another run would not draw.

A generator that the code makes is noticed when the operating system seeds it. The shared generators
of `random`, NumPy and torch are noticed by a change of their state, whoever draws from them.
"""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from tld_compiler.user_code.reads.callers import watch
from tld_compiler.user_code.reads.clock import volatile_listener
from tld_compiler.user_code.reads.input_log import input_log

with contextlib.suppress(ImportError):  # an interpreter that lacks NumPy has no compiler either
    import numpy.random


class _SharedGenerator:
    """Watches the state of one library's global generator."""

    def __init__(self, name: str, read_state: Callable[[], Any]) -> None:
        self._name = name
        self._read_state = read_state
        self._is_seeded = False
        self.state = read_state()
        input_log().probes.append(self.note_draws)

    def note_draws(self) -> None:
        """Notes a use if the state has changed since the last look."""
        before, self.state = self.state, self._read_state()
        if self.state != before:
            self.note_use()

    def note_use(self) -> None:
        """Notes a volatile read, unless there is a seed that no volatile read can have set."""
        if not self._is_seeded or input_log().has_volatile_reads():
            input_log().note_volatile_read(f"it draws random numbers from {self._name}")

    def follow_seeding(self, *modules: Any, name: str) -> None:
        """Wraps the seeding function `name`, which each of the modules exports."""
        original = getattr(modules[0], name)

        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> Any:
            self.note_draws()
            result = original(*args, **kwargs)
            self._is_seeded = next(iter([*args, *kwargs.values()]), None) is not None
            self.state = self._read_state()
            return result

        for module in modules:
            setattr(module, name, seed)


def install() -> None:
    """Watches the shared generators, and the operating system's source of seeds."""
    _follow_random()
    if "numpy.random" in sys.modules:
        _follow_numpy()
    if torch := sys.modules.get("torch"):
        _follow_torch(torch)
    drawing = volatile_listener("it takes random numbers from the operating system")
    for owner, name in ((os, "urandom"), (os, "getrandom"), (random, "_urandom")):
        watch(owner, name, drawing)

    def seeding(frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (args[1] if len(args) > 1 else kwargs.get("a")) is None:
            drawing(frame, args, kwargs)

    watch(random.Random, "seed", seeding)


def _new_seed() -> int:
    """Returns a fresh seed. Without one, all workers of a server would draw the same numbers."""
    return int.from_bytes(os.urandom(4))


def _follow_random() -> None:
    generator = _SharedGenerator("`random`", random.getstate)
    generator.follow_seeding(random, name="seed")
    # Python seeds it anew in a fork, but each kernel must go on from where the import stopped.
    os.register_at_fork(
        before=generator.note_draws, after_in_child=lambda: random.setstate(generator.state)
    )


def _follow_numpy() -> None:
    def state() -> Any:
        _, key, *rest = numpy.random.get_state()
        return numpy.asarray(key).tobytes(), rest

    numpy.random.seed(_new_seed())
    _SharedGenerator("NumPy", state).follow_seeding(numpy.random, name="seed")


def _follow_torch(torch: Any) -> None:
    def state() -> bytes:
        with torch._C.DisableTorchFunction():
            return bytes(torch.default_generator.get_state().numpy().data)

    torch.default_generator.manual_seed(_new_seed())
    generator = _SharedGenerator("torch", state)
    generator.follow_seeding(torch, torch.random, name="manual_seed")
    for module in (torch, torch.random):
        watch(module, "initial_seed", lambda *_: generator.note_use())
