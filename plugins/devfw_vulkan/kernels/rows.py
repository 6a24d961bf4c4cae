"""Reductions, scans, sorts, softmax and norms."""

from typing import NamedTuple

from devfw.ir import Node
from devfw.ir.dtypes import FLOAT32, INT64, DType
from devfw.kit import Buffer, Kernel, always, bucket, ceil_div, now, places
from devfw_vulkan import expressions
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.kernels.operands import is_vectorized
from devfw_vulkan.launch import Launch, float_bits, power_of_two, scratch

KINDS = ("sum", "prod", "max", "min", "argmax", "argmin")  # As in shaders/lib/values.glsl.
_MAX_LOADS = 8  # Of a row that normalize.comp holds in registers.
_QUADS_FROM = 64  # A shorter row has too few quads for a team.
_PARTIAL_BYTES = 16
_SORTED_AT_ONCE = 4  # By each invocation, in shared memory.


class Teams(NamedTuple):
    """A workgroup of `threads`, in teams of `lanes` that each have one row."""

    threads: int
    lanes: int


class Pieces(NamedTuple):
    """Of long rows, as shaders/lib/pieces.glsl has them."""

    length: int
    in_row: int
    partials: Buffer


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
    if constants.get("FIRST", True):
        expressions.read_scalar(launch, "read_item", kernel.operands[0], dtype)
    if not constants.get("LAST", True):
        return launch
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


def _pieces(rows: int, length: int, lanes: int, device: Capabilities) -> Pieces | None:
    """Where teams are too few to fill the device, or their loops too long for Mesa."""
    if length <= 64 * lanes:  # Not worth a second launch.
        return None
    loads = min(max(power_of_two(bucket(rows) * bucket(length) // (2048 * device.units)), 16), 512)
    if length <= 2 * loads * lanes:
        return None
    count = ceil_div(length, loads * lanes)
    return Pieces(loads * lanes, count, scratch(_PARTIAL_BYTES * rows * count))


def _in_teams(
    shader: str,
    kernel: Kernel,
    device: Capabilities,
    teams: Teams,
    length: int,
    pieces: Pieces | None,
    **constants: int,
) -> Launch:
    node, rows, _ = _rows(kernel)
    groups = ceil_div(rows * (pieces.in_row if pieces else 1) * teams.lanes, teams.threads)
    constants |= {"KIND": KINDS.index(node.attrs["kind"]), "LANES": teams.lanes, "IN_PIECES": pieces is not None}
    launch = typed_launch(shader, kernel, device, groups, teams.threads, **constants)
    launch.divisors(rows=rows)
    launch.sizes(row_length=length)
    if pieces:
        launch.sizes(pieces=pieces.in_row, piece_length=pieces.length)
        launch.addresses(partials=pieces.partials)
    return launch


def _reducing_teams(rows: int, length: int, device: Capabilities, *, interleaved: bool) -> Teams:
    # Eight neighbouring rows make a whole memory sector. Few lanes do where there are rows enough to fill the device.
    threads = min(device.threads, 512 if interleaved and rows < 64 * device.units else 256)
    most = threads // (1 if not interleaved else 8 if rows < 64 * device.units else 32)
    lanes = min(most, power_of_two(ceil_div(bucket(length, 8), 8)))
    return Teams(max(128, lanes * 8) if lanes * 8 < threads else threads, lanes)


def reduce(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    (node, rows, length), device, interleaved = _rows(kernel), chooser.device, _is_interleaved(kernel)
    is_plain = node.dtype == FLOAT32 and not interleaved  # Not a search for a position.
    quads = is_plain and always(length % 4, 0) and length >= _QUADS_FROM and is_vectorized(kernel.operands[0])
    length //= 4 if quads else 1
    teams = _reducing_teams(rows, length, device, interleaved=interleaved)
    pieces = _pieces(rows, length, teams.lanes, device)
    first = _in_teams(
        "reduce", kernel, device, teams, length, pieces, INTERLEAVED=interleaved, READS_QUADS=quads, LAST=not pieces
    )
    first.constants["UNROLL"] = 4 if length <= 4 else 8
    if quads:
        expressions.read_quad(first, "read_quad", kernel.operands[0])
    if pieces is None:
        return [first]
    teams = _reducing_teams(rows, pieces.in_row, device, interleaved=False)
    last = _in_teams("reduce", kernel, device, teams, pieces.in_row, None, FIRST=False)
    last.addresses(partials=pieces.partials)
    return [first, last]


def scan(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    (_, rows, length), device, interleaved = _rows(kernel), chooser.device, _is_interleaved(kernel)
    if interleaved:
        lanes = 1 if length <= 16 or rows >= 512 * device.units else 16
    else:
        lanes = 1 if length <= 8 else 16 if length <= 256 else 128
    teams, pieces = Teams(128, lanes), _pieces(rows, length, lanes, device)
    launches = [_in_teams("scan", kernel, device, teams, length, pieces, INTERLEAVED=interleaved)]
    if pieces:
        launches.insert(
            0, _in_teams("reduce", kernel, device, teams, length, pieces, INTERLEAVED=interleaved, LAST=False)
        )
    return launches


def sort(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    (node, rows, length), device = _rows(kernel), chooser.device
    key_bytes = node.inputs[0].dtype.itemsize
    room = power_of_two(device.shared_bytes // (key_bytes + 4) + 1) // 2
    tile = min(room, min(device.threads, 512) * _SORTED_AT_ONCE)
    runs = [tile if length > tile else power_of_two(bucket(length))]
    while runs[-1] < length:
        runs.append(2 * runs[-1])
    tile = max(runs[0], 128 * _SORTED_AT_ONCE)
    entries = [(scratch(key_bytes * kernel.size), scratch(4 * kernel.size)) for _ in range(2)]
    launches = []
    for index, run in enumerate(runs):
        constants: dict[str, int] = {"FIRST": index == 0, "LAST": run == runs[-1], "WIDE": key_bytes == 8}
        if index:
            launch = typed_launch("sort", kernel, device, ceil_div(kernel.size, 128), 128, **constants)
            launch.addresses(old_keys=entries[(index - 1) % 2][0], old_positions=entries[(index - 1) % 2][1])
        else:
            constants |= {"DESCENDING": node.attrs["descending"], "ITEMS": _SORTED_AT_ONCE}
            groups = ceil_div(rows * ceil_div(length, run), tile // run)
            launch = typed_launch("sort", kernel, device, groups, tile // _SORTED_AT_ONCE, **constants)
            launch.divisors(runs=ceil_div(length, run))
        launch.sizes(rows=rows, run=run)
        launch.divisors(row_length=length)
        launch.rereads = kernel.size * run.bit_length() * (1 if index else run.bit_length() // 2)
        if run != runs[-1]:
            launch.addresses(new_keys=entries[index % 2][0], new_positions=entries[index % 2][1])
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
