"""The fused layer that `nn.TransformerEncoderLayer` calls during inference."""

from devfw.ir import Node, ops
from devfw.lowering.aten.activations import gelu, relu
from devfw.lowering.aten.common import aten, truth
from devfw.lowering.aten.normalization import layer_norm
from devfw.lowering.aten.products import attention, linear
from devfw.lowering.aten.views import chunk, flatten, transpose, unflatten

_MASK_OF_KEYS = 1  # The type of a [batch, length] mask. The others broadcast as they are.


@aten("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Node,
    width: int,
    heads: int,
    qkv_weight: Node,
    qkv_bias: Node,
    output_weight: Node,
    output_bias: Node,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_norm_weight: Node,
    first_norm_bias: Node,
    second_norm_weight: Node,
    second_norm_bias: Node,
    up_weight: Node,
    up_bias: Node,
    down_weight: Node,
    down_bias: Node,
    mask: Node | None = None,
    mask_type: int | None = None,
) -> Node:
    """Any value but zero in `mask` hides a key."""
    if mask is not None and mask_type == _MASK_OF_KEYS:
        mask = ops.reshape(mask, (mask.shape[0], 1, 1, mask.shape[1]))

    def attend(x: Node) -> Node:
        parts = chunk(linear(x, qkv_weight, qkv_bias), 3, -1)
        query, key, value = (transpose(unflatten(part, -1, (heads, -1)), 1, 2) for part in parts)
        mixed = attention(query, key, value, None if mask is None else ~truth(mask))
        return linear(flatten(transpose(mixed, 1, 2), 2), output_weight, output_bias)

    def feed_forward(x: Node) -> Node:
        hidden = ops.widen(linear(x, up_weight, up_bias))
        return linear(ops.cast(gelu(hidden) if use_gelu else relu(hidden), x.dtype), down_weight, down_bias)

    blocks = (attend, first_norm_weight, first_norm_bias), (feed_forward, second_norm_weight, second_norm_bias)
    for block, weight, bias in blocks:
        if norm_first:
            x = x + block(layer_norm(x, (width,), weight, bias, eps))
        else:
            x = layer_norm(x + block(x), (width,), weight, bias, eps)
    return x
