"""The child process in which `devfw doctor --report` tries one device.

It prints a line of JSON before each trial and one after, so a driver that crashes or hangs loses only that trial.
"""

import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from devfw import Error, Target, testing
from devfw.backends import config
from devfw.ir import Graph, Node, dtypes, ops
from devfw.support.timing import median_seconds
from devfw.testing.subject import Failure, Subject, expect_outputs

_REPEATS = 8  # Of each layer in one call, so that the copies to and from the device count for little.


def _layers(dtype: dtypes.DType) -> dict[str, tuple[tuple[int, ...], Callable[[Node], Node]]]:
    """The shape of each layer's input, which is that of its result."""

    def weight(*shape: int, depth: int) -> Node:
        return ops.constant(np.random.default_rng(0).standard_normal(shape, np.float32) / depth**0.5, dtype)

    def conv(x: Node) -> Node:
        return ops.conv(x, weight(128, 3, 3, 128, depth=1152), (1, 1), [(1, 1)] * 2, (1, 1))

    return {
        "matmul 512x768x768": ((512, 768), partial(ops.matmul, b=weight(768, 768, depth=768))),
        "matmul 1x4096x4096": ((1, 4096), partial(ops.matmul, b=weight(4096, 4096, depth=4096))),
        "conv 3x3 on 28x28x128": ((1, 28, 28, 128), conv),
        "attention 12x256x64": ((1, 12, 256, 64), lambda x: ops.attention(x, x, x, 0.01)),
    }


def _timing(target: Target, dtype: dtypes.DType, shape: tuple[int, ...], layer: Callable[[Node], Node]) -> object:
    subject = Subject(target, config.current().backends.get(target.kind, {}))
    y = x = ops.placeholder(shape, dtype)
    for _ in range(_REPEATS):
        y = ops.cast(layer(y), dtype)
    graph, inputs = Graph([x], [y]), [np.random.default_rng(0).standard_normal(shape).astype(dtype)]
    try:
        with subject.opened(graph) as handle:
            expect_outputs(graph, inputs, subject.execute(handle, graph, inputs))
            call = partial(subject.site.backend.call, "execute", handle=handle, inputs=inputs, on_device=False)
            return round(1e3 * median_seconds(call, warm_up=1.0, calls=10) / _REPEATS, 4)
    except (Error, Failure) as error:
        return f"failed: {error}"


def _check(target: Target, name: str) -> str:
    result = testing.check(target, name)
    return f"failed: {result.detail}" if result.outcome == "failed" else result.outcome


def _trials(target: Target, section: str) -> Iterator[tuple[str, Callable[[], object]]]:
    if section == "timings":
        for dtype in (dtypes.FLOAT32, dtypes.FLOAT16):
            for name, (shape, layer) in _layers(dtype).items():
                yield f"{name} {dtype}", partial(_timing, target, dtype, shape, layer)
    else:
        names = testing.names()
        random.Random(0).shuffle(names)  # If time runs out, every kind of op has had some.
        yield from ((name, partial(_check, target, name)) for name in names)


if __name__ == "__main__":
    device, section, seconds = sys.argv[1:]
    end = time.monotonic() + float(seconds)
    for index, (name, trial) in enumerate(_trials(Target.from_device(device), section)):
        if index == 0 or time.monotonic() < end:
            print("\n" + json.dumps({name: "failed: its process ended"}), flush=True)
            print("\n" + json.dumps({name: trial()}), flush=True)
        else:
            print(json.dumps({name: "not run"}))
