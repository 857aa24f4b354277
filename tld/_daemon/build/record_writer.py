"""This module stores each library's build record, which is what `tld cache export` goes by."""

import importlib.metadata
import os
import re
from functools import lru_cache

from tld._daemon.base.files import Files
from tld._daemon.base.scope import Scope
from tld._daemon.build.header_scan import HeaderSearch
from tld._daemon.caching.cache import Cache
from tld._daemon.execution.executor import Toolchain
from tld._daemon.stages.compilation import Plan
from tld._daemon.stages.outcome import Outcome
from tld._protocol import fingerprints
from tld._protocol.jobs import Library, Unit
from tld._protocol.model import Specialization
from tld._source.addresses import module_of
from tld._source.discovery import SourceFile
from tld._store import build_records
from tld._store.build_records import BUILD_RECORD, BuildRecord, Derivation, Headers, Runtime

_DISTRIBUTIONS = {"tvm": "apache-tvm"}
_PACKED = re.compile(r"[a-z]+[1-7](?![0-9])")  # narrower than a byte


class RecordWriter:
    """Writes down what a library was built from, so that it can be found again with no compiler."""

    def __init__(self, files: Files, cache: Cache) -> None:
        self._files = files
        self._cache = cache

    def note(self, scope: Scope, outcome: Outcome) -> None:
        """Stores the build record of an outcome's library, unless that must not be served."""
        elaborated, plan, library = outcome.elaborated, outcome.plan, outcome.library
        unit, source, inputs = elaborated.unit, outcome.source, elaborated.inputs
        is_only_for_diagnostics = (
            scope.in_editor or elaborated.unservable or elaborated.import_failure
        )
        if is_only_for_diagnostics or not (unit and plan and library):
            return
        headers = {path: plan.includes.inputs[path] for path in plan.includes.headers}
        headers |= plan.includes.system_headers
        # A header that appears at one of these would be found in place of another.
        headers |= {p: f for p, f in plan.includes.inputs.items() if f == fingerprints.ABSENT}
        record = BuildRecord(
            key=plan.key,
            lower_key=plan.lower_key,
            unit_key=build_records.unit_key(unit),
            target=unit.target,
            file="",
            name=unit.name,
            root="",
            arguments=elaborated.canonical or {},
            headers=self._headers(scope, outcome.toolchain, unit, plan),
            runtimes=_runtimes(outcome.toolchain, library),
            derivation=_derivation(scope, outcome, library),
            source_fingerprints=fingerprints.without_times(inputs.files) | headers,
        )
        if source.digest:
            real = os.path.realpath(source.path)
            record = record._replace(
                file=source.path,
                real_file="" if real == source.path else real,
                name=outcome.kernel.name,
                root=_root(scope, source),
                source_fingerprints=record.source_fingerprints
                | {source.path: fingerprints.CONTENT + source.digest},
            )
        given = record.derivation and record.derivation.given
        identity = (record.file, record.key, given, inputs.environ, inputs.surroundings)
        key = build_records.entry_key(record, *identity)
        if self._cache.get(BUILD_RECORD, key, BuildRecord) != record:
            self._cache.put(BUILD_RECORD, key, record)
            self._cache.keep_within_limit(scope.settings)  # this is a build's last entry

    def _headers(self, scope: Scope, toolchain: Toolchain, unit: Unit, plan: Plan) -> Headers:
        """Describes the headers that a scan finds, and those that only the preprocessor found."""
        context, folders = scope.context, toolchain.info.include_dirs
        search = HeaderSearch(folders, self._files)
        search.run(plan.device.source, unit.device_flags, context.environ, context.cwd)
        listed = plan.includes.headers
        unfound = (path for path in listed if os.path.normpath(path) not in search.found)
        return Headers(
            flags=unit.device_flags,
            portable=search.portable,
            toolchain_folders=folders,
            searched=bool(plan.device.source),
            any_found=bool(search.found),
            others={path: plan.includes.inputs[path] for path in unfound},
            on_system_path=plan.includes.system_headers,
        )


def _derivation(scope: Scope, outcome: Outcome, library: Library) -> Derivation | None:
    """Returns how the file gave the TIR, or None if the arguments cannot be written down."""
    call, elaborated, path = outcome.specialization, outcome.elaborated, outcome.source.path
    if outcome.from_client or call.marks.replay or call.marks.guess is not None:
        return None
    searched_first = (module_of(path).root, scope.settings.root)
    added = scope.context.search_path if elaborated.inputs.imports else []
    return Derivation(
        digest=outcome.source.digest,
        given=Specialization(call.args_from, call.kwargs, call.args, call.options),
        inputs=elaborated.inputs,
        calling=elaborated.calling,
        own_target=elaborated.own_target,
        cwd=scope.context.cwd,
        module_folders=[folder for folder in added if folder not in searched_first],
        packed=any(_PACKED.match(parameter.dtype) for parameter in library.signature.parameters),
    )


def version_of(package: str, search_path: list[str]) -> str:
    """Returns a package's version in these folders, or "" if it is not installed there."""
    return _version(package, tuple((folder, _modified(folder)) for folder in search_path))


def _runtimes(toolchain: Toolchain, library: Library) -> dict[str, Runtime]:
    """Returns the folder and the version of each package whose shared objects a library needs."""
    info, needed = toolchain.info, {name.partition("/")[0] for name in library.signature.runtime}
    return {
        package: Runtime(info.packages[package], version_of(package, info.search_path))
        for package in sorted(needed & info.packages.keys())
    }


def _root(scope: Scope, source: SourceFile) -> str:
    """Returns the folder that is taken to move as one with a kernel file, or "" if none is."""
    folders = (module_of(source.path).root, scope.settings.root, scope.context.cwd)
    above = [folder for folder in folders if source.path.startswith(f"{folder}/")]
    root = min(above, key=len, default="")
    # Paths that the file spells out stay where they are when the file moves.
    return "" if os.fsencode(f"{root}/") in source.data else root


def _modified(folder: str) -> int:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return 0


@lru_cache(maxsize=32)
def _version(package: str, folders: tuple[tuple[str, int], ...]) -> str:
    found = importlib.metadata.distributions(
        name=_DISTRIBUTIONS.get(package, package), path=[folder for folder, _ in folders]
    )
    return next((distribution.version for distribution in found), "")
