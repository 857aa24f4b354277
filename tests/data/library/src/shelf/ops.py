import subprocess

import tilelang
import torch

from shelf import factories, wrapped

SIZES = {}
for index in range(2000):  # more work than a test's loop is allowed
    SIZES[index] = int(torch.tensor(128).item())


@torch.library.custom_op("shelf::nested", mutates_args=())
def _nested(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    return factories.nested(x.numel())(64)(x)


@_nested.register_fake
def _(x):
    return torch.empty_like(x)


def _cached(x):
    return factories.cached(x.numel())(x)


_library = torch.library.Library("shelf", "FRAGMENT")
_library.define("cached(Tensor x) -> Tensor")
_library.impl("cached", _cached, "CUDA")


def _compiled_here(x):
    release = subprocess.check_output(["nvcc", "--version"], text=True)
    assert "release" in release and torch.accelerator.is_available()
    configs = {"tl.enable_fast_math": True}
    n = len(SIZES) * 128
    return tilelang.compile(factories.helper(n), out_idx=-1, pass_configs=configs)(x[:n])


OPS = {
    "nested": lambda x: torch.ops.shelf.nested(x),
    "cached": lambda x: torch.ops.shelf.cached(x),
    "two_stages": lambda x: factories.two_stages(x.numel())(x),
    "helper": _compiled_here,
    "eager": lambda x: wrapped.eager(x, 1.5),
    "lazy": lambda x: wrapped.lazy(x.numel())(x),
    "doubled": lambda x: wrapped.doubled(x.numel() // 2)(x),
}


def apply(name, x):
    return OPS[name](x)
