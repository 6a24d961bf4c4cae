"""A static graph made ready: its partitions as handles, and the way of the values between them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from devfw.errors import Unsupported
from devfw.ir import Constant, Graph, Node, evaluate, ops
from devfw.runtime import overflow, partition, tensors
from devfw.runtime.declined import opened, spelled_out_for
from devfw.runtime.fallbacks import Fallback, refusal, summary
from devfw.runtime.handle import Handle
from devfw.runtime.placement import Placement, Site
from devfw.store import DeviceTensor

# Is shown each handle with its inputs, just before it runs.
Watcher: TypeAlias = Callable[[Handle, Sequence[Any]], None]


@dataclass(frozen=True)
class Step:
    """Runs a handle on the slots `reads`, and puts its outputs into the slots `writes`."""

    handle: Handle
    reads: tuple[int, ...]
    writes: tuple[int, ...]


class Plan:
    """Runs a graph whose inputs end with the pieces of state that `pieces` names, and whose outputs end with updates.

    A run keeps its values in a list of slots: the inputs, then the constants and what the steps give.
    """

    def __init__(self, graph: Graph, pieces: Sequence[str], placement: Placement) -> None:
        self._guard = overflow.Guard(graph, placement)
        if self._guard.graph is not graph and not placement.site.backend.has("supports"):
            # Such a backend says only in `init` that it has no sums, and must not fall back for the guard's.
            with contextlib.suppress(Unsupported):
                self._build(self._guard.graph, pieces, dataclasses.replace(placement, strict=True))
                return
            self._guard.switch_off(graph)
        self._build(self._guard.graph, pieces, placement)

    def _build(self, graph: Graph, pieces: Sequence[str], placement: Placement) -> None:
        builder = _Builder(spelled_out_for(placement.site, graph), pieces, placement)
        self.steps, self.fallbacks = builder.steps, builder.fallbacks
        try:
            builder.add_steps()
            self._results, self._commits = builder.results_and_commits()
        except BaseException:
            self.destroy()
            raise
        self._pieces, self._device = pieces, placement.site.target.device
        self._other_slots = builder.other_slots

    def run(self, inputs: list[Any], state: dict[str, Any], on_device: bool, watch: Watcher | None) -> list[Any]:
        """The outputs but for the updates, which go into `state`."""
        slots = [*inputs, *map(state.__getitem__, self._pieces), *self._other_slots]
        for step in self.steps:
            operands = list(map(slots.__getitem__, step.reads))
            if watch is not None:
                watch(step.handle, operands)
            for slot, output in zip(step.writes, step.handle.execute(operands, on_device), strict=True):
                slots[slot] = output
        of_state = range(len(inputs), len(inputs) + len(self._pieces))
        results = [
            self._unshared(slots[slot], on_device and slot not in of_state) if shared else slots[slot]
            for slot, shared in self._results
        ]
        if self._commits:
            state.update(
                {
                    name: tensors.host_copy(slots[slot]) if shared else slots[slot]
                    for name, slot, shared in self._commits
                }
            )
        return self._guard.checked(inputs, results)

    def _unshared(self, value: Any, may_stay: bool) -> Any:
        """On a device nothing but state is written twice, so results that stay there may share a tensor."""
        stays = may_stay and isinstance(value, DeviceTensor) and value.device == self._device
        return value if stays else tensors.host_copy(value)

    def destroy(self) -> None:
        while self.steps:
            self.steps.pop().handle.destroy()


class _Builder:
    def __init__(self, graph: Graph, pieces: Sequence[str], placement: Placement) -> None:
        self.steps: list[Step] = []
        self.fallbacks: list[Fallback] = []
        self.other_slots: list[Any] = []
        self._graph, self._placement = graph, placement
        self._slots = {node: slot for slot, node in enumerate(graph.inputs)}
        self._results = graph.outputs[: len(graph.outputs) - len(graph.state)]
        self._old = dict(zip(pieces, graph.inputs[len(graph.inputs) - len(pieces) :], strict=True))
        updates = {name: graph.outputs[position] for name, (_, position) in graph.state.items()}
        self._updates = {name: new for name, new in updates.items() if new is not self._old[name]}
        self._returned = {*self._results, *self._updates.values()}
        self._kept: dict[str, int] = {}  # The slots of the state that a backend was allowed to keep.
        self._placed: set[Node] = set()
        self._objections: dict[Node, tuple[str, ...]] = {}

    def add_steps(self) -> None:
        graph, home = self._graph, self._placement.site
        # A broadcast constant that is only returned needs no backend.
        nodes = [node for node in graph.nodes if node.inputs and (graph.users[node] or not ops.is_fixed(node))]
        pending = self._grouped(nodes, home)[::-1]
        while pending:
            group = pending.pop()
            try:
                self._add_step(group)
            except Unsupported as error:
                for node in group.nodes:
                    self._decline(node, group.site, str(error) or "its init declined the graph")
                pending += self._grouped(group.nodes, self._after(group.site))[::-1]

    def _after(self, site: Site) -> Site | None:
        if self._placement.strict:
            return None
        chain = [self._placement.site, *self._placement.fallbacks, None]
        return chain[chain.index(site) + 1]

    def _decline(self, node: Node, site: Site, reason: str) -> None:
        self._objections[node] = (*self._objections.get(node, ()), f"{site.target.device}: {reason}")

    def _fallback(self, node: Node, place: str) -> Fallback:
        return Fallback(node.op, node.source, place, "; ".join(self._objections[node]))

    def _grouped(self, nodes: Sequence[Node], first: Site | None) -> list[partition.Group]:
        """Give each node to the first site, from `first` on, that supports it."""
        sites, refused = {}, []
        for node in nodes:
            site = first
            while site is not None and (reason := site.objection(node)) is not None:
                self._decline(node, site, reason)
                site = self._after(site)
            if site is None:
                refused.append(self._fallback(node, ""))
            else:
                sites[node] = site
        if refused and self._placement.strict:
            raise refusal(refused, self._placement.site.target.device)
        if refused:
            raise Unsupported(f"no backend here runs these ops:\n{summary(refused)}\nRun `devfw doctor` to see why.")
        if first is self._placement.site and self._objections:
            partition.keep_views_with_users(self._graph, sites, first)
        return partition.group(sites)

    def _add_step(self, group: partition.Group) -> None:
        members = set(group.nodes)
        operands = (operand for node in group.nodes for operand in node.inputs)
        outside = dict.fromkeys(node for node in operands if node not in members and not isinstance(node, Constant))
        kept = self._keepable(members, outside)
        outside.update(dict.fromkeys(self._old[name] for name in kept))
        inputs = sorted(outside, key=self._slots.__getitem__)
        wanted = {*self._results, *(new for name, new in self._updates.items() if name not in kept)}
        outputs = [node for node in group.nodes if node in wanted or not members.issuperset(self._graph.users[node])]
        positions = {node: position for position, node in enumerate(inputs)}
        state = {name: (positions[self._old[name]], position) for position, name in enumerate(kept, len(outputs))}
        handle = opened(group.site, partition.subgraph(group.nodes, inputs, [*outputs, *kept.values()], state))

        self._slots.update({node: self._new_slot() for node in outputs})
        self._kept.update({name: self._new_slot() for name in kept})
        writes = (*(self._slots[node] for node in outputs), *(self._kept[name] for name in kept))
        self.steps.append(Step(handle, tuple(self._slots[node] for node in inputs), writes))
        self._placed |= members
        place = str(group.site.target.device)
        self.fallbacks += [self._fallback(node, place) for node in group.nodes if node in self._objections]

    def _keepable(self, members: set[Node], operands: Mapping[Node, None]) -> dict[str, Node]:
        """The next value of each piece of state that the backend of `members` may keep on its device.

        It may overwrite such a piece in place, so nothing that runs later may need the old value.
        """
        kept = {}
        for name, old in self._old.items():
            new = self._updates.get(name, old)
            is_here = old in operands if new is old else new in members
            if is_here and old not in self._returned:
                readers = self._graph.users[old]
                if all(reader in members or reader in self._placed for reader in readers):
                    kept[name] = new
        return kept

    def _new_slot(self, value: object = None) -> int:
        self.other_slots.append(value)
        return len(self._graph.inputs) + len(self.other_slots) - 1

    def results_and_commits(self) -> tuple[list[tuple[int, bool]], list[tuple[str, int, bool]]]:
        """The slots of the results and of the next state, each with whether another owner makes a copy necessary."""
        owned, is_queued = set(self._graph.inputs), self._placement.site.store.is_queued

        def claim(node: Node) -> tuple[int, bool]:
            if node not in self._slots:
                value = node.value if isinstance(node, Constant) else evaluate(Graph([], [node]), [])[0]
                self._slots[node] = self._new_slot(tensors.plain(value) if is_queued else value)
                owned.add(node)
            shared = node in owned and not is_queued
            owned.add(node)
            return self._slots[node], shared

        results = [claim(node) for node in self._results]
        commits = [(name, *claim(new)) for name, new in self._updates.items() if name not in self._kept]
        return results, commits + [(name, slot, False) for name, slot in self._kept.items()]
