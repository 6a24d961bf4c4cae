"""Matrix products with few rows, where reading the weights is all the cost."""

import math
from typing import NamedTuple

from devfw.ir import Constant, Node, dtypes, ops
from devfw.kit import Expr, Kernel, ceil_div, unwidened
from devfw_vulkan import expressions
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.expressions import storage
from devfw_vulkan.kernels.operands import load_constant, packed_parts
from devfw_vulkan.launch import Launch, float_bits, power_of_two

_MAX_ROWS = 4
_MAX_DEPTH = 1 << 17
_CHUNKS = {
    "float32": 4,
    "float16": 8,
    "bfloat16": 8,
    "codes8": 16,
    "codes4": 32,
}  # In the order of matvec.comp's FORMAT.


class Team(NamedTuple):
    threads: int
    lanes: int
    unroll: int


class Weights(NamedTuple):
    values: Expr
    scales: Expr | None
    format: str


def weights_of(node: Node) -> Weights | None:
    """The weights of a matmul that this kernel suits."""
    a, weight = node.inputs[:2]
    if not isinstance(weight, Constant) or weight.ndim > 2 or weight.dtype not in dtypes.FLOATS:
        return None
    if a.size > _MAX_ROWS * a.shape[-1] or a.shape[-1] > _MAX_DEPTH:
        return None
    by_row = ops.permute(unwidened(weight), (1, 0))
    values, scales, group = packed_parts(weight) or (load_constant(by_row), None, a.shape[-1])
    assert values.place is not None
    form = storage(values.place.buffer)
    return Weights(values, scales, form) if group % _CHUNKS[form] == 0 else None


def _teams(rows: int, columns: int, chunks: int, chunk: int, device: Capabilities) -> list[Team]:
    """Enough invocations to keep the memory busy, and then as few a column as give that."""
    if device.software:
        return [Team(32, 8, 1)]  # The least code to compile.
    quads = ceil_div(columns, 4)
    wanted = min(max(32, 1024 * device.units / quads), power_of_two(chunks))
    options = [
        Team(max(lanes, threads), lanes, min(unroll, ceil_div(chunks, lanes)))
        for lanes in (1 << power for power in range(9))
        # Teams share the staging of the rows, but every unit should still get a few workgroups.
        for threads in ((256, 128, 64) if quads * lanes >= 512 * device.units else (64, 128))
        for unroll in ((2, 1, 4) if chunk <= 8 else (1, 2))
        if min(8, chunks) <= lanes <= power_of_two(chunks)
    ]

    def fits(team: Team) -> bool:
        shared_bytes = 20 * rows * (team.threads + team.unroll * team.lanes * (chunk // 4 | 1))
        return team.threads <= device.threads and shared_bytes <= min(device.shared_bytes, 32 << 10)

    return sorted(filter(fits, dict.fromkeys(options)), key=lambda team: abs(math.log(team.lanes / wanted)))


def launches(kernel: Kernel, chooser: Chooser) -> list[Launch] | None:
    node = kernel.anchor
    assert node is not None
    if (weights := weights_of(node)) is None:
        return None
    (depth, columns), chunk = node.inputs[1].shape, _CHUNKS[weights.format]
    rows = node.size // columns
    options = _teams(power_of_two(rows), columns, depth // chunk, chunk, chooser.device)
    team = chooser.choose(("matvec", rows, columns, depth, weights.format), options)
    launch = Launch(
        "matvec",
        chooser.device,
        ceil_div(ceil_div(columns, 4) * team.lanes, team.threads),
        team.threads,
        FORMAT=list(_CHUNKS).index(weights.format),
        CHUNK=chunk,
        ROWS=power_of_two(rows),
        LANES=team.lanes,
        UNROLL=team.unroll,
        NORMALIZES=node.op == "normed_matmul",
        WRITES_QUADS=columns % 4 == 0,
    )
    launch.detail = str(team)
    launch.sizes(rows=rows, columns=columns, depth=depth)
    expressions.read_quad(launch, "read_x", kernel.operands[0])
    expressions.read_raw_chunk(launch, "read_weights", weights.values, chunk)
    if weights.scales:
        expressions.read_scalar(launch, "read_scale", weights.scales, dtypes.FLOAT32)
    if node.op == "normed_matmul":
        launch.sizes(epsilon_bits=float_bits(node.attrs["eps"]))
        expressions.read_quad(launch, "read_raw", kernel.operands[2])
    expressions.write_quad(launch, "write", kernel.writes, 4 if columns % 4 == 0 else 1)
    return [launch]
