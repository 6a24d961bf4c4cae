"""Time int8 models on the cpu backend beside their float form, XNNPACK's int8 and ONNX Runtime's int8.

    python benchmarks/cpu_int8.py                         ResNet-50 and MobileNetV2, on every core
    python benchmarks/cpu_int8.py --dot-product vnni      without AMX
    python benchmarks/cpu_int8.py --models minilm         a model whose activations are quantized at run time

Each peer quantizes the model with its own tools, and devfw runs the same two files. The contenders take turns in one
process.
"""

import argparse
import itertools
import time
from pathlib import Path

import models
import numpy as np
import torch
from cpu import medians, with_exports
from cpu_peers import Run, Subject, onnx_file, run_onnxruntime, run_xnnpack, write_xnnpack

import devfw

CALIBRATION_SAMPLES = 4
# One value that rounds the other way changes many in the next layer, so two right answers differ by about as much as
# either differs from the float model. Unrelated answers differ by 1.4.
MOST_NOISE = 1.5


def is_dynamic(subject: Subject) -> bool:
    """Models of tokens are usually quantized at run time, and models of images beforehand."""
    return not subject.args[0].is_floating_point()


def samples(subject: Subject) -> list[tuple[torch.Tensor, ...]]:
    if is_dynamic(subject):
        return [subject.args]
    return [tuple(map(torch.randn_like, subject.args)) for _ in range(CALIBRATION_SAMPLES)]


def quantized_pte(subject: Subject) -> Path:
    def write(path: Path) -> None:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        config = xnnpack_quantizer.get_symmetric_quantization_config(
            is_per_channel=True, is_dynamic=is_dynamic(subject)
        )
        quantizer = xnnpack_quantizer.XNNPACKQuantizer()
        if is_dynamic(subject):
            quantizer.set_operator_type(torch.ops.aten.linear.default, config)
            quantizer.transform_for_annotation = lambda module: module  # It would turn a mask's indices into floats.
        else:
            quantizer.set_global(config)
        observed = prepare_pt2e(torch.export.export(subject.module, subject.args).module(), quantizer)
        for sample in samples(subject):
            observed(*sample)
        write_xnnpack(convert_pt2e(observed), subject.args, path)

    return subject.exported(".int8.pte", write)


def quantized_onnx(subject: Subject) -> Path:
    """Unsigned activations and signed weights, which is the fastest form for ONNX Runtime on x86."""

    def write(path: Path) -> None:
        import onnx
        from onnxruntime import quantization

        model = onnx.load(onnx_file(subject))
        del model.graph.value_info[:]  # The quantizer transposes weights, and then trips over their old shapes.
        if is_dynamic(subject):
            quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True)
            return
        names = [entry.name for entry in model.graph.input]
        feeds = (dict(zip(names, map(np.asarray, sample), strict=True)) for sample in samples(subject))

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> dict[str, np.ndarray] | None:
                return next(feeds, None)

        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(model, path, Reader(), per_channel=True, activation_type=unsigned)

    return subject.exported(".int8.onnx", write)


def contenders(subject: Subject, target: devfw.Target, threads: int) -> dict[str, Run]:
    placement, arrays = {"device": target, "strict": True, "options": {"threads": threads}}, subject.arrays
    pte, onnx = quantized_pte(subject), quantized_onnx(subject)
    in_float, of_pte, of_onnx = (devfw.load(path, **placement) for path in (onnx_file(subject), pte, onnx))
    return {
        "devfw float": lambda: in_float(*arrays),
        "devfw .pte": lambda: of_pte(*arrays),
        "XNNPACK": run_xnnpack(pte, subject, threads),
        "devfw .onnx": lambda: of_onnx(*arrays),
        "ONNX Runtime": run_onnxruntime(onnx, subject, threads),
    }


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def check(runs: dict[str, Run], expected: np.ndarray) -> str:
    """devfw must be as near to the float model as the peer is, and that near to the peer."""
    results, notes = {name: np.asarray(run()) for name, run in runs.items()}, []
    if not distance(results["devfw float"], expected) <= 1e-4:
        raise SystemExit("devfw is wrong in float")
    for ours, peer in (("devfw .pte", "XNNPACK"), ("devfw .onnx", "ONNX Runtime")):
        noise, error = distance(results[peer], expected), distance(results[ours], expected)
        apart = distance(results[ours], results[peer])
        notes.append(f"{ours} is {error:.3f} from float and {apart:.3f} from {peer}, which is {noise:.3f} from float")
        if not max(error, apart) <= min(MOST_NOISE * noise, 0.7):
            raise SystemExit(f"wrong: {notes[-1]}")
    return "; ".join(notes)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(models.MODELS), default=["resnet50", "mobilenet_v2"])
    parser.add_argument("--threads", nargs="+", type=int, default=[devfw.Target.from_device("cpu").attrs["cores"]])
    parser.add_argument("--isa", help="lower devfw's instruction set")
    parser.add_argument("--dot-product", help="lower devfw's instructions for bytes")
    parser.add_argument("--seconds", type=float, default=3, help="timed for each contender in each row")
    parser.add_argument("--rounds", type=int, default=6, help="turns into which those seconds are divided")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count processor time, for one thread on a busy machine"
    )
    parser.add_argument("--exports", type=Path, help="a folder that keeps the exported models between runs")
    return parser.parse_args()


def main(options: argparse.Namespace, exports: Path) -> None:
    lowered = {name: value for name in ("isa", "dot_product") if (value := getattr(options, name))}
    target, notes = devfw.Target.from_device("cpu").replace(**lowered), []
    print(target.to_json())
    for name, threads in itertools.product(options.models, options.threads):
        subject = Subject(*models.build(name), exports / f"{name}-1")
        runs = contenders(subject, target, threads)
        if not notes:
            columns = ["model", "threads", *(f"{who}, ms" for who in runs)]
            print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
        notes.append(f"{name}: {check(runs, subject.module(*subject.args).numpy())}.")
        times = medians(
            runs, options.seconds, options.rounds, time.process_time if options.cpu_time else time.perf_counter
        )
        print(f"| {name} | {threads} | {' | '.join(f'{each:.2f}' for each in times.values())} |", flush=True)
    print("Relative L2 distances:", *dict.fromkeys(notes), sep="\n")


if __name__ == "__main__":
    with_exports(main, arguments())
