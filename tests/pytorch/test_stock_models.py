"""Models as their libraries give them, run strictly against eager PyTorch. The pretrained ones are downloaded."""

import pytest
import torch

import devfw
from tests.pytorch.checks import eager, relative_error

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def image():
    """Smooth, as photographs are."""
    return {"pixel_values": torch.nn.functional.interpolate(torch.randn(1, 3, 28, 28), (224, 224), mode="bilinear")}


def padded_text(batch=3, length=21):
    mask = torch.arange(length) < torch.linspace(length, 1 + length // 3, batch)[:, None]
    return {"input_ids": torch.randint(1000, 20000, (batch, length)) * mask, "attention_mask": mask.long()}


def decoder_start():
    return {"decoder_input_ids": torch.randint(0, 20000, (1, 5))}


# The class of transformers that loads each model, and its inputs.
PRETRAINED = {
    "microsoft/resnet-50": ("AutoModelForImageClassification", image),
    MINILM: ("AutoModel", padded_text),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", image),
    "facebook/dinov2-small": ("AutoModel", image),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", padded_text),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", lambda: padded_text(1) | decoder_start()),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        lambda: {"input_features": torch.randn(1, 80, 3000) / 2} | decoder_start(),
    ),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", lambda: {"input_values": torch.randn(1, 16000)}),
}
TORCHVISION = ("convnext_tiny", "swin_t", "swin_v2_t", "efficientnet_b0", "deeplabv3_resnet50")


def pretrained(name):
    import transformers

    return getattr(transformers, PRETRAINED[name][0]).from_pretrained(name)


def without_cache(output):
    return {key: value for key, value in output.items() if key != "past_key_values"}


@pytest.fixture(scope="module", params=PRETRAINED)
def hub_model(request):
    """The name, the program, its inputs and eager's answer. Every device shares them."""
    torch.manual_seed(0)
    module, inputs = pretrained(request.param), PRETRAINED[request.param][1]()
    return request.param, devfw.export(module, (), inputs), inputs, without_cache(eager(module, **inputs))


def test_pretrained_model(hub_model, device):
    name, program, inputs, expected = hub_model
    bounds = {"native": 1e-4, "fp16": 1e-2} if name in ("microsoft/resnet-50", MINILM) else {"native": 1e-4}
    for precision, bound in bounds.items():
        with devfw.compile(program, device=device, precision=precision, strict=True) as model:
            error = relative_error(model(**inputs), expected)
        print(f"{name} on {device}, {precision}: relative error {error:.1e}")
        assert error <= bound


def test_minilm_takes_any_batch_and_length_from_an_example_of_one(device):
    torch.manual_seed(0)
    module, example = pretrained(MINILM), padded_text(1, 8)
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    shapes = dict.fromkeys(example, axes)
    with devfw.compile(module, (), example, dynamic_shapes=shapes, device=device, strict=True) as model:
        for inputs in (padded_text(1, 1), padded_text(5, 13), padded_text(2, 70)):
            assert relative_error(model(**inputs), eager(module, **inputs)) <= 1e-4


def calibrated(module):
    """With default statistics a random network's activations vanish, which would hide any error."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.data.uniform_(0.2, 0.6)  # At 1, rounding errors grow from layer to layer.
        if hasattr(layer, "layer_scale"):
            layer.layer_scale.data.fill_(0.1)
    eager(module.train(), torch.cat([image()["pixel_values"] * scale for scale in (0.5, 1, 1.5, 2)]))
    return module.eval()


@pytest.fixture(scope="module", params=TORCHVISION)
def vision_model(request):
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    no_download = {"weights_backbone": None} if request.param.startswith("deeplab") else {}
    module, x = calibrated(torchvision.models.get_model(request.param, **no_download)), image()["pixel_values"]
    return request.param, devfw.export(module, (x,)), x, eager(module, x)


def test_torchvision_model(vision_model, device):
    name, program, x, expected = vision_model
    with devfw.compile(program, device=device, strict=True) as model:
        error = relative_error(model(x), expected)
    print(f"{name} on {device}: relative error {error:.1e}")
    assert error <= 1e-4
