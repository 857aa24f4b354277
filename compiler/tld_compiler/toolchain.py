"""A frontend and the native compilers, loaded and identified."""

import hashlib
import importlib
import os
import platform
import sys

from tld._protocol import fingerprints
from tld._protocol.jobs import REVISION, ToolchainInfo
from tld_compiler.frontend import Frontend, ToolchainError
from tld_compiler.native.tools import NativeTools


class Toolchain:
    def __init__(self, name: str, scratch: str) -> None:
        self.scratch = scratch
        search_path = [folder for folder in sys.path if os.path.isabs(folder)]
        self.frontend: Frontend = _load_frontend(name, scratch)
        installed = self.frontend.installation()
        self.native = native = NativeTools(installed, scratch)
        watched = [
            sys.executable,
            *installed.compiler_files,
            *installed.header_files,
            *native.witnesses,
            *(str(sys.modules[package].__file__) for package in installed.preloaded),
        ]
        # Taken before the contents are read: a change in between then shows as a change.
        witnesses = {path: fingerprints.of_path(path) for path in watched}
        compiler = fingerprints.key_of(
            REVISION, name, installed.version, _contents(installed.compiler_files)
        )
        headers = _contents(installed.header_files)
        self.frontend.warm_up()
        self.info = ToolchainInfo(
            frontend=name,
            version=installed.version,
            python_identity=fingerprints.key_of(
                compiler, sys.version, search_path, installed.preloaded
            ),
            compiler_identity=compiler,
            device_identity=fingerprints.key_of(
                REVISION, installed.version, headers, native.device_versions()
            ),
            host_identity=fingerprints.key_of(
                REVISION,
                installed.version,
                installed.preloaded.get("tvm_ffi"),
                platform.machine(),
                platform.libc_ver(),
                native.host_version,
            ),
            witnesses=witnesses,
            search_path=search_path,
            include_dirs=native.device_includes,
            packages=installed.packages,
            tools={**installed.preloaded, **native.found},
            problems=native.problems,
        )


def _load_frontend(name: str, scratch: str) -> Frontend:
    try:
        frontend: Frontend = importlib.import_module(f"tld_compiler.{name}_frontend").load(scratch)
    except ToolchainError:
        raise
    except Exception as error:
        raise ToolchainError(
            f"{sys.executable} cannot import {name}: {type(error).__name__}: {error}"
        ) from error
    return frontend


def _contents(paths: list[str]) -> str:
    combined = hashlib.sha256()
    for path in filter(os.path.exists, paths):  # an absent one is watched for its arrival
        with open(path, "rb") as file:
            combined.update(hashlib.file_digest(file, "sha256").digest())
    return combined.hexdigest()
