"""Evaluates the Python expressions that a specialization gives as arguments and options."""

import ast
import contextlib
import importlib
import itertools
import math
from typing import Any

from tld._protocol import values
from tld._protocol.model import Specialization
from tld._protocol.values import objects
from tld_compiler.frontends.interface import BadRequest, Options

MAX_SWEEP = 4096
_WRITTEN_BY_PEOPLE = ("cli", "directive", "settings")
# The expressions that tld writes use these builtins, even if the user's module rebinds the names.
_BUILTINS = {kind.__name__: kind for kind in (float, complex, range, set, frozenset)}


class Sweep(tuple[Any, ...]):
    """The value of `sweep(...)`: alternatives for one argument."""

    def __new__(cls, *choices: Any) -> "Sweep":
        return super().__new__(cls, choices)


def names_in(specialization: Specialization) -> set[str]:
    """Returns the module's top-level names that the specialization's expressions may use."""
    options = [text for _, text in _options(specialization)]
    names = set()
    for text in [*specialization.args, *specialization.kwargs.values(), *options]:
        try:
            nodes = list(ast.walk(ast.parse(text.strip(), mode="eval")))
        except (SyntaxError, ValueError):
            continue
        names |= {node.id for node in nodes if isinstance(node, ast.Name)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and ":" in node.value:
                _, dotted_name = node.value.split(":", 1)  # as in `lookup("module:Class.field")`
                names.add(dotted_name.partition(".")[0])
    return names


def _options(specialization: Specialization) -> list[tuple[str, str]]:
    return [item for layer in specialization.options for item in layer.items()]


class Evaluator:
    """Evaluates a specialization's arguments in the namespace of the kernel's module.

    `provided` has the frontend's names, such as `T`. Raises `BadRequest` for a bad expression.
    """

    def __init__(
        self, specialization: Specialization, module: dict[str, Any], provided: dict[str, Any]
    ) -> None:
        self._specialization = specialization
        self._module = module
        helpers = provided | _BUILTINS | {"sweep": Sweep, "instance": objects.instance}
        helpers |= {"lookup": self._lookup, "constant": self._constant, "shared": {}.setdefault}
        by_people = specialization.args_from in _WRITTEN_BY_PEOPLE
        self._scope = helpers | module if by_people else module | helpers
        self.args = [self._evaluate(text, text) for text in specialization.args]
        self.kwargs = {
            name: self._evaluate(text, f"{name}={text}")
            for name, text in specialization.kwargs.items()
        }
        unfilled = [name for name, value in self.kwargs.items() if value is ...]
        if by_people and unfilled:
            raise BadRequest("bad-argument", f"fill in {', '.join(unfilled)}: `...` is no value")

    def expansion(self) -> list[Specialization]:
        """Returns a specialization for each combination of the sweeps, or none without sweeps."""
        texts = self._specialization.kwargs
        choices = {
            name: [f"({texts[name]})[{index}]" for index in range(len(value))]
            for name, value in self.kwargs.items()
            if isinstance(value, Sweep)
        }
        count = math.prod(map(len, choices.values()))
        if not 0 < count <= MAX_SWEEP:
            raise BadRequest(
                "bad-argument", f"a sweep takes 1 to {MAX_SWEEP} combinations, not {count}"
            )
        return [
            self._specialization._replace(kwargs=texts | dict(zip(choices, chosen, strict=True)))
            for chosen in itertools.product(*choices.values())
            if choices
        ]

    def options(self) -> Options:
        """Returns the layers of options, evaluated and merged."""
        merged = Options()
        for name, text in _options(self._specialization):
            value = self._evaluate(text, f"{name}={text}")
            if value is not None:
                _merge(merged, name, value)
        return merged

    def _evaluate(self, text: str, shown: str) -> Any:
        try:
            return eval(compile(text.strip(), "<argument>", "eval"), self._scope)
        except Exception as error:
            reason = error.msg if isinstance(error, SyntaxError) else error
            raise BadRequest("bad-argument", f"cannot evaluate `{shown}`: {reason}") from None

    def _lookup(self, reference: str) -> Any:
        """Returns the object that a reference of the form `module:dotted.name` stands for."""
        module, _, name = reference.partition(":")
        first, *rest = name.split(".")
        in_program = module in ("__main__", "__mp_main__", self._module.get("__name__"))
        found = (
            self._module[first] if in_program else getattr(importlib.import_module(module), first)
        )
        for part in rest:
            found = getattr(found, part)
        return found

    def _constant(self, reference: str, copy: Any) -> Any:
        """Returns the module's own object if it has the same state as `copy`, and else `copy`."""
        with contextlib.suppress(LookupError, AttributeError, values.Undescribable):
            found = self._lookup(reference)
            state, wanted = (values.describe(objects.state_of(each)) for each in (found, copy))
            if type(found) is type(copy) and state == wanted:
                return found
        return copy


def _merge(options: Options, name: str, value: Any) -> None:
    if name == "target":
        options.target = value
    elif name == "out_idx" and isinstance(value, int | list | tuple):
        options.out_idx = value if isinstance(value, int) else list(value)
    elif name == "pass_configs" and isinstance(value, dict):
        options.pass_configs.update(value)
    elif name == "compile_flags" and isinstance(value, str | list | tuple):
        options.compile_flags += [value] if isinstance(value, str) else value
    else:
        raise BadRequest("bad-option", f"`{name}` cannot be {value!r}")
