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
    """Returns each argument by name, defaults included, or raises `BadRequest`.

    Parameters in `optional` need no value. With `extras_allowed`, keywords that are no parameter
    are kept, as for the `T.const` names of an eager kernel.
    """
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
    """Raises `BadRequest` if the call of a bare prim_func has any arguments."""
    if call.args or call.kwargs:
        raise BadRequest("bad-argument", f"`{call.name}` is a prim_func, and takes no arguments")


def takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()
    )


def reject_unknown(call: Call, accepted: list[str]) -> None:
    """Raises `BadRequest` for a keyword that is not accepted, and suggests the nearest one."""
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
    """Returns a value's text for a report: a tensor's or function's expression, else its repr."""
    if hasattr(value, "shape") or callable(value):
        with contextlib.suppress(values.Undescribable):
            if not isinstance(value, str):
                return values.describe(value)
    return _ADDRESS.sub("", repr(value))


def canonical(arguments: dict[str, Any]) -> dict[str, str] | None:
    """Returns expressions that give these arguments again, or None if one has no expression."""
    try:
        _, expressions = values.describe_call([], arguments)
    except values.Undescribable:
        return None
    return expressions
