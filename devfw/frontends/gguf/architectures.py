"""The config for transformers that a file's architecture and metadata stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.gguf.file import File

Config = dict[str, Any]

_LARGEST_SIZE = 1 << 25
_REQUIRED: Any = object()


class Settings:
    """The metadata of the file's own architecture."""

    def __init__(self, file: File) -> None:
        self.file, self.architecture = file, file.metadata.get("general.architecture")
        if not isinstance(self.architecture, str):
            raise ProgramError(f"{file.path} lacks general.architecture, so it holds no model")

    def get(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        key = f"{self.architecture}.{name}"
        if key not in self.file.metadata and default is _REQUIRED:
            raise ProgramError(f"{self.file.path} lacks {key}")
        value = self.file.metadata.get(key, default)
        if key in self.file.metadata and not isinstance(value, kind):
            raise Unsupported(f"{self.file.path} has {str(value)[:60]} for {key}, which devfw does not understand")
        return value

    def size(self, name: str, default: int | None = _REQUIRED) -> Any:
        """With a default of None, a size of 0 stands for none too."""
        value = self.get(name, int, default)
        if (value or default is not None) and not 0 < value <= _LARGEST_SIZE:
            raise ProgramError(f"{self.file.path} is damaged: {self.architecture}.{name} cannot be {value}")
        return value or None

    def number(self, name: str, default: float | None = _REQUIRED) -> Any:
        value = self.get(name, int | float, default)
        if value is not None and not 0 <= value < float("inf"):
            raise ProgramError(f"{self.file.path} is damaged: {self.architecture}.{name} cannot be {value}")
        return None if value is None else float(value)

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors


def _rope(settings: Settings, head: int, base: float = 10000.0) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", base)}
    if (rotated := settings.size("rope.dimension_count", head)) != head:
        rope["partial_rotary_factor"] = (rotated + 0.5) / head  # transformers rounds the product down.
    kind, factor = settings.get("rope.scaling.type", str, "linear"), settings.number("rope.scaling.factor", None)
    factor = factor or settings.number("rope.scale_linear", None)
    original = settings.size("rope.scaling.original_context_length", settings.size("context_length"))
    if settings.has("rope_factors_short.weight"):
        factors = {f"{end}_factor": _values(settings.file, f"rope_factors_{end}.weight") for end in ("short", "long")}
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": original, **factors}
        rope["factor"] = settings.size("context_length") / original
        rope["attention_factor"] = settings.number("rope.scaling.attn_factor", 1.0)
    elif kind == "yarn" and factor:
        rope |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        for end, usual in (("fast", 32.0), ("slow", 1.0)):
            rope[f"beta_{end}"] = settings.number(f"rope.scaling.yarn_beta_{end}", usual)
    elif kind == "linear" and factor:
        rope |= {"rope_type": kind, "factor": factor}
    elif kind not in ("none", "linear", "yarn"):
        raise Unsupported(f"{settings.file.path} scales its rotary positions by {kind!r}, which devfw lacks")
    return rope


def _values(file: File, name: str) -> list[float]:
    return [float(value) for value in file.floats(name).ravel()]


def predictor_layers(file: File) -> range:
    """The last layers, which guess further tokens ahead and are no part of the model."""
    settings = Settings(file)
    layers = settings.size("block_count")
    return range(max(layers - (settings.size("nextn_predict_layers", None) or 0), 1), layers)


def _common(settings: Settings, base: float = 10000.0) -> Config:
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    layers = predictor_layers(settings.file).start
    head = settings.size("attention.key_length", width // heads)
    settings.file.shape(f"blk.{layers - 1}.attn_norm.weight")  # Before that many layers are built.
    return {
        "vocab_size": settings.file.shape("token_embd.weight")[0],
        "tie_word_embeddings": not settings.has("output.weight"),
        "max_position_embeddings": settings.size("context_length"),
        "hidden_size": width,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head,
        "rope_parameters": _rope(settings, head, base),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _with_rms_norm(settings: Settings, model_type: str, base: float = 10000.0) -> Config:
    epsilon = settings.number("attention.layer_norm_rms_epsilon")
    return {**_common(settings, base), "model_type": model_type, "rms_norm_eps": epsilon}


def _experts(settings: Settings) -> Config:
    return {
        "num_local_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
    }


def _llama(settings: Settings) -> Config:
    """Mistral and Mixtral go by this name too."""
    window = settings.size("attention.sliding_window", None)
    if settings.size("expert_count", None):
        return {**_with_rms_norm(settings, "mixtral"), **_experts(settings), "sliding_window": window}
    if window:
        return {**_with_rms_norm(settings, "mistral"), "sliding_window": window}
    biases = {"attention_bias": settings.has("blk.0.attn_q.bias"), "mlp_bias": settings.has("blk.0.ffn_up.bias")}
    return {**_with_rms_norm(settings, "llama"), **biases}


def _mistral3(settings: Settings) -> Config:
    if not (beta := settings.number("attention.temperature_scale", None)):
        return _llama(settings)
    config = _with_rms_norm(settings, "ministral3")
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": beta,
        "original_max_position_embeddings": settings.size("rope.scaling.original_context_length"),
        "mscale": 1.0,
        "mscale_all_dim": settings.number("rope.scaling.yarn_log_multiplier", 0.0),
    }
    return config


def _qwen3_5(settings: Settings) -> Config:
    config, heads = _with_rms_norm(settings, "qwen3_5_text"), settings.size("ssm.time_step_rank")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    attends = (settings.has(f"blk.{layer}.attn_q.weight") for layer in range(config["num_hidden_layers"]))
    return {
        **config,
        "layer_types": ["full_attention" if each else "linear_attention" for each in attends],
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": settings.size("ssm.inner_size") // heads,
    }


def _qwen3_moe(settings: Settings) -> Config:
    experts = {**_experts(settings), "moe_intermediate_size": settings.size("expert_feed_forward_length")}
    return {**_with_rms_norm(settings, "qwen3_moe"), **experts, "norm_topk_prob": True}


def _later_gemma(config: Config, layers_of_27b: int) -> Config:
    """No file says how attention is scaled. Only the 27B models go by the width, and not by the head's size."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {**config, "query_pre_attn_scalar": scalar}


def _gemma2(settings: Settings) -> Config:
    return {
        **_later_gemma(_with_rms_norm(settings, "gemma2"), layers_of_27b=46),
        "sliding_window": settings.size("attention.sliding_window", 4096),
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(settings: Settings) -> Config:
    config = _later_gemma(_with_rms_norm(settings, "gemma3_text", base=1e6), layers_of_27b=62)
    window, period = (
        settings.size("attention.sliding_window", None),
        settings.size("attention.sliding_window_pattern", 6),
    )
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 10000.0)}
    slides = [window and (layer + 1) % period for layer in range(config["num_hidden_layers"])]
    return {
        **config,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": settings.number("final_logit_softcapping", None) or None,
    }


def _phi2(settings: Settings) -> Config:
    config = _common(settings)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return {**config, "model_type": "phi", "layer_norm_eps": settings.number("attention.layer_norm_epsilon")}


def _phi3(settings: Settings) -> Config:
    config = _with_rms_norm(settings, "phi3")
    original = config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])
    window = settings.size("attention.sliding_window", None)
    return {**config, "original_max_position_embeddings": original, "sliding_window": window}


_CONFIGS: dict[str, Callable[[Settings], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda settings: _with_rms_norm(settings, "qwen2"),
    "qwen3": lambda settings: _with_rms_norm(settings, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "gemma": lambda settings: _with_rms_norm(settings, "gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi2": _phi2,
    "phi3": _phi3,
}


def config_of(file: File) -> Config:
    """The arguments of transformers' `AutoConfig.for_model`."""
    settings = Settings(file)
    if settings.architecture not in _CONFIGS:
        known = ", ".join(_CONFIGS)
        raise Unsupported(f"{file.path} has the architecture {settings.architecture!r}. devfw reads {known} from GGUF.")
    return _CONFIGS[settings.architecture](settings)
