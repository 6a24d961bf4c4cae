"""`devfw doctor`, and machines on which Vulkan is missing."""

import json

import pytest
from typer.testing import CliRunner

from devfw import Target, testing
from devfw.cli import app, report
from devfw_vulkan import remedies
from devfw_vulkan.absence import TooOld

SOFTWARE = Target("vulkan:0", {"device_type": "software"})
GPU = Target(
    "vulkan:0", {"device_type": "discrete", "supports_float16": True, "cooperative_matrix_shapes": [(8, 8, 8)]}
)


@pytest.fixture
def doctor(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEVFW_PLUGINS", "vulkan,reference")
    return lambda status=0: python("-m", "devfw", "doctor", status=status).stdout


@pytest.fixture
def no_loader(tmp_path, monkeypatch):
    """What importing the `vulkan` package does on a machine with no loader."""
    (tmp_path / "vulkan.py").write_text("raise OSError('Cannot find Vulkan SDK version.')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def test_without_a_loader_auto_works_and_vulkan_says_what_to_install(no_loader, python):
    finished = python("""
        import devfw
        from tests.runtime.helpers import layer
        print(devfw.compile(layer(), device="auto").device, devfw.device("vulkan").exists)
        try:
            devfw.compile(layer(), device="vulkan:0")
        except devfw.DeviceError as error:
            print(error)
    """)
    assert finished.stdout.startswith("cpu:0 False\nvulkan:0 is not available: there is no Vulkan loader. ")
    assert "install" in finished.stdout.lower() and "Devices here: cpu:0" in finished.stdout


def test_no_loader(no_loader, doctor):
    report = doctor()
    assert "No Vulkan loader is installed" in report
    assert all(f"  {system}: " in report for system in ("Linux", "Windows", "macOS"))


def test_no_driver_in_a_container(no_driver, doctor, monkeypatch):
    monkeypatch.setenv("NVIDIA_DRIVER_CAPABILITIES", "compute,utility")
    report = doctor()
    assert "finds no driver" in report and "without the graphics capability" in report
    assert "VK_DRIVER_FILES limits" in report


@pytest.mark.slow
def test_a_working_driver_and_the_config_that_chose_it(vulkan, doctor, tmp_path):
    (tmp_path / "devfw.toml").write_text('device = "vulkan:0"')
    report = doctor()
    assert f"vulkan:0, chosen by the config file {tmp_path / 'devfw.toml'}" in report
    assert f"{Target.from_device(vulkan)}: passed" in report


@pytest.mark.parametrize(
    ("reason", "targets", "title"),
    [
        (None, [SOFTWARE], "software driver only"),
        (TooOld("its driver has Vulkan 1.1"), [], "too old"),
        (TooOld("it has no bufferDeviceAddress"), [], "missing a feature"),
        (None, [GPU.replace(cooperative_matrix_shapes=[]), SOFTWARE], "works, but is missing cooperative matrices"),
    ],
)
def test_other_findings(reason, targets, title):
    assert title in next(remedies.findings(targets, reason)).title


def test_no_driver_is_blamed_where_the_hardware_has_no_matrices():
    iris = Target("vulkan:0", {**GPU.attrs, "family": "intel-gen9", "cooperative_matrix_shapes": []})
    assert list(remedies.findings([iris])) == []


def test_a_sound_gpu_has_no_findings():
    assert list(remedies.findings([GPU, SOFTWARE])) == []


SOUND = "import devfw, os\nfrom devfw_reference import destroy, execute, init, is_available\nprint('chatter')\n"
WRONG = "@devfw.hookimpl\ndef execute(handle, inputs): return [x * 2 for x in devfw.ir.evaluate(handle, inputs)]"


@pytest.mark.slow
def test_broken_and_crashing_plugins_and_a_bad_config(doctor, plugins, monkeypatch, tmp_path):
    crash = "@devfw.hookimpl\ndef is_available(): os._exit(70)"
    plugins({"unimportable": "import no_such_library", "crashes": SOUND + crash})
    monkeypatch.setenv("DEVFW_PLUGINS", "unimportable,crashes,reference")
    (tmp_path / "devfw.toml").write_text('devise = "cpu"')
    report = doctor(status=1)
    assert "unimportable (a0): broken: it failed to load: ModuleNotFoundError" in report
    assert "crashes (a1): broken: it crashed while looking for devices: its process ended with status 70" in report
    assert "Did you mean 'device'" in report


@pytest.mark.slow
def test_a_wrong_device_fails_the_self_test_and_the_check(doctor, plugins, python, monkeypatch, pytestconfig):
    plugins({"wrong": SOUND + WRONG})
    monkeypatch.setenv("DEVFW_PLUGINS", "wrong,reference")
    report = doctor(status=1)
    assert "wrong:0: failed\n    FAILED graph-" in report and "reference:0 (numpy): passed" in report
    model = pytestconfig.rootpath / "tests" / "pte" / "fixtures" / "mlp_portable.pte"
    checked = python("-m", "devfw", "check", model, "--device", "wrong", status=1).stdout
    assert "first departure from the reference: aten." in checked


@pytest.mark.slow
def test_any_plugin_gives_its_own_findings(doctor, plugins, monkeypatch):
    hook = "@devfw.hookimpl\ndef diagnose(): "
    cold = hook + "yield devfw.hookspecs.Finding('The card is cold.', {'Linux': 'warm it.'})"
    plugins({"cold": SOUND + cold, "clumsy": SOUND + hook + "1 / 0"})
    monkeypatch.setenv("DEVFW_PLUGINS", "cold,clumsy")
    report = doctor()
    assert "The card is cold.\n  Linux: warm it." in report
    assert "The backend clumsy failed in diagnose" in report and "ZeroDivisionError" in report


def test_a_report_names_no_path_user_or_machine(monkeypatch):
    monkeypatch.setattr(report.getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(report.platform, "node", lambda: "adas-laptop")
    told = ["cannot open '/home/Ada Lovelace/x.so'", r"in C:\Users\Ada L\x: no", "ada@adas-laptop", "Intel(R)/Xe 1/2"]
    hidden = ["cannot open '<path>'", "in <path>: no", "<name>@<name>", "Intel(R)/Xe 1/2"]
    assert report.anonymous({"reasons": told, "count": 3}) == {"reasons": hidden, "count": 3}


def test_a_report_that_cannot_be_written_is_refused_at_once(tmp_path):
    result = CliRunner().invoke(app, ["doctor", "--report", str(tmp_path / "absent" / "report.json")])
    assert result.exit_code == 1 and "cannot write" in result.output and "Backends" not in result.output


GPU_PLUGIN = """
@devfw.hookimpl
def targets(): return [devfw.Target("gpu:0", {"device_type": "integrated", "uuid": "1234", "name": "Test GPU"})]
calls = []
@devfw.hookimpl
def execute(handle, inputs):
    calls.append(1)
    if len(calls) > 9: os._exit(70)
    return devfw.ir.evaluate(handle, inputs)
"""


@pytest.mark.slow
def test_a_report_keeps_what_came_before_a_crash(python, plugins, monkeypatch, tmp_path):
    plugins({"gpu": SOUND + GPU_PLUGIN})
    monkeypatch.setenv("DEVFW_PLUGINS", "gpu,reference")
    python("-m", "devfw", "doctor", "--report", path := tmp_path / "report.json", status=1)
    (gpu,) = (entry for entry in json.loads(path.read_text())["devices"] if entry["device"] == "gpu:0")
    assert gpu["target"] == {"device_type": "integrated", "name": "Test GPU"}
    assert gpu["conformance"]["passed"] > 0 and "status 70" in gpu["conformance"]["failures"]["the rest"]
    assert str(tmp_path) not in path.read_text()


@pytest.mark.slow
def test_a_report_on_a_working_driver(vulkan, monkeypatch):
    monkeypatch.setattr(report, "SECONDS", {"timings": 0, "conformance": 0})
    (entry,) = report.gather([], [Target.from_device(vulkan)])["devices"]
    assert entry["target"]["family"] and "uuid" not in entry["target"]
    assert entry["milliseconds"]["matmul 512x768x768 float32"] > 0
    counts = entry["conformance"]
    assert (counts["passed"] + counts["declined"], counts["not run"]) == (1, len(testing.names()) - 1)
