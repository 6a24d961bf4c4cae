"""Matrix products, and convolutions as matrix products."""

import math
from collections.abc import Hashable

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT16, FLOAT32
from devfw.kit import Expr, Kernel, Quantized, always, ceil_div, quantized, unwidened
from devfw_vulkan import expressions
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.kernels import gemm_tiles, packed, windows
from devfw_vulkan.kernels.across import Across, across
from devfw_vulkan.kernels.gemm_tiles import Problem, Tiling
from devfw_vulkan.kernels.operands import load_constant, transposed
from devfw_vulkan.launch import Launch

Operand = Expr | Across

_MANY_SUMS = 128  # Of an invocation. Then a branch around the loads costs more than one step's loads do.


def matrix_constants(device: Capabilities) -> dict[str, int]:
    assert device.matrix is not None
    return dict(zip(("MATRIX_M", "MATRIX_N", "MATRIX_K"), device.matrix, strict=True), SUBGROUP=device.subgroup_size)


def fragment_constants(device: Capabilities) -> dict[str, int]:
    assert device.fragments is not None
    return {name.upper(): value for name, value in device.fragments._asdict().items()}


def _problem(node: Node, device: Capabilities, sizes: tuple[int, int, int, int], a: Operand, b: object) -> Problem:
    halves = device.matrix is not None and node.inputs[0].dtype == FLOAT16
    if isinstance(a, Across):
        run = 1 if a.width == 1 else 8
    else:
        line = node.inputs[node.op == "conv"].shape[-1]  # The elements of A that lie side by side.
        run = 8 if halves and line % 8 == 0 else 4 if line % 4 == 0 else 1
    turned = isinstance(a, Across), isinstance(b, Across)
    unit = next((unit for unit in (128, 64) if halves and always(sizes[3] % unit, 0)), 1)
    return Problem(*sizes, halves, node.op == "conv", turned, run, quantized(node.inputs[1]) is not None, unit)


def _choose(problem: Problem, chooser: Chooser) -> Tiling:
    largest = problem.bucketed()

    def pipeline(tiling: Tiling) -> Hashable:
        return largest[2:-3], tiling._replace(splits=1), tiling.gathers(problem), tiling.splits > 1

    tiling = chooser.choose_by_cost(largest, gemm_tiles.ranked(largest, chooser.device), pipeline)
    return tiling.with_splits(tiling.splits, problem) if tiling.splits > 1 else tiling


def _padded(weight: Node, chunk: int) -> tuple[Expr, int]:
    """A constant's rows, padded so that each starts a chunk, and the distance between them."""
    spare = -weight.shape[-1] % chunk
    return load_constant(ops.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, spare)])), weight.shape[-1] + spare


def _shortcuts(kernel: Kernel, problem: Problem, tiling: Tiling, device: Capabilities) -> dict[str, int]:
    """The constants of gemm.comp that pay in a large product."""
    assert kernel.anchor is not None
    even = always(problem.depth % (tiling.step_chunks * tiling.chunk), 0)
    pass_quads = tiling.tile_m * tiling.tile_n // 4 // tiling.shared_memory(device)[1]
    has_fours = problem.columns % 4 == 0 and pass_quads % (4 * tiling.threads(device)) == 0
    return {
        "BAND": 8,
        "EVEN": even,
        "REFETCHES": even and tiling.sums(device) >= _MANY_SUMS,
        "WRITES_FOUR": has_fours and tiling.splits == 1,
        "TAP_BITS": problem.windowed and sum(windows.window_of(kernel.anchor)) <= 32,
    }


