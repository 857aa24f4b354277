"""Works out what each launch takes of the GPU, and where that is more than the target allows."""

from typing import Any

from tld._protocol.jobs import Unit
from tld._protocol.model import Finding, Launch, RelatedSite
from tld_compiler.checking import limits
from tld_compiler.frontends.tvm import nodes, sites


def kernels(device_ir: Any) -> dict[str, Any]:
    """Returns the device functions that the host launches, by name."""
    found = {} if device_ir is None else nodes.functions(device_ir)
    return {
        str(found[name].attrs["global_symbol"]): found[name]
        for name in sorted(found, key=len)
        if "tirx.kernel_launch_params" in found[name].attrs
    }


def describe(unit: Unit, written: Any, device_ir: Any) -> tuple[list[Launch], list[Finding]]:
    """Returns the launches, and a finding for each limit that one exceeds.

    `written` is the module as the user wrote it, whose bindings still have their sites.
    """
    launches, findings = [], []
    for name, func in kernels(device_ir).items():
        statements = [statement for statement, _ in nodes.statements(func.body)]
        extents = {axis: nodes.text(n) for axis, n in filter(None, map(nodes.binding, statements))}
        buffers = [buffer for statement in statements for buffer in nodes.allocations(statement)]
        static = _bytes_in(buffers, "shared")
        bindings, shared = _bindings_and_shared_buffers(written, statements)
        launch = Launch(
            name,
            grid=[extents.get(f"blockIdx.{axis}", "1") for axis in "xyz"],
            block=[extents.get(f"threadIdx.{axis}", "1") for axis in "xyz"],
            shared_bytes=static + _bytes_in(buffers, "shared.dyn"),
            site=next(iter(bindings.values()), 0),
            static_shared_bytes=static,
        )
        launches.append(launch)
        exceeded = limits.of_launch(launch, unit.target, unit.name)
        findings += [_placed(finding, bindings, shared) for finding in exceeded]
    return launches, findings


def _bytes_in(buffers: list[Any], scope: str) -> int:
    return sum(nodes.size_in_bytes(buffer) or 0 for buffer in buffers if buffer.scope() == scope)


def _bindings_and_shared_buffers(
    written: Any, lowered: list[Any]
) -> tuple[dict[str, int], list[Any]]:
    """Returns the site of each binding around lowered statements, and their shared buffers."""
    wanted = {sites.site_of(statement) for statement in lowered if not nodes.children(statement)}
    bindings: dict[str, int] = {}
    shared = {}
    for statement, around in nodes.all_statements(written):
        if sites.site_of(statement) in wanted:
            for outer in around:
                if bound := nodes.binding(outer):
                    bindings.setdefault(bound[0], sites.site_of(outer))
            for buffer, _ in nodes.accesses(statement):
                if buffer.scope().startswith("shared"):
                    shared[sites.site_of(buffer)] = buffer
    return bindings, list(shared.values())


def _placed(finding: Finding, bindings: dict[str, int], shared: list[Any]) -> Finding:
    """Moves a limit's finding to its thread binding, or adds the buffers that exceed it."""
    if finding.code == "thread-limit":
        threads = (site for axis, site in bindings.items() if axis.startswith("threadIdx"))
        return finding._replace(site=next(threads, finding.site))
    if finding.code != "shared-memory-limit":
        return finding
    remarks = [
        RelatedSite(f"{buffer.name}: {limits.size(size)}", sites.site_of(buffer))
        for buffer in shared
        if (size := nodes.size_in_bytes(buffer))
    ]
    return finding._replace(related=remarks)
