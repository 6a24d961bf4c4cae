"""Matrix products, and convolutions as matrix products."""

import math

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT16, FLOAT32
from devfw.kit import Expr, Kernel, Quantized, ceil_div, quantized, unwidened
from devfw_vulkan import expressions
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.kernels import gemm_tiles, packed, windows
from devfw_vulkan.kernels.gemm_tiles import Problem
from devfw_vulkan.kernels.operands import load_constant, transposed
from devfw_vulkan.launch import Launch


def matrix_constants(device: Capabilities) -> dict[str, int]:
    assert device.matrix is not None
    return dict(zip(("MATRIX_M", "MATRIX_N", "MATRIX_K"), device.matrix, strict=True), SUBGROUP=device.subgroup_size)


def is_cooperative(node: Node, device: Capabilities) -> bool:
    return device.matrix is not None and node.inputs[0].dtype == FLOAT16


def _padded(weight: Node, chunk: int) -> tuple[Expr, int]:
    """A constant's rows, padded so that each starts a chunk, and the distance between them."""
    spare = -weight.shape[-1] % chunk
    return load_constant(ops.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, spare)])), weight.shape[-1] + spare


def _launch(
    kernel: Kernel, chooser: Chooser, problem: Problem, b: Expr | Quantized, b_pitch: int, **constants: int
) -> Launch:
    device = chooser.device
    largest = problem.bucketed()
    costs = gemm_tiles.ranked(largest, device)
    tiling = chooser.choose_by_cost(largest, costs, lambda tiling: (largest[2:], tiling[:-1], tiling.splits > 1))
    tiling = tiling.with_splits(tiling.splits, problem) if tiling.splits > 1 else tiling
    tiles, (shared_chunks, passes) = tiling.tiles(problem), tiling.shared_memory(problem, device)
    whole_b, quads = b_pitch % problem.chunk == 0, problem.columns % 4 == 0
    launch = Launch(
        "gemm_cooperative" if problem.cooperative else "gemm",
        device,
        tiles * tiling.splits,
        tiling.threads(problem, device),
        **{name.upper(): value for name, value in tiling._asdict().items() if name != "splits"},
        **(matrix_constants(device) if problem.cooperative else {}),
        **constants,
        PASSES=passes,
        SHARED_CHUNKS=shared_chunks,
        SPLIT=tiling.splits > 1,
        WHOLE_A=not problem.gathered,
        WHOLE_B=whole_b,
        WRITES_QUADS=quads,
    )
    launch.detail = str(tiling)
    launch.sizes(rows=problem.rows, columns=problem.columns, depth=problem.depth, b_pitch=b_pitch)
    launch.divisors(tiles_m=ceil_div(problem.rows, tiling.tile_m), tiles_n=ceil_div(problem.columns, tiling.tile_n))
    if tiling.splits > 1:
        launch.split(tiling.tiles(largest), tiling.splits, 4 * tiling.tile_m * tiling.tile_n)
        launch.sizes(split_depth=tiling.steps(problem) * tiling.step_chunks * problem.chunk)
    dtype = FLOAT16 if problem.cooperative else FLOAT32
    expressions.read_chunk(launch, "read_a", kernel.operands[0], dtype, whole=not problem.gathered)
    if isinstance(b, Quantized):
        packed.describe(launch, b)
    else:
        expressions.read_chunk(launch, "read_b", b, dtype, whole=whole_b)
    expressions.write_quad(launch, "write", kernel.writes, 4 if quads else 1)
    return launch


def matmul(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    node = kernel.anchor
    assert node is not None
    a, weight = node.inputs
    batch, (depth, columns) = math.prod(weight.shape[:-2]), weight.shape[-2:]
    rows, cooperative = a.size // depth // batch, is_cooperative(node, chooser.device)
    chunk = 8 if cooperative else 4
    problem = Problem(batch, rows, columns, depth, cooperative, windowed=False, gathered=depth % chunk != 0)
    b: Expr | Quantized
    if codes := quantized(weight):
        b, pitch = (codes, 1) if codes.group % chunk == 0 else (packed.one_by_one(codes), depth)
    elif weight.op == "constant":
        b, pitch = _padded(ops.move_axis(unwidened(weight), -1, -2), chunk)
    else:
        by_row = transposed(weight, kernel.operands[1])
        assert by_row is not None  # The policy lets no other through.
        b, pitch = by_row, depth
    launch = _launch(kernel, chooser, problem, b, pitch)
    launch.sizes(out_pitch=columns, a_batch_stride=rows * depth, out_batch_stride=rows * columns)
    return [launch]


def suits(conv: Node) -> bool:
    """A group with few filters would leave most of a tile idle."""
    return conv.dtype == FLOAT32 and (conv.attrs["groups"] == 1 or conv.shape[-1] // conv.attrs["groups"] >= 4)


def conv(kernel: Kernel, chooser: Chooser) -> list[Launch] | None:
    node = kernel.anchor
    assert node is not None
    if not suits(node):
        return None
    (x, weight), groups, cooperative = node.inputs, node.attrs["groups"], is_cooperative(node, chooser.device)
    filters, group_channels, chunk = weight.shape[0], weight.shape[-1], 8 if cooperative else 4
    depth, gathered = weight.size // filters, group_channels % chunk != 0
    problem = Problem(groups, node.size // filters, filters // groups, depth, cooperative, True, gathered)
    fixed = weight.op == "constant"
    b, pitch = _padded(ops.reshape(weight, (filters, -1)), chunk) if fixed else (kernel.operands[1], depth)
    launch = _launch(kernel, chooser, problem, b, pitch, WINDOW_RANK=max(node.ndim - 2, 2))
    launch.sizes(
        out_pitch=filters, a_batch_stride=group_channels, out_batch_stride=problem.columns, channels=x.shape[-1]
    )
    out_depth, out_height, out_width = windows.in_3d(node.shape[1:-1])
    launch.divisors(group_channels=group_channels, out_height=out_height, out_width=out_width)
    if node.ndim == 5:
        launch.divisors(out_depth=out_depth)
    launch.triples(fixed=True, window=windows.window_of(node))
    windows.describe_sliding(launch, node, fixed=True)
    return [launch]
