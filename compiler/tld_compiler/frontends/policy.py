"""Decides alike for every frontend whose target counts, and what a failure means."""

import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tld._errors import is_machine_failure
from tld._protocol import targets
from tld._protocol.dry_runs import Listing
from tld._protocol.jobs import Elaborated, Facts, Log, Lowered, Unit
from tld_compiler.frontends import tir_identity
from tld_compiler.frontends.interface import Call, Send, ToolchainError
from tld_compiler.user_code import binding
from tld_compiler.user_code.sandbox import audit

Item = TypeVar("Item")


class CompileReached(BaseException):
    """Stops a function that goes on to compile the kernel that it has built."""

    def __init__(self, made: Any, options: Any) -> None:
        self.made, self.options = made, options


def targets_of(call: Call, own: Any, canonical: Callable[[Any], str | None]) -> tuple[str, str]:
    """Returns the target to build for, and the kernel's own target.

    A target that is stated from outside replaces the kernel's own, even a bad one.
    """
    stated = canonical(call.options.target)
    try:
        own = canonical(own)
    except targets.TargetError:
        if not stated:
            raise
    return stated or own or call.program.default_target, str(own or "")


def elaborated(
    unit: Unit, arguments: dict[str, Any], lower_here: Callable[[], Lowered] | None
) -> Elaborated:
    """Returns the result of an elaboration.

    `lower_here` is given where user code has customized lowering, which must then run in this
    process.
    """
    lowered = None
    if lower_here:
        with audit.children_allowed():
            lowered = lower_here()._replace(is_customized=True)
        # Any code that the file ran may have changed the result, so the result is part of the key.
        made = [lowered.device_source, lowered.host_source, lowered.embedding, lowered.findings]
        unit = tir_identity.with_own_lowering(unit, made)
    return Elaborated(
        args={name: binding.shown(value) for name, value in arguments.items()},
        canonical=binding.canonical(arguments),
        unit=unit,
        lowered=lowered,
    )


def send_lowering(
    lowered: Lowered, gather: Callable[[], Facts], listing: Callable[[], Listing], send: Send
) -> None:
    """Sends a lowering, then its facts and its listing, which are empty if their analysis fails."""
    send(lowered)
    send(guarded_value(gather, Facts(), send))
    send(guarded_value(listing, Listing(), send))


def guarded(analysis: Callable[[], Iterable[Item]], send: Send) -> list[Item]:
    """Runs an analysis, and logs its failure instead of raising it.

    IR that an analysis does not expect must not cost the user a kernel that compiles.
    """
    try:
        return list(analysis())
    except Exception as error:
        if is_machine_failure(error):  # a result without this part must not be stored
            raise ToolchainError(f"an analysis cannot run here: {error!r}") from None
        send(Log(f"an analysis failed, and is left out:\n{traceback.format_exc()}"))
        return []


def guarded_value(analysis: Callable[[], Item], default: Item, send: Send) -> Item:
    """Runs an analysis with one result as `guarded` does, and returns `default` if it fails."""
    results = guarded(lambda: [analysis()], send)
    return results[0] if results else default


def raise_if_machine_failure(error: Exception | None, compiler: str) -> None:
    """Raises ToolchainError for an error that must not be stored as the kernel's result."""
    if isinstance(error, ImportError | OSError) or is_machine_failure(error):
        raise ToolchainError(f"{compiler} cannot lower here: {error!r}")