def _launch(
    kernel: Kernel,
    device: Capabilities,
    problem: Problem,
    tiling: Tiling,
    a: Operand,
    b: Operand | Quantized,
    b_pitch: int,
) -> Launch:
    tiles, (shared_chunks, passes) = tiling.tiles(problem), tiling.shared_memory(device)
    whole_b, quads = b_pitch % tiling.chunk == 0, problem.columns % 4 == 0
    is_large = tiling.cooperative and gemm_tiles.is_large(problem, device)
    shortcuts = _shortcuts(kernel, problem, tiling, device) if is_large else {}
    launch = Launch(
        "gemm_cooperative" if tiling.cooperative else "gemm",
        device,
        tiles * tiling.splits,
        tiling.threads(device),
        **{
            name.upper(): value
            for name, value in tiling._asdict().items()
            if name not in ("cooperative", "splits", "streams")
        },
        **({**matrix_constants(device), "LEAN": device.family.is_lean} if tiling.cooperative else {}),
        OUTER=gemm_tiles.has_outer_products(device) and not tiling.cooperative,
        PASSES=passes,
        SHARED_CHUNKS=shared_chunks,
        SPLIT=tiling.splits > 1,
        WHOLE_A=not tiling.gathers(problem),
        WHOLE_B=whole_b,
        WRITES_QUADS=quads,
    )
    launch.constants |= shortcuts
    if tiling.streams:
        launch.constants |= {"STREAMS": tiling.streams, "EVEN": True, **fragment_constants(device)}
    launch.detail = str(tiling)
    launch.sizes(rows=problem.rows, columns=problem.columns, depth=problem.depth, b_pitch=b_pitch)
    launch.divisors(tiles_m=ceil_div(problem.rows, tiling.tile_m), tiles_n=ceil_div(problem.columns, tiling.tile_n))
    if tiling.splits > 1:
        launch.split(tiling.tiles(problem.bucketed()), tiling.splits, 4 * tiling.tile_m * tiling.tile_n)
        launch.sizes(split_depth=tiling.steps(problem) * tiling.step_chunks * tiling.chunk)
    dtype = FLOAT16 if tiling.cooperative else FLOAT32
    if isinstance(a, Across):
        a.describe(launch, "a")
    else:
        expressions.read_chunk(launch, "read_a", a, dtype, whole=not tiling.gathers(problem))
    if isinstance(b, Across):
        b.describe(launch, "b")
    elif isinstance(b, Quantized):
        packed.describe(launch, b)
        launch.constants["OVERFETCHES"] = not device.family.is_lean
    else:
        expressions.read_chunk(launch, "read_b", b, dtype, whole=whole_b)
    if shortcuts.get("WRITES_FOUR"):
        expressions.write_four_quads(launch, "write_four", kernel.writes)
    else:
        expressions.write_quad(launch, "write", kernel.writes, 4 if quads else 1)
    return launch


def matmul(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    node = kernel.anchor
    assert node is not None
    a, weight = node.inputs
    batch, (depth, columns) = math.prod(weight.shape[:-2]), weight.shape[-2:]
    rows = a.size // depth // batch
    first = across(node, 0, kernel.operands[0]) or kernel.operands[0]
    turned = across(node, 1, kernel.operands[1])
    problem = _problem(node, chooser.device, (batch, rows, columns, depth), first, turned)
    tiling = _choose(problem, chooser)
    b: Operand | Quantized
    if codes := quantized(weight):
        b, pitch = (codes, 1) if codes.group % tiling.chunk == 0 else (packed.one_by_one(codes), depth)
    elif weight.op == "constant":
        b, pitch = _padded(ops.move_axis(unwidened(weight), -1, -2), tiling.chunk)
    else:
        by_row = turned or transposed(weight, kernel.operands[1])
        assert by_row is not None  # The policy lets no other through.
        b, pitch = by_row, depth
    launch = _launch(kernel, chooser.device, problem, tiling, first, b, pitch)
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
    (x, weight), groups = node.inputs, node.attrs["groups"]
    filters, group_channels = weight.shape[0], weight.shape[-1]
    rows, depth = node.size // filters, weight.size // filters
    image, taps = (across(node, position, operand) or operand for position, operand in enumerate(kernel.operands))
    problem = _problem(node, chooser.device, (groups, rows, filters // groups, depth), image, taps)
    tiling, fixed = _choose(problem, chooser), weight.op == "constant"
    b, pitch = _padded(ops.reshape(weight, (filters, -1)), tiling.chunk) if fixed else (taps, depth)
    launch = _launch(kernel, chooser.device, problem, tiling, image, b, pitch)
    launch.constants["WINDOW_RANK"] = max(node.ndim - 2, 2)
    launch.sizes(
        out_pitch=filters, a_batch_stride=group_channels, out_batch_stride=problem.columns, channels=x.shape[-1]
    )
    out_depth, out_height, out_width = windows.in_3d(node.shape[1:-1])
    launch.divisors(group_channels=group_channels, out_height=out_height, out_width=out_width)
    if isinstance(image, Across):
        launch.divisors(pictures=x.shape[0])
        launch.sizes(pixels=math.prod(node.shape[1:-1]))
    if node.ndim == 5:
        launch.divisors(out_depth=out_depth)
    launch.triples(fixed=True, window=windows.window_of(node))
    windows.describe_sliding(launch, node, fixed=True)
    return [launch]
