"""Tiny random language models, and a tokenizer for them."""

import numpy as np
import tokenizers
import torch
import transformers

from devfw.language.sampling import Sampling
from devfw.language.text import Ending

VOCABULARY = 264
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 300,
    "initializer_range": 0.2,  # Large enough that attention is sharp, so that a wrong key changes the answer.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {**_GROUPED, "tie_word_embeddings": True},
    "gpt2": {},
    "mistral": {**_GROUPED, "sliding_window": 5},
    "gemma2": {**_GROUPED, **_ALTERNATING, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3_text": {**_GROUPED, **_ALTERNATING},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "phi": {},
    "phi3": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "olmo2": {},
    "granite": {},
    "cohere": {},
    "starcoder2": {"num_key_value_heads": 2},
    "gpt_bigcode": {},
    "stablelm": {"num_key_value_heads": 2},
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "gpt_oss": {**_GROUPED, **_ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gptj": {"rotary_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "bloom": {},
    "falcon": {},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 8},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 96,
        "mamba_n_heads": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
    "qwen3_5_text": {
        **_GROUPED,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def tiny_model(architecture="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **_SIZES | ARCHITECTURES.get(architecture, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def tiny_tokenizer():
    """One token for each byte, so that a character may span several."""
    special = ["<pad>", "<s>", "</s>", "<user>", "<assistant>", "<a>", "<b>", "<c>"]
    words = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: token for token, word in enumerate(words)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    template = "{% for message in messages %}<user>{{ message.content }}{% endfor %}<assistant>"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)


def some_tokens(count, seed=0):
    return torch.randint(8, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def greedy(module, prompt, count):
    """What transformers gives, with no token taken for the end."""
    text = list(prompt)
    for _ in range(count):
        text.append(int(module(torch.tensor([text]), use_cache=False).logits[0, -1].argmax()))
    return text[len(prompt) :]


def logits_after(model, text):
    """What a LanguageModel gives for one more token. It reads only what its cache lacks."""
    engine, taken = model._engine, []
    answer = engine.answer(text, Sampling(1, temperature=1), Ending.of(()), as_text=False)
    take = answer.take
    answer.take = lambda logits: (taken.append(np.array(logits)), take(logits))
    list(engine.parts(answer))
    return taken[0]
