"""Keeps the input log: all that user code has read, and where it was told something made up."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tld import _paths
from tld._errors import is_machine_failure
from tld._protocol import access_log, facts, fingerprints
from tld._protocol.access_log import AccessKind
from tld._protocol.jobs import EVERY_MODULE, Inputs, Program
from tld_compiler.user_code.importing.code_cache import CodeCache
from tld_compiler.user_code.reads.environment import Environment
from tld_compiler.user_code.sandbox import observer
from tld_compiler.user_code.sandbox.guards import Sandbox

THE_TOOLCHAIN = "toolchain packages"  # the one name for all of them; their imports taint nothing
_TEMPORARY_VARIABLES = ("TMPDIR", "TEMP", "TMP")  # in the order in which `tempfile` tries them
_UNOBSERVED = "this machine does not let tld observe what it reads"


class InputLog:
    """Collects the inputs, volatile reads and pretence of the user code in one worker.

    The observer and the worker both append to one access log on disk, which this reads back.
    """

    def __init__(
        self,
        program: Program,
        toolchain_folders: list[str],
        own_variables: dict[str, str],
        sandbox: Sandbox,
        code: CodeCache,
    ) -> None:
        """Takes in `own_variables` the worker's variables that override the client's."""
        self.program = program
        self.code = code
        self.is_observed = sandbox.guards.observer
        self.environment = Environment(program.environ | own_variables)
        self.imports: set[str] = set()  # the top-level modules that were searched for
        self.reads_file_times = False
        self.probes: list[Callable[[], None]] = []  # each notes volatile reads that no hook sees
        # By installed package: why its import has tainted it
        self.pretence_in_packages: dict[str, str] = {}
        self.volatile_in_packages: dict[str, str] = {}
        self._importing: list[str] = []  # installed packages, the innermost last
        self._has_volatile_reads = False
        self._machine_failure = ""
        self._facts: set[str] = set()
        self._has_read_temporary_folder = False
        self._own_variables = own_variables
        self._sandbox = sandbox
        self._toolchain = tuple(f"{folder}/" for folder in toolchain_folders)
        self._access_log = os.open(
            access_log.FILE_NAME, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600
        )
        self._reader = access_log.Reader()
        self._read_up_to = 0

    def snapshot(self) -> Inputs:
        """Returns all inputs so far, each with its fingerprint."""
        program, reader = self.program, self._catch_up()
        if self.environment.was_read_whole():
            self.note_surroundings("environ")
        names = set(map(os.fsdecode, self.environment.names_read)) - self._own_variables.keys()
        if self._has_read_temporary_folder:
            names.update(_TEMPORARY_VARIABLES)
        module_path = [*program.leading_path, *program.trailing_path]
        listed = (fingerprints.LISTING in reader.files.get(folder, "") for folder in module_path)
        imports = [EVERY_MODULE] if any(listed) else sorted(self.imports)
        of_toolchain = set(filter(self.is_toolchain, reader.files))
        return Inputs(
            files={path: known for path, known in reader.files.items() if path not in of_toolchain},
            toolchain_files={
                path: reader.files[path] for path in of_toolchain if "/__pycache__" not in path
            },
            environ={n: fingerprints.of_variable(program.environ.get(n)) for n in sorted(names)},
            surroundings={
                name: fingerprints.key_of(getattr(program, name))
                for name in sorted(reader.surroundings)
            },
            imports=imports,
            leading_path=program.leading_path if imports else [],
            trailing_path=program.trailing_path if imports else [],
            unkeyed=self._machine_failure or (reader.unkeyed if self.is_observed else _UNOBSERVED),
            facts={name: facts.fingerprint(program, name) for name in sorted(self._facts)},
            reads_file_times=self.reads_file_times,
        )

    def skip_forks_entries(self) -> None:
        """Skips the entries that a finished fork has added, which are no inputs of later work."""
        self._read_up_to = os.fstat(self._access_log).st_size

    @contextlib.contextmanager
    def ignoring_reads(self) -> Iterator[None]:
        """Leaves out the reads of a block of tld's own, which notes its inputs itself."""
        self._catch_up()
        try:
            yield
        finally:
            self.skip_forks_entries()

    @contextlib.contextmanager
    def importing(self, package: str) -> Iterator[None]:
        """Brackets an import, and charges its volatile reads to `package` and not to the importer.

        `package` is empty for a module of the user's.
        """
        if package == self._innermost_import():
            yield
            return
        earlier = self.take_volatile_read()
        self._importing.append(package)
        try:
            yield
        finally:
            self._charge_packages(self.volatile_in_packages, self.take_volatile_read())
            self._importing.pop()
            self._reader.unkeyed = earlier

    def is_in_package_import(self) -> bool:
        """Returns whether the module that is being imported belongs to an installed package."""
        return bool(self._innermost_import())

    def is_toolchain(self, path: str) -> bool:
        """Returns whether the toolchain's identity covers this path."""
        return observer.is_unwatched(path, self._toolchain)

    def is_users_module(self, name: str, file: str) -> bool:
        """Returns whether a module is not installed, or shares a package with the program."""
        is_own_package = name.partition(".")[0] == self.program.module.partition(".")[0]
        return not self.is_toolchain(file) and (is_own_package or not _paths.is_installed(file))

    def note_file(self, path: str, fingerprint: str) -> None:
        if not self.is_toolchain(path):
            access_log.append(self._access_log, AccessKind.FILE, path, fingerprint)

    def note_surroundings(self, name: str) -> None:
        """Notes a whole field of the `Program`, such as `cwd`, as an input."""
        self._reader.surroundings.add(name)

    def note_error(self, error: BaseException | None) -> None:
        """Keeps the results from being stored if the error is a failure of the machine."""
        if is_machine_failure(error):
            self._machine_failure = access_log.MACHINE_FAILED

    def note_variables(self, names: Iterable[str]) -> None:
        self.environment.names_read.update(map(os.fsencode, names))

    def temporary_folder(self) -> str:
        """Returns the client's temporary folder, which is an input from now on."""
        self._has_read_temporary_folder = True
        return next(filter(None, map(self.program.environ.get, _TEMPORARY_VARIABLES)), "/tmp")

    def ask(self, fact: str) -> Any:
        """Returns one of the `facts`, which is an input from now on."""
        self._facts.add(fact)
        return facts.value(self.program, fact)

    def note_volatile_read(self, why: str) -> None:
        """Notes that user code has read something that may be different in every run."""
        self._reader.unkeyed = self._reader.unkeyed or why

    def take_volatile_read(self, probe: bool = True) -> str:
        """Returns and clears the reason of the first volatile read, or "".

        Pass `probe=False` to skip the probes, which take longer than most imports.
        """
        for look in self.probes if probe else ():
            look()
        reader = self._catch_up()
        why, reader.unkeyed = reader.unkeyed, ""
        self._has_volatile_reads |= bool(why) and THE_TOOLCHAIN not in self._importing
        return why

    def has_volatile_reads(self) -> bool:
        """Returns whether user code has made any volatile read so far, cleared or not."""
        return self._has_volatile_reads or bool(self._catch_up().unkeyed)

    def note_made_up_fact(self, why: str) -> None:
        """Notes pretence, or charges it to the installed package that is being imported."""
        if self.is_in_package_import():
            self._charge_packages(self.pretence_in_packages, why)
        else:
            self.note_pretence(why)

    def note_pretence(self, why: str) -> None:
        """Notes that user code has been told something that a real run might not be."""
        if why:
            self._reader.pretences.setdefault(why, why)

    def take_pretence(self) -> str:
        """Returns the reason of the first pretence, or "", and clears them all."""
        pretences = self._catch_up().pretences
        why = next(iter(pretences.values()), "")
        pretences.clear()
        return why

    def _innermost_import(self) -> str:
        return self._importing[-1] if self._importing else ""

    def _charge_packages(self, reasons: dict[str, str], why: str) -> None:
        """Taints every package that is being imported, since each may copy from its imports."""
        for package in self._importing:
            if why and package not in ("", THE_TOOLCHAIN):
                reasons.setdefault(package, f"it uses `{package}`, and as that is imported {why}")

    def _catch_up(self) -> access_log.Reader:
        """Reads the access log's new entries."""
        self._sandbox.check_observer()
        while data := os.pread(self._access_log, 1 << 16, self._read_up_to):
            self._reader.feed(data)
            self._read_up_to += len(data)
        return self._reader


_current: InputLog | None = None


def input_log() -> InputLog:
    """Returns this worker's log, for hooks that cannot be handed it."""
    assert _current is not None, "no user code runs in this process"
    return _current


def make_current(started: InputLog) -> None:
    global _current
    _current = started
