"""This module finds a library by its build record, or says why none fits. It needs no compiler."""

import asyncio
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TypeVar

from tld import _device_compiler
from tld._daemon.base import module_path
from tld._daemon.base.files import Files
from tld._daemon.base.scope import Client, Scope
from tld._daemon.build import record_writer
from tld._daemon.build.header_scan import HeaderSearch
from tld._daemon.delivery import calls
from tld._daemon.delivery.relocation import Relocation
from tld._daemon.execution.executor import Executor
from tld._daemon.stages import freshness
from tld._daemon.stages.compilation import Compilation
from tld._daemon.stages.elaborations import program_for
from tld._protocol import facts, fingerprints, targets
from tld._protocol.jobs import Library, Lowered, Unit
from tld._protocol.model import Context, Finding, Specialization
from tld._source.discovery import KernelDef, SourceFile
from tld._store import build_records, entries, variables
from tld._store.build_records import (
    BUILD_RECORD,
    BY_ADDRESS,
    BY_UNIT,
    LOWERING,
    BuildRecord,
    Derivation,
)
from tld._store.store import LIBRARY, Store

_SURROUNDINGS = {
    "cwd": "the working directory",
    "environ": "the whole environment",
    "machine": "the machine's name or size",
}

Record = TypeVar("Record")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Match:
    """Holds the result of comparing a build record with a request. With no `reasons`, it fits."""

    record: BuildRecord
    reasons: list[str]
    library: Library | None = None
    packages: dict[str, str] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)  # the files here that it was checked against


