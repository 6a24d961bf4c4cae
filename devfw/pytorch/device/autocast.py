"""`torch.autocast` on the device. As on CUDA, products take halves, and what halves would spoil takes float32."""

import functools
from typing import Any

import torch

from devfw.pytorch import private
from devfw.pytorch.device import schemas

KEY = "AutocastPrivateUse1"

_IN_HALVES = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu
    rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_IN_FLOAT32 = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    cumprod cumsum dist erfinv exp expm1 group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm
    linalg_matrix_norm linalg_vector_norm log log10 log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d norm pdist poisson_nll_loss pow prod reciprocal renorm
    rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softplus sum tan triplet_margin_loss
"""
_IN_THE_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"


def _is_cast(leaf: Any, device: str) -> bool:
    is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    return is_float and leaf.dtype != torch.float64 and leaf.device.type == device


def _kernel(op: Any, policy: str, device: str, *args: Any, **kwargs: Any) -> Any:
    floats = [leaf for leaf in schemas.leaves((args, kwargs)) if _is_cast(leaf, device)]
    is_wide = policy is _IN_FLOAT32 or (policy is _IN_THE_WIDEST and len({x.dtype for x in floats}) > 1)
    dtype = torch.float32 if is_wide else torch.get_autocast_dtype(device) if policy is _IN_HALVES else None
    with private.without_key(KEY):
        if dtype is not None:
            args, kwargs = schemas.nested(lambda x: x.to(dtype) if _is_cast(x, device) else x, (args, kwargs))
        return private.call(op, args, kwargs)


def register(named: torch.library.Library, anything: torch.library.Library, device: str) -> None:
    anything.fallback(torch.library.fallthrough_kernel, KEY)
    for policy in (_IN_HALVES, _IN_FLOAT32, _IN_THE_WIDEST):
        for op in (op for name in policy.split() for op in schemas.overloads(name)):
            if private.has_kernel(op) and not schemas.is_mutable(op):
                named.impl(op, private.unseen_by_dynamo(functools.partial(_kernel, op, policy, device)), KEY)
