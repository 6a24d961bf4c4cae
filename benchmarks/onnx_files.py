"""ONNX files beside the same module through `devfw.compile`, and a voice beside ONNX Runtime. Every output is checked.

python -m benchmarks.onnx_files --device vulkan:0 [resnet50 minilm piper]

The modules need torch, transformers and onnxscript. piper needs onnxruntime, onnxruntime-ep-webgpu and huggingface_hub.
Each contender gets two passes of freshly drawn sentences, from host arrays to a host array.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import devfw
from devfw.support.timing import median_seconds

_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SAMPLE_RATE = 22_050
_MODULE_BOUND, _VOICE_BOUND = 1e-4, 1e-2  # Of the relative L2 error. The vocoder amplifies rounding errors.
_ROUNDS = 3  # The two ways to a module take turns, so that a drifting clock meets both.

Feed = dict[str, np.ndarray]


def _error(got: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) if got.shape == wanted.shape else np.inf


def compare_module(name: str, device: str, warm_up: float) -> bool:
    import torch

    from benchmarks.models import build

    module, args = build(name)
    arrays, wanted = [x.numpy() for x in args], module(*args).numpy()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(module, args, path := Path(folder, "model.onnx"), verbose=False)
        place = {"device": device, "strict": True}
        with devfw.load(path, **place) as from_onnx, devfw.compile(module, args, **place) as from_module:
            calls = [lambda model=model: model(*arrays) for model in (from_onnx, from_module)]
            error = max(_error(call(), wanted) for call in calls)
            rounds = [[median_seconds(call, warm_up=warm_up) for call in calls] for _ in range(_ROUNDS)]
    read, compiled = map(statistics.median, zip(*rounds, strict=True))
    times = f"{read * 1e3:.3f} ms from ONNX, {compiled * 1e3:.3f} ms from the module"
    print(f"{name}: {times}, ratio {read / compiled:.2f}, error {error:.0e}", flush=True)
    return error < _MODULE_BOUND


def _sentence(random: np.random.Generator, most: int) -> Feed:
    """Random phonemes, framed and padded as piper does it. With no noise, all contenders make the same sound."""
    phonemes = random.integers(14, 130, random.integers(most // 8, most + 1))
    ids = np.concatenate([[1, 0], np.stack([phonemes, 0 * phonemes], 1).ravel(), [2]])
    return {"input": ids[None], "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}


def _webgpu(path: str) -> Any:
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as provider

    ort.register_execution_provider_library("webgpu", provider.get_library_path())
    found = [one for one in ort.get_ep_devices() if one.ep_name == provider.get_ep_name()]
    if not found:
        raise RuntimeError("the provider finds no GPU")
    options = ort.SessionOptions()
    options.add_provider_for_devices(found[:1], {})
    return ort.InferenceSession(path, options)


def compare_voice(path: str, device: str, count: int, most: int) -> bool:
    import onnxruntime as ort

    random = np.random.default_rng(0)
    sentences = [_sentence(random, most) for _ in range(2 * count)]
    contenders: dict[str, Callable[[], Any]] = {
        "ONNX Runtime, CPU": lambda: ort.InferenceSession(path, providers=["CPUExecutionProvider"]),
        f"devfw, {device}": lambda: devfw.onnx.InferenceSession(path, device=device, strict=True),
        "ONNX Runtime, WebGPU": lambda: _webgpu(path),
    }
    wanted, is_right = None, True
    for name, start in contenders.items():
        times, sounds = [], []
        try:
            session = start()
            for feed in sentences:
                before = time.perf_counter()
                sounds.append(session.run(None, feed)[0])
                times.append(time.perf_counter() - before)
        except Exception as error:  # A peer that cannot run the voice is a result too.
            print(f"piper on {name} failed: {error}")
            is_right = False
            continue
        wanted = wanted or sounds
        error = max(map(_error, sounds, wanted))
        first, second = sum(times[:count]), sum(times[count:])
        speech = sum(sound.size for sound in sounds[count:]) / _SAMPLE_RATE
        pace = f"{second / count * 1e3:.1f} ms a sentence, {speech / second:.0f} times real time"
        print(f"piper on {name}: {pace}, first pass {first:.1f} s, error {error:.0e}", flush=True)
        is_right &= error < _VOICE_BOUND
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["resnet50", "minilm", "piper"])
    parser.add_argument("--device", default="vulkan:0")
    parser.add_argument("--voice", metavar="FILE", help="by default, en_US-ljspeech-medium is downloaded")
    parser.add_argument("--sentences", type=int, default=40, help="in each pass")
    parser.add_argument("--phonemes", type=int, default=160, help="the most in a sentence; the least is an eighth")
    parser.add_argument("--warm-up", type=float, default=2.0, metavar="SECONDS")
    options = parser.parse_args()
    print(devfw.Target.from_device(options.device))
    are_right = [compare_module(name, options.device, options.warm_up) for name in options.models if name != "piper"]
    if "piper" in options.models:
        if options.voice is None:
            from huggingface_hub import hf_hub_download

            options.voice = hf_hub_download(*_VOICE)
        are_right.append(compare_voice(options.voice, options.device, options.sentences, options.phonemes))
    sys.exit(not all(are_right))


if __name__ == "__main__":
    main()
