"""Lowers a unit once more, to time each pass and show what it changed."""

import contextlib

from tld._protocol.jobs import Unit
from tld_compiler.frontends.interface import Send
from tld_compiler.frontends.pass_trace import pass_tracer
from tld_compiler.frontends.tilelang.ir import units
from tld_compiler.frontends.tilelang.private import pipeline


def trace(unit: Unit, send: Send) -> None:
    func, configs = units.function_of(unit), units.configs_of(unit)
    # A failure is the lowering's to report. The passes up to it are still worth seeing.
    with contextlib.suppress(Exception):
        pipeline.lower(func, unit.target, unit.out_idx, configs, [pass_tracer(send)])
