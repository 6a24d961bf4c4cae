"""`devfw profile`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import devfw
from devfw.cli import arguments
from devfw.cli.inputs import program_and_inputs
from devfw.hookspecs import KernelTime
from devfw.runtime import method as methods
from devfw.runtime.tracing import Execution
from devfw.support.atomic import replacing
from devfw.support.timing import median_seconds
from devfw.support.wording import counted, printable

_SHOWN_SOURCES = 3


def profile(
    model: arguments.ModelPath,
    more_inputs: arguments.MoreInputPaths = None,
    device: arguments.DeviceName = None,
    precision: arguments.Precision = None,
    method: arguments.MethodName = None,
    inputs: arguments.InputPaths = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="A JSON trace to write, for ui.perfetto.dev.")
    ] = None,
    data: arguments.DataPaths = None,
    trusted: arguments.Trusted = True,
) -> None:
    """Time each kernel of a model on the device's own clock."""
    paths = arguments.input_paths(inputs, more_inputs)
    if trace:
        arguments.refuse_to_overwrite(trace, [model, *paths, *(data or ())])
    program, values = program_and_inputs(model, data, method, paths, trusted=trusted)
    with devfw.compile(program, device=device, precision=precision) as ready:
        parts = methods.trace(ready.method(None), values)
        kernels = [(str(part.target.device), kernel) for part in parts for kernel in _kernels(part)]
        total = sum(kernel.seconds for _, kernel in kernels)
        print(printable(f"{ready.target}: {counted(len(kernels), 'kernel')}, {total * 1e3:.3f} ms when run one by one"))
    _print_table([kernel for _, kernel in kernels], total)
    if trace:
        with replacing(trace) as file:
            file.write(json.dumps(_chrome_trace(kernels)).encode())
        print(printable(f"Wrote {trace}."))


def _kernels(part: Execution) -> Sequence[KernelTime]:
    if part.backend.has("profile"):
        return list(part.backend.call("profile", handle=part.handle, inputs=part.inputs))
    execute = part.backend.executor()
    seconds = median_seconds(lambda: execute(part.handle, part.inputs, False), warm_up=0.2)
    sources = tuple(dict.fromkeys(node.source for node in part.graph.nodes if node.source))
    return [KernelTime(f"{part.target.kind} (whole)", seconds, sources)]


def _rate(amount: int, seconds: float) -> str:
    return f"{amount / seconds / 1e9:,.1f}" if amount and seconds else "-"


def _print_table(kernels: Sequence[KernelTime], total: float) -> None:
    width = max([len("kernel"), *(len(kernel.name) for kernel in kernels)])
    print(f"{'#':>4}  {'kernel':<{width}} {'us':>10} {'share':>6} {'GFLOP/s':>10} {'GB/s':>8}  source ops")
    for index, kernel in enumerate(kernels):
        more = len(kernel.sources) - _SHOWN_SOURCES
        sources = ", ".join(kernel.sources[:_SHOWN_SOURCES]) + (f" and {more} more" if more > 0 else "")
        time = f"{kernel.seconds * 1e6:>10.1f} {kernel.seconds / (total or 1):>6.1%}"
        rates = f"{_rate(kernel.flops, kernel.seconds):>10} {_rate(kernel.nbytes, kernel.seconds):>8}"
        print(printable(f"{index:>4}  {kernel.name:<{width}} {time} {rates}  {sources}"))


def _chrome_trace(kernels: Sequence[tuple[str, KernelTime]]) -> dict[str, object]:
    """The Trace Event format, in microseconds, with a track for each device."""
    tracks = {device: number for number, device in enumerate(dict.fromkeys(device for device, _ in kernels), 1)}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": device}}
        for device, number in tracks.items()
    ]
    start = 0
    for device, kernel in kernels:
        length = round(kernel.seconds * 1e9)  # Whole nanoseconds, so that rounding cannot make neighbours overlap.
        details = {
            "sources": kernel.sources,
            "detail": kernel.detail,
            "GFLOP/s": _rate(kernel.flops, kernel.seconds),
            "GB/s": _rate(kernel.nbytes, kernel.seconds),
        }
        where = {"pid": 1, "tid": tracks[device], "ts": start / 1e3, "dur": length / 1e3}
        events.append({"ph": "X", "name": kernel.name, **where, "args": details})
        start += length
    return {"traceEvents": events, "displayTimeUnit": "ns"}
