"""What fp16, int8 and int4 cost a language model in perplexity.

    python benchmarks/language_perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct distilbert/distilgpt2

The default text is the Python language reference, as it ships with Python for `help()`, under the PSF licence.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import devfw

SETTINGS = {
    "fp32": {"precision": "fp32"},
    "fp16": {"precision": "fp16"},
    "int8": {"precision": "fp16", "weights": "int8"},
    "int4": {"precision": "fp16", "weights": "int4"},
}


def windows_of(tokens: list[int], count: int, length: int) -> list[torch.Tensor]:
    """Evenly spaced, and never overlapping."""
    starts = range(0, len(tokens) - length + 1, max(length, len(tokens) // count))
    return [torch.tensor([tokens[start : start + length]]) for start in starts[:count]]


def perplexity(model: Callable, windows: list[torch.Tensor]) -> float:
    losses = [torch.nn.functional.cross_entropy(model(window).logits[0, :-1], window[0, 1:]) for window in windows]
    return math.exp(sum(losses) / len(losses))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    prose = "\n\n".join(
        dict.fromkeys(" ".join(part.split()) for page in topics.values() for part in page.split("\n\n"))
    )
    text = options.text.read_text("utf-8") if options.text else prose
    for name in options.models:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
        windows = windows_of(tokens, options.windows, options.length)
        module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        module.config.use_cache = False
        reference = perplexity(module, windows)
        print(f"{name}, {len(windows)} windows of {options.length} tokens\n  transformers {reference:.3f}", flush=True)
        program = devfw.export(module, (windows[0],))
        for label in options.settings:
            with devfw.compile(
                program, device=options.device, options={"cpu": {"threads": torch.get_num_threads()}}, **SETTINGS[label]
            ) as model:
                found = perplexity(model, windows)
            print(f"  {label:12} {found:.3f} {found / reference - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
