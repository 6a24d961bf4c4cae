"""Keys for a method's random calls. They are data, so that no plan depends on them.

A key holds the seed of the method's call, the number of the graph's run within that call, and the number of the draw
within the graph.
"""

import dataclasses
import sys
from collections.abc import Sequence

import numpy as np

from devfw.ir.dtypes import INT32, Array
from devfw.lowering.aten.generator import KEYS, with_keys
from devfw.lowering.table import RANDOM
from devfw.program import Block, Call, walk
from devfw.program.builder import Builder
from devfw.runtime.stages import Stage


def new_seed() -> int:
    """From the generator that the caller would think of seeding."""
    if (torch := sys.modules.get("torch")) is None:
        return int(np.random.randint(2**63, dtype=np.int64))
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def key_of(seed: int, run: int) -> Array:
    return np.array([seed & (2**32 - 1), seed >> 32, run, 0]).astype(INT32)


def has_draws(calls: Sequence[Call]) -> bool:
    return any(call.op in RANDOM for call in walk.every_call(Block(tuple(calls), ())))


def keyed(stage: Stage, builder: Builder) -> Stage:
    """`stage` with a key as its last input, and with one more call before its own."""
    key, keys = builder.new_value(), builder.new_value()
    calls = [Call(KEYS, (key,), (keys.id,)), *(with_keys(call, keys) for call in stage.calls)]
    return dataclasses.replace(stage, calls=calls, inputs=[*stage.inputs, key])
