"""Serializes a lowered function for the dry run."""

import zlib
from typing import Any

import tvm_ffi

from tld._protocol.dry_runs import Listing
from tld._protocol.jobs import Unit
from tld_compiler.frontends.tvm import launches, nodes, serialization, sites


def listing_of(unit: Unit, device_ir: Any) -> Listing:
    """Returns the dry run's input.

    With several launches, whose order is unknown, it has no outputs.
    """
    parameters = nodes.parameters(sites.numbered(unit)[unit.name])
    kernels = list(launches.kernels(device_ir).values())
    if not kernels:
        return Listing()
    graph = serialization.graph_of(tvm_ffi.Array([parameters, kernels, []]))
    is_single = len(kernels) == 1
    return Listing(zlib.compress(graph, 1), unit.out_idx if is_single else [], is_single)
