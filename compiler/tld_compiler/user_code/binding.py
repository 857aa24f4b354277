"""Matches a call's arguments to a kernel function's parameters, and describes them."""

import contextlib
import difflib
import inspect
import re
from typing import Any

from tld._protocol import values
from tld_compiler.frontends.interface import BadRequest, Call

_ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>)")


def bind(
    call: Call, signature: inspect.Signature, optional: set[str], extras_allowed: bool
) -> dict[str, Any]:
    """Each argument by name, defaults included. An eager kernel also takes its `T.const` names."""
    parameters = signature.parameters
    extras = {name: value for name, value in call.kwargs.items() if name not in parameters}
    if not extras_allowed and not takes_any_keyword(signature):
        reject_unknown(call, list(parameters))
    try:
        known = {name: value for name, value in call.kwargs.items() if name not in extras}
        bound = signature.bind_partial(*call.args, **known)
    except TypeError as error:
        raise BadRequest("bad-argument", f"`{call.name}`: {error}") from None
    bound.apply_defaults()
    if missing := [name for name in parameters if name not in bound.arguments.keys() | optional]:
        raise BadRequest("bad-argument", f"`{call.name}` needs a value for {', '.join(missing)}")
    arguments = {
        name: value
        for name, value in bound.arguments.items()
        if parameters[name].kind is not inspect.Parameter.VAR_KEYWORD
    } | extras
    call.bound.update(arguments)
    return arguments


def reject_any(call: Call) -> None:
    if call.args or call.kwargs:
        raise BadRequest("bad-argument", f"`{call.name}` is a prim_func, and takes no arguments")


def takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()
    )


def reject_unknown(call: Call, accepted: list[str]) -> None:
    for name in call.kwargs:
        if name not in accepted:
            nearest = difflib.get_close_matches(name, accepted, n=1)
            hint = (
                f"did you mean `{nearest[0]}`?"
                if nearest
                else f"it takes {', '.join(accepted) or 'none'}"
            )
            raise BadRequest("bad-argument", f"`{call.name}` has no argument `{name}`; {hint}")


def shown(value: Any) -> str:
    """A repr, without addresses, and except where that would be the word `buffer`."""
    if hasattr(value, "shape") or callable(value):
        with contextlib.suppress(values.Undescribable):
            if not isinstance(value, str):
                return values.describe(value)
    return _ADDRESS.sub("", repr(value))


def canonical(arguments: dict[str, Any]) -> dict[str, str] | None:
    try:
        return values.describe_call([], arguments)[1]
    except values.Undescribable:
        return None
