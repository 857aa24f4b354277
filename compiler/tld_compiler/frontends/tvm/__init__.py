"""This package is the frontend for Apache TVM's TVMScript."""

import importlib.util
import os

from tld_compiler.frontends.interface import Frontend
from tld_compiler.frontends.tvm.not_installed import NotInstalledFrontend


def load(scratch: str) -> Frontend:
    """Imports TVM and returns its frontend, or a stand-in if TVM is not installed."""
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        return NotInstalledFrontend()
    # Otherwise, on a machine with a GPU, code generation runs a device compiler of its own.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    from tld_compiler.frontends.tvm.frontend import TvmFrontend

    return TvmFrontend()
