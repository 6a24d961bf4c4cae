"""The public names, flags and calls of the devfw that is imported, one a line, for `make_samples` to freeze."""

import importlib
import inspect
import pkgutil
import re

import typer.main

import devfw.cli

PUBLIC_MODULES = ["devfw", "devfw.ir", "devfw.ir.ops", "devfw.runtime", "devfw.language", "devfw.testing"]
WHOLLY_PUBLIC_MODULES = ["devfw.hookspecs", "devfw.ir.dtypes", "devfw.ir.opset"]
ENTRY_POINTS = ["devfw.cli:main", "devfw.dynamo:backend", "devfw_cpu", "devfw_reference", "devfw_vulkan"]
OTHERS = [
    "devfw:__version__",
    "devfw.cache:read",
    "devfw.cache:write",
    "devfw.ir.dtypes:Array",
    "devfw.ir.dtypes:DType",
]
NOT_CONSTRUCTED_BY_USERS = ["Model", "Node", "Constant"]


def _parameters(function):
    """Without annotations, and with `...` for any default."""
    parameters = [
        parameter.replace(
            annotation=parameter.empty, default=parameter.empty if parameter.default is parameter.empty else ...
        )
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _is_own(value):
    return getattr(value, "__module__", "").startswith("devfw") and hasattr(value, "__name__")


def _lines(path):
    value = pkgutil.resolve_name(path)
    if not _is_own(value):
        yield path
        return
    home = f"{value.__module__}:{value.__name__}"
    if home != path:
        yield f"{path} is {home}"
    is_class = isinstance(value, type)
    is_bare = is_class and (issubclass(value, Exception) or value.__name__ in NOT_CONSTRUCTED_BY_USERS)
    yield home if is_bare else home + _parameters(value)
    for name in vars(value) if is_class else ():
        member = getattr(value, name)
        is_routine = inspect.isfunction(member) or inspect.ismethod(member)
        if not name.startswith("_"):
            yield f"{home}.{name}{_parameters(member) if is_routine else ''}"
        elif is_routine and name not in dir(object) and re.fullmatch(r"__[a-z]+__", name):
            yield f"{home}.{name}"


def names():
    paths = [f"{module}:{name}" for module in PUBLIC_MODULES for name in importlib.import_module(module).__all__]
    for module in WHOLLY_PUBLIC_MODULES:
        for name, value in vars(importlib.import_module(module)).items():
            if (
                not name.startswith("_")
                and name != "TYPE_CHECKING"
                and (name.isupper() or getattr(value, "__module__", "") == module)
            ):
                paths.append(f"{module}:{name}")
    return sorted({line for path in [*paths, *ENTRY_POINTS, *OTHERS] for line in _lines(path)})


def calls():
    """What a saved program may name. The release keeps its table here, and fills it as the runtime is imported."""
    importlib.import_module("devfw.runtime")
    return sorted(pkgutil.resolve_name("devfw.frontends.table:TABLE"))


def flags():
    top = typer.main.get_command(devfw.cli.app)
    for name, command in [("", top), *top.commands.items()]:
        yield f"devfw {name}".strip()
        for option in command.params:
            if option.param_type_name == "option":
                value = "" if option.is_flag or option.count else "VALUE"
                for flag in (*option.opts, *option.secondary_opts):
                    yield " ".join(f"devfw {name} {flag} {value}".split())
