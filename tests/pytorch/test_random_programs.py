"""Random programs must give what their unoptimized graph means, with fusion and without."""

import numpy as np
import pytest

import devfw
from devfw.ir import Graph, dtypes, evaluate, ops
from devfw.lowering.scope import Scope
from devfw.program import Ref
from tests.pytorch.random_programs import random_program

SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 80))]


def meaning(program, inputs):
    method, nodes = program.methods["forward"], [ops.placeholder(x.shape, x.dtype) for x in inputs]
    scope = Scope(program.weights, {Ref(position): node for position, node in enumerate(nodes)})
    scope.lower(method.calls)
    return evaluate(Graph(nodes, scope.resolve(method.results)), inputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_its_meaning(seed, device):
    program, inputs = random_program(seed)
    for options in [{}] if device == "reference" else [{"fusion": True}, {"fusion": False}]:
        with devfw.compile(program, device=device, strict=True, options=options) as model:
            for got, wanted in zip(model(*inputs), meaning(program, inputs), strict=True):
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
                got, wanted = (dtypes.convert(x, dtypes.FLOAT64) for x in (got, wanted))
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, err_msg=str(options))
