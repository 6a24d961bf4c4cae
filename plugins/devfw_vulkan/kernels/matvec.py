"""Matrix products with few rows, where reading the weights is all the cost."""

import math
from collections.abc import Callable
from typing import NamedTuple

from devfw.ir import Constant, Node, dtypes, ops
from devfw.ir.dtypes import DType
from devfw.kit import Expr, Kernel, Quantized, ceil_div, quantized, unwidened
from devfw_vulkan import expressions
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.kernels import packed
from devfw_vulkan.kernels.operands import transposed
from devfw_vulkan.launch import Launch, float_bits, power_of_two

_MAX_ROWS = 4
_MAX_DEPTH = 1 << 17
_FLOATS = (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16)  # In the order of matvec.comp's FORMAT.


class Team(NamedTuple):
    threads: int
    lanes: int
    unroll: int


class _Variant(NamedTuple):
    shader: str
    constants: dict[str, int]
    name: str  # For the tuner.
    chunk: int  # The weights in 16 bytes.
    chunk_bytes: int  # The shared memory for a chunk of one row.
    read_weights: Callable[[Launch], None]


def suits(node: Node) -> bool:
    """Whether a matmul has few rows, and weights that lie along k in whole chunks."""
    a, weight = node.inputs[:2]
    if weight.ndim > 2 or weight.dtype not in dtypes.FLOATS or weight.varies:
        return False
    if a.size > _MAX_ROWS * a.shape[-1] or a.shape[-1] > _MAX_DEPTH:
        return False
    if codes := quantized(weight):
        return codes.group % 16 == 0 and codes.depth % _codes_in_chunk(codes) == 0
    if isinstance(weight, Constant):
        return a.shape[-1] * unwidened(weight).dtype.itemsize % 16 == 0
    return (weight.inputs[0] if weight.op == "cast" else weight).op == "permute" and a.shape[-1] % 8 == 0


def _codes_in_chunk(codes: Quantized) -> int:
    return 16 if codes.bits == 8 else 32


def _for_floats(weight: Node, operand: Expr) -> _Variant:
    by_row = transposed(unwidened(weight), operand)
    assert by_row is not None  # The policy lets no other through.
    place = by_row.plain
    is_raw = place is not None and place.layout.is_vector(16 // place.buffer.dtype.itemsize)
    dtype = place.buffer.dtype if place and is_raw else dtypes.FLOAT32
    chunk = 16 // dtype.itemsize

    def read(launch: Launch) -> None:
        expressions.read_chunk(launch, "read_weights", by_row, dtype, whole=True)

    return _Variant("matvec", {"FORMAT": _FLOATS.index(dtype)}, dtype.name, chunk, 20 * (chunk // 4 | 1), read)


def _for_codes(codes: Quantized, dtype: DType, rows: int, device: Capabilities) -> _Variant:
    chunk = _codes_in_chunk(codes)
    part = chunk if codes.group % chunk == 0 else 16
    # Two bytes round an activation by at most 2 ** -16 of its part's largest, and three by 2 ** -23.
    digits = 2 if dtype in dtypes.HALVES else 3
    # Three digits of four rows save no instructions, and need more registers than Intel has.
    integer = device.integer_dots and (digits == 2 or rows <= 2)
    integer &= ops.scalar_value(codes.scales) != 1  # Bare codes may be a product of integers, which must be exact.
    slots = chunk // 8 * (1 if integer and digits == 2 else 2)
    return _Variant(
        "matvec_packed_integer" if integer else "matvec_packed",
        {"PART": part, "DIGITS": digits},
        f"codes{codes.bits}",
        chunk,
        16 * (slots + chunk // part | 1) + 12 * chunk // 8,
        lambda launch: packed.describe(launch, codes),
    )


def _teams(rows: int, columns: int, chunks: int, variant: _Variant, device: Capabilities) -> list[Team]:
    """Enough invocations to keep the memory busy, and then as few a column as give that."""
    if device.software:
        return [Team(32, 8, 1)]  # The least code to compile.
    quads, chunk = ceil_div(columns, 4), variant.chunk
    # Packed weights take little work beside the staging of the rows, which narrow teams share among more columns.
    narrowest, busy, crowded = (32, 1024, 512) if chunk <= 8 else (8, 640 / math.sqrt(rows), 128)
    wanted = min(max(narrowest, busy * device.units / quads), power_of_two(chunks))
    options = [
        Team(max(lanes, threads), lanes, min(unroll, ceil_div(chunks, lanes)))
        for lanes in (1 << power for power in range(9))
        # Teams share the staging of the rows, but every unit should still get a few workgroups.
        for threads in ((256, 128, 64) if quads * lanes >= crowded * device.units else (64, 128))
        for unroll in ((2, 1, 4) if chunk <= 8 else (1, 2))
        if min(8, chunks) <= lanes <= power_of_two(chunks)
    ]

    def fits(team: Team) -> bool:
        shared_bytes = rows * (20 * team.threads + team.unroll * team.lanes * variant.chunk_bytes)
        return team.threads <= device.threads and shared_bytes <= min(device.shared_bytes, 32 << 10)

    def rank(team: Team) -> tuple[bool, float]:
        # Across a barrier, matvec_packed.comp keeps in registers all that an invocation stages.
        spills = device.family.is_lean and chunk > 8 and rows * team.unroll * team.lanes * chunk > 8 * team.threads
        return spills, abs(math.log(team.lanes / wanted))

    return sorted(filter(fits, dict.fromkeys(options)), key=rank)


def launches(kernel: Kernel, chooser: Chooser) -> list[Launch] | None:
    node = kernel.anchor
    assert node is not None
    if not suits(node):
        return None
    weight = node.inputs[1]
    depth, columns = weight.shape
    rows = node.size // columns
    if codes := quantized(weight):
        variant = _for_codes(codes, weight.dtype, rows, chooser.device)
    else:
        variant = _for_floats(weight, kernel.operands[1])
    options = _teams(power_of_two(rows), columns, depth // variant.chunk, variant, chooser.device)
    team = chooser.choose(("matvec", rows, columns, depth, variant.name), options)
    launch = Launch(
        variant.shader,
        chooser.device,
        ceil_div(ceil_div(columns, 4) * team.lanes, team.threads),
        team.threads,
        **variant.constants,
        CHUNK=variant.chunk,
        ROWS=power_of_two(rows),
        LANES=team.lanes,
        UNROLL=team.unroll,
        NORMALIZES=node.op == "normed_matmul",
        WRITES_QUADS=columns % 4 == 0,
    )
    launch.detail = str(team)
    launch.sizes(rows=rows, columns=columns, depth=depth)
    expressions.read_quad(launch, "read_x", kernel.operands[0])
    variant.read_weights(launch)
    if node.op == "normed_matmul":
        launch.sizes(epsilon_bits=float_bits(node.attrs["eps"]))
        expressions.read_quad(launch, "read_raw", kernel.operands[2])
    expressions.write_quad(launch, "write", kernel.writes, 4 if columns % 4 == 0 else 1)
    return [launch]
