"""Tables and a chart from the figures of `gpu.py`.

python benchmarks/gpu_report.py FIGURES.json CHART.svg     (the chart needs matplotlib)
"""

import json
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
HEAVY = ("vae_decoder", "unet", "whisper_encoder", "bert_base", "deeplabv3", "lstm")
TITLES = {
    "devfw": "devfw",
    "tuned": "devfw, tuned",
    "graph": "CUDA graph",
    "inductor": "Inductor",
    "eager": "CUDA eager",
    "ncnn": "ncnn Vulkan",
    "webgpu": "ORT WebGPU",
}
_TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2}
_PEER_TOLERANCE = 0.1  # A peer counts as long as its output is recognisably the model's.


def is_right(row: Row) -> bool:
    tolerance = _TOLERANCE[row["precision"]] if row["contender"] in ("devfw", "tuned") else _PEER_TOLERANCE
    return "failure" not in row and row["error"] <= tolerance


def _cases(rows: Iterable[Row], batch: int, *, heavy: bool = False) -> dict[tuple[str, str], dict[str, Row]]:
    cases: dict[tuple[str, str], dict[str, Row]] = {}
    for row in rows:
        if row["batch"] == batch and (row["model"] in HEAVY) == heavy:
            cases.setdefault((row["model"], row["precision"]), {})[row["contender"]] = row
    return cases


def _table(title: str, headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rows = [headings, ["---"] * len(headings), *lines]
    return "\n".join([title, "", *(f"| {' | '.join(row)} |" for row in rows)])


def _time(row: Row | None, key: str = "seconds") -> str:
    if row is None or key not in row:
        return "failed" if row and "failure" in row else "-"
    return f"{row[key] * 1e3:.2f}" + ("" if is_right(row) else " (wrong)")


def _speedup(ours: Row, theirs: Iterable[Row | None]) -> float | None:
    times = [row["seconds"] for row in theirs if row and is_right(row)]
    return min(times) / ours["seconds"] if times and is_right(ours) else None


def _speedups(rows: Sequence[Row], case: dict[str, Row]) -> list[float | None]:
    """Over the CUDA graph, over eager, and over the fastest portable peer at either precision."""
    ours = case["devfw"]
    portable = [row for row in rows if row["model"] == ours["model"] and row["contender"] in ("ncnn", "webgpu")]
    return [_speedup(ours, others) for others in ([case.get("graph")], [case.get("eager")], portable)]


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _figure(row: Row | None, key: str, form: str, scale: float = 1) -> str:
    return format(row[key] * scale, form) if row and row.get(key) is not None else "-"


def _heavy_table(cases: dict[tuple[str, str], dict[str, Row]]) -> str:
    names, peers = ("devfw", "graph", "inductor"), ("graph", "inductor")
    speedups = [[_speedup(case["devfw"], [case.get(peer)]) for peer in peers] for case in cases.values()]
    speedups.append([statistics.geometric_mean(own) if all(own) else None for own in zip(*speedups, strict=True)])
    lines = [
        [model, *(_time(case.get(name)) for name in names), _figure(case["devfw"], "error", ".0e")]
        for (model, _), case in cases.items()
    ]
    lines.append(["geometric mean", *[""] * (len(names) + 1)])
    return _table(
        "Heavy models in fp16. Milliseconds, and devfw's time over the others':",
        ["Model", *(TITLES[name] for name in names), "devfw's error", "Over graph", "Over Inductor"],
        ([*line, *(_ratio(x and 1 / x) for x in own)] for line, own in zip(lines, speedups, strict=True)),
    )


def _small_tables(results: dict[str, Any]) -> list[str]:
    rows, single, large = results["rows"], _cases(results["rows"], 1), _cases(results["rows"], 32)
    times = [
        [*key, *(_time(case.get(name)) for name in TITLES), *map(_ratio, _speedups(rows, case))]
        for key, case in single.items()
    ]
    for precision in _TOLERANCE:
        columns = zip(*(_speedups(rows, case) for key, case in single.items() if key[1] == precision), strict=True)
        means = [statistics.geometric_mean(column) if all(column) else None for column in columns]
        times.append(["geometric mean", precision, *[""] * len(TITLES), *map(_ratio, means)])
    checks = [
        [
            *key,
            *(
                f"{_figure(case.get(name), 'error', '.0e')} @ {_figure(case.get(name), 'clock', '.0f')}"
                for name in TITLES
            ),
        ]
        for key, case in single.items()
    ]
    others = [
        [
            *key,
            *(_time(large.get(key, {}).get(name)) for name in ("devfw", "graph")),
            *(
                f"{_time(case.get(name), 'paced_seconds')} @ {_figure(case.get(name), 'paced_clock', '.0f')}"
                for name in ("devfw", "graph")
            ),
            *(_figure(case.get(name), "bytes", ".0f", 1e-6) for name in ("devfw", "eager")),
        ]
        for key, case in single.items()
    ]
    first = ["Model", "Precision"]
    more = ["Batch 32: devfw", "CUDA graph", "Every 100 ms: devfw", "CUDA graph", "Memory, MB: devfw", "CUDA eager"]
    return [
        _table(
            "Milliseconds at batch 1, and untuned devfw's speed over the others:",
            [*first, *TITLES.values(), "Over graph", "Over eager", "Over portable"],
            times,
        ),
        _table("Relative L2 error @ the GPU's clock in MHz:", [*first, *TITLES.values()], checks),
        _table("Other conditions, in milliseconds (@ MHz):", [*first, *more], others),
    ]


def tables(results: dict[str, Any]) -> str:
    rows, heavy = results["rows"], _cases(results["rows"], 1, heavy=True)
    return "\n\n".join(
        [
            results["device"],
            *(_small_tables(results) if _cases(rows, 1) else []),
            *([_heavy_table(heavy)] if heavy else []),
            *(
                f"{name}, from process start to first result: {s['cold']:.2f} s cold, {s['warm']:.2f} s warm."
                for name, s in results["startup"].items()
            ),
            *(
                f"{row['contender']} on {row['model']} {row['precision']}: {row['failure']}"
                for row in rows
                if "failure" in row
            ),
        ]
    )


def chart(results: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "devfw", "font.size": 9})
    cases, names = _cases(results["rows"], 1), [name for name in TITLES if name != "tuned"]
    colours = dict(zip(names, ("#d1495b", "#30638e", "#003d5b", "#8fb8de", "#66a182", "#b8b8aa"), strict=True))
    names = [name for name in names if any(name in case for case in cases.values())]
    figure, panels = plt.subplots(1, 2, figsize=(10, 5), sharey=True, sharex=True, layout="constrained")
    for panel, precision in zip(panels, _TOLERANCE, strict=True):
        models = [model for model, own in cases if own == precision]
        for offset, name in enumerate(names):
            rows = {
                at: row
                for at, model in enumerate(models)
                if (row := cases[model, precision].get(name)) and is_right(row)
            }
            places = [at + (offset - (len(names) - 1) / 2) * 0.15 for at in rows]
            times = [row["seconds"] * 1e3 for row in rows.values()]
            panel.bar_label(
                panel.barh(places, times, 0.15, color=colours[name], label=TITLES[name]), fmt="%.2f", padding=2
            )
        panel.set(
            xscale="log",
            title=precision,
            xlabel="milliseconds a call (log scale)",
            yticks=range(len(models)),
            yticklabels=models,
        )
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    figures = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    print(tables(figures))
    chart(figures, Path(sys.argv[2]))
