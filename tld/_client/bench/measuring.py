"""Times one specialization, and checks it against a reference."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tld._client import outputs
from tld._client.bench import comparison, history, inputs
from tld._client.bench.comparison import Mismatch
from tld._client.bench.reference import Reference
from tld._client.kernel import Kernel
from tld._errors import UsageError
from tld._protocol.benching import BenchCandidate
from tld._protocol.model import KernelReport, Signature
from tld_compiler.frontends.tilelang.private import profiler

QUANTILES = (0.5, 0.1, 0.9)
_REPEATS = 4


class LaunchFailure(Exception):
    """Says that a kernel failed on the inputs that were made for it."""


class Measurement(NamedTuple):
    """Holds the times of one specialization, and how it differs from the reference."""

    report: KernelReport
    device: str
    values: dict[str, float]  # of scalars and symbolic extents
    milliseconds: list[float]  # at each of QUANTILES
    tensor_bytes: int
    earlier: history.EarlierTime | None
    reference_ms: float | None
    mismatches: list[Mismatch]


def measure(
    candidate: BenchCandidate,
    given: Mapping[str, float],
    reference: Reference | None,
    tolerance: float | None,
) -> Measurement:
    """Launches a kernel, compares it with the reference if there is one, and times both."""
    import torch

    report, fetched = candidate.report, candidate.fetched
    assert fetched.library is not None
    signature, kernel = fetched.library.signature, Kernel(fetched)
    on_gpu = signature.device_type == "cuda"
    device = torch.cuda.get_device_name() if on_gpu else "CPU"
    values = inputs.run_time_values(signature, given)

    def time(function: Callable[..., Any], arguments: list[Any]) -> list[float]:
        backend = "event" if on_gpu else "wall"
        times = profiler.timer()(
            lambda: function(*arguments), quantiles=list(QUANTILES), backend=backend
        )
        return [float(quantile) for quantile in times]

    mismatches, reference_ms = [], None
    try:
        arguments, results = _launch(kernel, signature, values, reference)
        if reference:
            fresh = inputs.make(signature, values)[: reference.count_inputs(len(arguments))]
            pairs = list(_pairs_to_compare(signature, arguments, results, reference, fresh))
            mismatches = _differences_between_runs(
                kernel, signature, values, reference, [*arguments, *results], tolerance
            )
            mismatches += [
                found for pair in pairs if (found := comparison.compare(*pair, tolerance))
            ]
            reference_ms = time(reference, fresh)[0]
        milliseconds = time(kernel, arguments)
    except UsageError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise LaunchFailure(f"`{report.name}` fails on made-up inputs: {reason}") from None
    size = sum(
        tensor.nbytes for tensor in [*arguments, *results] if isinstance(tensor, torch.Tensor)
    )
    subject = [report.file, report.name, sorted(report.args.items()), report.target, device, values]
    earlier = history.record(subject, fetched.key, milliseconds[0])
    return Measurement(
        report, device, values, milliseconds, size, earlier, reference_ms, mismatches
    )


def _launch(
    kernel: Kernel, signature: Signature, values: Mapping[str, float], reference: Reference | None
) -> tuple[list[Any], list[Any]]:
    """Launches a kernel on new inputs, and returns those and its results.

    With a reference, outputs start as NaN, so that an element that is never written cannot match.
    """
    import torch

    arguments = inputs.make(signature, values)
    if reference and not signature.outputs:
        for tensor in arguments[reference.count_inputs(len(arguments)) :]:
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.fill_(torch.nan)
    torch.use_deterministic_algorithms(bool(reference))  # under which `torch.empty` gives NaN
    try:
        results = _as_list(kernel(*arguments))
    finally:
        torch.use_deterministic_algorithms(False)
    if signature.device_type == "cuda":
        torch.cuda.synchronize()  # so that the kernel's fault is not raised in the reference
    return arguments, results


def _differences_between_runs(
    kernel: Kernel,
    signature: Signature,
    values: Mapping[str, float],
    reference: Reference,
    first: list[Any],
    tolerance: float | None,
) -> list[Mismatch]:
    """Runs a kernel again a few times, and returns the first difference, which suggests a race.

    `first` holds the arguments and then the results of the first run.
    """
    parameters = [
        *outputs.inputs_of(signature),
        *(signature.parameters[i] for i in signature.outputs),
    ]
    for _ in range(_REPEATS):
        arguments, results = _launch(kernel, signature, values, reference)
        for parameter, ours, again in zip(parameters, first, [*arguments, *results], strict=True):
            is_compared = parameter.shape is not None and parameter.may_be_written
            what = "its value in another run on the same inputs"
            if is_compared and (
                found := comparison.compare(parameter.name, ours, what, again, tolerance)
            ):
                return [found]
    return []


def _pairs_to_compare(
    signature: Signature,
    arguments: list[Any],
    results: list[Any],
    reference: Reference,
    fresh: list[Any],
) -> Iterator[tuple[str, Any, str, Any]]:
    """Yields each tensor that the kernel has written and the reference's, each after its name."""
    parameters = outputs.inputs_of(signature)
    passed = [
        (parameter.name, i) for i, parameter in enumerate(parameters) if parameter.shape is not None
    ]
    expected = _as_list(reference(*fresh))
    if not expected and not results and len(fresh) == len(arguments):  # both work in place
        for name, i in passed:
            yield name, arguments[i], f"`{name}` after `{reference.name}`", fresh[i]
        return
    names = [signature.parameters[index].name for index in signature.outputs]
    ours = list(zip(names, results, strict=True))
    # Without `out_idx`, a kernel writes to its last tensors.
    ours = ours or [(name, arguments[i]) for name, i in passed[-len(expected) :]]
    if len(ours) != len(expected):
        wanted = ", ".join(name for name, _ in ours)
        raise UsageError(f"`{reference.name}` returned {len(expected)} values for ({wanted})")
    for number, ((name, tensor), theirs) in enumerate(zip(ours, expected, strict=True), 1):
        which = f"result {number}" if len(ours) > 1 else "the result"
        yield name, tensor, f"{which} of `{reference.name}`", theirs


def _as_list(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
