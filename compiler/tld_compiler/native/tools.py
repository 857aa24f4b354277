"""Finds the CUDA toolkit, NVRTC and the C++ compiler, and says what is wrong with them."""

import glob
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import msgpack

from tld._errors import is_machine_failure
from tld_compiler.frontends.interface import Installation, ToolchainError

_INSTALL_HINT = "install the CUDA toolkit, or tld's `cuda` extra"
_USUAL_HOME = "/usr/local/cuda"
_REQUIRED_HEADERS = (
    "crt/host_defines.h",
    "cccl/cuda/std/utility",
    "cuda/std/utility",
)  # CCCL has moved
_PIP_PACKAGES = ("cu13", "cuda_nvrtc")  # where pip puts CUDA 13, and the NVRTC of CUDA 12


class NativeTools:
    """Holds the native tools that were found, and a message for each one that is missing."""

    def __init__(self, installed: Installation, scratch: str, header_cache: str = "") -> None:
        self.installed = installed
        self.scratch = scratch
        self.header_cache = header_cache or f"{scratch}/headers"  # a folder
        self.identity = ""  # of the device compilers and the toolchain's headers
        self.found: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        # Absent paths are watched too, so that installing a tool takes effect.
        self.watched_paths: list[str] = []
        self.cxx: list[str] = []
        self.host_version = ""
        self.cuda_version = 0
        self.device_includes = list(installed.device_includes)
        self.late_includes: list[str] = []  # the device includes that follow the user's
        self.nvcc = ""
        self.nvcc_version = ""
        self.nvrtc = ""
        self._find_cxx()
        if home := self._find_toolkit():
            self._find_nvcc(home)
            self._find_nvrtc(home)
        else:
            self.problems["nvcc"] = self.problems["nvrtc"] = self.problems["toolkit"]

    def device_versions(self) -> list[object]:
        """Returns what identifies the device compilers in a cache key."""
        nvrtc = os.path.getsize(self.nvrtc) if self.nvrtc else 0  # asking it would take loading it
        return [self.cuda_version, self.nvcc_version, nvrtc, self.host_version]

    def require(self, tool: str) -> None:
        """Raises ToolchainError if the tool was not found."""
        if tool in self.problems:
            raise ToolchainError(self.problems[tool])

    def disassembler(self) -> str:
        """Finds nvdisasm. No key depends on it, so it is looked for only when it is needed."""
        folders = [os.path.dirname(self.nvcc), *_pip_folders("bin"), *os.get_exec_path()]
        if found := shutil.which("nvdisasm", path=":".join(filter(None, folders))):
            return found
        raise ToolchainError(f"SASS needs nvdisasm, which is not here; {_INSTALL_HINT}")

    def _which(self, program: str) -> str | None:
        found = shutil.which(program)
        places = [os.path.join(folder, program) for folder in os.get_exec_path()]
        self.watched_paths += [found] if found else places
        return found

    def _find_cxx(self) -> None:
        stated = shlex.split(os.environ.get("CXX", ""))
        for command in [stated] if stated else [["g++"], ["clang++"], ["c++"]]:
            if (path := self._which(command[0])) and (banner := _version([path, *command[1:]])):
                self.cxx = [path, *command[1:]]
                self.host_version = " ".join([banner.splitlines()[0], *command[1:]])
                self.found["c++"] = f"{self.host_version} at {path}"
                return
        self.problems["c++"] = (
            f"CXX names {stated[0]}, which does not run"
            if stated
            else "no C++ compiler found; install g++, or set CXX"
        )

    def _find_toolkit(self) -> str | None:
        """Finds the toolkit by its headers, because `nvcc` on PATH may be a wrapper elsewhere."""
        variable = next((name for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)), None)
        for home in [os.environ[variable]] if variable else _likely_homes(self._which("nvcc")):
            for include in [
                f"{home}/include",
                *glob.glob(f"{glob.escape(home)}/targets/*/include"),
            ]:
                header = f"{include}/cuda_runtime_api.h"
                self.watched_paths += [header, *(f"{include}/{name}" for name in _REQUIRED_HEADERS)]
                if _is_complete(include):
                    with open(header, errors="replace") as file:
                        version = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", file.read())
                    self.cuda_version = int(version[1]) if version else 0
                    self.late_includes += filter(os.path.isdir, [f"{include}/cccl"])
                    self.device_includes += [include, *self.late_includes]
                    self.found["toolkit"] = f"CUDA {_dotted(self.cuda_version)} at {home}"
                    return home
        self.problems["toolkit"] = (
            f"{variable} is {os.environ[variable]}, which holds no CUDA headers"
            if variable
            else f"no CUDA toolkit found; {_INSTALL_HINT}"
        )
        return None

    def _find_nvcc(self, home: str) -> None:
        for path in filter(None, [f"{home}/bin/nvcc", self._which("nvcc")]):
            self.watched_paths.append(path)
            if version := re.search(r"\bV(\d+\.\d+\.\d+)", _version([path])):
                self.nvcc, self.nvcc_version = path, version[1]
                self.found["nvcc"] = f"{version[1]} at {path}"
                return
        self.problems["nvcc"] = f"no working nvcc in {home}/bin or on PATH; {_INSTALL_HINT}"

    def _find_nvrtc(self, home: str) -> None:
        major = self.cuda_version // 1000
        for folder in [f"{home}/lib64", f"{home}/lib", *_pip_folders("lib")]:
            self.watched_paths.append(path := f"{folder}/libnvrtc.so.{major}")
            if os.path.isfile(path):
                self.nvrtc, self.found["nvrtc"] = path, f"{major} at {path}"
                return
        self.problems["nvrtc"] = f"no NVRTC {major} to match the headers in {home}; {_INSTALL_HINT}"


