"""The kernel files of the soak test: how each is laid out on disk, edited and called.

Each computes `x * FACTOR + offset`. Its files state the factor, and its argument the offset.
"""

import importlib
import os
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tld

_LENGTH = 64
_SHARE_LOADED_ANEW = 0.1

_KERNEL = f"""import tilelang
import tilelang.language as T
{{factor}}

@tilelang.jit(out_idx=[-1], target="c")
def scale(config=None):
    offset = {{number}} + (config.gain + config.shift if config else 0)

    @T.prim_func
    def main(x: T.Tensor(({_LENGTH},), "float32"), y: T.Tensor(({_LENGTH},), "float32")):
        with T.Kernel(1, threads=1):
            for i in T.serial({_LENGTH}):
                y[i] = x[i] * FACTOR + offset
    return main
"""
_CONFIGS = """from dataclasses import dataclass, field

@dataclass(unsafe_hash=True)
class Config:
    gain: float
    shift: float = field(init=False, default=0.0)

    def __post_init__(self):
        self.gain *= 2

ALL = [None, Config(16.0), Config(16.0)]
ALL[2].shift = 100.0
"""


@dataclass(frozen=True)
class KernelFile:
    """A plain file, beside a plain module that states the factor."""

    number: int

    @property
    def address(self) -> str:
        return f"kernel{self.number}/kernel.py"

    @property
    def factor_path(self) -> Path:
        return Path(self.address).with_name("factor.py")

    def create(self) -> None:
        _write(Path(self.address), self._text())

    def factor(self) -> int:
        return int(self.factor_path.read_text().partition("FACTOR =")[2].split()[0])

    def set_factor(self, factor: int) -> None:
        _write(self.factor_path, _statement(factor))

    def offset(self, config: Any) -> float:
        return self.number + (config.gain + config.shift if config else 0)

    def _text(self, factor: str = "from .factor import FACTOR") -> str:
        return _KERNEL.format(factor=factor, number=self.number)


class LinkedFile(KernelFile):
    """A link to a file whose own neighbour states a wrong factor."""

    def create(self) -> None:
        target = Path(f"shared{self.number}/kernel.py")
        _write(target, self._text())
        _write(target.with_name("factor.py"), _statement(-1))
        _link(Path(self.address), target)


class Snapshot(LinkedFile):
    """Links only, as in a Hugging Face snapshot. An edit moves the link of the module."""

    def set_factor(self, factor: int) -> None:
        blob = Path(f"blobs/{self.number}-{factor}")
        _write(blob, _statement(factor))
        _link(self.factor_path, blob)


class Release(KernelFile):
    """The file's folder is a link, which an edit moves to a new release with another module."""

    def create(self) -> None:
        """Leave it to `set_factor`, which makes a whole release."""

    def set_factor(self, factor: int) -> None:
        release = Path(f"releases/r{self.number}_{factor}")
        self._fill(release, factor)
        _link(Path(self.address).parent, release)

    def _fill(self, release: Path, factor: int) -> None:
        _write(release / "kernel.py", self._text())
        _write(release / "factor.py", _statement(factor))


class OneFileRelease(Release):
    """The same, where the kernel's own file states the factor."""

    @property
    def factor_path(self) -> Path:
        return Path(self.address)

    def _fill(self, release: Path, factor: int) -> None:
        _write(release / "kernel.py", self._text(_statement(factor)))


class Caller:
    """Makes one client's requests."""

    def __init__(self, files: list[KernelFile]) -> None:
        import torch

        sys.path.insert(0, os.getcwd())
        self._files = files
        self._configs = importlib.import_module("configs").ALL
        self._x = torch.arange(float(_LENGTH))
        self._functions: dict[KernelFile, Any] = {}

    def request(self) -> bool:
        """Fetch and run some kernel, and return whether its result is right."""
        file, config, x = random.choice(self._files), random.choice(self._configs), self._x
        before = file.factor()
        # A function that was loaded before a link moved must follow that link too.
        if file not in self._functions or random.random() < _SHARE_LOADED_ANEW:
            self._functions[file] = tld.load(file.address)
        y = self._functions[file].compile(config)(x)
        factor, after = float(y[1] - y[0]), file.factor()
        is_right = before <= factor <= after and y.equal(x * factor + file.offset(config))
        if not is_right:
            print(f"wrong: {file}, {config}, factor {before} to {after}: {y[:2]}", file=sys.stderr)
        return is_right


def create_all() -> list[KernelFile]:
    """Write two kernel files of each layout, and the module `configs` with their arguments."""
    layouts = [KernelFile, LinkedFile, Snapshot, Release, OneFileRelease] * 2
    files = [layout(number) for number, layout in enumerate(layouts)]
    for file in files:
        file.create()
        file.set_factor(2)
    _write(Path("configs.py"), _CONFIGS)
    return files


def _statement(factor: int) -> str:
    """Every version has the same size, so that a size never gives an edit away."""
    return f"FACTOR = {factor:6}\n"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True, parents=True)
    Path("new.tmp").write_text(text)
    os.replace("new.tmp", path)


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    os.symlink(os.path.relpath(target, path.parent), "new.tmp")
    os.replace("new.tmp", path)
