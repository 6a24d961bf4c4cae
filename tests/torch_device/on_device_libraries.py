"""Pretrained models in other people's code, with only the device changed and no fallback. They are downloaded."""

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers

from benchmarks import torch_jobs

SENTENCES = [
    "Hello.",
    "Angela Merkel met Emmanuel Macron in Berlin.",
    "The quick brown fox jumps over the lazy dog, asleep in the garden of the United Nations since noon.",
    "Where is the nearest station?",
    "Siemens builds trains.",
]


def on_both(there, run):
    return run(there), run(torch.device("cpu"))


def test_sentence_transformers(there):
    encoder, name = pytest.importorskip("sentence_transformers").SentenceTransformer, "all-MiniLM-L6-v2"
    got, wanted = on_both(there, lambda on: encoder(name, device=on.type).encode(SENTENCES, batch_size=2))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_pipeline_finds_names(there):
    def find(device):
        found = transformers.pipeline("ner", "dslim/bert-base-NER", device=device)(SENTENCES[1:3])
        return [entity for sentence in found for entity in sentence]

    got, wanted = on_both(there, find)
    assert len(wanted) > 4
    assert got == [entity | {"score": pytest.approx(entity["score"], abs=1e-4)} for entity in wanted]


def test_a_pipeline_finds_objects(there):
    pytest.importorskip("timm")  # It needs torchvision.
    picture = PIL.Image.new("RGB", (320, 240), "skyblue")
    PIL.ImageDraw.Draw(picture).ellipse((100, 60, 220, 180), "orange", "black", 4)

    def find(device):
        pipeline = transformers.pipeline("object-detection", "facebook/detr-resnet-50", device=device)
        pipeline.image_processor.size = {"shortest_edge": 240, "longest_edge": 320}
        return pipeline(picture, threshold=0.0)

    got, wanted = on_both(there, find)
    assert [found["label"] for found in got] == [found["label"] for found in wanted]
    assert [x["score"] for x in got] == pytest.approx([x["score"] for x in wanted], abs=1e-3)
    assert np.abs(np.subtract(*([list(x["box"].values()) for x in each] for each in (got, wanted)))).max() <= 1


@pytest.mark.parametrize("beams", [1, 2])
def test_whisper(there, beams):
    name, time = "openai/whisper-tiny", np.arange(32_000) / 16_000
    sound = np.sin(2 * np.pi * 220 * time * (1 + time)) * np.sin(8 * time) ** 2
    features = transformers.AutoProcessor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")

    def transcribe(device):
        model = transformers.WhisperForConditionalGeneration.from_pretrained(name).to(device)
        return model.generate(features.input_features.to(device), num_beams=beams, max_new_tokens=8).tolist()

    got, wanted = on_both(there, transcribe)
    assert got == wanted != [[]]


@pytest.mark.parametrize("beams", [1, 3])
def test_t5(there, beams):
    name = "google-t5/t5-small"
    texts = [f"translate English to German: {sentence}" for sentence in SENTENCES[3:]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def translate(device):
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).to(device)
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        return model.generate(**inputs, num_beams=beams, max_new_tokens=12).tolist()

    got, wanted = on_both(there, translate)
    assert got == wanted
    assert tokenizer.decode(got[0], skip_special_tokens=True).startswith("Wo ist")


def test_a_diffusers_pipeline(there):
    diffusers = pytest.importorskip("diffusers")

    def paint(device):
        torch.manual_seed(0)
        blocks = {"block_out_channels": (32, 64), "layers_per_block": 1}
        unet = diffusers.UNet2DConditionModel(
            8,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=16,
            **blocks,
        )
        vae = diffusers.AutoencoderKL(3, 3, ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, **blocks)
        scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
        pipeline = diffusers.StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False)
        prompts = {name: torch.randn(1, 5, 16) for name in ("prompt_embeds", "negative_prompt_embeds")}
        generator = torch.Generator().manual_seed(0)
        return pipeline.to(device)(**prompts, num_inference_steps=3, generator=generator, output_type="np").images

    got, wanted = on_both(there, paint)
    assert wanted.std() > 0.01
    np.testing.assert_allclose(got, wanted, atol=1e-3)


@pytest.mark.parametrize(
    "job", [lambda: torch_jobs.resnet18(batch=4, side=40), lambda: torch_jobs.gpt(2, 16, 2, 64)], ids=["resnet", "gpt"]
)
def test_fifty_steps_of_adamw_follow_the_cpu(there, job):
    def losses(device):
        torch.manual_seed(0)
        return list(map(job()(device, lambda module: None), range(50)))

    got, wanted = on_both(there, losses)
    assert wanted[-1] < 0.95 * wanted[0]
    assert got[:3] == pytest.approx(wanted[:3], rel=1e-3)
    assert got == pytest.approx(wanted, rel=0.05)
