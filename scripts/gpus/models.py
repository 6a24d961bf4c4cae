"""The graphs of the models that the report compiles. Layers that would repeat a pipeline are left out."""

import functools
from typing import Any

import numpy as np

import devfw
import devfw_vulkan
from devfw.ir import Graph
from scripts.gpus.drivers import HOME

_PICTURE = (np.zeros((1, 3, 224, 224), np.float32),)
# Each model's file, and its inputs.
MODELS = {
    "resnet50": ("resnet50", _PICTURE),
    "minilm": ("minilm", (np.zeros((1, 128), np.int64), np.ones((1, 128), np.int64))),
    "vit_b16": ("vit_b16", _PICTURE),
    "llama-step": ("language", range(1)),
    "llama-prompt": ("language", range(128)),
}


def _exported(name: str) -> devfw.Program:
    import torch
    import transformers as hub

    from benchmarks.models import FirstOutput
    from devfw.language.source import Source

    torch.manual_seed(0)
    if name == "language":  # The layers of Llama 3.2 1B.
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
        config = hub.LlamaConfig(
            vocab_size=8192, hidden_size=2048, intermediate_size=8192, num_hidden_layers=2, **heads
        )
        return Source(hub.LlamaForCausalLM(config).half().eval(), weights="int4").load()[0]
    if name == "minilm":
        config = hub.BertConfig(hidden_size=384, num_hidden_layers=2, num_attention_heads=12, intermediate_size=1536)
        module = hub.BertModel(config, add_pooling_layer=False)
    elif name == "vit_b16":
        module = hub.ViTForImageClassification(hub.ViTConfig(num_hidden_layers=2, num_labels=1000))
    else:
        module = hub.ResNetForImageClassification(hub.ResNetConfig(depths=[3] * 4, num_labels=1000))
    return devfw.export(FirstOutput(module).eval(), tuple(map(torch.from_numpy, MODELS[name][1])))


class Collector:
    """A backend that keeps the graphs which Vulkan's would get, and computes nothing."""

    INTERFACE_VERSION, OPSET_VERSION = devfw_vulkan.INTERFACE_VERSION, devfw_vulkan.OPSET_VERSION

    def __init__(self) -> None:
        self.graphs: list[Graph] = []

    @devfw.hookimpl
    def is_available(self) -> bool:
        return True

    @devfw.hookimpl
    def init(self, graph: Graph) -> Graph:
        self.graphs.append(graph)
        return graph

    @devfw.hookimpl
    def execute(self, handle: Graph) -> list[Any]:
        return [np.zeros(node.shape, node.dtype) for node in handle.outputs]

    @devfw.hookimpl
    def destroy(self) -> None:
        pass


@functools.cache
def _collector() -> Collector:
    devfw.register_backend("collector", collector := Collector())
    return collector


@functools.cache
def graphs(name: str, precision: str) -> list[Graph]:
    file, inputs = MODELS[name]
    path, collector = HOME / "models" / f"{file}.dfw", _collector()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _exported(file).save(path)
    collector.graphs = []
    settings = {"device": "collector", "precision": precision, "strict": True}
    if file == "language":
        with devfw.LanguageModel(path, context=2048, **settings) as language_model:
            list(language_model.tokens(inputs, max_new_tokens=1))
    else:
        with devfw.load(path, **settings) as model:
            model(*inputs)
    return collector.graphs[-1:]  # Loading may plan for the file's own examples first.
