"""GGUF files of transformers models, laid out as llama.cpp's converter does it."""

import itertools
import json

import gguf
import numpy as np
import torch

KINDS = gguf.GGMLQuantizationType
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{name: name for name in ("qwen2", "qwen3", "gemma", "gemma2", "phi3")},
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "gemma3_text": "gemma3",
    "phi": "phi2",
}
# The package cannot quantize these, so their blocks are random bytes around halves that give weights near 0.1.
_HALVES = {"Q4_K": {0: 3e-4, 2: 2.2e-3}, "Q5_K": {0: 1.5e-4, 2: 2.2e-3}, "Q6_K": {208: 5e-5}}


def quantized(values, kind, random):
    if kind not in _HALVES:
        return gguf.quantize(values, KINDS[kind])
    size, nbytes = gguf.GGML_QUANT_SIZES[KINDS[kind]]
    blocks = random.integers(0, 256, (values.size // size, nbytes), np.uint8)
    for start, usual in _HALVES[kind].items():
        blocks[:, start : start + 2] = np.float16(usual * random.uniform(0.7, 1.3, (len(blocks), 1))).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def add_settings(writer, model):
    config, rope = model.config, model.config.rope_parameters
    rope = rope.get("full_attention", rope)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(rotated := int(head * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope["rope_theta"])
    for name, add in {
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "layer_norm_eps": writer.add_layer_norm_eps,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "linear_conv_kernel_dim": writer.add_ssm_conv_kernel,
        "linear_key_head_dim": writer.add_ssm_state_size,
        "linear_num_key_heads": writer.add_ssm_group_count,
        "linear_num_value_heads": writer.add_ssm_time_step_rank,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
    }.items():
        if value := getattr(config, name, None):
            add(value)
    if config.model_type == "qwen3_5_text":
        writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_sections([rotated // 2, 0, 0, 0])
    if config.model_type == "ministral3":
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
    if "original_max_position_embeddings" in rope and rope["rope_type"] != "llama3":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, rotated, 2) / rotated)
        writer.add_tensor("rope_freqs.weight", np.float32(plain / model.model.rotary_emb.inv_freq.numpy()))
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for end in ("long", "short"):
            writer.add_tensor(f"rope_factors_{end}.weight", np.float32(rope[f"{end}_factor"]))


def add_vocabulary(writer, tokenizer, family="default"):
    """`tokenizer` is a byte-level one of transformers."""
    words = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(family)
    writer.add_token_list(words)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else 1 for token in range(len(words))])
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def _tensors(model, architecture):
    """Each tensor's name, with the part of a parameter that it holds."""
    (key,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(key, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            kinds = ["gate", "up"] if name.endswith("gate_up_proj") else ["down"]
            for kind, part in zip(kinds, parameter.chunk(len(kinds), 1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{kind}_exps.weight", part
        else:
            yield names.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias")), parameter


def _places(name, shape, config):
    """For each element of a tensor, where it lies in the parameter."""
    places, kind = np.arange(np.prod(shape)).reshape(shape), name.removesuffix(".weight").split(".")[2:]
    if ARCHITECTURES[config.model_type] in ("llama", "mistral3") and kind[:1] in (["attn_q"], ["attn_k"]):
        return places.reshape(-1, 2, config.head_dim // 2, *shape[1:]).swapaxes(1, 2).reshape(shape)
    if config.model_type != "qwen3_5_text" or not kind or kind == ["ssm_norm"]:
        return places
    keys, each = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads
    if kind == ["ssm_out"]:
        return places.reshape(shape[0], keys, each, -1).swapaxes(1, 2).reshape(shape)
    if kind[0].startswith(("ssm_", "attn_qkv", "attn_gate")):
        values = places[2 * keys * config.linear_key_head_dim if kind[0] in ("attn_qkv", "ssm_conv1d") else 0 :]
        values[:] = values.reshape(keys, each, -1).swapaxes(0, 1).reshape(values.shape)
    return places.squeeze()


@torch.no_grad()
def write_gguf(model, path, kinds=("F32",), change=lambda writer: None, **options):
    """Matrices take `kinds` in turn. `model` is left with the weights that the package `gguf` reads back."""
    architecture, random = ARCHITECTURES[model.config.model_type], np.random.default_rng(0)
    writer, turns = gguf.GGUFWriter(path, architecture, **options), itertools.cycle(kinds)
    add_settings(writer, model)
    for name, part in _tensors(model, architecture):
        kind = next(turns) if part.ndim > 1 and "gate_inp" not in name and "conv1d" not in name else "F32"
        kind = "Q5_0" if kind.endswith("_K") and part.shape[-1] % 256 else kind
        places, values = _places(name, part.shape, model.config), part.numpy().flatten()
        data = quantized(values[places], kind, random)
        values[places] = gguf.dequantize(data, KINDS[kind])
        part.copy_(torch.from_numpy(values).reshape(part.shape))
        if architecture.startswith(("gemma", "qwen35")) and name.endswith("norm.weight") and "ssm" not in name:
            data = data + 1
        writer.add_tensor(name, -np.exp(data) if name.endswith("ssm_a") else data, raw_dtype=KINDS[kind])
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
