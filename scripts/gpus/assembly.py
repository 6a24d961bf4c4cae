"""Reading the loops in the assembly that Mesa prints for Intel and AMD."""

import re
from typing import NamedTuple

_LABEL = re.compile(r"(LABEL\d+|BB\d+):")
_JUMP = re.compile(r"while\(\d+\)\s+JIP:\s+(LABEL\d+)|s_c?branch\w* (BB\d+)")
_FMA = re.compile(r"\b(?:mad\(\d+\) +\S+F |dpas|dp4a|v_(?:dual_|pk_)?(?:fma|mac_f|mad_f|mad_mix|wmma|dot))")
_LOAD = re.compile(r"(?:surface|scattered) read|\( load\w*, .* flat \)|\b(?:ds_read|(?:ds|global|flat|buffer)_load)")
_STORE = re.compile(r"A64 .* write|\( store\w*, a64|\b(?:global|flat|buffer)_store")
_SPILL = re.compile(r"OWORD block \w+, bti 253|scratch|, ss \)")


class Loop(NamedTuple):
    """A matrix instruction or an integer dot product counts as one FMA."""

    instructions: int = 0
    fmas: int = 0
    loads: int = 0


def _loops(assembly: str) -> list[tuple[list[str], bool]]:
    """The instructions of each loop, and whether it holds no other loop."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}
    for line in filter(None, map(str.strip, assembly.splitlines())):
        if label := _LABEL.match(line):
            labels[label[1]] = len(instructions)
        elif "MsgDesc" in line:  # The second line of one of Intel's messages.
            instructions[-1] += line
        elif not line.startswith(("START B", "END B")):
            instructions.append(line)
            if (jump := _JUMP.search(line)) and (label_name := jump[1] or jump[2]) in labels:
                ends[labels[label_name]] = len(instructions)
    return [(instructions[start:end], not any(start < other < end for other in ends)) for start, end in ends.items()]


def _count(pattern: re.Pattern[str], lines: list[str]) -> int:
    return sum(len(pattern.findall(line)) for line in lines)


def inner_loop(assembly: str) -> Loop:
    """The innermost loop that has the most FMAs, of those that write no results."""
    found = [
        Loop(len(body), _count(_FMA, body), _count(_LOAD, body))
        for body, is_inner in _loops(assembly)
        if is_inner and not _count(_STORE, body)
    ]
    return max(found, key=lambda loop: loop.fmas, default=Loop())


def spills_in_loops(assembly: str) -> int:
    """The stores and loads of spilled registers in the loop that has the most."""
    return max((_count(_SPILL, body) for body, _ in _loops(assembly)), default=0)
