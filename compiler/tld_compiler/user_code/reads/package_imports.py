"""Charges what an installed package reads while it is imported to that package alone.

Many look at the clock, at /proc or at the GPUs as they load. That concerns a kernel only if it goes
on to use the package.
"""

import importlib
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any

from tld_compiler.user_code.reads.input_log import THE_TOOLCHAIN, InputLog


def install(log: InputLog) -> None:
    """Wraps the function through which Python loads every module."""
    bootstrap: Any = importlib._bootstrap
    load = bootstrap._load_unlocked

    def load_module(spec: ModuleSpec) -> Any:
        package, origin = spec.name.partition(".")[0], spec.origin or ""
        if log.is_toolchain(origin) or origin in ("built-in", "frozen"):
            package = THE_TOOLCHAIN
        elif log.is_users_module(spec.name, origin):
            package = ""
        with log.importing(package):
            module = load(spec)
        if not (package or isinstance(spec.loader, SourceFileLoader)):
            # This module did not run one statement at a time, so probe for its random draws now.
            log.note_volatile_read(log.take_volatile_read())
        return module

    bootstrap._load_unlocked = load_module
