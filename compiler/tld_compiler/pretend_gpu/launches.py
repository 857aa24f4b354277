"""Stands in for the launch of a kernel: checks its arguments and makes its outputs."""

from collections.abc import Collection
from typing import Any

from tld._client import mismatches, outputs
from tld._protocol.model import Finding, Parameter, Signature
from tld_compiler.pretend_gpu import history, operators, tensors
from tld_compiler.user_code.reads.input_log import input_log
from tld_compiler.user_code.rehearsal.stub import holds_stub

_UNKNOWN_EXTENT = 128
_MOST_INTEGERS = 4096  # in a tensor whose values the dry run is given
_LARGEST_INTEGER = 1 << 48  # the dry run keeps values as floats


def check_launch(signature: Signature, inputs: tuple[Any, ...]) -> Exception | None:
    """Returns the error that `tld.load` would raise for these inputs, or None if they fit."""
    parameters = outputs.inputs_of(signature)
    if len(inputs) != len(parameters):
        return mismatches.wrong_count(signature.name, parameters, len(inputs))
    return mismatches.explain(signature, parameters, inputs)


def faults_of_launch(
    signature: Signature, inputs: tuple[Any, ...], accumulated: Collection[str]
) -> list[Finding]:
    """Returns what is certain to be wrong with a rehearsed launch, before it is made.

    `accumulated` names the parameters that the kernel adds to atomically, and uses in no other way.
    """
    if holds_stub(inputs) or tensors.layouts_may_differ():
        return []
    placed = tuple(_on_host(given) if history.is_on_host(given) else given for given in inputs)
    if mismatch := check_launch(signature, placed):
        return [Finding("launch-arguments", str(mismatch))]
    faults = []
    for index, parameter in enumerate(outputs.inputs_of(signature)):
        given, others = inputs[index], inputs[:index] + inputs[index + 1 :]
        if parameter.name in accumulated and history.is_unwritten(given, others) and given.numel():
            faults.append(_uninitialized_sum(signature.name, parameter.name))
    return faults


def _on_host(tensor: Any) -> Any:
    """Returns a tensor of the same layout that says that it is on the CPU."""
    return tensors.tensor(tuple(tensor.shape), tensor.dtype, tensor.stride(), device="cpu")


def _uninitialized_sum(kernel: str, parameter: str) -> Finding:
    return Finding(
        "uninitialized",
        f"`{kernel}` adds atomically to `{parameter}`, "
        "which comes from `torch.empty` and has not been written",
        "warning",
        notes=["help: make it with `torch.zeros`"],
    )


def launch(signature: Signature, inputs: tuple[Any, ...]) -> list[Any]:
    """Runs nothing, and returns a tensor of the right shape and dtype for each output.

    Inputs that do not fit are pretence and raise no error, since they may be made up themselves.
    """
    tensors.note_writes_to(inputs, "it launches a kernel on tensors")
    if mismatch := check_launch(signature, inputs):
        input_log().note_pretence(f"it makes a launch that would fail on a GPU ({mismatch})")
    pairs = zip(outputs.inputs_of(signature), inputs, strict=False)
    operators.mark_stale([given for parameter, given in pairs if parameter.may_be_written])
    history.note_possible_writes(inputs)
    sizes = outputs.dynamic_sizes(signature, inputs)
    return [tensor_for(signature.parameters[index], sizes) for index in signature.outputs]


def small_integer_tensors(signature: Signature, inputs: tuple[Any, ...]) -> dict[str, list[int]]:
    """Returns the values of inputs such as sequence offsets and page tables, by parameter name.

    Zeros alone count only for a tensor that the kernel may write, as it does a counter. Otherwise
    they are likely to be what a stand-in for another library's kernel has left in its output.
    """
    found = {}
    for parameter, given in zip(outputs.inputs_of(signature), inputs, strict=False):
        values = tensors.true_integers(given, _MOST_INTEGERS)
        is_telling = values and (any(values) or parameter.may_be_written)
        if values and is_telling and max(map(abs, values)) < _LARGEST_INTEGER:
            found[parameter.name] = values
    return found if found and not check_launch(signature, inputs) else {}


def tensor_for(parameter: Parameter, sizes: dict[str, int]) -> Any:
    """Returns a tensor without data that fits a parameter, given its dynamic sizes."""
    try:
        shape = outputs.shape_of(parameter, sizes)
    except Exception:  # an extent uses a symbol that is not among the sizes, or an unusual function
        input_log().note_pretence(
            f"it gets the tensor `{parameter.name}`, whose shape tld makes up"
        )
        tensors.note_made_up_layout()
        shape = [
            int(extent) if extent.isdigit() else sizes.get(extent, _UNKNOWN_EXTENT)
            for extent in parameter.shape or []
        ]
    return tensors.tensor(tuple(shape), outputs.torch_dtype(parameter))
