"""A plugin that was written for 0.1.0 works unchanged."""

import re

import pytest

import devfw
from devfw import testing
from tests.compatibility import plugin_of_interface_1
from tests.compatibility.samples import PROGRAMS, assert_answers_as_before


@pytest.fixture(autouse=True)
def _old(register):
    register("old", plugin_of_interface_1)


def test_it_passes_the_conformance_suite():
    results = list(testing.run("old"))
    assert [result for result in results if result.outcome == "failed"] == []
    passed = {result.name.partition("-")[0] for result in results if result.outcome == "passed"}
    assert passed >= {"lifecycle", "state", "errors", "threads", *plugin_of_interface_1.KERNELS}


@pytest.mark.parametrize("name", ["dynamic_transformer", "state_and_methods", "int4"])
def test_it_runs_a_whole_model(name):
    program = devfw.Program.read(PROGRAMS / f"{name}.dfw")
    with devfw.compile(program, device="old", strict=True) as model:
        assert_answers_as_before(name, model, program)


@pytest.mark.filterwarnings("ignore::devfw.FallbackWarning")
def test_its_option_reaches_it():
    for attention in (True, False):
        model = devfw.load(PROGRAMS / "dynamic_transformer.dfw", device="old", options={"attention": attention})
        assert bool(re.search(r"old:0 runs .*attention", model.explain())) is attention


def test_what_it_declines_runs_elsewhere():
    program = devfw.Program.read(PROGRAMS / "cnn.dfw")
    with pytest.warns(devfw.FallbackWarning, match="old:0 has no conv"):
        assert_answers_as_before("cnn", devfw.compile(program, device="old"), program)
