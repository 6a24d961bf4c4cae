"""From the IR to a graph in which each node is one call of torch, and as few of them as can be.

That graph departs from the IR in these ways:

- `matmul` and `conv` may take a bias, `matmul` a residual after that, and `norm` a weight and a bias.
- `attention` has the operands and keywords of torch's, and gives its operands' type.
- Ops may take and give halves.
- There are more ops: the activations, `addcmul`, `checked` and `overwrite`.
"""

from devfw import Target
from devfw.ir import Graph
from devfw_cuda.rewrites.activations import fuse_activations
from devfw_cuda.rewrites.affine import fuse_affine
from devfw_cuda.rewrites.attention import adapt_attention
from devfw_cuda.rewrites.halves import keep_halves, widen_unsupported
from devfw_cuda.rewrites.indices import check_indices
from devfw_cuda.rewrites.views import sink_views


def rewrite(graph: Graph, target: Target, *, fusion: bool = True) -> Graph:
    graph = widen_unsupported(graph, target)
    if not fusion:
        return check_indices(adapt_attention(graph))
    graph = fuse_affine(fuse_activations(sink_views(graph)))
    return check_indices(keep_halves(adapt_attention(graph)))
