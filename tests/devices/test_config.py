"""Config files, as people save them and as they get them wrong."""

import dataclasses
import sys

import pytest

import devfw
from devfw.backends import config
from tests.runtime.helpers import layer

TOML = 'device = ["gpu:1", "reference"]  # café\nprecision = "fp16"\nstrict = true\n[backends.gpu]\nlevel = 4\n'
JSON = '{"device": ["gpu:1", "reference"],\n"precision": "fp16", "strict": true, "backends": {"gpu": {"level": 4}}}'
EXPECTED = config.Config(None, (devfw.Device("gpu", 1), devfw.Device("reference")), "fp16", True, {"gpu": {"level": 4}})

SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16_big_endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "windows_1252": lambda text: text.encode("cp1252"),
    "case_and_blanks": lambda text: text.replace('"gpu:1"', '" GPU:1 "').replace('"fp16"', '"FP16 "').encode(),
    "indented": lambda text: ("\n\t" + text.replace("\n", " \n  ")).encode(),
    "pasted_from_a_page": lambda text: text.replace(" ", "\u00a0").encode(),
}


@pytest.fixture(autouse=True)
def gpu(machine):
    return machine("gpu", "discrete", "discrete")


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(("name", "text"), [("devfw.toml", TOML), ("devfw.json", JSON)], ids=["toml", "json"])
def test_any_way_of_saving_gives_the_same_config(tmp_path, name, text, save):
    (tmp_path / name).write_bytes(save(text))
    assert dataclasses.replace(config.current(), path=None) == EXPECTED
    assert devfw.Target.from_file(name) == devfw.Target.from_device("gpu:1")


def test_the_config_reaches_the_model(tmp_path, gpu):
    (tmp_path / "devfw.toml").write_text(TOML, "utf-8")
    assert f"chosen by the config file {tmp_path / 'devfw.toml'}\nprecision: fp16" in devfw.compile(layer()).explain()
    assert gpu.options.level == 4
    assert "precision: native" in devfw.compile(layer(), precision="native").explain()


BAD = {
    'devise = "gpu"': "unknown key 'devise'. Did you mean 'device'",
    'device = "gpuu:0"': "device: .*'gpuu'. Did you mean 'gpu'",
    'device = "gpu 1"': "device: 'gpu 1' is not a device name",
    "device = []": "device: the list of devices is empty",
    "device = 0": "device: 0 does not name a device",
    'precision = "fp61"': "precision: 'fp61'.*Did you mean 'fp16'",
    'strict = "perhaps"': "strict: .*boolean.*'perhaps'",
    "[backend.gpu]": "unknown key 'backend'. Did you mean 'backends'",
    "[backends.gup]": "unknown backend 'backends.gup'. Did you mean 'gpu'",
    "[backends.gpu]\nlevle = 1": "unknown key 'backends.gpu.levle'. Did you mean 'level'",
    '[backends.gpu]\nlevel = "high"': "backends.gpu.level: .*integer.*'high'",
    "[backends.gpu]\nlevel = true": "backends.gpu.level: it takes a number, not true",
    "[backends.gpu]\n[backends.GPU]": "backends.gpu is given twice",
    "[backends]\ngpu = 3": "backends.gpu: ",
    "\ndevice = gpu": "not valid TOML.*line 2",
    '{"strict": true, "strict": false}': "'strict' is given twice",
    '{"device": "gpu",}': "not valid JSON.*line 1",
    "\0\1\2": "not valid TOML",
}


@pytest.mark.parametrize(("text", "message"), BAD.items(), ids=range(len(BAD)))
def test_a_bad_config_names_the_file_the_key_and_the_nearest_choice(tmp_path, text, message):
    (tmp_path / "devfw.toml").write_text(text)
    with pytest.raises(devfw.ConfigError, match=f"devfw.toml: .*{message}"):
        devfw.compile(layer())


@pytest.mark.skipif(sys.platform == "win32", reason="the user's config folder cannot be moved there")
def test_where_the_config_is_looked_for(tmp_path, monkeypatch):
    project = tmp_path / "project"
    for folder in (tmp_path / "user" / "devfw", project / "inner"):
        folder.mkdir(parents=True)
    monkeypatch.chdir(project / "inner")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    (project / "inner" / "pyproject.toml").write_text("[tool.other\n")
    assert config.current().path is None
    for path in (
        tmp_path / "user/devfw/devfw.toml",
        project / "pyproject.toml",
        project / "devfw.toml",
        project / "inner/pyproject.toml",
    ):
        path.write_text("[tool.devfw]\nstrict = true" if path.stem == "pyproject" else "strict = true")
        assert config.current() == config.Config(path, strict=True)
    monkeypatch.setenv("DEVFW_CONFIG", str(tmp_path / "named.cfg"))
    with pytest.raises(devfw.ConfigError, match=r"DEVFW_CONFIG: .*named.cfg: the file cannot be read"):
        config.current()
    (tmp_path / "named.cfg").touch()
    assert config.current() == config.Config(tmp_path / "named.cfg")
