"""Defines a kernel that the server lowers once, so that no worker pays for TVM's first use."""

from typing import Any

import tvm

_UNSCHEDULED = """
@T.prim_func(s_tir=True)
def main(x: T.Buffer((64,), "float32"), y: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.sblock("y"):
            v = T.axis.spatial(64, i)
            y[v] = T.exp(x[v])
"""


def unscheduled() -> Any:
    """Returns a small module that also needs the default schedule."""
    return tvm.IRModule({"main": tvm.script.from_source(_UNSCHEDULED, s_tir=True)})
