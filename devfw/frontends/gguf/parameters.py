"""Finding each parameter of a transformers model among a file's tensors, and undoing what llama.cpp's converter did."""

from __future__ import annotations

import math
from collections.abc import Mapping

import gguf
import numpy as np

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.gguf.architectures import Config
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
        if spare := [name for name in file.tensors if name not in used and not name.startswith("rope_")]:
            raise Unsupported(f"{file.path} has the tensor {spare[0]}, for which {config['model_type']} has no place")

    def _sources_of(self, name: str) -> tuple[str, ...]:
        for ending, tensors in _EXPERTS.items():
            if name.endswith(ending):
                return tuple(f"blk.{name.split('.')[2]}.{tensor}.weight" for tensor in tensors)
        source: str = self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        return (source,)

    def _check_shape(self, name: str, sources: tuple[str, ...]) -> None:
        shape = self._shapes[name]
        wanted = shape if len(sources) == 1 else (shape[0], shape[1] // len(sources), shape[2])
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
        if len(shape) == 1:
            weight: Array | Packed = self._file.floats(sources[0])
        elif len(sources) > 1:
            weight = self._side_by_side([self._file.read(source) for source in sources], shape)
        else:
            weight = self._file.read(sources[0])
        if self._architecture == "llama" and sources[0].split(".")[-2] in ("attn_q", "attn_k"):
            # llama.cpp rotates neighbours, and transformers rotates halves.
            order = np.arange(shape[0]).reshape(-1, self._config["head_dim"] // 2, 2).swapaxes(1, 2).ravel()
            return weight.mapped(lambda rows: rows[order]) if isinstance(weight, Packed) else weight[order]
        if self._architecture.startswith("gemma") and name.endswith("norm.weight"):
            return np.asarray(weight) - np.float32(1)  # The model adds it.
        return weight

    @staticmethod
    def _side_by_side(parts: list[Array | Packed], shape: tuple[int, ...]) -> Array | Packed:
        """Each expert's rows of every part in turn."""
        if not (packed := [part for part in parts if isinstance(part, Packed)]):
            return np.concatenate(parts, 1)
        order = np.arange(math.prod(shape[:2])).reshape(len(parts), shape[0], -1).swapaxes(0, 1).ravel()
        return Packed.joined(packed).mapped(lambda rows: rows[order])
