"""Lifting calls of ExecuTorch's portable kernels."""

from collections.abc import Sequence

from devfw.errors import ProgramError
from devfw.frontends.pte import scalars
from devfw.frontends.pte.builder import Builder
from devfw.frontends.pte.values import scalar_type
from devfw.ir import Node
from devfw.ir.dtypes import DType
from devfw.lowering.pairs import Complex
from devfw.lowering.table import TABLE
from devfw.program import Argument

# These only change a tensor's type, order in memory or device. A Program has no orders, and its results are cast.
COPIES = frozenset(
    {
        "aten._to_copy.default",
        "aten.clone.default",
        "aten.lift_fresh.default",
        "dim_order_ops._clone_dim_order.default",
        "dim_order_ops._to_dim_order_copy.default",
        "et_copy._d2h_copy.default",
        "et_copy._h2d_copy.default",
        "et_vk.prepack.default",
    }
)

# An op that makes a tensor takes dtype, layout, device and pin_memory, and its out-variant does not. For each: the
# number of arguments before those four, and whether a memory format follows them.
_FACTORIES = {
    "aten.arange.default": (1, False),
    "aten.arange.start_step": (3, False),
    "aten.empty.memory_format": (1, True),
    "aten.full.default": (2, False),
    "aten.full_like.default": (2, True),
    "aten.ones.default": (1, False),
    "aten.ones_like.default": (1, True),
    "aten.rand.default": (1, False),
    "aten.randn.default": (1, False),
    "aten.scalar_tensor.default": (1, False),
    "aten.zeros.default": (1, False),
    "aten.zeros_like.default": (1, True),
}
_RENAMED = {"dim_order_ops._empty_dim_order.default": "aten.empty.memory_format"}

# The positions of the arguments that are scalar types, which a file stores as integers.
_TYPE_ARGUMENTS = {
    **dict.fromkeys(("aten.mean.default", "aten.prod.default", "aten.sum.default"), (1,)),
    **dict.fromkeys(("aten.cumsum.default", "aten.cumprod.default"), (2,)),
    **dict.fromkeys(("aten.mean.dim", "aten.prod.dim_int", "aten.sum.dim_IntList"), (3,)),
    "quantized_decomposed.choose_qparams.tensor": (4,),
    "quantized_decomposed.choose_qparams_per_token_asymmetric.default": (1,),
    "quantized_decomposed.dequantize_per_channel.default": (6, 7),
    "quantized_decomposed.dequantize_per_channel_group.default": (5, 7),
    "quantized_decomposed.dequantize_per_tensor.default": (5, 6),
    "quantized_decomposed.dequantize_per_tensor.tensor": (5, 6),
    "quantized_decomposed.dequantize_per_token.default": (5, 6),
    "quantized_decomposed.embedding_2bit.dtype": (6,),
    "quantized_decomposed.embedding_4bit.dtype": (6,),
    "quantized_decomposed.embedding_byte.dtype": (6,),
    "quantized_decomposed.mixed_linear.default": (4,),
    "quantized_decomposed.quantize_per_channel.default": (6,),
    "quantized_decomposed.quantize_per_tensor.default": (5,),
    "quantized_decomposed.quantize_per_tensor.tensor": (5,),
    "quantized_decomposed.quantize_per_token.default": (5,),
    "torchao.choose_qparams_affine.default": (3, 7, 8),
    "torchao.dequantize_affine.default": (4, 7),
    "torchao.quantize_affine.default": (4,),
}

# These update a language model's caches in place, and so need their caller's help.
CACHE_UPDATES = ("llama.update_cache.default", "llama.update_cache_with_indices.default")
CACHED_ATTENTION = "llama.sdpa_with_kv_cache.default"


def updated_cache(builder: Builder, *args: Argument) -> Argument:
    return builder.call("executorch.updated_cache.default", *args)


def cached_attention(builder: Builder, args: Sequence[Argument]) -> tuple[Argument, Argument, Argument]:
    """The result, and the new caches of keys and of values."""
    if len(args) < 7:
        raise ProgramError(f"the file is damaged: {CACHED_ATTENTION} has too few arguments")
    q, k, v, keys, values, start, _, *settings = args
    keys, values = updated_cache(builder, k, keys, start), updated_cache(builder, v, values, start)
    return builder.call("llama.custom_sdpa.default", q, keys, values, start, *settings), keys, values


def is_known(op: str) -> bool:
    return op in COPIES or _RENAMED.get(op, op) in TABLE


def lift(
    builder: Builder, op: str, args: Sequence[Argument], types: Sequence[DType], largest: Sequence[Node | Complex] = ()
) -> Sequence[Argument]:
    """Call the functional overload `op` on the arguments as a file has them. `types` are those of its results.

    `largest` stands in for the results where the data decides their sizes.
    """
    op = _RENAMED.get(op, op)
    if not types or not args:
        raise ProgramError(f"the file is damaged: {op} has no arguments or no result")
    if op in COPIES:
        return args[:1]
    if op in _FACTORIES:
        count, has_format = _FACTORIES[op]
        args = (*args[:count], types[0], None, None, None, *[None] * has_format)
    typed = _TYPE_ARGUMENTS.get(op, ())
    args = [scalar_type(arg) if at in typed and arg is not None else arg for at, arg in enumerate(args)]
    if (result := scalars.call_at_position(builder, op, args)) is not None:
        return (result,)
    taken = scalars.as_taken_by(builder, op, args)
    return builder.call_declared(largest, op, *taken) if largest else builder.call_for(len(types), op, *taken)
