"""Says in the kernel's own terms what a pass has failed over."""

from typing import Any

from tvm import tirx

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.ir.tree import (
    Node,
    Tree,
    constant,
    handle,
    shown,
    stated_threads,
)
from tld_compiler.frontends.tilelang.private import wording

_MOST_BUFFERS = 4
_FRAGMENT = "local.fragment"


def explained(finding: Finding, written: Tree) -> Finding:
    """Rewords a finding that is on its statement already, and adds the allocations involved."""
    faulty = written.by_site.get(finding.site)
    if faulty is None or faulty in written.kernels:
        return finding
    used, named = _names_used(faulty), wording.names_in(finding.message)
    is_of_tiles = finding.code == "layout" or any(".tileop." in name for name in faulty.callees)
    tiles = [
        buffer
        for buffer in written.allocations
        if buffer.name in used & named or (is_of_tiles and buffer.name in used | named)
    ][:_MOST_BUFFERS]
    allocated = [
        RelatedSite(f"{_described(tile)} is allocated here", sites.site_of(tile)) for tile in tiles
    ]
    finding = finding._replace(related=[*finding.related, *allocated])
    if wording.is_layout_conflict(finding.message):
        return _explain_layout_conflict(finding, written, faulty, tiles)
    if wording.is_escape_from_pipeline(finding.message):
        return _explain_pipeline_escape(finding, written, faulty, tiles)
    if finding.code == "layout":
        return finding._replace(notes=[*finding.notes, f"the block has {_threads(faulty)}"])
    return finding


def unbound_size(finding: Finding, written: Tree) -> Finding | None:
    """Rewords a finding about a `T.dynamic` that has no value. Returns None for any other."""
    names = wording.unbound_names(finding.message)
    defined = {handle(var) for node in written.nodes if (var := _defined_by(node)) is not None}
    for node in written.nodes:
        for var in _variables_in(node):
            if var.name in names and handle(var) not in defined and node.site:
                return finding._replace(
                    message=f"`{var.name}` is dynamic, but no argument gives it a value",
                    site=node.site,
                    notes=["help: use it in a tensor's shape, or make it a scalar parameter"],
                )
    return None


def _explain_layout_conflict(
    finding: Finding, written: Tree, faulty: Node, tiles: list[Any]
) -> Finding:
    fragments = [tile for tile in tiles if tile.scope() == _FRAGMENT]
    named = [tile for tile in fragments if tile.name in wording.names_in(finding.message)]
    if not (fragments := named or fragments):
        return finding
    listed, threads = " and ".join(map(_described, fragments)), _threads(faulty)
    message = f"no layout of {listed} over {threads} suits all its uses"
    if len(fragments) > 1:
        message = f"{listed} need the same layout over {threads}, but their uses fix different ones"
    names = {fragment.name for fragment in fragments}
    known = {finding.site, *(remark.site for remark in finding.related)}
    joining = [
        RelatedSite("this statement needs them alike", node.site)
        for node in written.actions
        if len(names) > 1 and names <= node.buffer_names and node.site not in known
    ]
    if len(fragments) == 1:
        finding = _moved_to_reduction(finding, written, faulty, fragments[0])
    return _reworded(finding, message, joining[:1])


def _moved_to_reduction(finding: Finding, written: Tree, faulty: Node, fragment: Any) -> Finding:
    """Moves a conflict from the first use of a reduction's result to the reduction.

    A reduction fixes its result's layout, but the compiler fails only once something uses it.
    """
    earlier = [
        node
        for node in written.actions
        if node.index < faulty.index and fragment.name in node.buffer_names
    ]
    if len(earlier) != 1 or "tl.tileop.reduce" not in earlier[0].callees:
        return finding
    others = [one for one in finding.related if one.site != earlier[0].site]
    use = RelatedSite("its result is used here", faulty.site)
    return finding._replace(site=earlier[0].site, related=[use, *others])


def _explain_pipeline_escape(
    finding: Finding, written: Tree, faulty: Node, tiles: list[Any]
) -> Finding:
    for loop in (node for node in written.nodes if node.is_loop()):
        stages = constant(loop.stmt.annotations.get("num_stages")) or 0
        staged = [tile for tile in tiles if tile.name in _names_used(loop)]
        if stages > 1 and staged and loop not in faulty.ancestors():
            message = f"{_described(staged[0])} has a copy for each of {stages} pipeline stages"
            return _reworded(
                finding,
                f"{message}, so it cannot be used outside the loop",
                [RelatedSite("the pipelined loop", loop.site)],
            )
    return finding


def _reworded(finding: Finding, message: str, remarks: list[RelatedSite]) -> Finding:
    """Gives a finding a new message, and moves the compiler's own words to its last note."""
    said = f"the compiler says: {wording.without_own_advice(finding.message)}"
    return finding._replace(
        message=message, related=[*remarks, *finding.related], notes=[*finding.notes, said]
    )


def _described(buffer: Any) -> str:
    return f"`{buffer.name}` ({' × '.join(map(shown, buffer.shape))})"


def _names_used(statement: Node) -> set[str]:
    return {name for node in statement.walk() for name in node.buffer_names}


def _threads(statement: Node) -> str:
    count = stated_threads(statement)
    return f"{count} threads" if count else "its threads"


def _defined_by(node: Node) -> Any:
    if isinstance(node.stmt, tirx.For):
        return node.stmt.loop_var
    return node.stmt.var if isinstance(node.stmt, tirx.Bind) else None


def _variables_in(node: Node) -> list[Any]:
    """Returns the variables of a statement, or only of its head if it has a body."""
    parts = list(node.parts)
    for field in ("min", "extent", "condition", "value") if node.children else ():
        if isinstance(expression := getattr(node.stmt, field, None), tirx.PrimExpr):
            tirx.stmt_functor.post_order_visit(expression, parts.append)
    return [part for part in parts if isinstance(part, tirx.Var)]
