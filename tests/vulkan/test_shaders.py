import json

from scripts import build_shaders


def test_the_spirv_was_built_from_the_present_sources():
    built_from = json.loads(build_shaders.MANIFEST.read_text(encoding="utf-8"))
    assert built_from == build_shaders.fingerprints(), "run python scripts/build_shaders.py"
    assert {path.stem for path in build_shaders.OUTPUT.glob("*.spv")} == set(built_from)
