"""Rebuild the SPIR-V that the Vulkan plugin ships. Needs glslang 14 or newer and spirv-val on the PATH."""

import hashlib
import json
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "shaders"
OUTPUT = ROOT / "plugins" / "devfw_vulkan" / "spirv"
MANIFEST = OUTPUT / "sources.json"

# A capability cannot be specialized away, and neither can a type, so these shaders are built a second time.
VARIANTS = {
    "SUMMING": ("map",),
    "COOPERATIVE": ("gemm", "attention"),
    "INTEGER": ("window", "reduce", "scan", "sort", "matvec_packed"),
}
# The linker needs the names, the uncalled library functions, and hooks that have not been inlined.
FLAGS = (
    "--target-env",
    "vulkan1.2",
    "--keep-uncalled",
    "-Od",
    "--quiet",
    "-P#extension GL_GOOGLE_include_directive : require",
)


def modules() -> dict[str, tuple[Path, tuple[str, ...]]]:
    """Each module's name, with its source and its flags."""
    found = {path.stem: (path, FLAGS) for path in sorted(SOURCES.glob("*.comp"))}
    for macro, names in VARIANTS.items():
        found |= {f"{name}_{macro.lower()}": (found[name][0], (*FLAGS, f"-D{macro}")) for name in names}
    return found


def _with_includes(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    return text + "".join(_with_includes(path.parent / name) for name in re.findall(r'#include "(.+)"', text))


def fingerprints() -> dict[str, str]:
    """A digest of each module together with all that it is built from. Git keeps no file times to compare."""
    return {
        name: hashlib.sha256(
            f"{flags}{_with_includes(path)}".encode() + (OUTPUT / f"{name}.spv").read_bytes()
        ).hexdigest()
        for name, (path, flags) in modules().items()
    }


def main() -> None:
    for name, (path, flags) in modules().items():
        module = OUTPUT / f"{name}.spv"
        subprocess.run(["glslang", *flags, "-o", module, path], check=True)
        subprocess.run(["spirv-val", "--target-env", "vulkan1.2", module], check=True)
    MANIFEST.write_text(json.dumps(fingerprints(), indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
