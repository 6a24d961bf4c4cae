"""A GGUF file gives the logits that transformers gives with the same weights."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers

import devfw
from devfw.frontends.gguf.blocks import PACKERS
from devfw.language.gguf import Gguf
from tests.gguf.writing import add_vocabulary, write_gguf
from tests.language.tiny import greedy, logits_after, some_tokens, tiny_model, tiny_tokenizer

KINDS = ["F32", "F16", "BF16", *PACKERS]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.1}
HEADS = {"num_key_value_heads": 2, "head_dim": 32}
ORIGINAL = {"original_max_position_embeddings": 32, "rope_theta": 500.0}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **ORIGINAL,
            }
        },
    ),
    "mistral": ("mistral", {}),
    "ministral3": (
        "ministral3",
        {
            **HEADS,
            "max_position_embeddings": 64,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 500.0,
                "factor": 8.0,
                "original_max_position_embeddings": 8,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.3,
            },
        },
    ),
    "qwen3_5": ("qwen3_5_text", {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 8}),
    "mixtral": ("mixtral", {}),
    "qwen2": (
        "qwen2",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}, "max_position_embeddings": 128},
    ),
    "qwen3": ("qwen3", HEADS),
    "qwen3_moe": (
        "qwen3_moe",
        {**HEADS, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma": ("gemma", HEADS),
    "gemma2": ("gemma2", {}),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "layer_types": None,
            "query_pre_attn_scalar": 16,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "phi2": ("phi", {}),
    "phi3": ("phi3", {}),
    "phi4_mini": (
        "phi3",
        {
            "num_key_value_heads": 2,
            "original_max_position_embeddings": 32,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
                "long_factor": [4.0] * 6,
                **ORIGINAL,
            },
        },
    ),
}
TEXT = some_tokens(11)


@torch.no_grad()
def varied(architecture, **changes):
    """Biases and the gains of norms start out all alike, which would hide a mix-up."""
    module = tiny_model(architecture, **changes)
    for parameter in module.parameters():
        parameter += 0.2 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
    return module


@torch.no_grad()
def assert_same_logits(path, module, device, precision="fp32", tolerance=1e-4):
    wanted = module(torch.tensor([TEXT])).logits[0].numpy()
    with devfw.LanguageModel(path, device=device, precision=precision, context=32) as model:
        for length in (10, 11):
            error = np.abs(logits_after(model, TEXT[:length]) - wanted[length - 1]).max()
            assert error < tolerance * np.abs(wanted).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_architecture(name, tmp_path):
    module = varied(MODELS[name][0], **MODELS[name][1])
    assert_same_logits(write_gguf(module, tmp_path / "m.gguf", ["Q5_K"]), module, "reference")


@pytest.fixture(scope="module")
def of_every_type(tmp_path_factory):
    module, path = varied("llama", **WIDE), tmp_path_factory.mktemp("gguf") / "m.gguf"
    write_gguf(module, path, KINDS[::-1], lambda writer: add_vocabulary(writer, tiny_tokenizer()))
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == set(KINDS)
    return path, module


def test_a_file_with_every_type(of_every_type):
    assert_same_logits(*of_every_type, "reference")


@pytest.mark.slow
@pytest.mark.against_reference
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_every_type_on_every_device(of_every_type, device, precision, tolerance):
    assert_same_logits(*of_every_type, device, precision, tolerance)


@pytest.mark.slow
def test_a_converted_file_is_as_small_and_chats(of_every_type, tmp_path):
    from typer.testing import CliRunner

    from devfw.cli import app

    (path, module), tokenizer = of_every_type, tiny_tokenizer()
    result = CliRunner().invoke(app, ["convert", str(path), str(tmp_path / "m.dfw")])
    assert result.exit_code == 0, result.output
    stored = devfw.Program.read(tmp_path / "m.dfw").weights
    assert sum(array.nbytes for array in stored.values()) < 1.03 * path.stat().st_size
    wanted = greedy(module, tokenizer("<user>Hé<assistant>")["input_ids"], 6)
    with devfw.LanguageModel(tmp_path / "m.dfw", device="reference", precision="fp32") as model:
        assert model.generate("Hé", max_new_tokens=6, temperature=0) == tokenizer.decode(
            wanted, skip_special_tokens=True
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda writer: writer.tensors[0].pop("blk.0.ffn_up.weight"), "lacks the tensor blk.0.ffn_up.weight"),
        (
            lambda writer: writer.add_tensor("blk.0.attn_q_norm.weight", np.ones(16, np.float32)),
            "attn_q_norm.*no place",
        ),
        (lambda writer: writer.kv_data[0].pop("llama.block_count"), "lacks llama.block_count"),
        (lambda writer: writer.add_block_count(1 << 20), "lacks the tensor blk.1048575"),
        (lambda writer: writer.add_head_count(0), "head_count cannot be 0"),
        (lambda writer: writer.add_head_count_kv([2, 4]), r"\[2, 4\] for llama.attention.head_count_kv"),
        (lambda writer: writer.add_feed_forward_length(64), r"ffn_gate.weight has the shape \[96, 64\]"),
        (lambda writer: writer.add_string("general.architecture", "rwkv7"), "architecture 'rwkv7'"),
    ],
)
def test_a_model_that_does_not_add_up_is_refused(change, message, tmp_path):
    path = write_gguf(tiny_model(), tmp_path / "m.gguf", change=change)
    with pytest.raises(devfw.Error, match=message):
        Gguf(str(path)).module()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp on the PATH")
def test_a_model_that_llama_cpp_quantized_chats(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    write_gguf(module, tmp_path / "16.gguf", ["F16"], lambda writer: add_vocabulary(writer, tokenizer, "smollm"))
    subprocess.run(["llama-quantize", "16.gguf", "4.gguf", "Q4_K_M"], cwd=tmp_path, check=True, capture_output=True)
    text = "It's 12345 km,  naïve 日本\n\n  <|im_end|>x"
    assert Gguf(str(tmp_path / "4.gguf")).tokenizer()(text)["input_ids"] == tokenizer(text)["input_ids"]
    with devfw.LanguageModel(tmp_path / "4.gguf", device="cpu") as model:
        assert "Paris" in model.generate("What is the capital of France?", max_new_tokens=20, temperature=0)
