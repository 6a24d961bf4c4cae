"""The rules that turn each fused kernel into launches of the shaders."""

from collections.abc import Callable, Sequence

from devfw.kit import Kernel
from devfw_vulkan.choices import Chooser
from devfw_vulkan.kernels import attention, attention_long, gemm, maps, matvec, moments, rows, windows
from devfw_vulkan.launch import Launch

# Each rule gives the launches, which run one after another, or None where it does not apply. The last always applies.
Rule = Callable[[Kernel, Chooser], Sequence[Launch] | None]
RULES: dict[str, tuple[Rule, ...]] = {
    "map": (maps.plain,),
    "scatter": (maps.scatter,),
    "matmul": (matvec.launches, gemm.matmul),
    "normed_matmul": (matvec.launches,),
    "conv": (windows.depthwise, gemm.conv, windows.direct),
    "pool": (windows.depthwise, windows.direct),
    "attention": (attention_long.launches, attention.launches),
    "reduce": (rows.reduce,),
    "scan": (rows.scan,),
    "argsort": (rows.sort,),
    "softmax": (rows.normalize,),
    "norm": (rows.normalize,),
    "moments": (moments.launches,),
}


def launches(kernel: Kernel, chooser: Chooser) -> Sequence[Launch]:
    return next(made for rule in RULES[kernel.op] if (made := rule(kernel, chooser)))
