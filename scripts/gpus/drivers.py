"""Fetching the drivers from Debian 12 into `.tools/gpus`, and the environment that selects one."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

HOME = Path(os.environ.get("DEVFW_GPUS_DIR") or Path(__file__).resolve().parents[2] / ".tools" / "gpus")
_ROOT = HOME / "root"
_LIBRARIES = _ROOT / "usr/lib/x86_64-linux-gnu"
_SHIM = HOME / "i915.so"

# These compile, and run nothing. See i915.c for the form of Intel's, and RADV_FORCE_FAMILY for AMD's.
INTEL = {
    "iris-640": "5926 2 3 8 0",
    "tiger-lake": "9a49 1 6 16 0",
    "meteor-lake": "7d55 1 8 16 0",
    "arc-a770": "56a0 1 32 16 1",
}
AMD = {"polaris": "polaris10", "renoir": "renoir", "rdna2": "navi21", "rdna3": "navi31"}
COMPILERS = [*INTEL, *AMD]


def _unpack_packages() -> None:
    """Mesa 25 with whatever it needs that this machine lacks, and the Chromium package that has SwiftShader."""
    work = HOME / "apt"
    for folder in ("lists/partial", "archives/partial", "none"):
        (work / folder).mkdir(parents=True, exist_ok=True)
    (work / "debian.sources").write_text(
        "Types: deb\nURIs: http://deb.debian.org/debian\nSuites: bookworm bookworm-backports\nComponents: main\n"
        "Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg\n"
    )
    settings = {
        "Dir::Etc::SourceList": os.devnull,
        "Dir::Etc::SourceParts": work,
        "Dir::State::Lists": work / "lists",
        "Dir::Cache": work,
        "Debug::NoLocking": "true",
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    mesa = ["--target-release", "bookworm-backports", "mesa-vulkan-drivers", "libdrm-dev"]
    for command in (
        ["update"],
        ["install", "--download-only", "--reinstall", "--no-install-recommends", *mesa],
        ["download", "chromium-common"],
    ):
        subprocess.run([*apt, *command], cwd=work / "archives", check=True)
    for package in work.glob("archives/*.deb"):
        subprocess.run(["dpkg", "--extract", package, _ROOT], check=True)
    shutil.rmtree(work)


@functools.cache
def fetch() -> None:
    if _SHIM.exists():  # It is made last.
        return
    print(f"Fetching Mesa and SwiftShader into {HOME}", flush=True)
    _unpack_packages()
    headers = [f"-I{_ROOT}/usr/include{folder}" for folder in ("", "/libdrm")]
    source = Path(__file__).with_name("i915.c")
    subprocess.run(["cc", "-Wall", "-O1", "-shared", "-fPIC", *headers, source, "-o", _SHIM], check=True)


def environment(name: str) -> dict[str, str]:
    """For a process whose only Vulkan device is one of `COMPILERS`, or "swiftshader", which executes."""
    fetch()
    if name == "swiftshader":
        return {**os.environ, "VK_DRIVER_FILES": str(_ROOT / "usr/lib/chromium/vk_swiftshader_icd.json")}
    (manifest,) = _ROOT.glob(f"usr/share/vulkan/icd.d/{'intel' if name in INTEL else 'radeon'}_icd*.json")
    gpu = {"I915_GPU": INTEL[name], "LD_PRELOAD": str(_SHIM)} if name in INTEL else {"RADV_FORCE_FAMILY": AMD[name]}
    return {
        **os.environ,
        **gpu,
        "VK_DRIVER_FILES": str(manifest),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(_LIBRARIES)])),
        "MESA_SHADER_CACHE_DISABLE": "true",
        "DEVFW_VULKAN_VALIDATE": "0",
    }
