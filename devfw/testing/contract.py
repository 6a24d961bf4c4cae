"""Checks of all that the hooks promise beyond the meaning of ops: lifecycle, ownership, state, errors and threads."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Any

import numpy as np

from devfw import sizes
from devfw.errors import InputError
from devfw.ir import Graph, Node, ops
from devfw.ir.dtypes import FLOAT32, INT32, INT64, Array
from devfw.runtime import tensors
from devfw.target import Target
from devfw.testing.subject import Failure, Subject, expect, expect_outputs

Check = Callable[[Subject], None]
CHECKS: dict[str, Check] = {}

_WIDTH = 8
_THREADS = 4


def _check(area: str) -> Callable[[Check], Check]:
    def enter(function: Check) -> Check:
        CHECKS[f"{area}-{function.__name__}"] = function
        return function

    return enter


def _rows(count: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal((count, _WIDTH), FLOAT32)


def _input(count: int) -> Node:
    return ops.placeholder((count, _WIDTH), FLOAT32)


def _layer(subject: Subject, x: Node, seed: int = 0) -> Node:
    """Work with a weight: a matmul or an add, whichever the backend runs. The weight's key ignores the seed."""
    weight = _rows(_WIDTH, 100 + seed)
    product = ops.matmul(x, ops.constant(weight, key="weight"))
    return x + ops.constant(weight[0], key="bias") if subject.site.objection(product) else product


def _layer_graph(subject: Subject, count: int, seed: int = 0) -> Graph:
    x = _input(count)
    return Graph([x], [_layer(subject, x, seed)])


def _run_and_compare(subject: Subject, handle: object, graph: Graph, seed: int = 0) -> None:
    inputs = [_rows(node.shape[0], seed + position) for position, node in enumerate(graph.inputs)]
    expect_outputs(graph, inputs, subject.execute(handle, graph, inputs))


@_check("lifecycle")
def target_is_stable_plain_data(subject: Subject) -> None:
    first, second = subject.site.backend.targets(), subject.site.backend.targets()
    expect(first == second, "targets() gave two different answers")
    expect(
        all(Target.from_json(target.to_json()) == target for target in first),
        "a target changes on the way through JSON",
    )


@_check("lifecycle")
def init_again_after_destroy(subject: Subject) -> None:
    graph = _layer_graph(subject, 3)
    for seed in range(3):
        with subject.opened(graph) as handle:
            _run_and_compare(subject, handle, graph, seed)
        gc.collect()


@_check("lifecycle")
def destroy_without_execute(subject: Subject) -> None:
    with subject.opened(_layer_graph(subject, 3)):
        pass


@_check("lifecycle")
def handles_outlive_their_siblings(subject: Subject) -> None:
    small, large = _layer_graph(subject, 2), _layer_graph(subject, 21)
    with contextlib.ExitStack() as first_scope:
        first = first_scope.enter_context(subject.opened(small))
        with subject.opened(large) as second:
            _run_and_compare(subject, second, large)
            _run_and_compare(subject, first, small)
            first_scope.close()
            del first
            gc.collect()
            _run_and_compare(subject, second, large, 1)


@_check("lifecycle")
def models_do_not_share_weights(subject: Subject) -> None:
    """A constant's key means one value only within one store."""
    other = subject.with_new_store()
    ours, theirs = _layer_graph(subject, 3, seed=1), _layer_graph(other, 3, seed=2)
    with subject.opened(ours) as our_handle, other.opened(theirs) as their_handle:
        _run_and_compare(other, their_handle, theirs)
        _run_and_compare(subject, our_handle, ours)


@_check("lifecycle")
def outputs_belong_to_the_caller(subject: Subject) -> None:
    graph = _layer_graph(subject, 3)
    with subject.opened(graph) as handle:
        kept = [subject.execute(handle, graph, [_rows(3, seed)]) for seed in range(3)]
    del handle
    gc.collect()
    try:
        for seed, outputs in enumerate(kept):
            expect_outputs(graph, [_rows(3, seed)], outputs)
    except Failure as failure:
        raise Failure(f"after later calls and destroy, {failure}") from failure


