"""Dividing a graph's nodes among sites, in as few pieces as their dependencies allow."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from devfw.ir import Graph, Node, ops, opset
from devfw.runtime.placement import Site


@dataclass(frozen=True)
class Group:
    """Nodes, in execution order, that run together as one graph."""

    site: Site
    nodes: Sequence[Node]


def keep_views_with_users(graph: Graph, sites: dict[Node, Site], home: Site) -> None:
    """Move a view that only a fallback reads to that fallback. It costs nothing there, and may save a round trip."""
    for node in reversed(sites):
        if node.op in opset.VIEWS:
            readers = {sites.get(user) for user in graph.users[node]}
            if len(readers) == 1 and (site := readers.pop()) not in (None, home) and site.objection(node) is None:
                sites[node] = site


def group(sites: Mapping[Node, Site]) -> list[Group]:
    """The nodes of `sites` in groups that can run one after another."""
    used = list(dict.fromkeys(sites.values()))
    if len(used) == 1:
        return [Group(used[0], list(sites))]
    return min((_from_the_end(sites, last) for last in used), key=len, default=[])


def _from_the_end(sites: Mapping[Node, Site], last: Site) -> list[Group]:
    """Fill each group as far as it goes before turning to another site.

    Going backwards puts every node as late as it can be, so that a broadcast or a cast stays with the op that reads it.
    """
    waiting_users = Counter(operand for node in sites for operand in node.inputs)
    ready: defaultdict[Site, list[Node]] = defaultdict(list)
    for node, site in sites.items():
        if not waiting_users[node]:
            ready[site].append(node)
    groups = []
    site = last
    while any(ready.values()):
        if not ready[site]:
            site = next(other for other, nodes in ready.items() if nodes)
        members = []
        while ready[site]:
            members.append(ready[site].pop())
            for operand in members[-1].inputs:
                waiting_users[operand] -= 1
                if not waiting_users[operand] and operand in sites:
                    ready[sites[operand]].append(operand)
        groups.append(Group(site, sorted(members, key=lambda node: node.serial)))
    return groups[::-1]


def subgraph(
    nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], state: Mapping[str, tuple[int, int]]
) -> Graph:
    """`nodes` as a graph of their own, in which what other partitions compute is an input."""
    twins = {node: ops.placeholder(node.shape, node.dtype) for node in inputs if node.op != "input"}
    for node in nodes:
        if any(operand in twins for operand in node.inputs):
            operands = tuple(twins.get(operand, operand) for operand in node.inputs)
            twins[node] = Node(node.op, operands, node.attrs, node.shape, node.dtype)
            twins[node].source = node.source
    return Graph([twins.get(node, node) for node in inputs], [twins.get(node, node) for node in outputs], state)
