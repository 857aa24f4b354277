"""This module asks the preprocessor which of the user's headers a kernel includes.

They are in the kernel's key, and go with its job. A list is stored under the source's directives,
so an edit to a kernel's body needs no new one.
"""

import re
from dataclasses import dataclass, field

from tld import _device_compiler
from tld._daemon.base import machine
from tld._daemon.base.files import Files
from tld._daemon.base.scheduler import Flight, SingleFlight
from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.stages.collect import results_of
from tld._protocol import fingerprints, targets
from tld._protocol.jobs import DeviceInput, Included, ListHeaders

_DIRECTIVE = re.compile(r"(?:#|%:)(?!pragma unroll|line )(?:.*\\\n)*.*\n?")
# Any `#include` but that of a plain name, which is all that the compilers generate.
_UNUSUAL_INCLUDE = re.compile(
    r'(?:#|%:)\W*(?:include|import|embed)(?![ \t]*["<](?:\w[\w.+-]*/?)+[">])|__has_include|\\\n'
)
_ATTEMPTS = 3


@dataclass(frozen=True)
class Includes:
    """Holds a kernel's compile flags, and the user's headers that it includes."""

    flags: list[str]
    portable: list[str]  # the flags and the headers' fingerprints, with no paths, for the key
    headers: dict[str, bytes] = field(default_factory=dict)
    # The fingerprint of each file that was read and each folder that was searched, by path
    inputs: dict[str, str] = field(default_factory=dict)
    in_place: bool = False  # the compiler must read the headers where they are, and not copies
    is_complete: bool = True  # False if preprocessing fails, as the compile then will
    # The fingerprint of each header on the system's include path that may be the user's, by path
    system_headers: dict[str, str] = field(default_factory=dict)
    change_macros: bool = False  # whether the flags define or remove any, or force a header in


class HeaderLists:
    """Lists kernels' headers, and skips the preprocessor where none can be the user's."""

    def __init__(self, files: Files, cache: Cache, executor: Executor) -> None:
        self._files = files
        self._cache = cache
        self._executor = executor
        self._flights = SingleFlight()

    async def of(
        self,
        scope: Scope,
        toolchain: Toolchain,
        source: str,
        target: str,
        given: list[str],
        users_code: str = "",
    ) -> Includes:
        """Returns all flags and the user's headers for a source and its `given` compile flags.

        `users_code` is the part of `source` that the user wrote.
        """
        context, inputs = scope.context, dict[str, str]()

        def read(path: str) -> bytes | None:
            data = self._files.read(path, {})
            inputs[path] = fingerprints.ABSENT if data is None else fingerprints.of_bytes(data)
            return data

        own_folders = toolchain.info.include_dirs
        environ = context.environ
        if target == targets.CPU:
            environ = {k: v for k, v in environ.items() if k in _device_compiler.SEARCH_VARIABLES}
        flags = _device_compiler.resolve(given, environ, context.cwd, own_folders, read)
        command_line, portable = flags.command_line(context.cwd), flags.for_key(machine.processor)
        change_macros = flags.change_macros() or bool(flags.pre_includes)
        head = _directives_of(source)
        may_include = "include" in users_code or _UNUSUAL_INCLUDE.search(head)
        if not source or not (flags.may_add_headers() or may_include):
            return Includes(command_line, portable, inputs=inputs, change_macros=change_macros)
        cwd = context.cwd if flags.name_other_files() else "/"
        job = ListHeaders(DeviceInput(head, target, command_line, {}, "", cwd))
        for _ in range(_ATTEMPTS):
            listed = await self._listed(scope, toolchain, job)
            headers = {path: read(path) or b"" for path in listed.headers}
            if is_current := all(inputs[path] == listed.inputs[path] for path in headers):
                break
        system_headers = {path: listed.inputs[path] for path in listed.system_headers}
        contents = {path: inputs[path] for path in headers} | system_headers
        portable += [f"{path.rpartition('/')[2]} {known}" for path, known in contents.items()]
        return Includes(
            command_line,
            [*portable, f"{len(flags.pre_includes)} pre-includes", listed.outcome],
            headers,
            listed.inputs | inputs,
            listed.in_place or flags.name_other_files(),
            listed.is_complete and is_current,
            system_headers,
            change_macros,
        )

    async def _listed(self, scope: Scope, toolchain: Toolchain, job: ListHeaders) -> Included:
        """Returns the stored list if its files are unchanged, or else runs the preprocessor."""
        key = fingerprints.key_of(toolchain.info.device_identity, toolchain.info.include_dirs, job)

        async def work(flight: Flight[Included]) -> Included:
            results: list[Included] = await results_of(
                self._executor, scope, toolchain, job, flight.ticket, "preprocessing"
            )
            if results[-1].is_complete:
                self._cache.put("headers", key, results[-1])
            return results[-1]

        listed = self._cache.get("headers", key, Included)
        for _ in range(_ATTEMPTS):
            if listed and not self._files.changed(listed.inputs, {}):
                return listed
            listed = await self._flights.join(key, scope.urgency, work)
        assert listed is not None
        return listed._replace(is_complete=False)


def _directives_of(source: str) -> str:
    """Returns the source as far as its last directive that could bring in a header."""
    ends = [match.end() for match in _DIRECTIVE.finditer(source)]
    return source[: max(ends, default=0)]
