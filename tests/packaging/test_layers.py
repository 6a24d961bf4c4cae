"""Imports point one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGINS = {"devfw_cpu", "devfw_reference", "devfw_vulkan"}
ABOVE_THE_MIDDLE = {"devfw.runtime", "devfw.testing", "devfw.cli"}
FORBIDDEN = {
    "devfw": PLUGINS,
    "devfw/ir": {"devfw.passes", "devfw.fusion", "devfw.frontends", *ABOVE_THE_MIDDLE},
    **{f"devfw/{layer}": ABOVE_THE_MIDDLE for layer in ("passes", "fusion", "frontends")},
    "devfw/runtime": {"devfw.testing", "devfw.cli"},
    **{f"plugins/{name}": PLUGINS - {name} | ABOVE_THE_MIDDLE | {"torch"} for name in PLUGINS},
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", sorted(FORBIDDEN))
def test_no_import_points_upwards(folder):
    imports = [(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imported_by(path)]
    forbidden = tuple(f"{name}." for name in FORBIDDEN[folder])
    assert imports
    assert [(file, name) for file, name in imports if f"{name}.".startswith(forbidden)] == []


def test_the_example_plugin_uses_public_modules_only():
    names = {name for path in (ROOT / "plugins" / "example" / "src").rglob("*.py") for name in imported_by(path)}
    assert "devfw" in names
    assert [name for name in names if name.startswith("devfw.") and not name.startswith("devfw.ir.")] == []
