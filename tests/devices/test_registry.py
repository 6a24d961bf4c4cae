"""Plugins that are installed, sound or not."""

import json
import re

import pytest

import devfw
from tests.runtime.helpers import FourHooks, layer

SOUND = """
import devfw
from devfw_reference import destroy, execute, init, is_available
"""
PLUGINS = {
    "unimportable": ("import no_such_library", "ModuleNotFoundError.*no_such_library"),
    "exits": ("raise SystemExit(3)", "SystemExit: 3"),
    "cpu": (SOUND, "'cpu' is already taken by devfw"),
    "misspelt": (SOUND + "@devfw.hookimpl\ndef suports(node): ...", "no hook 'suports'. Did you mean 'supports'"),
    "incomplete": (SOUND + "del destroy", "lacks the required hooks destroy"),
    "greedy": (SOUND + "@devfw.hookimpl\ndef init(graph, gpu): ...", "gpu"),
    "future": (SOUND + "INTERFACE_VERSION = 99", "version 99 of the plugin interface.*version 1. Upgrade devfw"),
    "raises": (SOUND + "@devfw.hookimpl\ndef is_available(): 1 / 0", "ZeroDivisionError"),
    "bad.name": (SOUND, "cannot name a device"),
    "sound": (SOUND + "import sys; print('imported', file=sys.stderr)", ""),
}


@pytest.fixture
def installed(plugins):
    plugins({name: source for name, (source, _) in PLUGINS.items()})


def test_broken_plugins_are_listed_with_their_cause_and_the_rest_work(installed, python):
    report = json.loads(python("-m", "devfw", "devices", "--json").stdout)
    by_package = {entry["package"]: entry for entry in report["backends"]}
    for number, (name, (_, cause)) in enumerate(PLUGINS.items()):
        entry = by_package[f"a{number}"]
        assert (entry["name"], entry["state"]) == (name, "broken" if cause else "available")
        assert re.search(cause, entry["reason"]), entry
    assert {"cpu:0", "sound:0", "reference:0"} <= {entry["device"] for entry in report["devices"]}
    assert "unimportable (a0) is broken: it failed to load" in python("-m", "devfw", "devices").stdout


def test_asking_for_a_broken_plugin_gives_its_cause(installed, python):
    finished = python("import devfw; devfw.Target.from_device('unimportable')", status=1)
    assert re.search("DeviceError: unimportable:0 is not available.*no_such_library", finished.stderr)


def test_a_variable_limits_which_plugins_load(installed, python, monkeypatch):
    monkeypatch.setenv("DEVFW_PLUGINS", "Reference, cpu")
    finished = python("-m", "devfw", "devices", "--json")
    report = json.loads(finished.stdout)
    assert [entry["device"] for entry in report["devices"]] == ["cpu:0", "reference:0"]
    assert {entry["state"] for entry in report["backends"] if entry["name"] not in ("cpu", "reference")} == {"disabled"}
    assert "imported" not in finished.stderr


def test_register_backend_checks_as_the_loader_does(register):
    register("mine", FourHooks)
    for name, plugin, message in [
        ("mine", FourHooks(), "already taken"),
        ("cpu", FourHooks(), "already taken"),
        ("auto", FourHooks(), "cannot name a device"),
        ("empty", object(), "lacks the required hooks"),
    ]:
        with pytest.raises(devfw.BackendError, match=message):
            devfw.register_backend(name, plugin)
    with pytest.raises(devfw.BackendError, match="already taken"):
        devfw.register_backend("cpu", FourHooks(), replace=True)
    devfw.register_backend("mine", newer := FourHooks(), replace=True)
    devfw.compile(layer(), device="mine")
    assert len(newer.graphs) == 1
