"""The pretend GPU that user code sees in a worker."""

from collections.abc import Callable

import torch

from tld_compiler.pretend_gpu import cuda, gpus, packages, tensors
from tld_compiler.pretend_gpu.tensors import tensor

__all__ = ["for_rehearsal", "prepare", "switch_on", "tensor"]


def prepare() -> None:
    """Do in the server whatever need not be done in each worker."""
    tensors.prepare()


def switch_on() -> None:
    cuda.install()
    tensors.install()
    packages.install()


def for_rehearsal(on_operation: Callable[[], None]) -> None:
    """Go further than an elaboration may, whose results are served."""
    gpus.is_rehearsal = True
    tensors.make_all_pretend(on_operation)
    # Libraries take a CPU build of torch for a machine without a GPU.
    torch.version.cuda = torch.version.cuda or cuda.CUDA_VERSION
