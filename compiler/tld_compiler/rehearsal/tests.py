"""Calls a module's tests as pytest would, without pytest's own start-up."""

import contextlib
import inspect
import itertools
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from tld_compiler.rehearsal.stub import Stub

MAX_CASES = 16  # of one test


class Case(NamedTuple):
    run: Callable[[], object]
    doubtful: bool  # it is marked to be skipped, or to fail


def cases(namespace: dict[str, Any]) -> Iterator[Case]:
    """The first case of each test comes before the second of any."""
    shared = _marks(namespace.get("pytestmark", []))
    each_test = [_cases_of(test, marks, namespace) for test, marks in _tests(namespace, shared)]
    for turn in itertools.zip_longest(*each_test):
        yield from filter(None, turn)


def _tests(namespace: dict[str, Any], shared: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    for name, value in list(namespace.items()):
        if getattr(value, "__module__", None) != namespace["__name__"]:
            continue
        marks = shared + _marks(getattr(value, "pytestmark", []))
        if inspect.isfunction(value) and name.startswith("test"):
            yield value, marks
        elif inspect.isclass(value) and (name.startswith("Test") or hasattr(value, "setUp")):
            with contextlib.suppress(Exception):
                instance = value()
                getattr(instance, "setUp", lambda: None)()
                for method in (getattr(instance, n) for n in dir(value) if n.startswith("test")):
                    yield method, marks + _marks(getattr(method, "pytestmark", []))


def _marks(given: Any) -> list[Any]:
    listed = given if isinstance(given, list | tuple) else [given]
    return [getattr(given, "mark", given) for given in listed if not isinstance(given, Stub)]


def _cases_of(test: Any, marks: list[Any], namespace: dict[str, Any]) -> list[Case]:
    try:
        axes = [
            _rows(*mark.args[:2], **mark.kwargs) for mark in marks if mark.name == "parametrize"
        ]
    except Exception:
        return []
    found = []
    for rows in itertools.islice(itertools.product(*axes), MAX_CASES):
        values = {name: value for row, _ in rows for name, value in row.items()}
        own = marks + [mark for _, row_marks in rows for mark in row_marks]
        found.append(Case(partial(_call, test, values, namespace), any(map(_casts_doubt, own))))
    return found


def _rows(argnames: Any, argvalues: Any, **_: Any) -> list[tuple[dict[str, Any], list[Any]]]:
    single = isinstance(argnames, str) and "," not in argnames
    names = argnames.replace(",", " ").split() if isinstance(argnames, str) else argnames
    rows = []
    for row in itertools.islice(argvalues, MAX_CASES):
        is_param = type(row).__name__ == "ParameterSet"
        values = row.values if is_param else [row] if single else row
        rows.append((dict(zip(names, values, strict=True)), _marks(row.marks if is_param else [])))
    return rows


def _casts_doubt(mark: Any) -> bool:
    if mark.name not in ("skip", "skipif", "xfail"):
        return False
    return mark.name == "skip" or all(mark.args)


def _call(function: Any, values: dict[str, Any], namespace: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters
    needed = (
        n
        for n, parameter in parameters.items()
        if parameter.default is parameter.empty or n in values
    )
    return function(**{n: values[n] if n in values else _fixture(n, namespace) for n in needed})


def _fixture(name: str, namespace: dict[str, Any]) -> Any:
    if name == "tmp_path":
        return pathlib.Path(tempfile.mkdtemp())
    if name == "monkeypatch" and "pytest" in sys.modules:
        return sys.modules["pytest"].MonkeyPatch()
    defined = namespace.get(name)
    if not hasattr(defined, "__wrapped__"):
        return Stub(name)
    request = Stub()
    for attribute in ("_fixture_function_marker", "_pytestfixturefunction"):
        if params := getattr(getattr(defined, attribute, None), "params", None):
            vars(request)["param"] = params[0]
    value = _call(inspect.unwrap(defined), {"request": request}, namespace)  # type: ignore[arg-type]
    return next(value) if inspect.isgenerator(value) else value
