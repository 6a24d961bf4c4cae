"""Finding each parameter of a transformers model among a file's tensors, and undoing what llama.cpp's converter did."""

from __future__ import annotations

import math
from collections.abc import Mapping

import gguf
import numpy as np

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.gguf.architectures import Config, predictor_layers
from devfw.frontends.gguf.file import File
from devfw.ir.dtypes import Array
from devfw.program.packed import Packed

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_EXPERTS = {"experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"), "experts.down_proj": ("ffn_down_exps",)}


class Parameters:
    """`shapes` has the model's parameters by name. The file must have all of them, and nothing that they leave over."""

    def __init__(self, file: File, config: Config, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._file, self._config, self._shapes = file, config, shapes
        self._architecture = file.metadata["general.architecture"]
        self._names = gguf.get_tensor_name_map(_ARCHITECTURES[self._architecture], config["num_hidden_layers"])
        self._sources = {name: self._sources_of(name) for name in shapes}
        for name, sources in self._sources.items():
            self._check_shape(name, sources)
        used = {source for sources in self._sources.values() for source in sources}
        unused = ("rope_", *(f"blk.{layer}." for layer in predictor_layers(file)))
        if spare := [name for name in file.tensors if name not in used and not name.startswith(unused)]:
            raise Unsupported(f"{file.path} has the tensor {spare[0]}, for which {config['model_type']} has no place")

    def _sources_of(self, name: str) -> tuple[str, ...]:
        for ending, tensors in _EXPERTS.items():
            if name.endswith(ending):
                return tuple(f"blk.{name.split('.')[2]}.{tensor}.weight" for tensor in tensors)
        source: str = (
            self._names.get_name(name.replace(".dt_bias", ".dt_proj.bias"), try_suffixes=(".weight", ".bias")) or name
        )
        return (source,)

    def _check_shape(self, name: str, sources: tuple[str, ...]) -> None:
        shape = self._shapes[name]
        wanted = shape if len(sources) == 1 else (shape[0], shape[1] // len(sources), shape[2])
        wanted = shape[::2] if ".conv1d." in name else wanted
        for source in sources:
            if (found := self._file.shape(source)) != wanted:
                raise ProgramError(
                    f"{self._file.path} is damaged: the tensor {source} has the shape {list(found)}, "
                    f"and the metadata asks for {list(wanted)}"
                )
        if len({self._file.tensors[source].kind for source in sources}) > 1:
            raise Unsupported(f"{self._file.path} has {' and '.join(sources)} in different types, and devfw joins them")

    def read(self, name: str) -> Array | Packed:
        """In the layout that transformers has."""
        sources, shape = self._sources[name], self._shapes[name]
        if len(shape) == 1 or ".conv1d." in name:
            weight: Array | Packed = self._file.floats(sources[0]).reshape(shape)
        else:
            weight = _side_by_side([self._file.read(source) for source in sources], shape)
        if self._architecture in ("llama", "mistral3") and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbours, and transformers rotates halves.
            return _rows(weight, _swapped(-1, self._config["head_dim"] // 2, 2, 1, count=shape[0]))
        if ".linear_attn." in name:
            return weight if name.endswith(".norm.weight") else self._by_key_heads(name, weight)
        if self._architecture.startswith(("gemma", "qwen35")) and name.endswith("norm.weight"):
            weight = np.asarray(weight) - 1  # The model adds it.
        return weight

    def _by_key_heads(self, name: str, weight: Array | Packed) -> Array | Packed:
        """In linear attention, transformers puts the value heads of one key head together. llama.cpp takes turns."""
        keys, values = self._config["linear_num_key_heads"], self._config["linear_num_value_heads"]
        size, rows = self._config["linear_value_head_dim"], weight.shape[0]
        if ".out_proj." in name:
            if isinstance(weight, Packed) and size % 32:
                raise Unsupported(f"{self._file.path} has heads that cut the packed groups of {name} in two")
            return _runs(weight, _swapped(1, values // keys, keys, 1, count=values))
        if name.endswith("A_log"):
            weight = np.log(-np.asarray(weight))
        moved = values if rows == values else values * size  # Any rows before these are queries and keys.
        order = _swapped(1, values // keys, keys, -1, count=moved)
        return _rows(weight, np.concatenate([np.arange(rows - moved), order + rows - moved]))


def _swapped(*shape: int, count: int) -> Array:
    """The order of `count` things when the middle two of these four axes change places."""
    return np.arange(count).reshape(shape).swapaxes(1, 2).ravel()


def _rows(weight: Array | Packed, order: Array) -> Array | Packed:
    return weight.mapped(lambda part: part[order]) if isinstance(weight, Packed) else weight[order]


def _runs(weight: Array | Packed, order: Array) -> Array | Packed:
    """With each row's equal runs in that order. A number that several runs share is repeated."""

    def reordered(part: Array) -> Array:
        part = np.repeat(part, len(order) // math.gcd(len(order), part.shape[1]), axis=1)
        return part.reshape(len(part), len(order), -1).take(order, axis=1).reshape(len(part), -1)

    return weight.mapped(reordered) if isinstance(weight, Packed) else reordered(weight)


def _side_by_side(parts: list[Array | Packed], shape: tuple[int, ...]) -> Array | Packed:
    """Each expert's rows of every part in turn."""
    if len(parts) == 1:
        return parts[0]
    if not (packed := [part for part in parts if isinstance(part, Packed)]):
        return np.concatenate(parts, 1)
    return _rows(Packed.joined(packed), _swapped(1, len(parts), shape[0], -1, count=shape[0] * shape[1]))
