"""TileLang behind the `Frontend` interface."""

import contextlib
from collections.abc import Collection
from typing import Any

import tilelang
import tilelang.language as T
import torch

from tld._protocol import targets
from tld._protocol.jobs import Elaborated, Lowered, Program, Unit
from tld._protocol.model import Finding
from tld._protocol.rehearsal import Cue, Rehearse
from tld_compiler import pretend
from tld_compiler.frontend import Call, Installation, Send
from tld_compiler.tilelang_frontend import warm_kernels
from tld_compiler.tilelang_frontend.arguments import guessing, rehearsing
from tld_compiler.tilelang_frontend.elaborate import kernels, python_checks, typos
from tld_compiler.tilelang_frontend.ir import sites, units
from tld_compiler.tilelang_frontend.lower import lowering, trace
from tld_compiler.tilelang_frontend.private import (
    customization,
    decoration,
    devices,
    installation,
    pipeline,
)
from tld_compiler.user.inputs import Ledger


class TileLangFrontend:
    def installation(self) -> Installation:
        return installation.describe()

    def warm_up(self) -> None:
        pipeline.defer_device_compiles()
        sites.record_macro_calls()
        python_checks.install()
        pretend.prepare()
        for kernel in warm_kernels.ALL:
            unit, _ = units.unit_of(kernel(), targets.DEFAULT, [-1], {}, [])
            lowering.lower(unit, lambda result: None)
        # The first native error of a process spends two seconds on reading symbols.
        with contextlib.suppress(Exception):
            tilelang.tvm.ir.load_json("")
        customization.take_baseline()

    def registries_digest(self) -> str:
        return customization.registries_digest()

    def enter_program(self, program: Program, wanted: Collection[str]) -> None:
        pretend.switch_on()
        devices.answer_from_pretend_gpu()
        decoration.economize(program.file, wanted)
        kernels.intercept_compiles()

    def expression_scope(self) -> dict[str, Any]:
        return {"T": T, "tilelang": tilelang, "torch": torch, "tensor": pretend.tensor}

    def elaborate(self, call: Call) -> Elaborated:
        return kernels.elaborate(call)

    def rehearse(self, ledger: Ledger, job: Rehearse, send: Send) -> None:
        rehearsing.rehearse(ledger, job, send)

    def replay(self, ledger: Ledger, call: Call, cue: Cue) -> Elaborated:
        return rehearsing.replay(ledger, call, cue)

    def guess(self, call: Call, variant: int) -> Elaborated:
        return guessing.guess(call, variant)

    def needs(self, call: Call) -> list[str]:
        return list(guessing.needs(call)[0])

    def typos(self, call: Call) -> list[Finding]:
        return typos.find(call)

    def explain(self, error: BaseException, finding: Finding) -> Finding:
        return python_checks.explain(error, finding)

    def lower(self, unit: Unit, send: Send) -> None:
        lowering.lower(unit, send)

    def autopsy(self, unit: Unit, death: Finding) -> Lowered:
        return lowering.autopsy(unit, death)

    def trace(self, unit: Unit, send: Send) -> None:
        trace.trace(unit, send)
