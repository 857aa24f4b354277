"""A frontend and the native compilers, loaded and identified."""

import glob
import hashlib
import importlib
import os
import platform
import site
import sys
import sysconfig

from tld import _paths, _revision
from tld._protocol import fingerprints
from tld._protocol.jobs import ToolchainInfo
from tld_compiler.fast_lowering.switch import FastLowering
from tld_compiler.frontend import Frontend, ToolchainError
from tld_compiler.native.tools import NativeTools
from tld_compiler.sandbox.guards import Sandbox


class LoadedToolchain:
    def __init__(self, name: str, scratch: str, shelf: str, store: str, sandbox: Sandbox) -> None:
        self.scratch = scratch
        self.sandbox = sandbox
        revision = _revision.current()
        of_python = {path: _status_and_time(path) for path in _module_path_files()}
        search_path = [folder for folder in sys.path if os.path.isabs(folder)]
        self.frontend: Frontend = _load_frontend(name, scratch)
        installed = self.frontend.installation()
        self.native = native = NativeTools(installed, scratch, shelf)
        self.fast_lowering = FastLowering(native, store)
        watched = [
            sys.executable,
            *installed.compiler_files,
            *installed.header_files,
            *native.witnesses,
            *(str(sys.modules[package].__file__) for package in installed.preloaded),
        ]
        # Taken before the contents are read: a change in between then shows as a change.
        witnesses = {path: fingerprints.of_path(path) for path in watched}
        of_python |= {path: fingerprints.of_path(path) for path in _uninstalled_modules()}
        compiler = fingerprints.key_of(
            revision, name, installed.version, _contents(installed.compiler_files)
        )
        headers = _contents(installed.header_files)
        native.identity = fingerprints.key_of(
            revision, installed.version, headers, native.device_versions()
        )
        self.frontend.warm_up()
        self.fast_lowering.load()
        self.info = ToolchainInfo(
            frontend=name,
            version=installed.version,
            python_identity=fingerprints.key_of(
                compiler, sys.version, search_path, installed.preloaded, of_python, list(os.uname())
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
            witnesses=witnesses | of_python,
            search_path=search_path,
            include_dirs=native.device_includes,
            packages=installed.packages,
            tools={**installed.preloaded, **native.found},
            problems=native.problems,
            guards=sandbox.guards,
            registries=self.frontend.registries_digest(),
            tested_versions=list(installed.tested_versions),
            z3_memo_problem=self.fast_lowering.problem,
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


def _module_path_files() -> list[str]:
    """What made the module path. Installing anything changes the time of its `site-packages`."""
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


def _uninstalled_modules() -> list[str]:
    """Those loaded here from a checkout or through PYTHONPATH, which user code would not load."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    own = ("tld", "tld_compiler")
    known = (sysconfig.get_path("stdlib"), *(sys.modules[name].__path__[0] for name in own))
    return sorted(
        file
        for file in files
        if isinstance(file, str) and os.path.isabs(file)
        if not _paths.is_installed(file) and not any(_paths.is_within(file, f) for f in known)
    )


def _contents(paths: list[str]) -> str:
    combined = hashlib.sha256()
    for path in filter(os.path.exists, paths):  # an absent one is watched for its arrival
        with open(path, "rb") as file:
            combined.update(hashlib.file_digest(file, "sha256").digest())
    return combined.hexdigest()