def _likely_homes(nvcc: str | None) -> list[str]:
    """Returns the folders that may hold a CUDA toolkit, those with an nvcc first."""
    programs = []
    if nvcc:
        programs = [nvcc, os.path.realpath(nvcc)]
        plan = _output([nvcc, "--dryrun", "--cubin", "-x", "cu", os.devnull])
        programs += [f"{here}/nvcc" for here in re.findall(r"_HERE_=(.*)", plan)]
    homes = [os.path.dirname(os.path.dirname(program)) for program in programs]
    homes += [*map(os.path.dirname, _pip_folders("bin")), _USUAL_HOME]
    return sorted(homes, key=lambda home: not os.path.exists(f"{home}/bin/nvcc"))


def _is_complete(include: str) -> bool:
    """Says whether a folder has all of CUDA's headers.

    The wheels that torch needs have only some.
    """
    runtime, *libraries = (os.path.exists(f"{include}/{name}") for name in _REQUIRED_HEADERS)
    return runtime and any(libraries) and os.path.isfile(f"{include}/cuda_runtime_api.h")


def _pip_folders(name: str) -> list[str]:
    """Returns the `bin` or `lib` folders in which pip has put, or would put, NVIDIA's tools."""
    # msgpack is always the daemon's copy, so another interpreter shares the daemon's `cuda` extra.
    daemon_site = os.path.dirname(os.path.dirname(msgpack.__file__))
    return [
        folder
        for site in filter(os.path.isdir, dict.fromkeys([*sys.path, daemon_site]))
        for folder in sorted(
            {
                *glob.glob(f"{glob.escape(site)}/nvidia/cu*/{name}"),
                *(f"{site}/nvidia/{package}/{name}" for package in _PIP_PACKAGES),
            }
        )
    ]


def _version(command: list[str]) -> str:
    return _output([*command, "--version"])


def _output(command: list[str]) -> str:
    """Returns what a tool prints, or nothing if it does not work.

    The answer is stored, so a failure of the machine raises ToolchainError instead.
    """
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        if isinstance(error, OSError) and not is_machine_failure(error):
            return ""
        raise ToolchainError(f"cannot run {command[0]} for now: {error}") from None
    if -done.returncode in (signal.SIGKILL, signal.SIGTERM):
        raise ToolchainError(f"{command[0]} was killed as tld asked for its version")
    return done.stdout + done.stderr if done.returncode == 0 else ""


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
