"""Finding Vulkan on macOS, and the C library on Windows."""

import sys
from pathlib import Path

import pytest

import devfw
from devfw_vulkan.driver import loader

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Linux's libraries stand in for the other system's")


def test_macos_takes_a_loader_before_moltenvk_and_a_chosen_sdk_first(tmp_path, monkeypatch):
    best_first = [
        tmp_path / name
        for name in (
            "chosen/lib/libvulkan.1.dylib",
            "brew/lib/libvulkan.1.dylib",
            "brew/lib/libMoltenVK.dylib",
            "VulkanSDK/1.4.321.0/macOS/lib/libMoltenVK.dylib",
            "VulkanSDK/1.3.296.0/macOS/lib/libMoltenVK.dylib",
        )
    ]
    for library in (*best_first, tmp_path / "VulkanSDK/1.4.321.0/macOS/lib/libvulkan.1.dylib"):
        library.parent.mkdir(parents=True, exist_ok=True)
        library.touch()
    for name, folder in {"HOME": "", "USERPROFILE": "", "VULKAN_SDK": "chosen"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setattr(loader, "_MACOS_PREFIXES", [tmp_path / "absent", tmp_path / "brew"])
    assert [library for library in loader.macos_libraries() if tmp_path in library.parents] == best_first


@linux_only
def test_a_model_runs_on_a_loader_that_the_system_does_not_find(vulkan, python, tmp_path, monkeypatch):
    devfw.Target.from_device(vulkan)
    real = next(word for word in Path("/proc/self/maps").read_text().split() if "/libvulkan.so" in word)
    for folder in ("decoy", "sdk/lib", "brew/lib"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "decoy/libvulkan.so.1").touch()  # The search by name ends at a file that does not open.
    (tmp_path / "sdk/lib/libvulkan.1.dylib").touch()
    (tmp_path / "brew/lib/libvulkan.1.dylib").symlink_to(real)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "decoy"), prepend=":")
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path / "sdk"))
    monkeypatch.setenv("HOMEBREW_PREFIX", str(tmp_path / "brew"))
    python(f"""
        import sys, devfw, pytest
        from tests.runtime.helpers import layer, layer_of, rows

        with pytest.raises(devfw.DeviceError, match="no Vulkan loader"):
            import devfw_vulkan.driver.api
        sys.platform = "darwin"
        import devfw_vulkan.driver.api
        sys.platform = "linux"
        assert abs(devfw.compile(layer(), device={vulkan!r}, strict=True)(rows()) - layer_of(rows())).max() < 1e-5
    """)


@linux_only
def test_c_functions_come_from_the_universal_runtime_on_windows(python, tmp_path, monkeypatch):
    """The stand-in's `sin` is really `cos`, so the answer tells which library was called."""
    monkeypatch.setenv("DEVFW_CACHE_DIR", str(tmp_path))
    script = """
        import ctypes, types
        import numpy as np
        from devfw.ir import ops
        from devfw_cpu import isa
        from devfw_cpu.codegen import jit
        from tests.cpu.graphs import Maker, plan_for

        class Runtime(dict):
            sin = True

        libraries = {"ucrtbase": Runtime(sin=ctypes.CDLL("libm.so.6").cos)}
        jit.ctypes = types.SimpleNamespace(**{**vars(ctypes), "CDLL": libraries.get})
        jit.sys = types.SimpleNamespace(platform="win32")
        m, x = Maker(), np.linspace(0, 3, 20)
        graph = m.graph(ops.pointwise("sin", m.given(x)))
        np.testing.assert_allclose(plan_for(graph, isa.GENERIC).run(m.arrays)[0], np.cos(x))
    """
    python(script)
    python(script)  # Now the code comes from the disk, and must be bound all the same.
