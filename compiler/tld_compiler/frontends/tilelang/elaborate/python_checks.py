"""Watches a kernel's Python as it runs, for mistakes that leave no trace in the TIR."""

import dis
import linecache
import re
import sys
from typing import Any, NamedTuple

import tilelang.language as T
from tvm import tirx

from tld._protocol.model import Finding, Position, RelatedSite
from tld._rendering import shortened
from tld_compiler.frontends.tilelang.elaborate import advice
from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.private import builder, wording

_MOST_VALUES = 4  # how many values hover shows for one name
_LONGEST_VALUE = 80
_ENDLESS = 1024  # elements taken from a buffer by Python's own iteration
_IMMUTABLE = re.compile(r"Immutable variable `(\w+)` is used outside its defining region")
# Generic kernels test strings and lists, and call macros in comprehensions.
_HARMLESS = re.compile(r"^Python expression|<class '(list|tuple|dict)'>\) is unused")
_USE_A_VARIABLE = "help: make it with `T.alloc_var`, which can change at run time"


class _Binding(NamedTuple):
    """The Python value that a name holds, and the run-time loop or branch that bound it."""

    value: Any
    place: tuple[str, int]
    region: Any
    construct: Any
    overrides: "_Binding | None"  # the earlier binding, which holds where `region` does not run
    read_in: tuple[Any, list[Position]] | None = None  # the last loop that used it, and where


class _EmptyCall(NamedTuple):
    """A call of a macro that returned None."""

    macro: str
    end: Position
    place: Position
    scope: object


class _BuilderObserver:
    """Follows TileLang's builder through one prim_func. `builder.observe` calls its methods."""

    def __init__(self, state: builder.BuilderState) -> None:
        self.findings: list[Finding] = []
        self.names: dict[str, list[str]] = {}
        self.body: Any = None
        self.empty_call: _EmptyCall | None = None  # the last such call whose None may be used
        self.last_bound: dict[str, _Binding] = {}
        self._state = state
        self._scopes: dict[int, tuple[object, dict[str, _Binding]]] = {}
        _observers.append(self)

    def bound(self, name: str, value: Any, is_loop_target: bool) -> None:
        """Records a binding, and warns if a run-time loop has already read the old value."""
        if name == "_":
            return
        if value is None:
            self._check_result()
        self._note(name, value)
        state, bindings = self._state, self._bindings()
        region, former = state.region(), bindings.get(name)
        construct = state.construct(region)
        if former and former.region is region:
            former = former.overrides
        elif former and not (state.is_open(former.region) or former.construct is construct):
            former = None
        changes = former and not is_loop_target and _differ(former.value, value)
        binding = _Binding(value, state.place, region, construct, former if changes else None)
        if changes and former and former.read_in:
            loop, use = former.read_in
            if state.is_open(loop):  # the loop's next trip would need the new value
                self._report(_rebound(name, binding._replace(region=loop), use))
                binding = binding._replace(overrides=None)
        bindings[name] = self.last_bound[name] = binding

    def read(self, name: str, value: Any) -> None:
        """Warns of a name that was rebound inside a run-time loop or branch that has ended."""
        binding = self._bindings().get(name)
        if binding is None:
            self._note(name, value)
        elif binding.overrides and not self._state.is_open(binding.region):
            self._bindings()[name] = binding._replace(overrides=None)
            self._report(_rebound(name, binding, self._state.places))
        elif isinstance(value, int | float):
            region = self._state.region()
            if (
                region is not None
                and region is not binding.region
                and not builder.is_branch(region)
            ):
                self._bindings()[name] = binding._replace(read_in=(region, self._state.places))

    def stored(self, value: Any) -> None:
        if value is None:  # the native code would crash on it
            raise TypeError("cannot store None in a buffer")

    def tested(self, condition: Any) -> None:
        if condition is None:
            self._check_result()

    def discarded(self) -> None:
        self.empty_call = None

    def returned_nothing(self, macro: str, end: Position, call: Position) -> None:
        self.empty_call = _EmptyCall(macro, end, call, self._state.scope)

    def warned(self, message: str) -> None:
        if not _HARMLESS.search(message):
            first = message.strip().partition("\n")[0]
            self._report(self._here(Finding("suspicious-statement", first, "warning")))

    def finished(self, func: Any) -> None:
        self.body = func.body
        self._scopes.clear()

    def _check_result(self) -> None:
        """Warns that the None which is being used came from a macro without a `return`."""
        if (call := self.empty_call) and call.scope is self._state.scope:
            warning = Finding("", "", "warning", position=call.place)
            self._report(_missing_return(call, warning))

    def _bindings(self) -> dict[str, _Binding]:
        scope = self._state.scope
        _, bindings = self._scopes.setdefault(id(scope), (scope, {}))  # keeps `scope` alive
        return bindings

    def _note(self, name: str, value: Any) -> None:
        """Records a constant's value for hover."""
        if name and _is_constant(value) and self._is_users_code():
            macro = self._state.macro
            values = self.names.setdefault(f"{macro}.{name}" if macro else name, [])
            text = _shown(value)
            if text not in values and len(values) <= _MOST_VALUES:
                values.append(text)

    def _is_users_code(self) -> bool:
        file, _ = self._state.place
        return not self._state.is_draft and sites.is_users(file)

    def _here(self, finding: Finding) -> Finding:
        place, *calls = self._state.places
        remarks = [RelatedSite("in the macro called here", position=call) for call in calls]
        return finding._replace(position=place, related=remarks)

    def _report(self, finding: Finding) -> None:
        at = finding.position
        is_users = at is not None and sites.is_users(at.file)
        if is_users and not self._state.is_draft and finding not in self.findings:
            self.findings.append(finding)


