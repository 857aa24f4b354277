"""Loads a frontend and finds the native compilers, and computes their identities for keys."""

import glob
import hashlib
import importlib
import os
import platform
import site
import sys

from tld import _paths, _revision, _start_variables
from tld._protocol import fingerprints
from tld._protocol.jobs import ToolchainInfo
from tld_compiler.frontends.fast_lowering.switch import FastLowering
from tld_compiler.frontends.interface import Frontend, ToolchainError
from tld_compiler.native.tools import NativeTools
from tld_compiler.user_code.reads import compiler_import
from tld_compiler.user_code.sandbox.guards import Sandbox


class LoadedToolchain:
    """Holds what a server has loaded, and the `ToolchainInfo` that describes it to the daemon."""

    def __init__(
        self, name: str, scratch: str, header_cache: str, store: str, sandbox: Sandbox
    ) -> None:
        self.scratch = scratch
        self.sandbox = sandbox
        revision = _revision.current()
        python_files = {path: _status_and_time(path) for path in _module_path_files()}
        search_path = [folder for folder in sys.path if os.path.isabs(folder)]
        variables = dict(os.environ)
        with compiler_import.missing_variables() as import_variables:
            self.frontend: Frontend = _load_frontend(name, scratch)
        installed = self.frontend.installation()
        self.native = native = NativeTools(installed, scratch, header_cache)
        self.fast_lowering = FastLowering(native, store)
        watched = [
            sys.executable,
            *installed.compiler_files,
            *installed.header_files,
            *native.watched_paths,
            *(str(sys.modules[package].__file__) for package in installed.preloaded),
        ]
        # Taken before the contents are read: a change in between then shows as a change.
        file_fingerprints = {path: fingerprints.of_path(path) for path in watched}
        compiler = fingerprints.key_of(
            revision,
            name,
            installed.version,
            _contents(installed.compiler_files),
            _start_variables.of_compiler(variables),
        )
        headers = _contents(installed.header_files)
        native.identity = fingerprints.key_of(
            revision, installed.version, headers, native.device_versions()
        )
        self.frontend.warm_up()
        python_files |= {
            path: fingerprints.of_path(path) for path in compiler_import.loaded_files()
        }
        self.fast_lowering.load()
        self.info = ToolchainInfo(
            frontend=name,
            version=installed.version,
            python_identity=fingerprints.key_of(
                [compiler, sys.version, search_path, installed.preloaded, python_files],
                [list(os.uname()), _start_variables.of_python(variables)],
            ),
            compiler_identity=compiler,
            device_identity=native.identity,
            host_identity=fingerprints.key_of(
                revision,
                installed.version,
                installed.preloaded.get("tvm_ffi"),
                platform.machine(),
                platform.libc_ver(),
                native.host_version,
            ),
            file_fingerprints=file_fingerprints | python_files,
            search_path=search_path,
            include_dirs=native.device_includes,
            packages=installed.packages,
            tools={**installed.preloaded, **native.found},
            problems=native.problems,
            import_variables=import_variables,
            guards=sandbox.guards,
            registries=self.frontend.registries_digest(),
            tested_versions=list(installed.tested_versions),
            z3_memo_problem=self.fast_lowering.problem,
        )


def _load_frontend(name: str, scratch: str) -> Frontend:
    try:
        frontend: Frontend = importlib.import_module(f"tld_compiler.frontends.{name}").load(scratch)
    except ToolchainError:
        raise
    except Exception as error:
        raise ToolchainError(
            f"{sys.executable} cannot import {name}: {type(error).__name__}: {error}"
        ) from error
    return frontend


def _module_path_files() -> list[str]:
    """Returns the files and folders that decide the module path.

    Installing any package changes the modification time of its `site-packages`.
    """
    folders = [*site.getsitepackages(), *filter(_paths.is_installed, sys.path)]
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    folders = [folder for folder in folders if _paths.installation_of(folder) in ("", folder)]
    files = [path for folder in folders for path in glob.glob(f"{glob.escape(folder)}/*.pth")]
    return sorted({*folders, *files, f"{sys.prefix}/pyvenv.cfg"})


def _status_and_time(path: str) -> str:
    return fingerprints.combined(
        fingerprints.of_path(path), fingerprints.look(path, fingerprints.MODIFIED)
    )


def _contents(paths: list[str]) -> str:
    """Returns one digest of the files' contents."""
    combined = hashlib.sha256()
    for path in filter(os.path.exists, paths):  # an absent one is watched for its arrival
        with open(path, "rb") as file:
            combined.update(hashlib.file_digest(file, "sha256").digest())
    return combined.hexdigest()
