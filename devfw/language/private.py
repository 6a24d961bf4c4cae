"""Every use of a name that transformers keeps private, and may change in any release."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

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


class Recipe(NamedTuple):
    """How a checkpoint's `keys` make one tensor of a model. Each has the pattern of `converter` that took it."""

    converter: Any
    keys: list[tuple[str, Any]]


def recipes(model: Any, keys: Iterable[str]) -> dict[str, Recipe]:
    """By the model's names for its tensors, what `from_pretrained` would do. That can only load all of them at once."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms, own = conversion_mapping.get_model_conversion_mapping(model), model.state_dict()
    renamings, converters = (
        [each for each in transforms if isinstance(each, kind)]
        for kind in (loading.WeightRenaming, loading.WeightConverter)
    )
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Recipe] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name in own:
            found.setdefault(name, Recipe(by_pattern.get(pattern), [])).keys.append((key, pattern))
    return found


def converted(model: Any, name: str, recipe: Recipe, read: Callable[[str], Any]) -> Any:
    if recipe.converter is None:
        return read(recipe.keys[0][0])
    converter = copy.deepcopy(recipe.converter)
    for key, pattern in recipe.keys:
        converter.add_tensor(name, key, pattern, functools.partial(read, key))
    tensor = converter.convert(name, model=model, config=model.config)[name]
    return tensor[0] if isinstance(tensor, list) else tensor
