"""The manual's examples run, and its links lead somewhere.

A page's blocks run in order in a scratch folder. A comment on the line before a block changes that: `file: PATH` adds
the block to that file, `alone` gives it a process of its own, and `not run: WHY` passes over it.
"""

import logging
import re
import shlex
import shutil
from pathlib import Path

import pytest

import devfw
from devfw import kit
from devfw.backends import registry

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture
def shell(python, tmp_path, monkeypatch, install):
    """Runs the commands of a line that use devfw, in a folder with the examples. Others, such as set-up, are left."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "examples" / "sort.pte", tmp_path / "model.pte")
    monkeypatch.chdir(tmp_path)

    def run(line):
        output = ""
        for command in line.split(" && "):
            match shlex.split(command, comments=True):
                case ["devfw" | ".venv/bin/devfw", *arguments]:
                    output += python("-m", "devfw", *arguments).stdout
                case ["python", "-c" | "-m" as flag, code, *arguments] if "devfw" in code:
                    output += python(flag, code, *arguments).stdout
                case ["pip", "install", folder] if folder.startswith("./"):
                    install(tmp_path / folder)
        return output

    return run


@each_page
@pytest.mark.filterwarnings("error:a graph runs in eager PyTorch")
def test_examples_run(page, shell, python, monkeypatch, caplog, request):
    monkeypatch.setattr(registry, "_registered", {})
    caplog.set_level(logging.WARNING, "devfw")  # So that a level which an example sets is undone.
    namespace = {}
    for note, language, text in BLOCK.findall(page.read_text("utf-8")):
        if note.startswith("file: "):
            path = Path(note.removeprefix("file: "))
            path.parent.mkdir(exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
        elif note.startswith("not run: "):
            continue
        elif note == "alone":
            request.getfixturevalue("vulkan")
            python(text)
        elif language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                if re.search(r"--device[ =]vulkan", line):
                    request.getfixturevalue("vulkan")
                shell(line)


def test_the_readmes_first_command_prints_what_the_readme_shows(shell):
    (_, _, command), (_, _, shown) = BLOCK.findall(PAGES[0].read_text("utf-8"))[:2]
    assert shown in shell(command)


@each_page
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text("utf-8")] == []


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in devfw.__all__ if not re.search(rf"devfw\.{name}\b", text)] == []


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_the_config_page_has_every_option(backend):
    text = (ROOT / "docs" / "config.md").read_text("utf-8")
    documented = re.findall(rf"^\| [^|]*`{backend}`[^|]* \| `(\w+)` \|", text, re.MULTILINE)
    assert sorted(documented) == sorted(registry.backend(backend).call("options_model").model_fields)


def test_the_kits_page_has_every_name_of_the_kit():
    text = (ROOT / "docs" / "kit.md").read_text("utf-8")
    assert [name for name in kit.__all__ if not re.search(rf"`{name}\b", text)] == []
