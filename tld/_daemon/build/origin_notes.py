"""Notes each library's origin in the store, which is what `tld cache export` goes by."""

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
from tld._protocol import fingerprints, rehearsal
from tld._protocol.jobs import Library, Unit
from tld._protocol.model import Specialization
from tld._source.addresses import module_of
from tld._source.discovery import SourceFile
from tld._store import origins
from tld._store.origins import ORIGIN, Derivation, Headers, Origin, Runtime

_DISTRIBUTIONS = {"tvm": "apache-tvm"}
_PACKED = re.compile(r"[a-z]+[1-7](?![0-9])")  # narrower than a byte


def note(cache: Cache, files: Files, scope: Scope, outcome: Outcome) -> None:
    elaborated, plan, library = outcome.elaborated, outcome.plan, outcome.library
    if scope.overlays or not (elaborated.unit and plan and library):
        return
    derivation, inputs = _derivation(scope, outcome, library), elaborated.inputs
    origin = of_unit(
        files, scope, outcome.toolchain, elaborated.unit, plan, library, outcome.source
    )
    origin = origin._replace(
        name=outcome.kernel.name,
        arguments=elaborated.canonical or {},
        derivation=derivation,
        witnesses=fingerprints.without_times(inputs.files) | origin.witnesses,
    )
    keep(cache, origin, derivation and derivation.given, inputs.environ, inputs.surroundings)


def _derivation(scope: Scope, outcome: Outcome, library: Library) -> Derivation | None:
    """None where the specialization does not spell out the arguments."""
    call, elaborated, path = outcome.specialization, outcome.elaborated, outcome.source.path
    if any(rehearsal.mark(call, each) is not None for each in (rehearsal.REPLAY, rehearsal.GUESS)):
        return None
    options = [layer for layer in call.options if layer.keys().isdisjoint(rehearsal.MARKS)]
    searched_first = (module_of(path)[1], scope.settings.root)
    added = scope.context.search_path if elaborated.inputs.imports else []
    return Derivation(
        outcome.source.digest,
        Specialization(call.args_from, call.kwargs, call.args, options),
        elaborated.inputs,
        elaborated.calling,
        elaborated.own_target,
        scope.context.cwd,
        [folder for folder in added if folder not in searched_first],
        packed=any(_PACKED.match(each.dtype) for each in library.signature.parameters),
    )


def version_of(package: str, search_path: list[str]) -> str:
    """Empty if it is not installed there."""
    return _version(package, tuple((each, _modified(each)) for each in search_path))


def of_unit(
    files: Files,
    scope: Scope,
    toolchain: Toolchain,
    unit: Unit,
    plan: Plan,
    library: Library,
    source: SourceFile | None,
) -> Origin:
    info, includes = toolchain.info, plan.includes
    needed = sorted({name.partition("/")[0] for name in library.signature.runtime})
    own = {source.path: fingerprints.CONTENT + source.digest} if source else {}
    context, search = scope.context, HeaderSearch(info.include_dirs, files)
    search.run(plan.device.source, unit.device_flags, context.environ, context.cwd)
    unfound = (path for path in includes.headers if os.path.normpath(path) not in search.found)
    return Origin(
        key=plan.key,
        lower_key=plan.lower_key,
        unit_key=origins.unit_key(unit),
        target=unit.target,
        file=source.path if source else "",
        name=unit.name,
        root=_root(scope, source) if source else "",
        arguments={},
        headers=Headers(
            unit.device_flags,
            search.portable,
            info.include_dirs,
            searched=bool(plan.device.source),
            any_found=bool(search.found),
            others={path: includes.inputs[path] for path in unfound},
        ),
        runtimes={
            each: Runtime(info.packages[each], version_of(each, info.search_path))
            for each in needed
            if each in info.packages
        },
        witnesses=own | {path: includes.inputs[path] for path in includes.headers},
    )


def _root(scope: Scope, source: SourceFile) -> str:
    folders = (module_of(source.path)[1], scope.settings.root, scope.context.cwd)
    above = [each for each in folders if source.path.startswith(f"{each}/")]
    root = min(above, key=len, default="")
    # Paths that the file spells out stay where they are when the file moves.
    return "" if os.fsencode(f"{root}/") in source.data else root


def keep(cache: Cache, origin: Origin, *identity: object) -> None:
    key = origins.entry_key(origin, origin.file, origin.key, *identity)
    if cache.get(ORIGIN, key, Origin) != origin:
        cache.put(ORIGIN, key, origin)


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
    return next((each.version for each in found), "")
