"""Runs TVM's lowering in the steps of `tvm.tirx.build`, with C for the host."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import tirx
from tvm.s_tir import dlight
from tvm.tirx.build import codegen_build, split_host_device_mods

from tld._protocol import targets
from tld._protocol.jobs import Unit
from tld_compiler.frontends.tvm import nodes, serialization
from tld_compiler.frontends.tvm.codegen import constants

_NARROW_TYPE = re.compile(rb'"dtype": "(u?int[124]|float[46]_e\dm\dfn)(x\d+)?"')
_TIRX_STATEMENTS = ("ScopeIdDefStmt", "TilePrimitiveCall")


class TvmResult(NamedTuple):
    """Holds the lowered modules and their generated code."""

    host_ir: Any
    device_ir: Any  # None where nothing is launched
    host_source: str
    device_source: str


def is_tirx(module: Any) -> bool:
    """Says whether a module is TIRx, which names execution scopes and has its own pipeline."""
    return any(
        nodes.kind(statement) in _TIRX_STATEMENTS
        or (nodes.kind(statement) == "AttrStmt" and statement.attr_key == "tirx.device_entry")
        for statement, _ in nodes.all_statements(module)
    )


def needs_schedule(unit: Unit, module: Any) -> bool:
    """Says whether a kernel for the GPU has blocks but binds no threads."""
    statements = [statement for statement, _ in nodes.statements(module[unit.name].body)]
    return (
        unit.target != targets.CPU
        and not any(map(nodes.binding, statements))
        and any(
            nodes.kind(statement) == "SBlock" and len(statement.iter_vars)
            for statement in statements
        )
    )


def scheduled(unit: Unit, module: Any) -> Any:
    """Applies the default schedule, with the rules of TVM's own pipeline for CUDA, in its order."""
    gpu = dlight.gpu
    rules = (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback())
    with _target(unit):
        alone = dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": module[unit.name]}))
    result = module.clone()
    result[unit.name] = alone["main"]
    return result


def lower(unit: Unit, module: Any, instruments: Sequence[Any] = ()) -> TvmResult:
    """Runs the passes, and generates the host's and the device's code."""
    target = _target(unit)
    name = "tirx" if is_tirx(module) else "default"
    with _context(unit, instruments), target:
        passes, finish_host, finish_device = tirx.get_tir_pipeline(name)
        host_ir, devices = split_host_device_mods(passes(tirx.transform.BindTarget(target)(module)))
        host_ir = finish_host()(host_ir)
        _name_scratch_sizes(host_ir)
        device_ir = next((finish_device()(device) for device in devices.values()), None)
    device_source = "" if device_ir is None else device_code(unit, device_ir)
    if device_ir is not None and _NARROW_TYPE.search(unit.tir):
        # The host only passes such buffers on, and C has no name for what they hold.
        host_ir = serialization.unpack(
            _NARROW_TYPE.sub(b'"dtype": "uint8"', serialization.pack(host_ir))
        )
    return TvmResult(host_ir, device_ir, host_code(unit, host_ir), device_source)


def device_code(unit: Unit, device_ir: Any) -> str:
    """Generates CUDA from a lowered module."""
    with _context(unit), _target(unit) as target:
        return str(codegen_build(device_ir, target).inspect_source())


def host_code(unit: Unit, host_ir: Any) -> str:
    """Generates C from a lowered module."""
    with _context(unit):
        return constants.written_exactly(
            host_ir, lambda: str(codegen_build(host_ir, _target(unit).host).inspect_source())
        )


def _name_scratch_sizes(host_ir: Any) -> None:
    """Moves the size of each workspace allocation into a variable.

    TVM 0.27 writes broken C for a `min` in such a size, but not for one in a variable.
    """
    for sequence, _ in list(nodes.all_statements(host_ir)):
        if nodes.kind(sequence) == "SeqStmt":
            steps = []
            for statement in sequence.seq:
                steps += [*_size_bindings(statement), statement]
            nodes.assign(sequence, "seq", steps)


def _size_bindings(statement: Any) -> Iterator[Any]:
    if nodes.kind(statement) not in ("Bind", "DeclBuffer"):
        return
    for call in list(nodes.expressions(statement)):
        if nodes.operator_of(call).endswith(".TVMBackendAllocWorkspace"):
            device_type, device, size, *hints = call.args
            variable = tirx.Var("scratch_bytes", nodes.dtype_of(size))
            nodes.assign(call, "args", [device_type, device, variable, *hints])
            yield tirx.Bind(variable, size)


def _target(unit: Unit) -> Any:
    return tvm.target.Target(targets.config(unit.target), host=targets.CPU)


def _context(unit: Unit, instruments: Sequence[Any] = ()) -> Any:
    configs = {name: json.loads(value) for name, value in unit.pass_configs.items()}
    if unit.target == targets.CPU:
        configs.setdefault("tirx.disable_vectorize", True)  # C has no vector types
    return tvm.transform.PassContext(config=configs, instruments=list(instruments))
