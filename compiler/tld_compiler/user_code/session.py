"""Makes a worker into the client's process, as far as user code can tell, and confines it."""

import contextlib
import gc
import os
import sys
import sysconfig
import tempfile
from collections.abc import Collection

from tld._protocol.jobs import Program
from tld_compiler.serving import process
from tld_compiler.serving.toolchain import LoadedToolchain
from tld_compiler.user_code.importing.code_cache import CodeCache
from tld_compiler.user_code.reads import client, input_log, package_imports
from tld_compiler.user_code.sandbox import audit
from tld_compiler.user_code.sandbox.mirror import Mirror

# These keep the worker's values, whatever the client's are.
_OWN_VARIABLES = ("TMPDIR", "TILELANG_CACHE_DIR", "TL_TEMPLATE_PATH", "TL_CUTLASS_PATH")


def enter(
    program: Program, toolchain: LoadedToolchain, wanted: Collection[str]
) -> input_log.InputLog:
    """Prepares this worker to run the program, for good, and returns its input log.

    `wanted` names the file's kernels that are sure to be used.
    """
    process.discard_output()
    gc.enable()
    folder = tempfile.tempdir = os.getcwd()
    unwatched = [*map(_folder_of, ("tld", "tld_compiler")), sysconfig.get_path("stdlib")]
    unwatched += [toolchain.scratch, os.path.dirname(folder)]
    folders = [*map(_folder_of, toolchain.native.installed.preloaded), *unwatched]
    variables = {name: os.environ[name] for name in _OWN_VARIABLES if name in os.environ}
    log = input_log.InputLog(
        program, folders, variables, toolchain.sandbox, CodeCache(toolchain.scratch)
    )
    input_log.make_current(log)
    sys.argv = [program.file]
    with contextlib.suppress(OSError):  # it may have been deleted under the client
        os.chdir(program.cwd)
    client.set_time_zone(program.environ)
    toolchain.frontend.enter_program(program, wanted)
    audit.install(toolchain.scratch, log.note_pretence)
    Mirror(log, folder).install()
    toolchain.sandbox.enter(folder, unwatched, program.cores, program.unconfined)
    log.environment.install()
    package_imports.install(log)
    return log


def _folder_of(package: str) -> str:
    return os.path.dirname(str(sys.modules[package].__file__))
