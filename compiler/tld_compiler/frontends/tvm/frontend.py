"""Puts Apache TVM behind the `Frontend` interface."""

import contextlib
import importlib
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.script import tirx as T

from tld._protocol import targets
from tld._protocol.jobs import Elaborated, Lowered, Program, Unit
from tld._protocol.model import Finding
from tld_compiler.frontends.interface import Call, Installation, Send
from tld_compiler.frontends.registries import Registries
from tld_compiler.frontends.tvm import (
    elaborate,
    launcher,
    lowering,
    parsing,
    serialization,
    warm_kernels,
)

# NVRTC cannot read <cuda.h>, of which device code needs one type, and has no <math.h>.
_NVRTC_PRELUDE = """\
#define __cuda_cuda_h__
struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };
#define __asm__ asm
#define __volatile__ volatile
#include <cuda/std/cstdint>
#include <cuda/std/type_traits>
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#ifndef INFINITY
#define INFINITY __builtin_huge_valf()
#endif
"""


class TvmFrontend:
    """Implements `Frontend` for TVMScript."""

    def __init__(self) -> None:
        # tvm-ffi imports torch where there is one. The interpreter need not have it.
        has_torch = sys.modules.get("torch") is not None
        self._pretend = importlib.import_module("tld_compiler.pretend_gpu") if has_torch else None

    def installation(self) -> Installation:
        root = Path(tvm.__file__).parent
        libraries = [lib._name for lib in tvm.base._LOADED_LIBS.values()]
        includes = [
            tvm.libinfo.find_include_path(),
            tvm_ffi.libinfo.find_include_path(),
            tvm_ffi.libinfo.find_dlpack_include_path(),
        ]
        preloaded = ["tvm", "tvm_ffi", "numpy"]
        if self._pretend:
            preloaded.append("torch")
        return Installation(
            version=tvm.__version__,
            compiler_files=[
                *libraries,
                str(launcher.HEADER),
                *sorted(map(str, root.rglob("*.py"))),
            ],
            header_files=[],
            preloaded={name: str(sys.modules[name].__version__) for name in preloaded},
            packages={},
            device_includes=includes,
            host_includes=[*includes, str(launcher.HEADER.parent)],
            link_libraries=[tvm_ffi.libinfo.find_libtvm_ffi()],
            device_flags=["-std=c++17"],
            nvrtc_prelude=_NVRTC_PRELUDE,
            tested_versions=("0.25", "0.27"),
        )

    def warm_up(self) -> None:
        parsing.install()
        elaborate.keep_members_reachable()
        if self._pretend:
            self._pretend.prepare()
        tir = serialization.pack(warm_kernels.unscheduled())
        lowering.lower(Unit("main", tir, "", "", targets.DEFAULT, [1]), lambda result: None)
        # The first native error of a process spends seconds on reading symbols.
        with contextlib.suppress(Exception):
            tvm.ir.load_json("")
        self._registries = Registries(("tvm.tirx", "tvm.s_tir.pipeline", "tvm.s_tir.transform"))

    def registries_digest(self) -> str:
        return ""

    def enter_program(self, program: Program, wanted: Collection[str]) -> None:
        if self._pretend:
            self._pretend.switch_on()
        elaborate.intercept_compiles()

    def expression_scope(self) -> dict[str, Any]:
        scope = {"T": T, "tvm": tvm}
        if self._pretend:
            scope |= {"torch": sys.modules["torch"], "tensor": self._pretend.tensor}
        return scope

    def elaborate(self, call: Call) -> Elaborated:
        return elaborate.elaborate(call, is_customized=lambda: bool(self._registries.change()))

    def explain(self, error: BaseException, finding: Finding) -> Finding:
        return parsing.explain(error, finding)

    def lower(self, unit: Unit, send: Send) -> None:
        lowering.lower(unit, send)

    def try_lowering(self, unit: Unit) -> Lowered:
        return lowering.lowered(unit, lambda _: None)

    def autopsy(self, unit: Unit, death: Finding) -> Lowered:
        return lowering.autopsy(unit, death)

    def trace(self, unit: Unit, send: Send) -> None:
        lowering.trace(unit, send)
