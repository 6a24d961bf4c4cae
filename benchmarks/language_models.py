"""The shapes of SmolLM2 and Llama 2 with seeded random weights, as transformers models, folders and GGUF files."""

import functools
import json
from pathlib import Path

import numpy as np
import torch
import transformers

_COMMON = {"vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"135M": (576, 1536, 30, 9, 3), "1.7B": (2048, 8192, 24, 32, 32)}
SHAPES |= {"7B": (4096, 11008, 32, 32, 32), "tiny": (128, 256, 2, 2, 2)}
_LLAMA_2 = {"vocab_size": 32000, "max_position_embeddings": 4096, "tie_word_embeddings": False}
_SPECIAL = ["<unk>", "<s>", "</s>"]

_GROUP = 32
_SHIFT = 1009 * _GROUP
# With equal gains, attention averages the text away, and the model repeats one token, which would check nothing.
_NORM_GAINS = {"input_layernorm": 0.5, "post_attention_layernorm": 2.0, "norm": 1.0}
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


def _random_values(count: int) -> np.ndarray:
    """Values that halves hold exactly, and that 4 bits in groups of 32 do too, in devfw's format and in Q4_0.

    Every contender, at every width, then has the same model but for the 8-bit rounding of the output layer, and one
    reference checks them all.
    """
    random = np.random.default_rng(0)
    steps = random.integers(-7, 8, (count // _GROUP, _GROUP), np.int8)
    steps[np.arange(len(steps)), random.integers(0, _GROUP, len(steps))] = -8
    return (steps * random.choice(np.float32([-1, 1]) / 256, (len(steps), 1))).ravel()


def random_model(shape: str, dtype: torch.dtype) -> transformers.PreTrainedModel:
    """Its matrices are overlapping windows of one random array, which takes a second to make at any size."""
    common = _COMMON | (_LLAMA_2 if shape in ("7B", "tiny") else {})
    config = transformers.LlamaConfig(**common, **dict(zip(_FIELDS, SHAPES[shape], strict=True)))
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    sizes = {name: parameter.shape for name, parameter in model.named_parameters()}
    values = torch.from_numpy(_random_values(max(size.numel() for size in sizes.values()) + _SHIFT * len(sizes)))
    values = values.to(dtype)
    weights = {
        name: values[index * _SHIFT :][: size.numel()].view(size)
        if len(size) > 1
        else torch.full(size, _NORM_GAINS[name.split(".")[-2]], dtype=dtype)
        for index, (name, size) in enumerate(sizes.items())
    }
    model.load_state_dict(weights, strict=False, assign=True)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval().requires_grad_(False)


def _words(count: int) -> list[str]:
    return [*_SPECIAL, *(f"t{token}" for token in range(len(_SPECIAL), count))]


def write_folder(model: transformers.PreTrainedModel, path: Path) -> None:
    """With a file for each tensor, as `save_pretrained` refuses weights that overlap."""
    import safetensors.torch
    import tokenizers

    model.config.dtype = model.dtype
    model.config.save_pretrained(path)
    files = {name: f"{name}.safetensors" for name, _ in model.named_parameters()}
    for name, weight in model.named_parameters():
        safetensors.torch.save_file({name: weight.clone()}, path / files[name])
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    vocabulary = {word: token for token, word in enumerate(_words(model.config.vocab_size))}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, _SPECIAL[0]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(path)


def write_gguf(model: transformers.PreTrainedModel, width: str, path: Path) -> None:
    """`width` is "fp16" or "int4"."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_words(config.vocab_size))
    writer.add_add_bos_token(False)

    @functools.cache
    def all_blocks(kind: gguf.GGMLQuantizationType) -> np.ndarray:
        """Of the one array that the matrices are windows of."""
        values = torch.empty(0, dtype=model.dtype).set_(model.lm_head.weight.untyped_storage())
        pieces = values.split(1 << 20)  # `quantize` is quick only on long rows.
        blocks = np.concatenate([gguf.quantize(piece.float().numpy(), kind) for piece in pieces])
        return blocks.reshape(len(values) // _GROUP, -1)

    for name, weight in model.named_parameters():
        parts, kind = name.split("."), None
        data = (weight.float() if weight.ndim == 1 else weight.half()).numpy()
        if weight.ndim == 2 and width == "int4":  # devfw keeps the output layer in 8 bits.
            kind = gguf.GGMLQuantizationType["Q8_0" if weight is model.lm_head.weight else "Q4_0"]
            blocks = all_blocks(kind)[weight.storage_offset() // _GROUP :][: weight.numel() // _GROUP]
            data = blocks.reshape(len(weight), -1)
        if parts[-2] in ("q_proj", "k_proj"):  # llama.cpp rotates neighbours, and transformers rotates halves.
            data = data.reshape(-1, 2, config.head_dim // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        label = (f"blk.{parts[2]}." if parts[1] == "layers" else "") + f"{_GGUF_NAMES[parts[-2]]}.weight"
        writer.add_tensor(label, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
