"""From the names of ExecuTorch's operators to the functional overloads that a Program calls."""

# Most out-variants are their overload's name and "_out". These are the rest.
_OVERLOADS = {
    **{f"aten.{name}.out": "Tensor" for name in ("add", "sub", "mul", "div")},
    **{f"aten.{name}.out": "dim" for name in ("any", "all", "mean", "var")},
    **dict.fromkeys(("aten.any.all_out", "aten.all.all_out", "aten.mean.dtype_out", "aten.topk.values"), "default"),
    **dict.fromkeys(("aten.max.unary_out", "aten.min.unary_out", "aten.sort.values"), "default"),
    **dict.fromkeys(("aten.max.dim_max", "aten.min.dim_min"), "dim"),
    "aten.arange.start_out": "start_step",
    "aten.div.out_mode": "Tensor_mode",
    "aten.empty.out": "memory_format",
    "aten.prod.int_out": "dim_int",
    "aten.sum.IntList_out": "dim_IntList",
    "quantized_decomposed.choose_qparams.Tensor_out": "tensor",
    "quantized_decomposed.dequantize_per_tensor.Tensor_out": "tensor",
    "quantized_decomposed.quantize_per_tensor.Tensor_out": "tensor",
}
_WHOLE_NAMES = frozenset({"_to_copy", "index_copy"})  # In other names, "_copy" marks a view op that copies.


def split(name: str) -> tuple[str, str, str]:
    """The namespace, operator and overload of "aten::add.out", "aten::copy_" or "aten.add.Tensor"."""
    namespace, _, rest = name.replace("::", ".").partition(".")
    operator, _, overload = rest.partition(".")
    return namespace, operator, overload


def in_place(name: str) -> bool:
    """Whether the operator updates its first argument."""
    return split(name)[1].endswith("_")


def functional(name: str) -> str:
    namespace, operator, overload = split(name)
    overload = _OVERLOADS.get(f"{namespace}.{operator}.{overload}", overload.removesuffix("out").rstrip("_"))
    if namespace == "aten":
        operator = operator.removesuffix("_")
        operator = operator if operator in _WHOLE_NAMES else operator.removesuffix("_copy")
    return f"{namespace}.{operator}.{overload or 'default'}"
