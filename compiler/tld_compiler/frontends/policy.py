"""The rules that hold for every frontend: whose target counts, and what a failure means."""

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
    """The target to build for, and the kernel's own. One that is stated replaces even a bad one."""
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
    """`lower_here` is for a unit that only this process can lower as the user's would."""
    lowered = None
    if lower_here:
        with audit.children_allowed():
            lowered = lower_here()._replace(is_customized=True)
        # Anything that the file ran may have had a say.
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
    send(lowered)
    send(next(iter(guarded(lambda: [gather()], send)), Facts()))
    send(next(iter(guarded(lambda: [listing()], send)), Listing()))


def guarded(analysis: Callable[[], Iterable[Item]], send: Send) -> list[Item]:
    """IR that an analysis does not expect must not cost the user a kernel that compiles."""
    try:
        return list(analysis())
    except Exception as error:
        if is_machine_failure(error):  # a result without this part must not be stored
            raise ToolchainError(f"an analysis cannot run here: {error!r}") from None
        send(Log(f"an analysis failed, and is left out:\n{traceback.format_exc()}"))
        return []


def blame_the_machine_for(error: Exception | None, compiler: str) -> None:
    """Raise for an error in lowering that must not be stored as the kernel's result."""
    if isinstance(error, ImportError | OSError) or is_machine_failure(error):
        raise ToolchainError(f"{compiler} cannot lower here: {error!r}")
