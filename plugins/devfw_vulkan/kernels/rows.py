"""Reductions, scans, sorts, softmax and norms."""

from typing import NamedTuple

from devfw.ir import Node
from devfw.ir.dtypes import FLOAT32, INT64, DType
from devfw.kit import Kernel, always, bucket, ceil_div, now, places
from devfw_vulkan import expressions
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.kernels.operands import is_vectorized
from devfw_vulkan.launch import Launch, float_bits, power_of_two, scratch

KINDS = ("sum", "prod", "max", "min", "argmax", "argmin")  # As in shaders/lib/values.glsl.
_MAX_LOADS = 8  # Of a row that normalize.comp holds in registers.
_QUADS_FROM = 256  # A shorter row has too few quads for a team.
_FIRST_RUN = 64
SORT_ENTRY_BYTES = 16


class Teams(NamedTuple):
    """A workgroup of `threads`, in teams of `lanes` that each have one row."""

    threads: int
    lanes: int


def value_type(x: Node) -> DType:
    return FLOAT32 if x.dtype == FLOAT32 else INT64


def typed_launch(
    shader: str, kernel: Kernel, device: Capabilities, groups: int, threads: int, **constants: int
) -> Launch:
    """A launch of a shader on values.glsl, with the hooks that it has from there."""
    node = kernel.anchor
    assert node is not None
    dtype = value_type(node) if node.op == "conv" else value_type(node.inputs[0])
    launch = Launch(shader if dtype == FLOAT32 else f"{shader}_integer", device, groups, threads, **constants)
    expressions.read_scalar(launch, "read_item", kernel.operands[0], dtype)
    if node.op == "argsort" or node.attrs.get("kind", "").startswith("arg"):
        expressions.write_scalar(launch, "write_position", kernel.writes, INT64, INT64)
    else:
        expressions.write_scalar(launch, "write_item", kernel.writes, dtype, node.dtype)
    return launch


def _rows(kernel: Kernel) -> tuple[Node, int, int]:
    assert kernel.anchor is not None
    x = kernel.anchor.inputs[0]
    return kernel.anchor, x.size // x.shape[-1], x.shape[-1]


def _is_interleaved(kernel: Kernel) -> bool:
    """Whether a step along a row is a jump in the largest buffer that it moves through."""
    moving = [place for place in places(kernel.operands) if place.layout.dims and place.layout.dims[-1][1]]
    main = max(moving, key=lambda place: now(place.buffer.size), default=None)
    return main is not None and len(main.layout.dims) > 1 and abs(main.layout.dims[-1][1]) > 1


def reduce(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    (node, rows, length), device, interleaved = _rows(kernel), chooser.device, _is_interleaved(kernel)
    kind, operand = node.attrs["kind"], kernel.operands[0]
    is_plain = node.dtype == FLOAT32 and not interleaved  # Not a search for a position.
    quads = is_plain and always(length % 4, 0) and length >= _QUADS_FROM and is_vectorized(operand)
    length //= 4 if quads else 1
    # Eight neighbouring rows make a whole memory sector. Few lanes do where there are rows enough to fill the device.
    threads = min(device.threads, 512 if interleaved and rows < 64 * device.units else 256)
    most = threads // (1 if not interleaved else 8 if rows < 64 * device.units else 32)
    teams = Teams(threads, min(most, power_of_two(ceil_div(length, 8))))
    if teams.lanes * 8 < threads:
        teams = Teams(max(128, teams.lanes * 8), teams.lanes)
    constants = {"KIND": KINDS.index(kind), "LANES": teams.lanes, "INTERLEAVED": interleaved, "READS_QUADS": quads}
    launch = typed_launch(
        "reduce", kernel, device, ceil_div(rows * teams.lanes, teams.threads), teams.threads, **constants
    )
    launch.sizes(rows=rows, row_length=length)
    if quads:
        expressions.read_quad(launch, "read_quad", operand)
    return [launch]


def scan(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    (node, rows, length), threads = _rows(kernel), 128
    lanes = 1 if length <= 16 else 16 if length <= 1024 else threads
    groups = ceil_div(rows * lanes, threads)
    launch = typed_launch(
        "scan", kernel, chooser.device, groups, threads, KIND=KINDS.index(node.attrs["kind"]), LANES=lanes
    )
    launch.sizes(rows=rows, row_length=length)
    return [launch]


def sort(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    (node, _, length), threads = _rows(kernel), 128
    runs = [_FIRST_RUN]
    while runs[-1] < length:
        runs.append(2 * runs[-1])
    entries = [scratch(SORT_ENTRY_BYTES * kernel.size) for _ in range(2)]
    launches = []
    for index, run in enumerate(runs):
        constants = {"FIRST": index == 0, "LAST": run == runs[-1], "DESCENDING": node.attrs["descending"]}
        launch = typed_launch("sort", kernel, chooser.device, ceil_div(kernel.size, threads), threads, **constants)
        launch.sizes(items=kernel.size, row_length=length, run=run)
        launch.rereads = kernel.size * (run.bit_length() if index else run)
        if index:
            launch.addresses(source=entries[(index - 1) % 2])
        if run != runs[-1]:
            launch.addresses(destination=entries[index % 2])
        launches.append(launch)
    return launches


def _load_width(length: int) -> int:
    return 4 if always(length % 4, 0) else 1


def fits_in_registers(length: int, device: Capabilities) -> bool:
    return length // _load_width(length) <= min(device.threads, 512) * _MAX_LOADS


def _normalize_teams(rows: int, loads: int, device: Capabilities) -> list[Teams]:
    """Few rows finish soonest with one load an invocation. Many rows do better with less of the sharing that takes."""
    wanted = 1 if rows * loads <= 2048 * device.units else 4
    options = [
        Teams(max(lanes, threads), lanes)
        for lanes in (1 << power for power in range(10))
        for threads in (128, 64)
        if lanes <= min(device.threads, power_of_two(loads)) and lanes * _MAX_LOADS >= loads
    ]
    return sorted(dict.fromkeys(options), key=lambda teams: abs(power_of_two(ceil_div(loads, teams.lanes)) - wanted))


def normalize(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    node, rows, length = _rows(kernel)
    width = _load_width(length)
    loads = bucket(length // width)
    teams = chooser.choose((node.op, rows, length), _normalize_teams(bucket(rows, 1024), loads, chooser.device))
    kind = int(node.attrs["log"]) if node.op == "softmax" else 2 if node.attrs["center"] else 3
    constants = {"KIND": kind, "LANES": teams.lanes, "LOADS": ceil_div(loads, teams.lanes), "WIDTH": width}
    launch = Launch(
        "normalize", chooser.device, ceil_div(rows * teams.lanes, teams.threads), teams.threads, **constants
    )
    launch.sizes(rows=rows, row_length=length, epsilon_bits=float_bits(node.attrs.get("eps", 0.0)))
    expressions.read_quad(launch, "read_x", kernel.operands[0], width)
    expressions.write_quad(launch, "write", kernel.writes, width)
    launch.detail = str(teams)
    return [launch]
