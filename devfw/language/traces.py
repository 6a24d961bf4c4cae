"""Keeping a model's trace on disk, without its weights. Tracing takes longer than all the rest of a start."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import devfw
from devfw.language import attention, export, private, recurrence
from devfw.program import Program, dfw
from devfw.runtime.tensors import from_torch

_NAMESPACE = "language-traces"


def remembered_steps(model: Any, context: int, *, half_cache: bool) -> Program:
    """`export_steps` for a model that its config describes in full. The program may share the model's memory."""
    stored = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    tensors = {f"model.{name}": tensor for name, tensor in stored}
    first_names: dict[int, str] = {}
    layout = [(name, x.shape, x.dtype, first_names.setdefault(x.data_ptr(), name)) for name, x in tensors.items()]
    sources = [inspect.getsource(module) for module in (attention, export, private, recurrence)]
    code = (devfw.__version__, torch.__version__, transformers.__version__, sources)
    settings = (context, half_cache, torch.get_default_dtype())
    key = repr((code, type(model), model.config.to_json_string(), layout, settings))
    if (saved := devfw.cache.read(_NAMESPACE, key)) is not None:
        hollow = dfw.read(memoryview(saved))
    else:
        program = export.export_steps(model, context, half_cache=half_cache)
        kept = {name: np.empty(0, x.dtype) if name in tensors else x for name, x in program.weights.items()}
        hollow = dataclasses.replace(program, weights=kept)
        with contextlib.suppress(OSError, devfw.Error), tempfile.TemporaryDirectory() as folder:
            hollow.save(path := Path(folder, "trace.dfw"))
            devfw.cache.write(_NAMESPACE, key, path.read_bytes())
    weights = {name: from_torch(tensors[name]) if name in tensors else x for name, x in hollow.weights.items()}
    return dataclasses.replace(hollow, weights=weights)
