"""Converted models: in a file that the user names, and in the cache."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import devfw
from devfw.cli import app
from devfw.language import pages, stored
from devfw.language.source import Source
from devfw.language.template import render
from tests.language.tiny import greedy, tiny_model, tiny_tokenizer

WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None); from devfw.cli import main; main()"


def save(module, folder, **options):
    module.save_pretrained(folder, **options)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def command(*arguments, typed=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=typed)


def first_tokens(name, **settings):
    with devfw.LanguageModel(name, device="reference", **settings) as model:
        return list(model.tokens([9], max_new_tokens=5, stop=()))


@pytest.fixture(scope="module")
def module():
    return tiny_model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def folder(module, tmp_path_factory):
    return save(module, tmp_path_factory.mktemp("model"), max_shard_size="40kB")


@pytest.fixture(scope="module")
def file(folder):
    assert "a language model" in command("convert", folder, folder / "model.dfw").stdout
    return folder / "model.dfw"


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVFW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.mark.slow
def test_a_file_and_a_folder_seen_before_need_neither_torch_nor_transformers(module, folder, file):
    tokenizer = tiny_tokenizer()
    wanted = tokenizer.decode(greedy(module, tokenizer("<user>Hi<assistant>").input_ids, 6), skip_special_tokens=True)
    first_tokens(folder)
    for name in (file, folder):
        arguments = ["generate", name, "--prompt", "Hi", "--max-new-tokens", "6", "--device", "reference"]
        done = subprocess.run([sys.executable, "-X", "utf8", "-c", WITHOUT_TORCH, *arguments], capture_output=True)
        assert done.stdout.decode().replace(os.linesep, "\n") == wanted + "\n", done.stderr


def test_one_file_serves_any_context_and_any_packing(module, file):
    assert first_tokens(file, context=7, slots=2, trusted=False) == first_tokens(file) == greedy(module, [9], 5)
    assert command("convert", file, file.with_name("small.dfw"), "--weights", "int8").exit_code == 0
    assert first_tokens(file.with_name("small.dfw")) == first_tokens(file, weights="int8")
    with pytest.raises(devfw.InputError, match="at most 300 tokens"):
        first_tokens(file, context=301)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "weights"), [("mixtral", "int4"), ("gpt2", None)])
def test_weights_are_read_one_by_one_as_transformers_would_read_them(architecture, weights, tmp_path, monkeypatch):
    module = tiny_model(architecture, num_hidden_layers=1).bfloat16()
    save(module, tmp_path)
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    Source(tmp_path, weights=weights).conversion().write(tmp_path / "model.dfw")
    found, wanted = (
        devfw.Program.read(tmp_path / "model.dfw").weights,
        Source(module, weights=weights).load()[0].weights,
    )
    names = [name for name in wanted if name != stored.DESCRIPTION and "inv_freq" not in name]
    assert any(name.endswith(":codes") for name in names) == bool(weights)
    for name in names:
        assert (found[name].dtype, found[name].tobytes()) == (wanted[name].dtype, wanted[name].tobytes()), name


@pytest.mark.slow
def test_a_checkpoint_of_another_kind_is_left_to_transformers(module, tmp_path):
    module.config.save_pretrained(tmp_path)
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    assert first_tokens(tmp_path) == greedy(module, [9], 5)


def test_the_cache_follows_its_source_and_mends_itself(module, shelf, tmp_path):
    folder, other = save(module, tmp_path / "model"), tiny_model(num_hidden_layers=1)
    other.model.layers[0].mlp.down_proj.weight.data.neg_()
    assert first_tokens(folder) == greedy(module, [9], 5)
    before = (folder / "model.safetensors").stat()
    other.save_pretrained(tmp_path / "other")
    (folder / "model.safetensors").write_bytes((tmp_path / "other" / "model.safetensors").read_bytes())
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns + (os.name == "nt") * 1000))
    assert first_tokens(folder) == greedy(other, [9], 5) != greedy(module, [9], 5)
    (entry,) = shelf.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert first_tokens(folder) == greedy(other, [9], 5)
    assert devfw.Program.read(entry).methods


@pytest.mark.slow
@pytest.mark.parametrize("size", ["0", "1kB", "unwritable"])
def test_a_model_runs_where_the_cache_has_no_room(size, module, folder, shelf, monkeypatch):
    if size == "unwritable":
        shelf.parent.write_text("a file in the place of the folder")
    else:
        monkeypatch.setenv("DEVFW_MODEL_CACHE_SIZE", size)
    assert first_tokens(folder) == greedy(module, [9], 5)
    assert os.name == "nt" or not list(shelf.glob("*"))


def test_a_weight_of_the_wrong_shape_is_named_and_nothing_is_written(module, tmp_path):
    config = json.loads((save(module, tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 32}))
    before = set(tmp_path.iterdir())
    assert "gate_proj.weight has the shape (96, 64)" in command("convert", tmp_path, tmp_path / "out.dfw").stderr
    assert set(tmp_path.iterdir()) == before


def test_files_that_are_no_whole_language_model_are_refused(file, tmp_path):
    program, path = devfw.Program.read(file), tmp_path / "other.dfw"
    with pytest.raises(devfw.Unsupported, match="this is a language model"):
        devfw.load(file, device="reference")
    for changes, problem in [
        ({stored.DESCRIPTION: None}, "holds no language model"),
        ({stored.DESCRIPTION: stored.as_weight(b"{}")}, "description is wrong"),
        ({stored.TOKENIZER: None}, "has no tokenizer"),
        ({stored.TOKENIZER: np.zeros(9, np.uint8)}, "tokenizer is damaged"),
    ]:
        weights = {name: array for name, array in (program.weights | changes).items() if array is not None}
        devfw.Program(program.methods, weights).save(path)
        with pytest.raises(devfw.Error, match=problem):
            devfw.generate(path, "Hi", device="reference")
    with pytest.raises(devfw.InputError, match="there is no file"):
        devfw.LanguageModel("absent.dfw")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_that_were_read_do_not_stay_in_memory(tmp_path):
    def resident_kilobytes():
        with open("/proc/self/smaps") as maps:
            return int(re.search(r"large\.dfw.*?Rss: *(\d+)", maps.read(), re.DOTALL)[1])

    devfw.export(torch.nn.Linear(2048, 1024), (torch.zeros(2048),)).save(tmp_path / "large.dfw")
    weights = devfw.Program.read(tmp_path / "large.dfw").weights
    total = weights["weight"].sum()
    assert resident_kilobytes() >= 8192
    with pages.let_go(weights.values()):
        assert weights["weight"].sum() == total
    assert resident_kilobytes() == 0


def test_a_chat_keeps_its_turns_until_they_are_cleared_or_do_not_fit(file):
    typed = "\n".join(["Hello", "More", "/clear", "Hello", "x" * 20, "x" * 50, "/exit", "Unheard"])
    done = command("chat", file, "--device", "reference", "--max-new-tokens", 3, "--context", 32, typed=typed)
    assert done.exit_code == 0
    assert [line.split()[0] for line in done.stderr.splitlines() if "tokens in" in line][::2] == ["(7", "(7"]
    assert "(6 cached)" in done.stderr.splitlines()[2]
    assert "oldest turns are forgotten" in done.stderr and "the prompt is too long" in done.stderr


def test_a_template_gives_what_it_gives_in_transformers():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = """
        {%- set seen = namespace(count=0) %}
        {% for message in messages if message.role != 'tool' %}
            {% if loop.index > 2 %}{% break %}{% endif %}
            {% set seen.count = seen.count + 1 %}
            {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token if not loop.last }}
        {% endfor %}
        {% if add_generation_prompt and not tools %}{{ '=' * seen.count }} {{ strftime_now('%Y') }}{% endif %}"""
    messages = [{"role": "user", "content": "<é>"}, {"role": "tool", "content": ""}, {"role": "x", "content": "'"}]
    wanted = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert render(tokenizer.chat_template, messages, tokenizer.special_tokens_map) == wanted


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% set n = range(9999) %}{% for a in n %}{% for b in n %}{% endfor %}{% endfor %}", "too many steps"),
        ("{{ 'a' * 10**12 }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{% set s = namespace(x='a') %}{% for _ in range(99) %}{% set s.x = s.x ~ s.x %}{% endfor %}", "too large"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_template_stays_in_its_sandbox(template, problem):
    with pytest.raises(Exception, match=problem):
        render(template, [{"role": "user", "content": "Hi"}], {})
