import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from devfw.fusion import Layout


def offsets(layout):
    ranges = [[digit * stride for digit in range(size)] for size, stride in layout.dims]
    return [layout.offset + sum(parts) for parts in itertools.product(*ranges)]


@st.composite
def views(draw, size):
    """A layout into `size` elements, made by numpy's own reshapes, slices, transposes and broadcasts."""
    base = np.arange(size)
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([d for d in range(1, size + 1) if size % d == 0])))
        size //= shape[-1]
    view = base.reshape(*shape, size)
    view = view.transpose(draw(st.permutations(range(view.ndim))))
    for axis in draw(st.lists(st.integers(0, view.ndim - 1), max_size=2)):
        start, step = draw(st.integers(0, view.shape[axis] - 1)), draw(st.sampled_from([1, 1, 2, -1]))
        view = view[(slice(None),) * axis + (slice(start, None, step),)]
    view = np.broadcast_to(view, (draw(st.integers(1, 2)), *view.shape))
    layout = Layout.of(zip(view.shape, np.array(view.strides) // base.itemsize, strict=True), int(view.flat[0]))
    assert offsets(layout) == view.ravel().tolist()
    return layout


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_composition_and_inverse_are_exact_whenever_they_exist(data):
    inner = data.draw(views(72))
    outer = data.draw(views(inner.size))
    if (composed := inner.after(outer)) is not None:
        assert offsets(composed) == [offsets(inner)[index] for index in offsets(outer)]
    back = inner.inverse()
    assert back is None or [offsets(inner)[index] for index in offsets(back)] == list(range(inner.size))


def test_a_transpose_is_undone_by_its_inverse():
    channels_last = Layout.dense((2, 3, 4, 5), (0, 2, 3, 1))
    assert channels_last.strides((2, 3, 4, 5)) == (60, 1, 15, 3)
    assert channels_last.after(channels_last.inverse()).is_contiguous
    assert channels_last.strides((2, 60)) is None
