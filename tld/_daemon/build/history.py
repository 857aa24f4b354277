"""This module records why a kernel was rebuilt, by comparing the inputs of its successive keys."""

import difflib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.stages.outcome import Outcome
from tld._protocol import fingerprints

_BUILDS_KEPT = 16
_DIFF_LINES = 60  # that are shown
_COMPARED_LINES = 500  # from the first change on; difflib's time grows with the square of this


class _Build(NamedTuple):
    key: str
    args: dict[str, str]
    inputs: dict[str, str]
    script: str
    reasons: list[str] = []


class _Builds(NamedTuple):
    builds: list[_Build]  # the latest first


def key_inputs(outcome: Outcome) -> dict[str, str]:
    """Returns each input of a kernel's key, under the name that users are shown."""
    unit, plan, info = outcome.elaborated.unit, outcome.plan, outcome.toolchain.info
    assert unit is not None and plan is not None
    return {
        "TIR": unit.digest[:16],
        "target": unit.target,
        "out_idx": str(unit.out_idx),
        **{f"pass config {name}": value for name, value in unit.pass_configs.items()},
        "compile flags": " ".join(plan.device.flags) or "none",
        **{
            f"header {path}": fingerprints.digest(text)[:16]
            for path, text in plan.device.headers.items()
        },
        "device compiler setting": plan.device.compiler,
        "compiler": f"{info.frontend} {info.version}, {info.compiler_identity[:16]}",
        "device toolchain": info.device_identity[:16],
        "host toolchain": info.host_identity[:16],
    }


class History:
    """Keeps the last builds of each kernel in the store, for `tld explain`."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def note(self, scope: Scope, outcome: Outcome) -> None:
        """Remembers a build, unless it comes from an editor's buffers, which may be unsaved."""
        if scope.in_editor:
            return
        assert outcome.plan is not None and outcome.elaborated.unit is not None
        builds, key, args = self._builds(outcome), outcome.plan.key, outcome.elaborated.args
        same_args = next((build for build in builds if _agree(build.args, args)), None)
        if same_args and same_args.key == key:
            return
        build = _Build(key, args, key_inputs(outcome), outcome.elaborated.unit.script)
        before = same_args or min(
            builds, key=lambda other: len(other.args.items() ^ args.items()), default=None
        )
        build = build._replace(reasons=list(_differences(before, build)) if before else [])
        others = [build for build in builds if build is not same_args]
        self._cache.put("history", _key(outcome), _Builds([build, *others][:_BUILDS_KEPT]))

    def reasons(self, outcome: Outcome) -> list[str]:
        """Returns how a build differs from the one before it, or nothing for a kernel's first."""
        key = outcome.plan.key if outcome.plan else None
        return next((build.reasons for build in self._builds(outcome) if build.key == key), [])

    def _builds(self, outcome: Outcome) -> list[_Build]:
        known = self._cache.get("history", _key(outcome), _Builds)
        return known.builds if known else []


def _key(outcome: Outcome) -> str:
    return fingerprints.key_of(outcome.source.path, outcome.kernel.name)


def _agree(one: dict[str, str], other: dict[str, str]) -> bool:
    """Compares arguments, of which one side may lack the defaults, as a program's own TIR does."""
    return one.items() <= other.items() or other.items() <= one.items()


def _differences(old: _Build, new: _Build) -> Iterator[str]:
    shared = [name for name in old.args if name in new.args]
    before = {f"argument {name}": old.args[name] for name in shared} | old.inputs
    after = {f"argument {name}": new.args[name] for name in shared} | new.inputs
    for name in before | after:
        if name != "TIR" and before.get(name) != after.get(name):
            yield f"{name} changed: {before.get(name, 'unset')} -> {after.get(name, 'unset')}"
    if old.inputs["TIR"] != new.inputs["TIR"]:
        lines = _short_diff(old.script.splitlines(), new.script.splitlines())
        yield "\n  ".join(["the TIR changed:", *lines]) if lines else "the TIR changed"


def _short_diff(old: list[str], new: list[str]) -> list[str]:
    """Returns the start of a unified diff, in little time however large the two texts are."""
    while old and new and old[-1] == new[-1]:
        old.pop()
        new.pop()
    pairs = enumerate(zip(old, new, strict=False))
    first_change = next((n for n, (a, b) in pairs if a != b), min(len(old), len(new)))
    end = first_change + _COMPARED_LINES
    diff = difflib.unified_diff(old[:end], new[:end], lineterm="", n=0)
    lines = list(itertools.islice(diff, 2, None))  # without the two lines that name the files
    if max(len(old), len(new)) > end:
        return [*lines[:_DIFF_LINES], "... and more lines"]
    if len(lines) > _DIFF_LINES:
        return [*lines[:_DIFF_LINES], f"... and {len(lines) - _DIFF_LINES} more lines"]
    return lines
