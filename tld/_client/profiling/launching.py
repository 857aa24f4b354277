"""Finds and runs NVIDIA's tools. Run as a module, it makes the one launch that they watch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from tld._client.bench import inputs
from tld._client.kernel import Kernel
from tld._errors import ToolchainFault
from tld._protocol import wire
from tld._protocol.benching import BenchCandidate
from tld._protocol.requests import Fetched


class _OneLaunch(NamedTuple):
    fetched: Fetched
    integers: dict[str, int]
    floats: dict[str, float]


def find_tool(name: str, fix: str) -> str:
    """Returns the path of a tool.

    Raises ToolchainFault, with the advice in `fix`, if it is absent.
    """
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)]
    if found := shutil.which(name, path=":".join(folders)):
        return found
    raise ToolchainFault(f"`{name}` is not on PATH or in the CUDA toolkit; {fix}")


def run_tool(command: list[str], **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs a tool. Raises ToolchainFault if it does not start."""
    try:
        return subprocess.run(command, text=True, errors="replace", check=False, **options)
    except OSError as error:
        raise ToolchainFault(f"cannot run {command[0]}: {error.strerror}") from None


def command(candidate: BenchCandidate, given: dict[str, float], folder: str) -> list[str]:
    """Writes a launch into `folder`, and returns the command that makes that launch."""
    integers = {name: value for name, value in given.items() if isinstance(value, int)}
    floats = {name: value for name, value in given.items() if name not in integers}
    path = Path(folder, "launch")
    path.write_bytes(wire.pack(_OneLaunch(candidate.fetched, integers, floats)))
    return [sys.executable, "-P", "-m", __name__, str(path)]


def _launch(path: str) -> None:
    """Makes a stored launch. Inputs are made on the CPU, so that the tool sees no other kernel."""
    import torch

    fetched, integers, floats = wire.unpack(Path(path).read_bytes(), _OneLaunch)
    assert fetched.library is not None
    signature = fetched.library.signature
    values = inputs.run_time_values(signature, {**integers, **floats})
    made = inputs.make(signature._replace(device_type="cpu"), values)
    Kernel(fetched)(*(one.cuda() if isinstance(one, torch.Tensor) else one for one in made))
    torch.cuda.synchronize()


if __name__ == "__main__":
    _launch(sys.argv[1])
