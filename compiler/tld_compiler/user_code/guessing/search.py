"""Searches for arguments with which a kernel's Python runs to its end."""

import ast
import itertools
import linecache
import re
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from tld._errors import is_machine_failure
from tld_compiler.user_code.guessing.candidates import Candidates, is_record

Result = TypeVar("Result")
_Values = dict[str, Any]  # by parameter, or by `parameter.field` for a record

_MOST_TRIALS = 60
_SMALL_COUNT = 4
_VALUES_IN_PAIRS = 3  # how many values of each argument are tried when two change together


class MissingArguments(NamedTuple):
    """The arguments that a call lacks, and the function that takes them."""

    annotations: dict[str, Any]  # by name
    function: Any
    tree: ast.Module  # the function's syntax


def search(
    missing: MissingArguments,
    candidates: Candidates,
    small_counts: Collection[str],
    attempt: Callable[[dict[str, Any]], Result],
) -> Result:
    """Calls `attempt` with guessed keyword arguments until it returns, and returns its result.

    A change of values is kept if the function then fails on a later line. If no trial succeeds,
    this raises the failure that got furthest. `small_counts` names the parameters that are more
    likely to be a number of heads or the like than a long extent.
    """
    choices = _choices(missing, candidates, small_counts)
    values = {name: possible[0] for name, possible in choices.items()}
    changes: Iterator[_Values] = iter([{}])
    failure: Exception | None = None
    furthest: list[int] = []  # the line numbers on that failure's stack, outermost first
    for _ in range(_MOST_TRIALS):
        if (change := next(changes, None)) is None:
            break
        try:
            return attempt(_keyword_arguments(values | change, missing))
        except Exception as error:
            if is_machine_failure(error):
                raise
            file = missing.function.__code__.co_filename
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_code.co_filename == file]
            if failure is None or lines > furthest:
                failure, furthest, values = error, lines, values | change
                text = " ".join(linecache.getline(file, line) for line in lines)
                changes = _changes(choices, values, missing.tree, text)
    assert failure is not None
    raise failure


def _choices(
    missing: MissingArguments, candidates: Candidates, small_counts: Collection[str]
) -> dict[str, list[Any]]:
    choices = {}
    for name, annotation in missing.annotations.items():
        if is_record(annotation):
            for field, possible in candidates.for_fields(annotation).items():
                choices[f"{name}.{field}"] = possible
        else:
            choices[name] = candidates.for_parameter(name, annotation)
            if name in small_counts and choices[name][0] == candidates.usual_extent:
                choices[name].insert(0, _SMALL_COUNT)
    return choices


def _keyword_arguments(values: _Values, missing: MissingArguments) -> dict[str, Any]:
    """Returns `values` with the fields of each record put together."""
    kwargs = {name: value for name, value in values.items() if "." not in name}
    for name, annotation in missing.annotations.items():
        if is_record(annotation):
            prefix = f"{name}."
            own = (key for key in values if key.startswith(prefix))
            kwargs[name] = annotation(**{key.removeprefix(prefix): values[key] for key in own})
    return kwargs


def _changes(
    choices: dict[str, list[Any]], values: _Values, tree: ast.AST, failing_text: str
) -> Iterator[_Values]:
    """Yields changes to the arguments that the failing lines depend on: single ones, then pairs.

    A literal on those lines is tried first, since an `assert` often names the value that it wants.
    """
    literals: list[Any] = [int(digits) for digits in re.findall(r"\b[1-9]\d{0,5}\b", failing_text)]
    literals += re.findall(r"""["'](\w+)["']""", failing_text)
    options = {}
    for word in _with_sources(re.findall(r"[^\W\d]\w*", failing_text), tree):
        for name in (key for key in choices if key.partition(".")[0] == word):
            kind = type(values[name])
            named = [literal for literal in literals if type(literal) is kind]
            of_others = [value for value in values.values() if type(value) is kind is int]
            _, *less_likely = choices[name]
            options[name] = [*named, *less_likely, *of_others]
    single = ([{name: value} for value in possible] for name, possible in options.items())
    for one_for_each_argument in itertools.zip_longest(*single):
        yield from filter(None, one_for_each_argument)
    for one, other in itertools.combinations(options, 2):
        pairs = itertools.product(
            options[one][:_VALUES_IN_PAIRS], options[other][:_VALUES_IN_PAIRS]
        )
        yield from ({one: a, other: b} for a, b in pairs)


def _with_sources(names: list[str], tree: ast.AST) -> list[str]:
    """Returns `names`, followed by the names from which the function computes them."""
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    found = list(dict.fromkeys(names))
    for name in found:
        for assignment in assignments:
            if name in _names(assignment.targets[0]):
                found += [source for source in _names(assignment.value) if source not in found]
    return found


def _names(node: ast.AST) -> list[str]:
    return list(dict.fromkeys(inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)))