@_check("lifecycle")
def inputs_are_read_at_each_call(subject: Subject) -> None:
    graph, x = _layer_graph(subject, 3), _rows(3)
    with subject.opened(graph) as handle:
        for seed in range(3):
            x[:] = _rows(3, seed)
            expect_outputs(graph, [x], subject.execute(handle, graph, [x]))
        x.flags.writeable = False
        expect_outputs(graph, [x], subject.execute(handle, graph, [x]))


@_check("lifecycle")
def unusual_outputs(subject: Subject) -> None:
    """An output that is an input, a constant or another output, and an input that nothing reads."""
    x, unused = _input(3), _input(2)
    y = _layer(subject, x)
    graph = Graph([unused, x], [y, x, ops.constant(_rows(1)), y])
    with subject.opened(graph) as handle:
        for output in subject.execute(handle, graph, [_rows(2), _rows(3)]):
            if output.flags.writeable:
                output[...] = 0
        _run_and_compare(subject, handle, graph, 1)


@_check("lifecycle")
def device_tensors_chain(subject: Subject) -> None:
    graph, other = _layer_graph(subject, 3), subject.with_new_store()
    with other.opened(graph) as consumer:
        with subject.opened(graph) as producer:
            made = [subject.execute(producer, graph, [_rows(3, seed)], on_device=True) for seed in range(2)]
        for seed, outputs in enumerate(made):
            chained = other.execute(consumer, graph, outputs)
            expect_outputs(graph, [_rows(3, seed)], outputs)
            expect_outputs(graph, [tensors.on_host(outputs[0])], chained)


@_check("sizes")
def follow_the_inputs(subject: Subject) -> None:
    """One handle is resized for as long as its conditions hold. Without that hook, each size gets a handle."""
    backend, guards = subject.site.backend, None
    symbols = sizes.Symbols(shapes_vary=True)
    varying = sizes.Number.symbol(symbols, "rows", 20)
    with contextlib.ExitStack() as handles:
        for count in (20, 21, 130, 17, 64, 20):
            symbols.bind([count])
            if guards is None or not backend.has("resize") or not guards.hold():
                guards, rows = sizes.Guards(), varying if backend.has("resize") else count
                with guards.recording():
                    x = _input(rows)
                    graph = Graph([x], [_layer(subject, x) + ops.constant(rows, FLOAT32)])
                    handle = handles.enter_context(subject.opened(graph))
            else:
                backend.call("resize", handle=handle)
            expect_outputs(graph, [_rows(count)], subject.execute(handle, graph, [_rows(count)]))


def _accumulator(subject: Subject, count: int) -> Graph:
    """State of one row, which grows at each call. The first output shows its value before that."""
    x, total = _input(count), _input(1)
    return Graph([x, total], [x + total, total + _layer(subject, total) * 0.125], {"total": (1, 1)})


def _step(subject: Subject, handle: object, graph: Graph, state: Any) -> Any:
    x = _rows(graph.inputs[0].shape[0])
    before = tensors.host_copy(state)
    outputs = subject.execute(handle, graph, [x, state])
    expect_outputs(graph, [x, before], outputs)
    return outputs[1]


@_check("state")
def is_carried_and_reset(subject: Subject) -> None:
    graph, first = _accumulator(subject, 2), _rows(1, 7)
    with subject.opened(graph) as handle:
        for _ in range(2):
            state = first
            for _ in range(3):
                state = _step(subject, handle, graph, state)


@_check("state")
def is_shared_between_handles(subject: Subject) -> None:
    small, large = _accumulator(subject, 2), _accumulator(subject, 5)
    with subject.opened(small) as small_handle:
        state = _step(subject, small_handle, small, _rows(1, 7))
        with subject.opened(large) as large_handle:
            state = _step(subject, large_handle, large, state)
            state = _step(subject, small_handle, small, state)
            state = _step(subject, large_handle, large, state)
        _step(subject, small_handle, small, state)