class PrebuiltLibraries:
    """Searches the build records of one store: the imported archives, or the store proper."""

    def __init__(
        self, store: Store, files: Files, executor: Executor, compilation: Compilation
    ) -> None:
        self._store = store
        self._files = files
        self._executor = executor
        self._compilation = compilation

    def is_empty(self) -> bool:
        return not build_records.keys_in(self._store)

    async def by_address(
        self, scope: Scope, source: SourceFile, kernel: KernelDef, call: Specialization
    ) -> Match | None:
        """Returns the match that fits a call of a kernel, or else the closest miss."""
        search_path = module_path.for_runtime(scope, source.frontend)
        options, default_target = calls.options_of(call), await scope.default_target()
        matches = []
        for record in self._records_at(source, kernel):
            if (derivation := record.derivation) is None:
                continue
            moved = Relocation(record, source.path, search_path)
            reasons = [
                *calls.differences(call, kernel.parameters, record),
                *_option_differences(options, default_target, moved, derivation),
                *_text_differences(source, record),
            ] or await self._input_differences(scope, source, moved, derivation)
            flags = moved.flag_choices(record.headers.flags)
            matches.append(Match(record, reasons) if reasons else self._match(scope, moved, flags))
            if matches[-1].library:
                break
        return _closest(matches)

    async def by_unit(
        self, scope: Scope, unit: Unit, frontend: str, file: str = ""
    ) -> Match | None:
        """Returns the match that fits some TIR and its options, or else the closest miss."""
        search_path, matches = module_path.for_runtime(scope, frontend), []
        for key in (build_records.unit_key(unit), build_records.first_release_key(unit)):
            for record in self._records(BY_UNIT, key):
                if record.unit_key != key:
                    continue
                moved = Relocation(record, file or record.file, search_path)
                match = self._match(scope, moved, [unit.device_flags])
                if match.library and key != build_records.unit_key(unit) and not unit.prints_whole:
                    match = await self._if_same_code(scope, match, unit, frontend)
                if match.library:
                    return match
                matches.append(match)
        return _closest(matches)

    async def _if_same_code(self, scope: Scope, match: Match, unit: Unit, frontend: str) -> Match:
        """Confirms a match by lowering, since two kernels may share a key of the first release."""
        scope = replace(scope, client=Client.COMMAND)
        toolchain = await self._executor.toolchain(scope, frontend)
        lowered, _ = await self._compilation.lowerings.lower(scope, toolchain, unit)
        if match.library and match.library.device_source == lowered.device_source:
            return match
        return Match(match.record, ["its TIR is another"])

    def closest_call(
        self, source: SourceFile, kernel: KernelDef, call: Specialization, unit: Unit
    ) -> Match | None:
        """Returns the closest build of the same kernel, to explain why a program's TIR has none."""
        matches = []
        for record in self._records_at(source, kernel):
            reasons = calls.differences(call, kernel.parameters, record)
            reasons += _target_differences(unit.target, record) + _text_differences(source, record)
            matches.append(Match(record, reasons))
        return _closest(matches)

    def lowering(self, record: BuildRecord) -> Lowered | None:
        return _read(self._store, LOWERING, record.lower_key, Lowered)

    def _records_at(self, source: SourceFile, kernel: KernelDef) -> Iterator[BuildRecord]:
        """Yields a kernel's records, under its file's name or that of the file that it links to."""
        paths = (source.path, os.path.realpath(source.path))
        for key in dict.fromkeys(build_records.address_key(path, kernel.name) for path in paths):
            yield from self._records(BY_ADDRESS, key)

    def _records(self, part: slice, wanted: str) -> Iterator[BuildRecord]:
        """Yields the records whose keys equal `wanted` in the given part."""
        for key in build_records.keys_in(self._store):
            if key[part] == wanted[part]:
                signature = fingerprints.of_path(self._store.path(BUILD_RECORD, key))
                if record := _record(os.path.dirname(self._store.folder), key, signature):
                    yield record

    async def _input_differences(
        self, scope: Scope, source: SourceFile, moved: Relocation, derivation: Derivation
    ) -> list[str]:
        """Lists what the kernel's Python read when it was built that is different here."""
        inputs, program = derivation.inputs, await program_for(scope, source, moved.record.target)
        inputs = await asyncio.to_thread(variables.comparable, inputs, program)
        changed = freshness.changed_variables(inputs, program)
        reasons = [f"the variable {name} has another value" for name in changed]
        if inputs.unkeyed:
            reasons.append(f"only running its file tells its TIR, since {inputs.unkeyed}")
        if inputs.reads_file_times:
            reasons.append("only running its file tells its TIR, since it reads the time of a file")
        for name in freshness.changed_facts(inputs, program):
            if "device" not in inputs.surroundings or not name.startswith(facts.PROPERTIES):
                reasons.append(f"the kernel asks for {name}, which is another")
        for name in freshness.changed_surroundings(inputs, program):
            if name == "device":
                reasons.append(f"the kernel asks about the GPU, now {program.device.name}")
            elif name != "cwd" or program.cwd not in moved.places(derivation.cwd):
                reasons.append(f"the kernel reads {_SURROUNDINGS[name]}, which is another")
        if path := moved.changed(self._files, inputs.files, derivation.module_folders):
            reasons.append(f"{path} has changed")
        return reasons

    def _match(self, scope: Scope, moved: Relocation, flag_choices: list[list[str]]) -> Match:
        """Checks the runtimes, flags and headers of a record whose TIR is known to be the same."""
        record = moved.record
        library = _read(self._store, LIBRARY, record.key, Library)
        if library is None:
            return Match(record, ["its library is damaged or gone"])
        reasons, packages, inputs = [], {}, list[str]()
        for name, runtime in record.runtimes.items():
            version = record_writer.version_of(name, moved.search_path)
            folders = [place for place in moved.places(runtime.folder) if os.path.isdir(place)]
            if version != runtime.version or not folders:
                found = version if folders else ""
                reasons.append(f"{name} is {found or 'not installed'} (built: {runtime.version})")
            packages[name] = folders[0] if folders else ""
        for flags in dict.fromkeys(map(tuple, flag_choices)):
            search = self._search(scope.context, record, library, list(flags))
            inputs += search.tried
            if search.portable != record.headers.portable:
                reasons.append(_header_difference(search.portable, record.headers.portable))
        system = record.headers.on_system_path
        present = {path: system[path] for path in filter(os.path.exists, system)}
        if path := moved.changed(self._files, record.headers.others | present, []):
            reasons.append(f"the header {path} has changed")
        if record.derivation:
            read = filter(os.path.isabs, record.derivation.inputs.files)
            inputs += [place for path in read for place in moved.places(path)]
        return Match(record, reasons, None if reasons else library, packages, inputs)

    def _search(
        self, context: Context, record: BuildRecord, library: Library, flags: list[str]
    ) -> HeaderSearch:
        """Repeats on this machine the search for headers that a record was made with."""
        known, environ = record.headers, context.environ
        if not known.any_found:
            # These would only lead to this machine's own copy of the toolchain's headers.
            environ = {
                k: v for k, v in environ.items() if k not in _device_compiler.SEARCH_VARIABLES
            }
        source = library.device_source if known.searched else ""
        search = HeaderSearch(known.toolchain_folders, self._files)
        return search.run(source, flags, environ, context.cwd)


