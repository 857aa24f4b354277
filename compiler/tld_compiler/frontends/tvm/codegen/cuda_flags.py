"""Works out the flags with which TVM would compile device code."""

import os
import shlex

from tvm.support import nvcc

# TVM 0.25 has none of the variables that add or remove flags.
_HAS_EXTRA_OPTIONS = hasattr(nvcc, "_ptxas_option_flags")


def from_environment() -> list[str]:
    """Returns TVM's flags for the device compiler, given its environment variables."""
    level = os.environ.get("TVM_CUDA_PTXAS_REG_LEVEL", "10")
    flags = ["--use_fast_math", f"--ptxas-options=--register-usage-level={level}"]
    if not _HAS_EXTRA_OPTIONS:
        return flags
    flags += [f"--ptxas-options={flag}" for flag in _words("TVM_CUDA_PTXAS_EXTRA_OPTS")]
    if os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() == "nvrtc":
        return flags + _words("TVM_CUDA_NVRTC_EXTRA_OPTS")
    if os.environ.get("TVM_CUDA_NVCC_NO_FAST_MATH"):
        flags.remove("--use_fast_math")
    return flags


def _words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))