@_check("state")
def is_only_read(subject: Subject) -> None:
    x, piece = _input(2), _input(1)
    graph = Graph([x, piece], [x + piece, piece], {"piece": (1, 1)})
    with subject.opened(graph) as handle:
        _step(subject, handle, graph, _step(subject, handle, graph, _rows(1, 7)))


@_check("state")
def pieces_read_each_other(subject: Subject) -> None:
    """Each new value must come from the old ones, even where the backend updates in place."""
    a, b = _input(9), _input(9)
    graph = Graph([a, b], [b + ops.flip(a, 0), a + a], {"a": (0, 0), "b": (1, 1)})
    with subject.opened(graph) as handle:
        state: Any = [_rows(9, 1), _rows(9, 2)]
        for _ in range(3):
            before = [tensors.host_copy(piece) for piece in state]
            state = subject.execute(handle, graph, state)
            expect_outputs(graph, before, state)


@_check("state")
def cache_is_filled_row_by_row(subject: Subject) -> None:
    row, position, cache = _input(1), ops.placeholder((1, 1), INT64), _input(6)
    filled = ops.scatter(cache, ops.expand(position, row.shape), row, 0, unique=True)
    graph = Graph([row, position, cache], [filled + filled, cache + cache, filled], {"cache": (2, 2)})
    with subject.opened(graph) as handle:
        state: Any = np.zeros(cache.shape, FLOAT32)
        for place in (0, 4, 1):
            given = [_rows(1, place), np.full((1, 1), place, INT64)]
            before = tensors.host_copy(state)
            outputs = subject.execute(handle, graph, [*given, state])
            expect_outputs(graph, [*given, before], outputs)
            state = outputs[2]


def _index_check(build: Callable[[Node, Node], Node], index_type: Any, wrong: list[int]) -> Check:
    def check(subject: Subject) -> None:
        x, indices = _input(4), ops.placeholder((2, _WIDTH), index_type)
        graph, good = Graph([x, indices], [build(x, indices)]), np.arange(indices.size, dtype=index_type) % 3
        good = good.reshape(indices.shape)
        with subject.opened(graph) as handle:
            for index in wrong:
                bad = good.copy()
                bad[1, 5] = index
                try:
                    subject.execute(handle, graph, [_rows(4), bad])
                except InputError:
                    expect_outputs(graph, [_rows(4), good], subject.execute(handle, graph, [_rows(4), good]))
                else:
                    raise Failure(f"the index {index} into an axis of 4 must raise devfw.InputError")

    return check


_INDEXED: dict[str, Callable[[Node, Node], Node]] = {
    "gather": lambda x, indices: ops.gather(x, indices, 0),
    "gather_elements": lambda x, indices: ops.gather_elements(x, indices, 0),
    "scatter": lambda x, indices: ops.scatter(x, indices, ops.narrow(x, 0, 0, 2), 0),
}
for _name, _build in _INDEXED.items():
    CHECKS[f"errors-{_name}-int32"] = _index_check(_build, INT32, [4, -1, 2**31 - 1])
    CHECKS[f"errors-{_name}-int64"] = _index_check(_build, INT64, [4, -1, 2**32 + 1])


def _in_threads(work: Callable[[int], None]) -> None:
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, range(_THREADS)))


@_check("threads")
def separate_models_run_at_once(subject: Subject) -> None:
    def work(thread: int) -> None:
        own = subject.with_new_store()
        graph = _layer_graph(own, 3 + thread % 2, seed=thread)
        with own.opened(graph) as handle:
            for call in range(25):
                _run_and_compare(own, handle, graph, 100 * thread + call)

    _in_threads(work)


@_check("threads")
def a_handle_moves_between_threads(subject: Subject) -> None:
    graph, turn = _layer_graph(subject, 3), Lock()
    with subject.opened(graph) as handle:

        def work(thread: int) -> None:
            for call in range(10):
                with turn:
                    _run_and_compare(subject, handle, graph, 100 * thread + call)

        _in_threads(work)
