"""Puts TileLang behind the `Frontend` interface."""

import contextlib
from collections.abc import Collection
from typing import Any

import tilelang
import tilelang.language as T
import torch
from tvm import tirx

from tld._protocol import targets
from tld._protocol.jobs import Elaborated, Lowered, Program, Unit
from tld._protocol.model import Finding, ReplayPoint
from tld._protocol.rehearsal import Rehearse
from tld_compiler import pretend_gpu
from tld_compiler.frontends.interface import Call, Installation, Send
from tld_compiler.frontends.tilelang import warm_kernels
from tld_compiler.frontends.tilelang.arguments import guessing, rehearsing
from tld_compiler.frontends.tilelang.elaborate import kernels, python_checks, typos
from tld_compiler.frontends.tilelang.ir import sites, units
from tld_compiler.frontends.tilelang.lower import lowering
from tld_compiler.frontends.tilelang.private import (
    customization,
    devices,
    installation,
    lazy_jit,
    pipeline,
)
from tld_compiler.frontends.tilelang.private.versions import support
from tld_compiler.user_code.reads.input_log import InputLog


class TileLangFrontend:
    """Implements `Frontend` and `ArgumentFinder` for TileLang."""

    def installation(self) -> Installation:
        return installation.describe()

    def warm_up(self) -> None:
        pipeline.defer_device_compiles()
        sites.record_macro_calls()
        python_checks.install()
        pretend_gpu.prepare()
        try:
            for kernel in warm_kernels.ALL:
                _warm_up_and_self_test(kernel())
        except Exception as error:
            raise support.refusal(f"{type(error).__name__}: {error}") from error
        # The first native error of a process spends a second or two on reading symbols.
        with contextlib.suppress(Exception):
            one = tirx.const(1, "int32")
            one.astype("int32x4") + one.astype("int32x2")
        customization.take_baseline()

    def registries_digest(self) -> str:
        return customization.registries_digest()

    def enter_program(self, program: Program, wanted: Collection[str]) -> None:
        pretend_gpu.switch_on()
        devices.answer_from_pretend_gpu()
        lazy_jit.install(program.file, wanted)
        kernels.intercept_compiles()

    def expression_scope(self) -> dict[str, Any]:
        return {"T": T, "tilelang": tilelang, "torch": torch, "tensor": pretend_gpu.tensor}

    def elaborate(self, call: Call) -> Elaborated:
        return kernels.elaborate(call)

    def rehearse(self, log: InputLog, job: Rehearse, send: Send) -> None:
        rehearsing.rehearse(log, job, send)

    def replay(self, log: InputLog, call: Call, point: ReplayPoint) -> Elaborated:
        return rehearsing.replay(log, call, point)

    def guess(self, call: Call, variant: int) -> Elaborated:
        return guessing.guess(call, variant)

    def needs(self, call: Call) -> list[str]:
        return list(guessing.missing_arguments(call).annotations)

    def typos(self, call: Call) -> list[Finding]:
        return typos.find(call)

    def explain(self, error: BaseException, finding: Finding) -> Finding:
        return python_checks.explain(error, finding)

    def lower(self, unit: Unit, send: Send) -> None:
        lowering.lower(unit, send)

    def try_lowering(self, unit: Unit) -> Lowered:
        return lowering.try_lowering(unit)

    def autopsy(self, unit: Unit, death: Finding) -> Lowered:
        return lowering.autopsy(unit, death)

    def trace(self, unit: Unit, send: Send) -> None:
        lowering.trace(unit, send)


def _warm_up_and_self_test(func: Any) -> None:
    """Lowers a kernel, and raises if the result is not what tld needs, as in a new version."""
    unit, places = units.unit_of(func, targets.DEFAULT, [-1], {}, [])
    results: list[Any] = []
    lowering.lower(unit, results.append)
    lowered = next(result for result in results if isinstance(result, Lowered))
    if lowered.signature is None:
        raise ValueError(lowered.findings[0].message)
    if not (lowered.embedding and lowered.embedding.size_fields):
        raise ValueError("a library has no place for its machine code")
    if not any(places[site - 1].line for site in lowered.device_sites if site):
        raise ValueError("no CUDA leads back to a line")
