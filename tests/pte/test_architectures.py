"""Library architectures, exported now by ExecuTorch itself. These run only where it is installed."""

import numpy as np
import pytest

import devfw

pytestmark = pytest.mark.slow

TEXT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
# The class in transformers, its configuration, and the side of an image or the length of a text.
ARCHITECTURES = {
    "resnet50": ("ResNetForImageClassification", {"num_labels": 1000}, 224),
    "minilm": ("BertModel", MINILM, 128),
    "bert": ("BertModel", TEXT, 12),
    "gpt2": ("GPT2Model", {"n_embd": 32, "n_layer": 2, "n_head": 4, "use_cache": False}, 12),
    "llama": ("LlamaModel", TEXT | {"num_key_value_heads": 2, "use_cache": False}, 12),
    "t5": ("T5EncoderModel", {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}, 12),
    "vit": ("ViTModel", TEXT | {"image_size": 32, "patch_size": 8}, 32),
    "convnext": ("ConvNextModel", {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}, 32),
    "mobilenet": ("MobileNetV2Model", {"depth_multiplier": 0.35}, 33),
    "swin": ("SwinModel", {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4}, 32),
}
DYNAMIC = ("bert",)  # The exporter takes minutes over a dynamic model.
CASES = [(name, "xnnpack") for name in ARCHITECTURES] + [("convnext", "vulkan")]


def build(name, torch):
    transformers = pytest.importorskip("transformers")
    class_name, settings, size = ARCHITECTURES[name]
    model_class = getattr(transformers, class_name)

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model_class(model_class.config_class(**settings))

        def forward(self, x, mask=None):
            return self.model(x, **({} if mask is None else {"attention_mask": mask}), return_dict=False)[0]

    torch.manual_seed(0)
    module = FirstOutput().requires_grad_(False)
    if model_class.main_input_name == "input_ids":
        shapes = [(2, size), (3, 7)] if name in DYNAMIC else [(1, size)]
        return module.eval(), [
            (torch.randint(0, 99, s), (torch.arange(s[1]) < s[1] - 2).long().repeat(s[0], 1)) for s in shapes
        ]
    # Without real statistics, and with every residual branch at full strength, the activations vanish or explode.
    for key, layer in module.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.fill_(0.2 if key.endswith(("2.normalization", "reduce_1x1.normalization")) else 1)
    module.train()(torch.randn(8, 3, size, size))
    return module.eval(), [(torch.randn(1, 3, size, size),)]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def exported(request, tmp_path_factory):
    """The file, and pairs of inputs and eager PyTorch's output."""
    name, lowering = request.param
    torch, exir = pytest.importorskip("torch"), pytest.importorskip("executorch.exir")
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    module, inputs = build(name, torch)
    sizes = {0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("length", max=16)}
    program = torch.export.export(module, inputs[0], dynamic_shapes=(sizes, sizes) if name in DYNAMIC else None)
    partitioner = XnnpackPartitioner() if lowering == "xnnpack" else VulkanPartitioner()
    path = tmp_path_factory.mktemp(name) / "model.pte"
    path.write_bytes(exir.to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer)
    yield path, [([x.numpy() for x in args], module(*args).numpy()) for args in inputs]
    path.unlink()


def test_an_architecture_runs_strictly(exported, device):
    path, calls = exported
    with devfw.load(path, device=device, strict=True) as model:
        for inputs, expected in calls:
            assert np.linalg.norm(model(*inputs) - expected) < 1e-4 * np.linalg.norm(expected)
