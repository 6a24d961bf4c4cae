"""Where the bytes of a .pte file and of its .ptd files are."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.pte.values import scalar_type
from devfw.program.binary import Table, item, open_file, require_length, span, unpack
from devfw.program.limits import tensor_bytes

IDENTIFIER = b"ET12"
DATA_IDENTIFIER = b"FT01"
_VERSION = 0


def _segments(data: memoryview, base: int, entries: Sequence[Table]) -> list[memoryview]:
    ranges = [(base + entry.integer(0, "Q"), entry.integer(1, "Q")) for entry in entries]
    require_length(data, max((start + size for start, size in ranges if size), default=0))
    return [data[start : start + size] for start, size in ranges]


def _named(segments: Sequence[memoryview], entries: Sequence[Table]) -> dict[str, memoryview]:
    return {entry.text(0): item(segments, entry.integer(1, "I"), "segment") for entry in entries}


def _packed_tensor(segments: Sequence[memoryview], tensor: Table) -> memoryview:
    """One of several tensors in a segment."""
    length = tensor_bytes(tensor.numbers(2, "i"), scalar_type(tensor.integer(1, "b")))
    return span(item(segments, tensor.integer(4, "I"), "segment"), tensor.integer(5, "Q"), length, "a tensor")


def _read_data_file(path: Path) -> dict[str, memoryview]:
    try:
        data = open_file(path)
        require_length(data, 48)
        if bytes(data[4:12]) != DATA_IDENTIFIER + b"FH01":
            raise ProgramError("it is not an ExecuTorch .ptd file")
        base, size = unpack("QQ", data, 32, "the header")
        require_length(data, base + size if size else 0)
        root = Table.root(data)
        if entries := root.tables(3):  # Release 0.6 has other fields, under the same identifier and version.
            segments = _segments(data, base, entries)
            return {tensor.text(0): _packed_tensor(segments, tensor) for tensor in root.tables(2)}
        return _named(_segments(data, base, root.tables(1)), root.tables(2))
    except ProgramError as error:
        raise ProgramError(f"its data file {path}: {error}") from error


class Container:
    """The root table of a .pte, and the data that its methods refer to."""

    def __init__(self, path: Path, data: memoryview, data_paths: Sequence[Path]) -> None:
        base, header_size = 0, None
        if bytes(data[8:12]) == b"eh00":
            require_length(data, 32)
            header_size, table_size, base = unpack("IQQ", data, 12, "the header")
            segment_size = unpack("Q", data, 32, "the header")[0] if header_size >= 32 else 0
            require_length(data, max(table_size, base + segment_size if segment_size else 0))
        # A file does not name its exporter, but the header grew in release 1.0.
        self.is_before_1_0 = header_size is not None and header_size < 32
        root = Table.root(data)
        if (version := root.integer(0, "I")) > _VERSION:
            raise Unsupported(f"the program has schema version {version}, and devfw reads version {_VERSION}")
        self.plans = root.tables(1)
        self._inline_constants, self._inline_delegates = root.tables(2), root.tables(3)
        self._segments = _segments(data, base, root.tables(4))
        self._constants = self._subsegments(root.optional(5))
        self._first_values = [self._subsegments(entry) for entry in root.tables(6)]
        self._named = _named(self._segments, root.tables(7))

        # The file beside the program is opened only if a weight is missing, so that an unrelated one does no harm.
        self._beside = None if data_paths else path.with_suffix(".ptd")
        self._data_paths = list(data_paths)
        for data_path in data_paths:
            self._named |= _read_data_file(data_path)

    @staticmethod
    def _subsegments(entry: Table | None) -> tuple[int, Sequence[int]]:
        return (entry.integer(0, "I"), entry.numbers(1, "Q")) if entry else (0, ())

    def _from_offset(self, subsegments: tuple[int, Sequence[int]], index: int) -> memoryview:
        segment, offsets = subsegments
        return item(self._segments, segment, "segment")[item(offsets, index, "constant") :]

    def constant(self, index: int) -> memoryview:
        """The bytes from a constant's start on: its length follows from its shape."""
        if not self._constants[1]:
            return item(self._inline_constants, index, "constant").blob(0)
        return self._from_offset(self._constants, index)

    def first_value(self, segment: int, index: int) -> memoryview:
        return self._from_offset(item(self._first_values, segment, "state segment"), index)

    def named(self, key: str) -> memoryview:
        if key not in self._named and self._beside and not self._data_paths and self._beside.exists():
            self._data_paths = [self._beside]
            self._named |= _read_data_file(self._beside)
        if key in self._named:
            return self._named[key]
        if self._data_paths:
            problem = f"it is missing from {', '.join(map(str, self._data_paths))}"
        else:
            problem = f"{self._beside} is missing"
        raise ProgramError(
            f"the weight {key!r} is kept in a .ptd file, and {problem}. "
            "Name the .ptd files that were exported with this program in data= (or --data)"
        )

    def delegate(self, index: int, magic: bytes, *, inline: bool) -> DelegateBlob:
        if not inline:
            return DelegateBlob(self, item(self._segments, index, "segment"), magic)
        return DelegateBlob(self, item(self._inline_delegates, index, "delegate").blob(0), magic)


class DelegateBlob:
    """A delegate's graph and constants. XNNPACK and Vulkan frame theirs alike."""

    def __init__(self, container: Container, blob: memoryview, magic: bytes) -> None:
        self._container = container
        graph, self._data = blob, blob[:0]  # The oldest files have a bare FlatBuffer.
        if bytes(blob[4:8]) == magic:
            graph_at, graph_size, data_at, data_size = unpack("IIIQ", blob, 10, "a delegate's header")
            graph = span(blob, graph_at, graph_size, "a delegate's graph")
            self._data = span(blob, data_at, data_size, "a delegate's data")
        self.identifier = bytes(graph[4:8])
        self._graph = graph

    def root(self, *identifiers: bytes) -> Table:
        if self.identifier not in identifiers:
            raise ProgramError(f"the file is damaged, or newer than devfw: a delegate is marked {self.identifier!r}")
        return Table.root(self._graph)

    def constant(self, entry: Table) -> tuple[object, memoryview]:
        """What identifies the constant that an (offset, size, key) table describes, and its bytes."""
        if key := entry.text(2):
            return key, self._container.named(key)
        offset = entry.integer(0, "Q")
        return (self, offset), span(self._data, offset, entry.integer(1, "Q"), "a delegate's constant")
