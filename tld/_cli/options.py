"""Defines the options that several commands share, and reads their values."""

import ast
import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from tld._client import connection
from tld._errors import UsageError
from tld._protocol import targets
from tld._protocol.requests import Selection

Command = TypeVar("Command", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
places_argument = click.argument(
    "places", metavar="[PATH_OR_ADDRESS]...", nargs=-1, type=click.Path()
)
address_argument = click.argument("address", type=click.Path())


def specialization_options(command: Command) -> Command:
    """Adds the options `target`, `arg` and `pass_config`, which `selections` takes."""
    for option in (
        click.option(
            "--pass-config", multiple=True, metavar="KEY=VALUE", help="A pass config. Repeatable."
        ),
        click.option(
            "--arg",
            multiple=True,
            metavar="NAME=EXPR",
            help="A kernel argument, as a Python expression. Repeatable.",
        ),
        click.option(
            "--target",
            multiple=True,
            metavar="T",
            help="sm_90a and the like, c, or TileLang's JSON form. Repeatable.",
        ),
    ):
        command = option(command)
    return command


def selections(places: Sequence[str], target: Sequence[str], **chosen: Any) -> list[Selection]:
    """Returns a selection for each `--target`."""
    return [_for_target(places, one, **chosen) for one in dict.fromkeys(target) or [None]]


def selection(places: Sequence[str], **chosen: Any) -> Selection:
    """Returns the selection of a command that takes only one `--target`."""
    only, *others = selections(places, **chosen)
    if others:
        raise UsageError("this takes one --target")
    return only


def script_words(script: str, may_be_module: bool = False) -> list[str]:
    """Splits the value of `--run` into a script and its arguments."""
    try:
        words = [script] if os.path.isfile(script) else shlex.split(script)
    except ValueError as error:
        raise UsageError(f"cannot read --run {script}: {error}") from None
    program = words[0] if words else script
    if not os.path.isfile(program) and not (may_be_module and program == "-m"):
        raise UsageError(f"no such script: {program}")
    return words


def _for_target(
    places: Sequence[str], target: str | None, arg: Sequence[str], pass_config: Sequence[str]
) -> Selection:
    options = {}
    try:
        if canonical := targets.canonical(target):
            options["target"] = repr(canonical)
    except targets.TargetError as error:
        raise UsageError(str(error)) from None
    if pass_config:
        configs = _pairs(pass_config, "--pass-config KEY=VALUE")
        options["pass_configs"] = repr({name: _literal(configs[name]) for name in sorted(configs)})
    kwargs = _pairs(arg, "--arg NAME=EXPR")
    return Selection(connection.current_context(), list(places) or ["."], kwargs, options)


def _pairs(given: Sequence[str], form: str) -> dict[str, str]:
    pairs = {}
    for pair in given:
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value:
            raise UsageError(f"expected {form}, not `{pair}`")
        pairs[name] = value
    return pairs


def _literal(text: str) -> object:
    """Reads a pass config's value as a Python literal, or else as a string."""
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text