_observers: list[_BuilderObserver] = []
_first_current = 0  # the index of the first observer of the current elaboration


def install() -> None:
    """Hooks into TileLang's builder. The server calls this once."""
    builder.observe(_BuilderObserver)
    _end_endless_iteration()


def start() -> None:
    """Begins an elaboration. What the import has seen is kept, for top-level prim_funcs."""
    global _first_current
    _first_current = len(_observers)


def findings(func: object) -> list[Finding]:
    """Returns the warnings from the run that built `func`."""
    return [finding for observer in _observers_of(func) for finding in observer.findings]


def names(func: object) -> dict[str, str]:
    """Returns for hover the values that each constant had while `func` was built."""
    return {
        name: ", ".join(shortened(values, _MOST_VALUES))
        for observer in _observers_of(func)
        for name, values in observer.names.items()
    }


def explain(error: BaseException, finding: Finding) -> Finding:
    """Returns a better finding for an exception, from what the builder was doing at the time."""
    callers = [remark for remark in finding.related if not _is_decorator(remark.position)]
    finding = finding._replace(message=wording.plain(finding.message), related=callers)
    if statement := builder.untranslatable(error):
        return finding._replace(position=statement)
    # A prim_func that failed at import is not the last one that ran, so look for its line.
    places = [finding.position, *(remark.position for remark in finding.related)]
    files = {place.file for place in places if place}
    for observer in reversed([observer for observer in _observers if observer.body is None]):
        call = observer.empty_call
        if call and call.place.file in files and re.search(r"\bNone|\bnull\b", finding.message):
            return _missing_return(call, finding._replace(notes=[finding.message]))
        expired = _IMMUTABLE.search(finding.message)
        if expired and (binding := observer.last_bound.get(expired[1])):
            return _expired(expired[1], binding, finding)
    return advice.with_advice_for(finding, error)


def _is_decorator(place: Position | None) -> bool:
    return place is not None and linecache.getline(place.file, place.line).lstrip().startswith("@")


def _observers_of(func: Any) -> list[_BuilderObserver]:
    """Returns the observers that built `func`, or else the last one of this elaboration."""
    own = [
        observer
        for observer in _observers
        if observer.body is not None and observer.body.same_as(func.body)
    ]
    current = _observers[_first_current:]
    return own or current[-1:]


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return 0 < len(value) <= 16 and all(map(_is_constant, value))
    return isinstance(value, int | float | str | tirx.IntImm | tirx.FloatImm | T.dtype)


def _shown(value: Any) -> str:
    if isinstance(value, T.dtype):
        return f"T.{value}"
    text = repr(value.value if isinstance(value, tirx.IntImm | tirx.FloatImm) else value)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."


def _differ(old: Any, new: Any) -> bool:
    """Returns whether a scalar changes in Python alone. TileLang checks its own variables."""
    scalars = int | float | tirx.PrimExpr
    if not isinstance(old, scalars) or not isinstance(new, scalars) or isinstance(new, tirx.Var):
        return False
    return isinstance(old, tirx.PrimExpr) or isinstance(new, tirx.PrimExpr) or bool(old != new)


def _rebound(name: str, binding: _Binding, use: list[Position]) -> Finding:
    assert binding.overrides is not None
    used_at, *macro_calls = use
    if builder.is_branch(binding.region):
        effect = "`if`, but the rebinding holds whatever the condition is"
    else:
        effect = "loop, but the rebinding happens once, however often the loop runs"
    return Finding(
        "rebound-name",
        f"`{name}` is an immutable Python value; it is rebound in a run-time {effect}",
        "warning",
        position=Position(*binding.place),
        related=[
            RelatedSite("bound before, here", position=Position(*binding.overrides.place)),
            RelatedSite("used here", position=used_at),
            *(RelatedSite("in the macro called here", position=call) for call in macro_calls),
        ],
        notes=[_USE_A_VARIABLE],
    )


def _expired(name: str, binding: _Binding, finding: Finding) -> Finding:
    return finding._replace(
        code="expired-name",
        message=f"the immutable `{name}` is used outside the block that last bound it",
        related=[RelatedSite("bound here", position=Position(*binding.place)), *finding.related],
        notes=[_USE_A_VARIABLE],
    )


def _missing_return(call: _EmptyCall, finding: Finding) -> Finding:
    remark = RelatedSite(f"help: `{call.macro}` ends here without a `return`", position=call.end)
    return finding._replace(
        code="missing-return",
        message=f"the result of the macro `{call.macro}` is used, but it returns None",
        related=[remark, *finding.related],
    )


def _end_endless_iteration() -> None:
    """Makes Python's iteration over a buffer raise, since `sum` or `in` would never return."""
    get_item = tirx.Buffer.__getitem__
    expected = 0

    def counting_get_item(self: Any, index: Any) -> Any:
        nonlocal expected
        if type(index) is int:
            expected = index + 1 if index in (0, expected) else 0
            if expected > _ENDLESS and not _is_subscript(sys._getframe(1)):
                raise TypeError(
                    f"iterating over the buffer `{self.name}` never ends; "
                    "index its elements, or loop with `T.serial`"
                )
        return get_item(self, index)

    tirx.Buffer.__getitem__ = counting_get_item


def _is_subscript(frame: Any) -> bool:
    return dis.opname[int(frame.f_code.co_code[frame.f_lasti])].startswith("BINARY")
