"""Rewrites of a static graph that every backend gains from."""

import os
from collections.abc import Callable

from devfw.errors import ConfigError
from devfw.ir import Graph
from devfw.passes import patterns
from devfw.passes.convolutions import simplify_convolutions
from devfw.passes.doubles import narrow_doubles
from devfw.passes.pools import reduce_large_windows
from devfw.passes.precision import to_fp16, to_fp32
from devfw.passes.sharing import merge_duplicates
from devfw.passes.siblings import merge_sibling_matmuls
from devfw.support import debug
from devfw.support.wording import suggestion

# What `DEVFW_SKIP_PASSES` may name. No answer depends on any of them, apart from rounding.
SWITCHES = ("fp32", "doubles", "duplicates", "patterns", *patterns.NAMES, "convolutions", "pools", "siblings", "fp16")


def optimize(graph: Graph, precision: str = "native") -> Graph:
    """The graph that backends see: same inputs, outputs and state."""
    skipped = _skipped()
    passes: list[tuple[str, Callable[[Graph], Graph]]] = [
        *([("fp32", to_fp32)] if precision == "fp32" else []),
        ("doubles", narrow_doubles),
        ("duplicates", merge_duplicates),
        ("patterns", lambda graph: patterns.recognize(graph, skipped)),
        ("duplicates", merge_duplicates),
        ("convolutions", simplify_convolutions),
        ("pools", reduce_large_windows),
        ("siblings", merge_sibling_matmuls),
        *([("fp16", to_fp16), ("duplicates", merge_duplicates)] if precision == "fp16" else []),
    ]
    debug.show(debug.STEPS, "after lowering", graph)
    for name, rewrite in passes:
        if name not in skipped:
            graph = rewrite(graph)
            debug.show(debug.STEPS, f"after {name}", graph)
    return graph


def _skipped() -> list[str]:
    names = os.environ.get("DEVFW_SKIP_PASSES", "").lower().replace(",", " ").split()
    for name in names:
        if name not in SWITCHES:
            raise ConfigError(f"DEVFW_SKIP_PASSES: there is no pass {name!r}. {suggestion(name, SWITCHES)}")
    return names
