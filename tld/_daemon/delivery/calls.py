"""This module compares calls of a kernel by the text of its signature, and runs no Python."""

import ast
import math
from typing import Any

from tld._protocol import values
from tld._protocol.jobs import Elaborated
from tld._protocol.model import Dimension, Specialization
from tld._source.discovery import Parameters
from tld._store.build_records import BuildRecord

_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def repeatable(call: Specialization, parameters: Parameters, result: Elaborated) -> Specialization:
    """Returns a call as it is recorded: by keyword, without defaults or the launch's data."""
    given, calling = parameters.by_name(call), result.calling
    if given is None or result.canonical is None:
        return call
    by_position = parameters.positional_only or len(call.args) > len(parameters.positional)
    if call.args and by_position:
        return call
    constants = {
        constant.name: result.canonical.get(constant.name, "") for constant in calling.constants
    }
    if not all(constants.values()):
        return call
    kept = {name: value for name, value in given.items() if name not in calling.runtime}
    return call._replace(args=[], kwargs=kept | constants)


def differences(call: Specialization, parameters: Parameters, record: BuildRecord) -> list[str]:
    """Describes each argument of a call that is not what the record's library was built with."""
    asked, derivation = parameters.by_name(call), record.derivation
    if asked is None:
        return ["the arguments do not fit the signature"]
    stated = record.arguments if derivation is None else parameters.by_name(derivation.given) or {}
    built, required = stated | record.arguments, set(stated)
    if derivation:
        for constant in derivation.calling.constants:
            required.add(constant.name)
            built.setdefault(constant.name, "unknown")
            extent = (
                None if derivation.packed else _extent(asked.get(constant.parameter, ""), constant)
            )
            asked = asked if extent is None else {constant.name: extent} | asked
        for name in derivation.calling.runtime:
            asked.pop(name, None)
            required.discard(name)
    # What people write is in the module's scope, and may mean something else to a program.
    as_called = stated if derivation and derivation.given.args_from == "recorded" else {}
    found = [
        f"{name}={value} (built: {built.get(name, 'not given')})"
        for name, value in asked.items()
        if value not in (record.arguments.get(name), as_called.get(name))
    ]
    for name in sorted(required - asked.keys()):
        default = parameters.defaults.get(name)
        by_hand = None if as_called else stated.get(name)
        if default is None or (_described(default) != built[name] and default != by_hand):
            found.append(f"{name}={default or 'not given'} (built: {built[name]})")
    if parameters.takes_any_keyword and not found:  # the kernel can see the order of `**kwargs`
        extras = (asked.keys() & stated.keys()) - {*parameters.names}
        order, built_order = ([name for name in each if name in extras] for each in (asked, stated))
        if order != built_order:
            found.append(f"the order of {', '.join(order)} (built: {', '.join(built_order)})")
    return found


def options_of(call: Specialization) -> dict[str, Any]:
    """Merges a call's layers of options. A value that is no literal stands as its text."""
    merged: dict[str, Any] = {}
    for layer in call.options:
        for name, text in layer.items():
            value, known = literal(text), merged.get(name)
            if name == "pass_configs" and isinstance(value, dict):
                value = (known if isinstance(known, dict) else {"": known} if known else {}) | value
            elif name == "compile_flags" and value is not None:
                value = [*(known or []), *(value if isinstance(value, list | tuple) else [value])]
            elif name == "out_idx" and isinstance(value, int | tuple):
                value = [value] if isinstance(value, int) else list(value)
            if value is not None and (value or name == "out_idx"):
                merged[name] = value
    return merged


def literal(text: str) -> Any:
    """Returns the value of a Python literal, or the text itself if it is not one."""
    try:
        return ast.literal_eval(text.strip())
    except _UNREADABLE:
        return text


def _described(text: str) -> str | None:
    """Returns a literal as a program's argument of that value would be written, or None."""
    try:
        return values.describe(ast.literal_eval(text))
    except _UNREADABLE:
        return None


def _extent(tensor: str, dimension: Dimension) -> str | None:
    """Reads one size or stride from the text `tensor(shape, dtype[, strides])`."""
    try:
        match ast.parse(tensor, mode="eval").body:
            case ast.Call(ast.Name("shared"), [_, inner]):
                return _extent(ast.unparse(inner), dimension)
            case ast.Call(ast.Name("tensor"), [shape, _, *strides]):
                extents = ast.literal_eval(shape)
                if not dimension.is_stride:
                    return str(extents[dimension.axis])
                if strides:
                    return str(ast.literal_eval(strides[0])[dimension.axis])
                # A contiguous tensor may have any stride along an axis of one element.
                if extents[dimension.axis] > 1:
                    return str(math.prod(extents[dimension.axis + 1 :]))
    except (*_UNREADABLE, IndexError):
        pass
    return None
