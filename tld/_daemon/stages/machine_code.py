"""This module gives what is known of a library's machine code: its SASS, cubin and profile."""

from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.stages.compilation import Compilation
from tld._daemon.stages.outcome import Outcome
from tld._errors import UsageError
from tld._protocol import fingerprints, jobs, targets
from tld._protocol.benching import Disassemble, Profile, Sass

_SASS, _PROFILE = "sass", "profile"


class MachineCode:
    """Disassembles libraries, and keeps the last profile of each."""

    def __init__(self, cache: Cache, compilation: Compilation) -> None:
        self._cache = cache
        self._compilation = compilation

    async def sass(self, scope: Scope, outcome: Outcome) -> Sass:
        """Returns the SASS of an outcome's library, with the site of each row in `row_sources`."""
        assert outcome.library and outcome.lowered
        device, key = _device_of(outcome), fingerprints.digest(outcome.library.code)
        if (found := self._cache.get(_SASS, key, Sass)) is None:
            job = Disassemble(device, outcome.library.code)
            found = (await self._compilation.collect(scope, outcome.toolchain, job))[-1]
            self._cache.put(_SASS, key, found)
        sites = _sites_by_line(outcome.lowered.device_source, outcome.lowered.device_sites)
        return found._replace(row_sources=[sites.get(line, 0) for line in found.row_sources])

    async def cubin(self, scope: Scope, outcome: Outcome) -> bytes:
        """Returns a kernel's cubin as the whole compiler builds it, and never from cut headers."""
        assert outcome.plan
        device = _device_of(outcome)
        binary = self._cache.get("device", outcome.plan.device_key, jobs.DeviceBinary)
        if binary is None or binary.cut:
            job = jobs.CompileDevice(device._replace(may_cut=False))
            binary = (await self._compilation.collect(scope, outcome.toolchain, job))[-1]
        return binary.code

    def keep_profile(self, key: str, profile: Profile) -> None:
        self._cache.put(_PROFILE, key, profile)

    def profile(self, key: str) -> Profile | None:
        return self._cache.get(_PROFILE, key, Profile)


def _device_of(outcome: Outcome) -> jobs.DeviceInput:
    assert outcome.plan
    if outcome.plan.device.target == targets.CPU:
        raise UsageError("target c has no SASS or cubin")
    if not outcome.plan.device.source:
        raise UsageError("the kernel has no CUDA that tld compiles")
    return outcome.plan.device


def _sites_by_line(source: str, sites: list[int]) -> dict[int, int]:
    """Returns the site of each line of the device source.

    A line that the compiler has added, such as a barrier, goes with the statement after it.
    """
    found, following = {}, 0
    lines = list(enumerate(zip(source.split("\n"), sites, strict=False), 1))
    for line, (text, site) in reversed(lines):
        following = site or (following if text.startswith(" ") else 0)
        found[line] = following
    return found