def not_built(name: str, nearest: list[Match | None]) -> Finding:
    """Returns the `no-compile` error for a kernel, with the reasons of the closest miss."""
    reasons = min((match.reasons for match in nearest if match), key=len, default=None)
    if reasons is None:
        missed = "no build of it is known"
    else:
        missed = "; ".join(reasons) or "its TIR or the toolchain is not that of any build"
    return Finding(
        "no-compile",
        f"`{name}` is not built, and `no-compile` is set: {missed}",
        notes=["help: add this call to the records file, and run `tld build`"],
    )


def _option_differences(
    asked: dict[str, object], default_target: str, moved: Relocation, derivation: Derivation
) -> Iterator[str]:
    target = targets.canonical(asked.get("target")) or derivation.own_target or default_target
    yield from _target_differences(target, moved.record)
    built = calls.options_of(derivation.given)
    for name in sorted((asked.keys() | built.keys()) - {"target"}):
        accepted = [built.get(name)]
        if name == "compile_flags" and name in built:
            accepted = [*moved.flag_choices(built[name])]
        given = asked.get(name)
        if name == "compile_flags" and isinstance(given, list):
            given = _device_compiler.with_paths(given, str)
        if repr(_sorted(given)) not in (repr(_sorted(choice)) for choice in accepted):
            yield f"{name}={asked.get(name)} (built: {accepted[0]})"


def _sorted(value: object) -> object:
    return sorted(value.items(), key=repr) if isinstance(value, dict) else value


def _target_differences(target: str, record: BuildRecord) -> list[str]:
    return [] if target == record.target else [f"target={target} (built: {record.target})"]


def _text_differences(source: SourceFile, record: BuildRecord) -> list[str]:
    has_changed = record.derivation and record.derivation.digest != source.digest
    return [f"{source.path} has changed"] if has_changed else []


def _header_difference(now: list[str], then: list[str]) -> str:
    odd = [entry for entry in (*now, *then) if (entry in now) != (entry in then)]
    name, _, fingerprint = (odd[0] if odd else "").rpartition(" ")
    if fingerprint.startswith(fingerprints.CONTENT):
        return f"the header {name} has changed"
    return f"the compile flags differ in {' '.join(odd) or 'their order'}"


def _closest(matches: list[Match]) -> Match | None:
    """Returns the match with the fewest reasons, preferring a build from the present source."""

    def distance(match: Match) -> tuple[int, bool]:
        return len(match.reasons), any(reason.endswith("has changed") for reason in match.reasons)

    return min(matches, key=distance, default=None)


@lru_cache(maxsize=2048)
def _record(folder: str, key: str, signature: str) -> BuildRecord | None:
    """Reads a build record. The file's `signature` is there only to key the cache."""
    return _read(Store(folder), BUILD_RECORD, key, BuildRecord)


def _read(store: Store, kind: str, key: str, expected: type[Record]) -> Record | None:
    data = store.read(kind, key)
    try:
        return None if data is None else entries.decode(kind, key, data, expected)
    except entries.Damaged as error:
        _log.warning("%s is damaged: %s", store.path(kind, key), error)
        return None
