"""The table of op cases, on every backend."""

import functools

import pytest
import torch

import devfw
from devfw.lowering.table import TABLE
from devfw.pytorch.functional import decompositions
from tests.pytorch.checks import assert_runs_like_eager
from tests.pytorch.op_cases import CASES


@functools.cache
def program_of(name):
    return devfw.export(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, device):
    assert_runs_like_eager(*CASES[name], device, program_of(name))


# What export answers by itself.
NOT_LOWERED = {"sym_stride", "sym_storage_offset", "sym_is_contiguous"}


def test_every_core_op_of_inference_is_lowered():
    missing = []
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten" and packet not in NOT_LOWERED and "backward" not in packet:
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if torch.Tag.core in op.tags and not op._schema.is_mutable:
                missing += [] if str(op) in TABLE or op in decompositions() else [name]
    assert not missing


def test_every_aten_name_in_the_table_exists_in_torch():
    for name in TABLE:
        namespace, packet, *overload = name.split(".")
        if namespace == "aten":
            assert overload[0] in getattr(torch.ops.aten, packet).overloads(), name
