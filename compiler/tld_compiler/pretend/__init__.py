"""The pretend GPU that user code sees in a worker."""

from tld_compiler.pretend import cuda, tensors
from tld_compiler.pretend.tensors import tensor

__all__ = ["prepare", "switch_on", "tensor"]


def prepare() -> None:
    """Do in the server whatever need not be done in each worker."""
    tensors.prepare()


def switch_on() -> None:
    cuda.install()
    tensors.install()
