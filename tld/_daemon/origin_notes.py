"""Notes each library's origin in the store, which is what `tld cache export` goes by."""

import importlib.metadata
import os
from functools import lru_cache

from tld._daemon.cache import Cache
from tld._daemon.executor import Toolchain
from tld._daemon.outcome import Outcome
from tld._daemon.scope import Scope
from tld._daemon.stages import Plan
from tld._protocol import fingerprints
from tld._protocol.jobs import Library, Unit
from tld._source.addresses import module_of
from tld._source.discovery import SourceFile
from tld._store import origins
from tld._store.origins import ORIGIN, Derivation, Headers, Origin, Runtime

_DISTRIBUTIONS = {"tvm": "apache-tvm"}
_PACKED_TYPES = ("float4", "float6", "int4", "uint4", "int2", "uint2", "int1", "uint1")


def note(cache: Cache, scope: Scope, outcome: Outcome) -> None:
    elaborated, plan, library = outcome.elaborated, outcome.plan, outcome.library
    if scope.overlays or not (elaborated.unit and plan and library):
        return
    source = outcome.source
    given = outcome.specialization._replace(origin=None, default_target="", device=None)
    kinds = (
        each.dtype.partition("_")[0].partition("x")[0] for each in library.signature.parameters
    )
    derivation = Derivation(
        source.digest,
        given,
        elaborated.inputs,
        elaborated.calling,
        elaborated.own_target,
        scope.context.cwd,
        scope.context.search_path if "extra_path" in elaborated.inputs.surroundings else [],
        packed=any(kind in _PACKED_TYPES for kind in kinds),
    )
    origin = of_unit(scope, outcome.toolchain, elaborated.unit, plan, library, source)._replace(
        name=outcome.kernel.name, arguments=elaborated.canonical or {}, derivation=derivation
    )
    origin.witnesses.update(elaborated.inputs.files)
    keep(cache, origin, given, elaborated.inputs.environ, elaborated.inputs.surroundings)


def version_of(package: str, search_path: list[str]) -> str:
    """Empty if it is not installed there."""
    return _version(package, tuple((each, _modified(each)) for each in search_path))


def of_unit(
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
            includes.portable,
            info.include_dirs,
            searched=bool(plan.device.source),
            any_found=bool(includes.headers),
        ),
        runtimes={
            each: Runtime(info.packages[each], version_of(each, info.search_path))
            for each in needed
            if each in info.packages
        },
        witnesses=own | includes.inputs,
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
