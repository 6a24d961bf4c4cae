"""Scatters whose lines are too long to apply in order."""

import numpy as np
import pytest

import devfw
from devfw.ir import ops
from tests.vulkan.harness import check, graph_of, opened, random, target

pytestmark = pytest.mark.usefixtures("vulkan")


def scatter(combine):
    return lambda x, indices, updates: ops.scatter(x, ops.expand(indices, updates.shape), updates, 0, combine)


def skewed(length, lines):
    return np.random.default_rng(0).geometric(0.5, (length, lines))


@pytest.mark.parametrize(("combine", "lines"), [("add", 1), ("mul", 3)])
def test_without_an_atomic_they_are_sorted(combine, lines):
    arrays = random(40, 3), skewed(700, lines), 1 + random(700, 3) / 20
    assert "sort_integer" in check(scatter(combine), *arrays, deterministic=True)


def test_floats_are_added_atomically_where_the_device_can():
    if not target().attrs["supports_float32_atomic_add"]:
        pytest.skip("it cannot")
    assert "map_summing" in check(scatter("add"), random(40, 3), skewed(700, 1), random(700, 3))


def test_a_histogram_is_counted_in_copies():
    updates = np.arange(2 * 70_001, dtype=np.int32).reshape(-1, 2) % 7
    assert "reduce_integer" in check(scatter("add"), np.ones((40, 2), np.int32), skewed(70_001, 1), updates)


@pytest.mark.parametrize(
    ("combine", "length", "deterministic"),
    [("add", 700, False), ("add", 700, True), ("add", 70_001, False), ("maximum", 700, False), ("replace", 700, False)],
)
def test_an_index_out_of_range(combine, length, deterministic):
    arrays = random(40, 3), skewed(length, 1), random(length, 3)
    arrays[1][5] = 40
    with (
        opened(graph_of(scatter(combine), *arrays), deterministic=deterministic) as plan,
        pytest.raises(devfw.InputError, match="40"),
    ):
        plan.execute(arrays)
