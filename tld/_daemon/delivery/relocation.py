"""Where the files that a kernel was built from are now, on another machine or at another path."""

import os
from dataclasses import dataclass

from tld import _device_compiler, _paths
from tld._daemon.base.files import Files
from tld._protocol import fingerprints
from tld._store.origins import Origin


@dataclass(frozen=True)
class Relocation:
    origin: Origin
    file: str  # where the kernel's file is now
    search_path: list[str]

    def places(self, path: str) -> list[str]:
        """Every place that `path` may mean here, the likeliest first."""
        if installed := _paths.installation_of(path):
            places = [
                os.path.join(folder, path.removeprefix(installed)) for folder in self.search_path
            ]
            if self.origin.file.startswith(installed):
                places.insert(0, self._moved(path))
            return [place for place in places if os.path.exists(place)][:1]
        if self.origin.root and f"{path}/".startswith(f"{self.origin.root}/"):
            return [self._moved(path)]
        # There is no telling whether the file spelled this path out or derived it from its own.
        related = self.origin.file and os.path.commonpath([path, self.origin.file]) != "/"
        return list(dict.fromkeys([self._moved(path), path] if related else [path]))

    def flags(self, flags: list[str], choice: int = 0) -> list[str]:
        """With each path in its first place that exists, or with a `choice` of -1 its last."""

        def relocated(path: str) -> str:
            places = self.places(path)
            existing = [place for place in places if os.path.exists(place)]
            return (existing or places or [path])[choice]

        return _device_compiler.with_paths(flags, relocated)

    def changed(self, files: Files, inputs: dict[str, str], modules: list[str]) -> str | None:
        """The first input that is not here what it was there. `modules` are import folders."""
        for path, known in inputs.items():
            installed = _paths.installation_of(path)
            if not os.path.isabs(path) or installed == path:
                continue
            places = self.places(path)
            if known == fingerprints.ABSENT:
                # A package that has been installed since has its former rivals for neighbours.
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
        relative = os.path.relpath(path, os.path.dirname(self.origin.file))
        return os.path.normpath(os.path.join(os.path.dirname(self.file), relative))

    def _as_module(self, path: str, modules: list[str]) -> list[str]:
        names = [path[len(module) :] for module in modules if path.startswith(f"{module}/")]
        places = (
            folder + name for name in sorted(names, key=len)[:1] for folder in self.search_path
        )
        return [place for place in places if os.path.exists(place)][:1]
