"""The static graph that a backend receives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from devfw.ir.node import Node, ancestors


class Graph:
    """A pure function of arrays whose shapes and types are all known.

    `nodes` lists every node that the outputs need, inputs and constants included, in execution order. An output may
    be an input, a constant or another output, and an input may be unused.

    `state` maps a name to (input position, output position): that output comes back as that input in the next call,
    of this graph or of another with the same store. A backend may ignore this, or keep the value on its device.
    """

    def __init__(
        self, inputs: Sequence[Node], outputs: Sequence[Node], state: Mapping[str, tuple[int, int]] | None = None
    ) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.state = dict(state or {})
        self.nodes = tuple(ancestors(self.outputs))

    @cached_property
    def users(self) -> Mapping[Node, Sequence[Node]]:
        """The nodes that read each node, once for each time that they do."""
        users: dict[Node, list[Node]] = {node: [] for node in (*self.inputs, *self.nodes)}
        for node in self.nodes:
            for operand in node.inputs:
                users[operand].append(node)
        return users

    def rewrite(self, rule: Callable[[Node, tuple[Node, ...]], Node]) -> Graph:
        """A graph in which `rule(node, its rewritten inputs)` stands for each node that has inputs."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = rule(node, tuple(new[operand] for operand in node.inputs)) if node.inputs else node
            if new[node] is not node:
                attribute([new[node]], node.source)
        return Graph(self.inputs, [new[node] for node in self.outputs], self.state)

    def __str__(self) -> str:
        names = {node: f"%{i}" for i, node in enumerate(dict.fromkeys((*self.inputs, *self.nodes)))}
        lines = []
        for node, name in names.items():
            arguments = [names[operand] for operand in node.inputs] + [
                f"{k}={v if isinstance(v, str) else repr(v)}" for k, v in node.attrs.items()
            ]
            comment = f"  # {node.source}" if node.source else ""
            lines.append(f"{name}: {node.dtype}{list(node.shape)} = {node.op}({', '.join(arguments)}){comment}")
        return "\n".join([*lines, "return " + ", ".join(names[node] for node in self.outputs)])


def attribute(nodes: Sequence[Node], source: str) -> None:
    """Give `source` to `nodes`, and to the nodes above them that have none yet."""
    pending = list(nodes) if source else []
    while pending:
        node = pending.pop()
        if not node.source and node.op != "input":
            node.source = source
            pending.extend(node.inputs)
