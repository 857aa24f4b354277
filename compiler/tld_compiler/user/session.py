"""Prepares a worker for user code."""

import gc
import os
import sys
import tempfile

from tld._protocol.jobs import Program
from tld_compiler import process
from tld_compiler.toolchain import Toolchain
from tld_compiler.user import confinement, inputs
from tld_compiler.user.files import FileView

# The server's values stand, whatever the client's are.
_OWN_VARIABLES = ("TMPDIR", "TILELANG_CACHE_DIR", "TL_TEMPLATE_PATH", "TL_CUTLASS_PATH")


def enter(program: Program, toolchain: Toolchain) -> inputs.Ledger:
    process.discard_output()
    gc.enable()
    tempfile.tempdir = os.getcwd()
    packages = [*toolchain.native.installed.preloaded, "tld", "tld_compiler"]
    folders = [os.path.dirname(str(sys.modules[package].__file__)) for package in packages]
    variables = {name: os.environ[name] for name in _OWN_VARIABLES if name in os.environ}
    ledger = inputs.start(program, [*folders, toolchain.scratch], variables)
    confinement.confine(ledger, toolchain.scratch)
    FileView(ledger).install()
    toolchain.frontend.enter_program(program)
    return ledger
