"""Opening a device, and the suites that need one open."""

import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
TWO_DEVICES = """
import devfw, devfw_reference, torch, types

targets = devfw.hookimpl(lambda: [devfw.Target("pair:0"), devfw.Target("pair:1")])
hooks = {name: getattr(devfw_reference, name) for name in ("is_available", "init", "execute", "destroy")}
devfw.register_backend("pair", types.SimpleNamespace(targets=targets, **hooks))
"""


def run_suites(python, monkeypatch, device, *arguments):
    monkeypatch.setenv("DEVFW_TEST_DEVICES", device)
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, arguments))


@pytest.mark.parametrize(
    "names", ["tensors views", pytest.param("training gradients compiled", marks=pytest.mark.slow)]
)
def test_the_suites(names, device, python, monkeypatch, request):
    if device.startswith("cuda"):
        pytest.skip("torch has that device itself")
    slow = ["--slow"] if request.config.getoption("--slow") else []
    suites = [HERE / f"on_device_{name}.py" for name in names.split()]
    run_suites(python, monkeypatch, device, *suites, *slow)


@pytest.mark.slow
def test_the_libraries_that_people_use(vulkan, python, monkeypatch):
    run_suites(python, monkeypatch, vulkan, HERE / "on_device_libraries.py")


def test_torch_is_left_alone_until_a_device_of_ours_is_asked_for(python, tmp_path, monkeypatch):
    (tmp_path / "devfw.toml").write_text('device = "reference"')
    monkeypatch.setenv("DEVFW_CONFIG", str(tmp_path / "devfw.toml"))
    python("""
        import pytest, torch
        generator, accelerator = torch.Generator, torch.accelerator.current_accelerator()
        import devfw

        assert devfw.torch_device("cpu") == torch.device("cpu")
        assert (torch.Generator, torch.accelerator.current_accelerator()) == (generator, accelerator)
        with pytest.raises(RuntimeError):
            torch.device("reference")
        with pytest.raises(devfw.DeviceError, match="no device type 'vulcan'"):
            devfw.torch_device("vulcan")
        torch.ones(1, requires_grad=True).sum().backward()  # Autograd counts the devices at its first run.

        assert devfw.torch_device() == devfw.torch_device("auto") == torch.device("reference:0")
        x = torch.ones(2, device="reference", requires_grad=True)
        (x * x).sum().backward()
        assert x.grad.tolist() == [2, 2]

        import devfw_reference
        devfw.register_backend("second", devfw_reference)
        with pytest.raises(devfw.DeviceError, match="room for one more device type, and 'reference' has it"):
            devfw.torch_device("second")
    """)


def test_a_slot_that_another_package_took_is_an_error(python):
    python("""
        import devfw, pytest, torch

        torch.utils.rename_privateuse1_backend("npu")
        with pytest.raises(devfw.DeviceError, match="another package has taken it, as 'npu'"):
            devfw.torch_device("reference")
    """)


def test_two_devices_of_a_plugin_with_four_hooks(python):
    python(f"""{TWO_DEVICES}
import pytest

second = devfw.torch_device("pair:1")
assert (second, torch.pair.device_count()) == (torch.device("pair", 1), 2)
x = torch.ones(2, device="pair", requires_grad=True)
(x * x).sum().backward()
assert (x.grad.device, x.grad.tolist()) == (second, [2, 2])
with pytest.raises(devfw.DeviceError, match="pair:0 is not open"):
    x.to("pair:0")
moved = x.detach().to(devfw.torch_device("pair:0")) + 1
assert (moved.device.index, moved.tolist()) == (0, [2, 2])
with pytest.raises(RuntimeError, match="same device"):
    moved + x
""")


@pytest.mark.slow
def test_the_tutorials_plugin_encodes_sentences(python, tmp_path, monkeypatch):
    pytest.importorskip("sentence_transformers")
    page = (HERE.parents[1] / "docs" / "backends.md").read_text("utf-8")
    parts = re.findall(r"file: devfw-mine/devfw_mine.py -->\n```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "devfw_mine.py").write_text("\n".join(parts))
    monkeypatch.chdir(tmp_path)
    python("""
        import devfw, devfw_mine, numpy as np, pytest
        from sentence_transformers import SentenceTransformer

        products, multiply = [], devfw_mine.KERNELS["matmul"]
        devfw_mine.KERNELS["matmul"] = lambda *operands: products.append(1) or multiply(*operands)
        devfw.register_backend("mine", devfw_mine)
        devfw.torch_device("mine")
        texts = ["Hello.", "The quick brown fox jumps over the lazy dog."]
        with pytest.warns(devfw.FallbackWarning, match="mine has no kernel"):
            got = SentenceTransformer("all-MiniLM-L6-v2", device="mine").encode(texts)
        wanted = SentenceTransformer("all-MiniLM-L6-v2", device="cpu").encode(texts)
        np.testing.assert_allclose(got, wanted, atol=1e-5)
        assert len(products) >= 6 * 6
    """)


@pytest.mark.slow
def test_the_example_fine_tunes_a_classifier(vulkan, python):
    printed = python(EXAMPLES / "finetune.py", "--device", vulkan).stdout
    assert printed.splitlines()[-1] == f"16 of 16 unseen sentences are right, on {vulkan}"


@pytest.mark.slow
def test_the_example_transcribes_speech(vulkan, python):
    """eSpeak NG speaks the recording."""
    pytest.importorskip("soxr")
    printed, wanted = (
        python(EXAMPLES / "transcribe.py", HERE / "speech.ogg", "--device", name).stdout for name in (vulkan, "cpu")
    )
    assert printed == wanted
    assert "fine today" in printed
