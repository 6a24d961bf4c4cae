"""The benchmarks' models, with seeded random weights, so that nothing is downloaded."""

from collections.abc import Callable

import torch
import transformers
from torch import nn

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]


class FirstOutput(nn.Module):
    """A Hugging Face model that returns one tensor, which every peer's exporter can handle."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return self.model(*args, return_dict=False)[0]


def _torchvision(name: str, stand_in: Callable[[], nn.Module] | None) -> nn.Module:
    """torchvision's model, or the same architecture from transformers where torchvision is missing."""
    try:
        import torchvision
    except ImportError:
        if stand_in is None:
            raise
        return FirstOutput(stand_in())
    return torchvision.models.get_model(name)


def _classifier(family: str, **config: object) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        settings = getattr(transformers, f"{family}Config")(num_labels=1000, **config)
        return getattr(transformers, f"{family}ForImageClassification")(settings)

    return make


def _minilm() -> nn.Module:
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return FirstOutput(transformers.BertModel(config, add_pooling_layer=False))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet50": lambda: _torchvision("resnet50", _classifier("ResNet")),
    "mobilenet_v2": lambda: _torchvision("mobilenet_v2", _classifier("MobileNetV2", tf_padding=False)),
    "mobilenet_v3": lambda: _torchvision("mobilenet_v3_large", None),
    "vit_b16": lambda: _torchvision("vit_b_16", _classifier("ViT")),
    "minilm": _minilm,
    "convnext_t": lambda: _torchvision("convnext_tiny", _classifier("ConvNext")),
}


class Picked(nn.Module):
    """One of a model's outputs."""

    def __init__(self, model: nn.Module, key: int | str) -> None:
        super().__init__()
        self.model, self.key = model, key

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[self.key]


def _vae_decoder() -> Example:
    """Stable Diffusion 1.5's, for a picture of 512 by 512."""
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return nn.Sequential(vae.post_quant_conv, vae.decoder), (torch.randn(1, 4, 64, 64),)


def _unet() -> Example:
    """Stable Diffusion 1.5's."""
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return FirstOutput(unet), (torch.randn(1, 4, 64, 64), torch.tensor([500]), torch.randn(1, 77, 768))


def _whisper_encoder() -> Example:
    """Whisper-small's, for 30 seconds of sound."""
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = transformers.WhisperConfig(
        d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072, decoder_attention_heads=12
    )
    return FirstOutput(WhisperEncoder(config)), (torch.randn(1, 80, 3000),)


def _tokens(batch: int, length: int) -> tuple[torch.Tensor, ...]:
    return torch.randint(1000, 30000, (batch, length)), torch.ones(batch, length, dtype=torch.int64)


def _bert_base() -> Example:
    return FirstOutput(transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)), _tokens(8, 384)


def _deeplab() -> Example:
    from torchvision.models.segmentation import deeplabv3_resnet50

    return Picked(deeplabv3_resnet50(weights_backbone=None), "out"), (torch.randn(1, 3, 520, 520),)


# Each has the one input size that it is measured at.
HEAVY: dict[str, Callable[[], Example]] = {
    "vae_decoder": _vae_decoder,
    "unet": _unet,
    "whisper_encoder": _whisper_encoder,
    "bert_base": _bert_base,
    "deeplabv3": _deeplab,
    "lstm": lambda: (Picked(nn.LSTM(512, 512, 2), 0), (torch.randn(200, 1, 512),)),
}


def _make_lifelike(module: nn.Module) -> None:
    """Default initial values hide errors: activations vanish, heads are zero, and residual branches are off."""
    for name, parameter in module.named_parameters():
        if "layer_scale" in name:
            parameter.fill_(0.1)
        elif parameter.ndim > 1 and not parameter.any():
            parameter.normal_(std=0.02)
        elif name.endswith(("bn3.weight", "layer.2.normalization.weight")):
            parameter.fill_(0.2)  # At 1, a random ResNet amplifies rounding errors as no trained one does.
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        module.train()(torch.randn(4, 3, 224, 224))


def build(name: str, batch: int = 1) -> Example:
    """The model in evaluation mode, and its inputs."""
    torch.manual_seed(0)
    if name in HEAVY:
        module, args = HEAVY[name]()
        _make_lifelike(module.requires_grad_(False))
        return module.eval(), args
    module = MODELS[name]().requires_grad_(False)
    _make_lifelike(module)
    if name == "minilm":
        return module.eval(), _tokens(batch, 128)
    return module.eval(), (torch.randn(batch, 3, 224, 224),)
