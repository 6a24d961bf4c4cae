"""Ordinary PyTorch programs, written as their libraries' manuals have them. Only the device is ours.

The models have the shapes of well-known ones and seeded random weights, so that nothing is downloaded. A job is made
on the CPU, and gives a function that moves it to a device and gives one that serves request number `n`.
"""

import random
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers

Serve = Callable[[int], Any]
Compile = Callable[[torch.nn.Module], None]
Start = Callable[[torch.device, Compile], Serve]

_WORDS = [f"w{number}" for number in range(30_000)]
_NEW_TOKENS = 32


def _tokenizer() -> Any:
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    return transformers.BertTokenizer({word: number for number, word in enumerate(vocabulary)})


def _sentences(request: int, count: int, longest: int) -> list[str]:
    draw = random.Random(request)
    return [" ".join(draw.choices(_WORDS, k=draw.randint(4, longest))) for _ in range(count)]


def _seeded(request: int) -> torch.Generator:
    return torch.Generator().manual_seed(request)


def sentences() -> Start:
    """all-MiniLM-L6-v2 on 256 sentences of 4 to 64 words, in batches of 32."""
    from sentence_transformers import SentenceTransformer

    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    with tempfile.TemporaryDirectory() as folder:
        for part in (transformers.BertModel(config), _tokenizer()):
            part.save_pretrained(folder)
        model = SentenceTransformer(folder, device="cpu")

    def start(device: torch.device, compile: Compile) -> Serve:
        compile(next(x for x in model.to(device).modules() if isinstance(x, transformers.BertModel)))
        return lambda request: model.encode(_sentences(request, 256, 64))

    return start


def entities() -> Start:
    """A pipeline with bert-base-NER on 8 sentences of 4 to 64 words, one at a time."""
    model, tokenizer = transformers.BertForTokenClassification(transformers.BertConfig(num_labels=9)), _tokenizer()

    def start(device: torch.device, compile: Compile) -> Serve:
        pipeline = transformers.pipeline("token-classification", model.eval(), tokenizer=tokenizer, device=device)
        compile(model)
        return lambda request: [x["score"] for found in pipeline(_sentences(request, 8, 64)) for x in found]

    return start


def detection() -> Start:
    """A pipeline with detr-resnet-50 on a photograph's 640 x 480 pixels, which it scales to 1066 x 800."""
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, num_labels=91))
    for name, buffer in model.named_buffers():
        if name.endswith("layer.2.normalization.weight"):
            buffer.fill_(0.2)  # At 1, a random ResNet amplifies rounding errors as no trained one does.

    def start(device: torch.device, compile: Compile) -> Serve:
        processor = transformers.DetrImageProcessor()
        pipeline = transformers.pipeline("object-detection", model.eval(), image_processor=processor, device=device)
        compile(model)

        def serve(request: int) -> Any:
            pixels = np.random.default_rng(request).integers(256, size=(480, 640, 3), dtype=np.uint8)
            return [found["score"] for found in pipeline(PIL.Image.fromarray(pixels), threshold=0.0)]

        return serve

    return start


def _generation(model: Any, inputs: Callable[[int], torch.Tensor], beams: int) -> Start:
    def start(device: torch.device, _: Compile) -> Serve:
        model.eval().to(device)
        lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        return lambda request: model.generate(inputs(request).to(device), num_beams=beams, **lengths).tolist()

    return start


def whisper(beams: int = 1) -> Start:
    """whisper-tiny on 30 s of sound, for 32 tokens."""
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(init_std=0.1))
    return _generation(model, lambda request: torch.randn(1, 80, 3000, generator=_seeded(request)), beams)


def t5(beams: int = 1) -> Start:
    """t5-small on 16 to 128 tokens, for 32 tokens."""
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0))
    model.shared.weight.data *= 0.02  # With larger embeddings, random weights only ever repeat the last token.

    def prompt(request: int) -> torch.Tensor:
        return torch.randint(2, 32_000, (1, random.Random(request).randint(16, 128)), generator=_seeded(request))

    return _generation(model, prompt, beams)


def diffusion() -> Start:
    """A DDIM pipeline with the UNet of ddpm-cifar10-32: four pictures in 10 steps."""
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
    )
    # Random weights do not denoise, so a schedule that adds little noise keeps the steps from amplifying errors.
    pipeline = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler(beta_end=0.002))
    pipeline.set_progress_bar_config(disable=True)

    def start(device: torch.device, compile: Compile) -> Serve:
        compile(pipeline.to(device).unet)
        return lambda request: pipeline(4, _seeded(request), num_inference_steps=10, output_type="np").images

    return start


def _training(model: Any, batches: list[tuple[torch.Tensor, torch.Tensor]]) -> Start:
    def start(device: torch.device, compile: Compile) -> Serve:
        compile(model.train().to(device))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)

        def step(request: int) -> float:
            inputs, labels = (tensor.to(device) for tensor in batches[request % len(batches)])
            loss = model(inputs, labels=labels).loss
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            return loss.item()

        return step

    return start


def resnet18(batch: int = 32, side: int = 224) -> Start:
    """A step of AdamW for ResNet-18 on 32 pictures."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    batches = [(torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))) for _ in range(4)]
    return _training(transformers.ResNetForImageClassification(config), batches)


def gpt(batch: int = 16, length: int = 256, layers: int = 6, width: int = 384) -> Start:
    """A step of AdamW for a GPT-2 of 6 layers of 384 and 8,192 words, on 16 texts of 256 tokens, without dropout."""
    sizes = {"n_layer": layers, "n_embd": width, "n_head": max(width // 64, 1), "n_positions": length}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=8192, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes, **rates)
    texts = [torch.randint(8192, (batch, length)) for _ in range(4)]
    return _training(transformers.GPT2LMHeadModel(config), [(text, text) for text in texts])


JOBS: dict[str, Callable[[], Start]] = {
    "sentences": sentences,
    "entities": entities,
    "detection": detection,
    "whisper": whisper,
    "whisper_beams": lambda: whisper(4),
    "t5": t5,
    "t5_beams": lambda: t5(4),
    "diffusion": diffusion,
    "resnet18": resnet18,
    "gpt": gpt,
}
# torch.compile traces `generate`'s growing cache anew again and again, whatever the backend.
COMPILED = ("sentences", "entities", "detection", "diffusion", "resnet18", "gpt")
TRAINING = ("resnet18", "gpt")
