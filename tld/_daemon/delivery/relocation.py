"""This module finds the inputs of an archived kernel on another machine, or at another path."""

import os
from dataclasses import dataclass
from functools import cached_property

from tld import _device_compiler, _paths
from tld._daemon.base.files import Files
from tld._protocol import fingerprints
from tld._store.build_records import BuildRecord


@dataclass(frozen=True)
class Relocation:
    """Maps the paths in a build record to paths here, given where the kernel's file is now."""

    record: BuildRecord
    file: str  # where the kernel's file is now
    search_path: list[str]

    def places(self, path: str) -> list[str]:
        """Returns every place that `path` may mean here, the likeliest first."""
        if installed := _paths.installation_of(path):
            places = [
                os.path.join(folder, path.removeprefix(installed)) for folder in self.search_path
            ]
            if self.record.file.startswith(installed):
                places.insert(0, self._moved(path))
            return [place for place in places if os.path.exists(place)][:1]
        if self.record.root and f"{path}/".startswith(f"{self.record.root}/"):
            return list(dict.fromkeys([self._moved(path), self._moved_with_target(path)]))
        # There is no telling whether the file spelled this path out or derived it from its own.
        moved = [self._moved(path), self._moved_with_target(path)]
        files = filter(None, [self.record.file, self.record.real_file])
        related = any(os.path.commonpath([path, file]) != "/" for file in files)
        return list(dict.fromkeys([*moved, path] if related else [path]))

    def flag_choices(self, flags: list[str]) -> list[list[str]]:
        """Returns the flags once for each of the three ways in which `places` reads a path."""
        return [self.flags(flags, choice) for choice in range(3)]

    def flags(self, flags: list[str], choice: int = 0) -> list[str]:
        """Replaces each path in the flags by its place of index `choice`, or else by its last."""

        def relocated(path: str) -> str:
            places = self.places(path)
            existing = [place for place in places if os.path.exists(place)]
            choices = existing or places or [path]
            return choices[min(choice, len(choices) - 1)]

        return _device_compiler.with_paths(flags, relocated)

    def changed(self, files: Files, inputs: dict[str, str], modules: list[str]) -> str | None:
        """Returns the first input that differs here. `modules` are the build's import folders."""
        for path, known in inputs.items():
            installed = _paths.installation_of(path)
            if not os.path.isabs(path) or installed == path:
                continue
            places = self.places(path)
            if known == fingerprints.ABSENT:
                # If the project has been installed since, other packages lie where there were none.
                places = [place for place in places if installed or not _paths.is_installed(place)]
            elif path.endswith(".py") and not installed:
                places += self._as_module(path, modules)
            existing = [place for place in places if os.path.exists(place)]
            # An image need not have the packages that only the build needed.
            if not existing and known != fingerprints.ABSENT and not installed:
                return places[0]
            for place in existing:
                if files.changed({place: known}, {}):
                    return place
        return None

    def _moved(self, path: str) -> str:
        return _relative_to(path, self.record.file, self.file)

    def _moved_with_target(self, path: str) -> str:
        """Returns where `path` is if the file derived it from its own real path."""
        return _relative_to(path, self.record.real_file or self.record.file, self._real_file)

    @cached_property
    def _real_file(self) -> str:
        return self.file and os.path.realpath(self.file)

    def _as_module(self, path: str, modules: list[str]) -> list[str]:
        """Returns where the module at `path` is found on this machine's search path, if it is."""
        names = [path[len(module) :] for module in modules if path.startswith(f"{module}/")]
        places = (
            folder + name for name in sorted(names, key=len)[:1] for folder in self.search_path
        )
        return [place for place in places if os.path.exists(place)][:1]


def _relative_to(path: str, old_file: str, new_file: str) -> str:
    relative = os.path.relpath(path, os.path.dirname(old_file))
    return os.path.normpath(os.path.join(os.path.dirname(new_file), relative))
