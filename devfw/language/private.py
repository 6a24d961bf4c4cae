"""Every use of a name that transformers keeps private, and may change in any release."""

from typing import Any

WINDOW_OF_A_CACHE_LAYER = "_sliding_window_tensor"


def is_stateful(model: Any) -> bool:
    return bool(getattr(model, "_is_stateful", False))


def can_set_attention(model: Any) -> bool:
    return bool(model._can_set_attn_implementation())


def can_set_experts(model: Any) -> bool:
    return bool(model._can_set_experts_implementation())


def attention_implementation(model: Any) -> Any:
    return model.config._attn_implementation


def experts_implementation(model: Any) -> Any:
    return model.config._experts_implementation
