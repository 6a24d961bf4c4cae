"""The XNNPACK nodes that the schema has but today's partitioner does not write. Older exporters wrote them."""

import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from exporter import Case, one
from torch import nn


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def keep_only(graph, node):
    graph.xnodes = [schema.XNode(node, 0)]


def elu_node(graph):
    keep_only(graph, schema.XNNELU(0.7, *graph.input_ids, *graph.output_ids, 0))


def argmax_pool(x):
    """On [N, H, W, C]. XNNPACK counts a window's elements down its columns."""
    values, positions = x.unfold(1, 2, 2).unfold(2, 3, 3).transpose(-1, -2).flatten(-2).max(-1)
    return values, positions.float()


def argmax_node(graph):
    outputs = sorted(graph.output_ids, key=lambda id: graph.xvalues[id].xvalue_union.external_id)
    keep_only(graph, schema.XNNArgMaxPooling2d(0, 0, 0, 0, 2, 3, *graph.input_ids, *outputs, 0))


ATTENTION_SHAPES = (2, 3, 4), (2, 5, 4), (2, 5, 6), (4,), (3, 5)


def attention(q, k, v, scale, mask):
    return (torch.bmm(q * scale, k.transpose(1, 2)) + mask).softmax(-1).bmm(v)


def attention_node(graph):
    by_shape = {tuple(graph.xvalues[id].xvalue_union.dims): id for id in graph.input_ids}
    inputs = [by_shape[shape] for shape in ATTENTION_SHAPES]
    keep_only(graph, schema.XNNScaledDotProductAttention(*inputs, *graph.output_ids, 0))


def cases():
    def case(name, function, shapes, stand_in, edit):
        note = "one node, put in place of the partitioner's"
        return Case(name, lambda: Function(function), one(*shapes), "xnnpack", note, rewrite=(Function(stand_in), edit))

    def two_of_pooled_shape(x):
        corner = x[:, :2, :2]
        return corner.sigmoid(), corner.tanh()

    yield case("elu_xnnpack", lambda x: F.elu(x, 0.7), [(3, 5)], torch.sigmoid, elu_node)
    yield case("argmax_xnnpack", argmax_pool, [(1, 4, 6, 3)], two_of_pooled_shape, argmax_node)
    yield case("attention_xnnpack", attention, ATTENTION_SHAPES, attention, attention_node)
