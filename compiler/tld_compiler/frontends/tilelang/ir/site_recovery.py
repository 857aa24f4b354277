"""Gives sites back to statements that a pass has rebuilt without them.

A statement that lost its site takes that of the written statement that it most resembles: one that
writes the same buffer, touches the same others and calls the same functions. Among equals, the next
in the order of the text wins. Sites are not part of the IR's meaning, so the code stays the same.
"""

import math
import re
from typing import Any, NamedTuple

from tvm import tirx

from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.ir.tree import READ, REGION, WRITE, Node, Tree, callee, handle

_VERSION_SUFFIX = re.compile(r"(_desc|_local_cast)(_\d+)?$")
_FULL_SCORE = 60  # scores are integers, so that ties are exact
_NEW_ORIGINAL_BONUS = _FULL_SCORE  # hardly any statement vanishes


class _Division(NamedTuple):
    """Holds one way to assign the lowered statements so far to their originals."""

    score: float
    chain: Any = None  # the last statement, its original, and the chain before them


class SiteRecovery:
    """Gives lowered functions the sites of one written function."""

    def __init__(self, written: Tree) -> None:
        self._written = written
        self._touching: dict[str, list[Node]] = {}
        self._bindings: dict[str, list[Node]] = {}
        self._traits: dict[Node, set[str]] = {}
        self._last = -1

    def restore(self, func: Any) -> Tree:
        """Restores a lowered function's sites in place, and returns its tree. Lost sites stay 0."""
        tree = Tree(func)
        self._last = -1
        for root in (node for node in tree.nodes if node.parent is None):
            self._restore(root, 0)
        return tree

    def _restore(self, node: Node, inherited: int) -> None:
        original = self._written.by_site.get(node.site)
        if inherited:
            node.site = node.site if original and original.is_action else inherited
        elif original and original.is_action:
            inherited, self._last = node.site, original.index
        elif not node.children and not node.site and (original := self._most_similar(node)):
            self._stamp(node, original)
            self._last = original.index
        for child in node.children:
            self._restore(child, inherited)
        if not node.site and node.children and (original := self._enclosing(node)):
            self._stamp(node, original)

    def _stamp(self, node: Node, original: Node) -> None:
        node.site = original.site
        sites.stamp(node.stmt, original.site)

    def _most_similar(self, node: Node) -> Node | None:
        """Returns the written statement that a lowered one most resembles, if any does."""
        self._index()
        if isinstance(node.stmt, tirx.Bind):
            candidates = self._bindings.get(str(node.stmt.var.name), [])
            return min(candidates, key=self._distance, default=None)
        if not node.is_action:
            return None
        traits = _traits_of(node)
        is_store = isinstance(node.stmt, tirx.BufferStore)
        keys = {trait for trait in traits if trait.startswith("=")} if is_store else traits
        candidates = list({touching: 0 for key in keys for touching in self._touching.get(key, [])})

        def dissimilarity(candidate: Node) -> tuple[float, tuple[bool, int]]:
            theirs = self._traits[candidate]
            if is_store and isinstance(candidate.stmt, tirx.Evaluate):
                # The name of a tile operation is in none of the stores that it becomes.
                theirs = theirs - {f"{callee(candidate.stmt.value)}()"}
            return -len(traits & theirs) / len(traits | theirs), self._distance(candidate)

        return min(candidates, key=dissimilarity, default=None)

    def _distance(self, candidate: Node) -> tuple[bool, int]:
        """Returns a sort key that prefers the statement after the one last matched."""
        return candidate.index <= self._last, candidate.index

    def _enclosing(self, node: Node) -> Node | None:
        """Returns the written loop that a rebuilt one stands for, or else its only statement."""
        if not isinstance(node.stmt, tirx.For | tirx.IfThenElse | tirx.While):
            return None
        known = self._written.by_site
        inside = [known[inner.site] for inner in node.walk() if inner.site in known]
        if not inside:
            return None
        if node.is_loop():
            name = str(node.stmt.loop_var.name)
            loops = [ancestor for ancestor in inside[-1].ancestors() if ancestor.is_loop()]
            for loop in loops:
                if name == str(loop.stmt.loop_var.name):
                    return loop
            parallel = [loop for loop in loops if loop.is_loop(tirx.ForKind.PARALLEL)]
            if parallel and node.is_loop(tirx.ForKind.PARALLEL):
                return parallel[-1]
        alone = all(member is inside[0] for member in inside) and inside[0].is_action
        plain = all(inner.site or not inner.is_action for inner in node.walk())
        return inside[0] if alone and plain else None

    def _index(self) -> None:
        if self._traits:
            return
        for node in self._written.nodes:
            if node.is_action:
                self._traits[node] = _traits_of(node)
                for trait in self._traits[node]:
                    self._touching.setdefault(trait, []).append(node)
            elif isinstance(node.stmt, tirx.Bind):
                self._bindings.setdefault(str(node.stmt.var.name), []).append(node)


def carry_over(before: Tree, after: Tree) -> None:
    """Restores sites after a pass that keeps the statements' order and expands each into a run.

    Of all ways to divide `after` into such runs, this stamps the one that resembles `before` most.
    """
    kept_loops = {handle(n.stmt.loop_var) for n in before.nodes if n.is_loop(tirx.ForKind.SERIAL)}

    def loops_around(node: Node) -> set[int]:
        return {handle(up.stmt.loop_var) for up in node.ancestors() if up.is_loop()} & kept_loops

    originals = [(node, _traits_of(node), loops_around(node)) for node in before.actions]
    best = [_Division(-math.inf)] * len(originals)  # the best division that ends in each original
    for node in after.actions:
        traits, loops = _traits_of(node), loops_around(node)
        earlier = _Division(0.0 if node is after.actions[0] else -math.inf)
        for index, (original, their_traits, their_loops) in enumerate(originals):
            staying = best[index]
            entering = _Division(earlier.score + _NEW_ORIGINAL_BONUS, earlier.chain)
            score, chain = staying if staying.score > entering.score else entering
            similarity = _FULL_SCORE * len(traits & their_traits) // max(len(traits), 1)
            score += similarity + (_FULL_SCORE if loops == their_loops else 0)
            best[index] = _Division(score, (node, original, chain))
            if staying.score > earlier.score:
                earlier = staying
    _, chain = max(best, key=lambda division: division.score, default=_Division(0.0))
    while chain:
        node, original, chain = chain
        if original.site:
            sites.stamp(node.stmt, original.site)


def _traits_of(node: Node) -> set[str]:
    """Returns what identifies a statement: the buffers that it uses and writes, and its calls."""
    traits = {_VERSION_SUFFIX.sub("", name) for name in node.buffer_names}
    read = {str(access.buffer.name) for access in node.accesses if access.mode & READ}
    for name in {str(access.buffer.name) for access in node.accesses if access.mode & WRITE}:
        traits.add("=" + _VERSION_SUFFIX.sub("", name))
        if name in read:  # an update, and so no fill or copy
            traits.add("+" + name)
    # A statement is known by its own operation and its C functions, not by the arithmetic in it.
    named = {name for name in node.callees if not name.startswith(("tirx.", "tl."))}
    if isinstance(node.stmt, tirx.Evaluate):
        named.add(callee(node.stmt.value))
    return traits | {f"{name}()" for name in named - {"", REGION}}
