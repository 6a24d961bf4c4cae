"""Imports point one way, and what is private to a package stays there."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest

import devfw
import devfw.kit

ROOT = Path(__file__).parents[2]
# Lowest first. A module may import from its own line and from those above it.
LAYERS = [
    ["errors", "moved"],
    ["support", "sizes"],
    ["ir", "cache"],
    ["program", "passes", "fusion", "backends", "target", "store", "hookspecs"],
    ["lowering", "kit"],
    ["frontends"],
    ["runtime"],
    ["pytorch", "onnx", "testing"],
    ["language"],
    ["serving"],
    ["cli"],
    ["__main__"],
]
RANKS = {f"devfw.{name}": rank for rank, layer in enumerate(LAYERS) for name in layer}
# Imports inside a function that point the wrong way, each for the public convenience named here.
LATE = {
    ("devfw.backends.names", "devfw.backends.registry"): "devfw.device and Device.exists",
    ("devfw.target", "devfw.backends.selection"): "Target.auto_detect and Target.from_device",
    ("devfw.target", "devfw.backends.choice"): "Target.from_file",
    ("devfw.target", "devfw.backends.config"): "Target.from_file",
    ("devfw.ir.node", "devfw.ir.ops"): "a node's operators",
    ("devfw.ir.node", "devfw.ir.interpreter"): "Constant.value",
    ("devfw.program.data", "devfw.frontends.files"): "Program.read",
    ("devfw.program.data", "devfw.program.dfw"): "Program.save",
    ("devfw.frontends.pt2", "devfw.pytorch.export"): "Program.read of a .pt2",
    ("devfw.runtime.api", "devfw.pytorch.export"): "devfw.export, and devfw.compile of a module",
    ("devfw.runtime.tensors", "devfw.pytorch.values"): "torch tensors as outputs",
    ("devfw.runtime.procedure", "devfw.pytorch.host"): "calls that only torch can run",
}
FILES = {
    ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__"): path
    for top, pattern in ((ROOT, "devfw"), (ROOT / "plugins", "devfw_*"), (ROOT / "plugins/example/src", "devfw_*"))
    for path in top.glob(f"{pattern}/**/*.py")
}
CORE = [name for name in FILES if name.startswith("devfw.")]
PLUGINS = [name for name in FILES if name.startswith("devfw_")]


@functools.cache
def syntax(module):
    return ast.parse(FILES[module].read_text("utf-8"))


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(tree):
    return {name if name in FILES else name.rpartition(".")[0] or name for name in imported_names(tree)}


def needs(module):
    """The project's modules that `module` imports, but for the late ones, and for `devfw` itself."""
    return {other for other in imported_modules(syntax(module)) if other in FILES and (module, other) not in LATE} - {
        module,
        "devfw",
    }


def rank(module):
    return RANKS[".".join(module.split(".")[:2])]


def test_no_import_points_upwards():
    assert [(a, b) for a in CORE for b in needs(a) if b in PLUGINS or rank(b) > rank(a)] == []


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter({module: needs(module) for module in CORE}).prepare()


def test_only_the_top_layers_import_the_whole_package():
    users = [module for module in CORE if "devfw" in imported_modules(syntax(module))]
    assert users
    assert [module for module in users if rank(module) < RANKS["devfw.pytorch"]] == []


@pytest.mark.parametrize(("module", "other"), LATE)
def test_a_late_import_is_made_inside_a_function(module, other):
    at_once = [node for node in syntax(module).body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert other in imported_modules(syntax(module)) - imported_modules(ast.Module(at_once, []))


def test_no_plugin_imports_another():
    crossing = [(a, b) for a in PLUGINS for b in needs(a) if b in PLUGINS and a.split(".")[0] != b.split(".")[0]]
    assert crossing == []


def test_plugins_use_public_names_only():
    homes = {"devfw": devfw, "devfw.ir": devfw.ir, "devfw.kit": devfw.kit, "devfw.ir.ops": devfw.ir.ops}
    public = {f"{home}.{name}" for home, module in homes.items() for name in module.__all__} | homes.keys()
    used = {(module, name) for module in PLUGINS for name in imported_names(syntax(module))}
    used |= {
        (module, f"devfw.{node.attr}")
        for module in PLUGINS
        for node in ast.walk(syntax(module))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "devfw"
    }
    of_the_core = {(module, name) for module, name in used if re.match(r"devfw\.(?!ir\.dtypes\.)", name)}
    assert of_the_core
    assert {(module, name) for module, name in of_the_core if name not in public} == set()


def test_torch_is_imported_only_where_it_is_the_subject():
    users = {module for module in FILES if any(re.match(r"torch\b", name) for name in imported_names(syntax(module)))}
    allowed = ("devfw.pytorch.", "devfw.language.", "devfw.frontends.pt2", "devfw_cuda")
    assert users
    assert [module for module in users if not module.startswith(allowed)] == []


def private_names(module):
    """Names with a leading underscore that the module reads from anything but an object or a module of devfw's."""
    names = [part for name in imported_names(syntax(module)) for part in name.split(".")]
    for node in ast.walk(syntax(module)):
        if isinstance(node, ast.Attribute):
            names.append(node.attr if getattr(node.value, "id", "") not in ("self", "cls") else "")
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            names.append(str(getattr(node.args[1], "value", "")))
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)} - {"_replace", "_asdict", "_fields"}


def test_the_private_names_of_torch_and_of_transformers_lie_in_one_module_each():
    near = [module for module in FILES if module.startswith(("devfw.pytorch", "devfw.language", "devfw_cuda"))]
    users = {module for module in [*near, "devfw.frontends.pt2", "devfw.runtime.tensors"] if private_names(module)}
    assert users == {"devfw.pytorch.private", "devfw.language.private"}
