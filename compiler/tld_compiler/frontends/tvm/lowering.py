"""Checks and lowers a unit, and collects what the later stages need."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tld._protocol import targets
from tld._protocol.dry_runs import Listing
from tld._protocol.jobs import Lowered, Unit
from tld._protocol.model import Finding
from tld_compiler.frontends.interface import Send
from tld_compiler.frontends.pass_trace import pass_tracer
from tld_compiler.frontends.policy import (
    guarded,
    guarded_value,
    raise_if_machine_failure,
    send_lowering,
)
from tld_compiler.frontends.tvm import (
    checks,
    facts,
    launcher,
    launches,
    listing,
    locate,
    nodes,
    pipeline,
    sites,
)
from tld_compiler.native import embedding
from tld_compiler.serving import process

_SECONDS_FOR_A_TRIAL = 5


def lower(unit: Unit, send: Send) -> None:
    """Lowers a unit, and sends `Lowered`, then `Facts`, then `Listing`."""
    serialized, scripts = Listing(), dict[int, list[str]]()

    def keep(result: pipeline.TvmResult) -> None:
        nonlocal serialized
        serialized = guarded_value(
            partial(listing.listing_of, unit, result.device_ir), Listing(), send
        )
        scripts.update(guarded(lambda: facts.scripts_by_site(_final(result)).items(), send))

    result = lowered(unit, send, keep)
    gather = partial(facts.gather, sites.numbered(unit), result, scripts)
    send_lowering(result, gather, lambda: serialized, send)


def lowered(
    unit: Unit, send: Send, keep: Callable[[pipeline.TvmResult], None] | None = None
) -> Lowered:
    """Checks and lowers a unit. `keep` gets the pipeline's result before that is modified."""
    module = sites.numbered(unit)
    findings = guarded(partial(checks.out_of_bounds, module), send)
    findings += guarded(partial(checks.uneven_bindings, module), send)
    try:
        if pipeline.needs_schedule(unit, module):
            module = pipeline.scheduled(unit, module)
            note = "with no thread bindings, this function gets dlight's default schedule"
            findings.append(Finding("default-schedule", note, "info"))
        if unit.target == targets.CPU:
            findings += checks.bound_on_cpu(module, unit.name)
        elif not pipeline.is_tirx(module):
            findings += checks.unbound(module, unit.name)
        if any(finding.severity == "error" for finding in findings):
            return Lowered(findings)
        result = pipeline.lower(unit, module)
    except Exception as error:
        return Lowered([*findings, _failure(unit, error)])
    if keep:  # now, since mapping the code's lines spoils the module
        keep(result)
    try:
        return _assembled(unit, result, findings)
    except launcher.Unsupported as error:
        return Lowered([*findings, Finding(error.code, str(error))])


def autopsy(unit: Unit, death: Finding) -> Lowered:
    """Finds the statement over which a lowering crashed or hung."""

    def dies(module: Any) -> bool:
        return process.in_fork(partial(_error_in, unit, module), _SECONDS_FOR_A_TRIAL) != 0

    return Lowered([locate.with_site(death, unit, dies)])


def trace(unit: Unit, send: Send) -> None:
    """Lowers a unit, and sends a `PassRun` for each pass."""
    # `lower` reports a failure. The passes before it are still worth seeing.
    _error_in(unit, sites.numbered(unit), [pass_tracer(send, inside=("_pipeline", "sequential"))])


def _final(result: pipeline.TvmResult) -> Any:
    return result.host_ir if result.device_ir is None else result.device_ir


def _assembled(unit: Unit, result: pipeline.TvmResult, findings: list[Finding]) -> Lowered:
    """Adds the launcher, the launches and the line map to the pipeline's result."""
    written, on_cpu = sites.numbered(unit), unit.target == targets.CPU
    func, kernels = written[unit.name], launches.kernels(result.device_ir)
    launched, exceeded = launches.describe(unit, written, result.device_ir)
    foreign = [
        _foreign_call_warning(written, name)
        for name in launcher.foreign_calls(result.host_source, kernels)
    ]
    adapted = launcher.adapted(result.host_source, on_cpu)
    # For the CPU, TVM's code counts as the device's, so that its errors count as the kernel's.
    ir = _final(result)
    script, line_sites = ir.script(), []
    if on_cpu:
        line_sites = sites.of_lines(result.host_source, ir, partial(pipeline.host_code, unit))
    elif kernels:
        line_sites = sites.of_lines(result.device_source, ir, partial(pipeline.device_code, unit))
    return Lowered(
        findings=[*findings, *exceeded, *foreign],
        signature=launcher.signature(unit, func),
        device_source=adapted if on_cpu else result.device_source,
        device_sites=line_sites,
        host_source=launcher.source(unit, func, kernels, "" if on_cpu else adapted),
        embedding=None if on_cpu else embedding.BARE,
        launches=launched,
        script=script,
    )


def _foreign_call_warning(written: Any, name: str) -> Finding:
    naming = (
        sites.site_of(statement)
        for statement in sites.listed(written)
        for expression in nodes.expressions(statement)
        if nodes.kind(expression) == "StringImm" and expression.value == name
    )
    return Finding(
        "runtime-call",
        f"the library has no TVM runtime, so its process must register `{name}` with tvm-ffi",
        "warning",
        site=next(naming, 0),
    )


def _failure(unit: Unit, error: Exception) -> Finding:
    """Returns the finding for an error in lowering, on the statement that causes it."""
    raise_if_machine_failure(error, "TVM")
    fingerprint, kind = _error_fingerprint(error), type(error)
    finding = Finding(
        "lowering", _message(error), exception=f"{kind.__module__}:{kind.__qualname__}"
    )

    def fails_alike(module: Any) -> bool:
        again = _error_in(unit, module)
        raise_if_machine_failure(again, "TVM")
        return _error_fingerprint(again) == fingerprint

    return locate.with_site(finding, unit, fails_alike)


def _error_in(unit: Unit, module: Any, instruments: Sequence[Any] = ()) -> Exception | None:
    """Lowers a module, and returns the error if that fails."""
    try:
        if pipeline.needs_schedule(unit, module):
            module = pipeline.scheduled(unit, module)
        pipeline.lower(unit, module, instruments)
    except Exception as error:
        return error
    return None


def _message(error: Exception) -> str:
    """Returns an error's text without dumps of operators and targets, or a failed C++ condition."""
    text = str(error).strip()
    if len(text.split()) < 2:  # a key or a value says little alone
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    text = re.sub(r'ir\.Op\(.*?name="(.*?)".*support_level=\d+.*?\)', r"`\1`", text)
    text = re.sub(r" for target \{.*\}$", "", text)
    return re.sub(r"^Check failed: .*?(?: is false:|\) :) +(?=\S)", "", text)


def _error_fingerprint(error: Exception | None) -> str:
    """Returns the part of an error that removing other statements does not change."""
    return "" if error is None else re.sub(r"0x\w+", "", _message(error).partition("\n")[0])
