"""The stand-in for a GPU that user code sees in a worker. It needs torch, and no compiler.

It answers three kinds of question. Code outside this package uses only the names in `__all__`.

Device facts   `gpus` has the GPUs' properties, number and current index. `cuda` gives those answers
               through `torch.cuda`, and `packages` through NVML and Triton.
Tensors        `tensors` makes CPU tensors say that they are on the GPU. `operators` computes with
               them: with real values while they are small, and with shapes alone beyond that.
               In a rehearsal, `gradients` takes both kinds through autograd, and `history` knows
               which tensors a real run would have on the CPU, or uninitialized.
Launches       `launches` checks a launch's arguments and sizes its outputs from the kernel's
               `Signature`, with the code that `tld.load` uses. It needs no tensor's data, so it
               works alike for tensors with real values and with none.

Any answer that a real GPU might not give is noted in the input log as pretence, and a kernel that
depends on one is never served.
"""

from collections.abc import Callable

import torch

from tld._protocol.model import Finding
from tld_compiler.pretend_gpu import cuda, gpus, gradients, packages, tensors
from tld_compiler.pretend_gpu.cuda import benchmark, made_up_time
from tld_compiler.pretend_gpu.history import forget_unwritten
from tld_compiler.pretend_gpu.launches import (
    check_launch,
    faults_of_launch,
    launch,
    small_integer_tensors,
    tensor_for,
)
from tld_compiler.pretend_gpu.operators import tensors_in
from tld_compiler.pretend_gpu.tensors import (
    forget_reads,
    integers_were_made_up,
    note_code_not_run,
    tensor,
)

__all__ = [
    "benchmark",
    "check_launch",
    "faults_of_launch",
    "for_rehearsal",
    "forget_reads",
    "forget_unwritten",
    "gpus",
    "integers_were_made_up",
    "launch",
    "made_up_time",
    "note_code_not_run",
    "prepare",
    "small_integer_tensors",
    "switch_on",
    "tensor",
    "tensor_for",
    "tensors_in",
]


def prepare() -> None:
    """Does once, in the server, the set-up that each worker would otherwise repeat."""
    tensors.prepare()


def switch_on() -> None:
    """Patches torch and other GPU packages in this worker, for the rest of its life."""
    cuda.install()
    tensors.install()
    packages.install()


def for_rehearsal(on_operation: Callable[[], None], on_fault: Callable[[Finding], None]) -> None:
    """Pretends more than an elaboration may, since nothing that a rehearsal makes is served.

    Every tensor now counts as being on the GPU, and `on_operation` is called before each of torch's
    operations. `on_fault` is told of mistakes in the user's autograd functions.
    """
    gpus.is_rehearsal = True
    tensors.put_all_on_gpu(on_operation)
    # Libraries take a CPU build of torch for a machine without a GPU.
    torch.version.cuda = torch.version.cuda or cuda.CUDA_VERSION
    cuda.replace_dynamo()
    gradients.install(on_fault)
