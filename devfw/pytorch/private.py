"""Every use of a name that torch keeps private, and may change in any release.

torch's compiler takes seconds to import, so each function brings in the part that it needs.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import inspect
import logging
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "pytree"]

_BOOKKEEPING = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"}


def schema(op: Any) -> Any:
    return op._schema


def has_kernel(op: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name()))


def tables_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps its buffers, those that are None too, and its children."""
    return [table for table in (module._buffers, module._modules) if isinstance(table, dict)]


def is_bookkeeping(name: object) -> bool:
    """Whether an attribute of a module is torch's own."""
    return name in _BOOKKEEPING


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their stretch of memory once, in any order of the axes."""
    return bool(torch._prims_common.is_non_overlapping_and_dense_or_false(tensor))


def version(tensor: torch.Tensor) -> int | None:
    """How many writes torch has counted. It counts none for a tensor that was made in inference mode."""
    return None if tensor.is_inference() else int(tensor._version)


def map_with_shapes(function: Callable[..., Any], examples: Any, *dynamic_shapes: Any) -> Any:
    """`function(example, its entry in dynamic_shapes)` for each example, matched as export matches them."""
    from torch.export.dynamic_shapes import _tree_map_with_path

    return _tree_map_with_path(lambda _, *pair: function(*pair), examples, *dynamic_shapes, tree_name="inputs")


def data_errors() -> tuple[type[Exception], ...]:
    """What a trace raises when Python asks for the value of a tensor."""
    from torch._subclasses.fake_tensor import DataDependentOutputException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode, DataDependentOutputException


@contextlib.contextmanager
def unlogged_failures() -> Iterator[None]:
    """torch logs a whole traceback for an op that fails in a trace, and then raises the error as well."""
    with (
        mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        mock.patch.object(logging.getLogger("torch.fx.experimental.symbolic_shapes"), "disabled", True),
    ):
        yield


def pooling_of_any_size() -> contextlib.AbstractContextManager[Any]:
    """torch 2.11 branches on the remainder of a size by a pooling's stride, and so guards on that."""
    return mock.patch("torch._meta_registrations.div_rtn", operator.floordiv, create=True)


def saved_guards(exported: Any, arguments: Mapping[str, Any]) -> Iterator[Any]:
    """The value of each guard for these traced arguments. A .pt2, which is trusted as code, has them only as Python."""
    names = {"L": arguments, "math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}
    for source in exported._guards_code:
        with contextlib.suppress(LookupError, AttributeError, NameError):  # It names an input in another way.
            yield eval(source, names)


def user_error() -> type[Exception]:
    """What export raises for a `dynamic_shapes` that the model contradicts."""
    return torch._dynamo.exc.UserError  # type: ignore[no-any-return]


def sizes_of_one_stay_dynamic() -> contextlib.AbstractContextManager[None]:
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[no-any-return]


@contextlib.contextmanager
def traced_as(ops: Iterable[Any], function: Callable[..., Any]) -> Iterator[None]:
    """Let `function` stand in for the way in which tracing takes these composite ops apart."""
    from torch._decomp import decomposition_table  # What gives a fake tensor its shape, when the op is kept whole.

    keys = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
    with contextlib.ExitStack() as stack:
        for op in ops:
            stack.callback(op._dispatch_cache.clear)
            own = {key: op.py_kernels[key] for key in keys if key in op.py_kernels}
            stack.callback(op.py_kernels.update, own)
            stack.callback(op.py_kernels.pop, keys[0])  # Where torch has it in C++ alone, there was none.
            op.py_kernels.update(dict.fromkeys([keys[0], *own], function))
            op._dispatch_cache.clear()
            if op in decomposition_table:
                stack.callback(decomposition_table.update, {op: decomposition_table[op]})
                decomposition_table[op] = function
        yield


@contextlib.contextmanager
def plain_custom_ops() -> Iterator[None]:
    """Trace a custom op that writes to its arguments as giving new values for them, and not for their bases."""
    from torch._export import config as export_config
    from torch._inductor import config as inductor_config

    with (
        inductor_config.patch(enable_auto_functionalized_v2=False),
        export_config.patch(enable_auto_functionalized_v2_for_export=False),
    ):
        yield


def through_aot_autograd(
    graph: torch.fx.GraphModule, examples: Sequence[Any], compiler: Callable[..., Any], rules: Mapping[Any, Any]
) -> Callable[..., Any]:
    """Hand `compiler` a functional graph. Like export, take apart only the composite ops that have one of `rules`."""
    from torch._dynamo.backends.common import aot_autograd
    from torch.export import exported_program

    composite, others = exported_program._split_decomp_table_to_cia_and_python_decomp(dict(rules))
    with exported_program._override_composite_implicit_decomp(composite), plain_custom_ops():
        return aot_autograd(fw_compiler=compiler, decompositions=others)(graph, examples)  # type: ignore[no-any-return]


def with_backward(
    graph: torch.fx.GraphModule, examples: Sequence[Any], compiler: Callable[..., Any]
) -> Callable[..., Any]:
    """Hand `compiler` the graphs of the forward and of the backward pass, which may write to their inputs."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)(graph, examples)  # type: ignore[no-any-return]


def steady_inputs() -> set[int]:
    """For such a compiler: the positions of the parameters and buffers that its graph does not change."""
    facts = torch._guards.TracingContext.get().fw_metadata
    return {*facts.static_input_indices} - {*facts.mutated_inp_runtime_indices}


def takes_one_list(run: Callable[[list[Any]], Sequence[Any]]) -> Callable[[list[Any]], Sequence[Any]]:
    """A compiled graph to which AOTAutograd passes the arguments as one list."""

    def boxed(args: list[Any]) -> Sequence[Any]:
        return run(args)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


# What follows is for a device of devfw's own.

_KEYS = torch._C.DispatchKey
_OF_THE_CPU = torch._C.DispatchKeySet(_KEYS.CPU)
_UNWATCHED = ("PrivateUse1", "BackendSelect", "ADInplaceOrView", "AutogradPrivateUse1")
_OUR_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_raise_what_is_set = ctypes.pythonapi.PyErr_Occurred  # ctypes looks for an error after any call of Python's own.
READ_STORAGE, WRITE_STORAGE = "_set_from_file", "_write_file"  # The methods behind the format of `pickle`.
storage_at = torch._C._construct_storage_from_data_pointer


def aten(name: str, overload: str = "default") -> Any:
    return getattr(getattr(torch.ops.aten, name), overload)


def name_of_the_slot() -> str | None:
    """Of torch's one free device type, if it is taken."""
    name = str(torch._C._get_privateuse1_backend_name())
    return None if name == "privateuseone" and not hasattr(torch, name) else name


class _Guard(torch._C._acc.DeviceGuard):  # type: ignore[misc]
    """torch also calls this while an error of a backward hook is on its way out, and aborts if that is still set."""

    intercepted = threading.local()

    def type_(self) -> Any:
        try:
            _raise_what_is_set()
        except BaseException as error:
            _Guard.intercepted.error = error
        return _OUR_TYPE


class _Engine:
    """Autograd's engine has threads only for the devices that it knew at its first run, so this uses the caller's."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self._engine.run_backward(*args, **kwargs)
        except SystemError as error:
            raise vars(_Guard.intercepted).pop("error", error) from None


def take_the_slot(name: str, module: object) -> None:
    """torch's own function for this also adds `Tensor.is_NAME`, and fails for "vulkan", which has one."""
    from torch.utils import backend_registration

    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(_Guard())
    torch.autograd.Variable._execution_engine = _Engine(torch.autograd.Variable._execution_engine)


def kernel_of_the_cpu(name: str) -> Callable[..., Any]:
    return functools.partial(torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed, _OF_THE_CPU)


set_storage: Callable[..., torch.Tensor] = kernel_of_the_cpu("set_.source_Storage_storage_offset")


class _Shell(torch.Tensor):  # type: ignore[misc]
    """Only such a class can be made with no memory."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


@functools.cache
def blank_tensor(dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that makes a plain tensor with no storage to speak of."""
    if not device.index:
        return functools.partial(torch._C._acc.create_empty_tensor, (), dtype)
    with torch.inference_mode(False):
        shell = torch.Tensor._make_wrapper_subclass(_Shell, (), dtype=dtype, device=device)
    return functools.partial(torch._C._dynamo.guards._reinterpret_tensor, shell, (), (), 0)


def with_pending_signs(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """torch conjugates and negates by a flag on the tensor."""
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def call(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """With arguments as a kernel gets them: a number that torch had wrapped as a tensor is a number again."""
    if not torch._C._should_allow_numbers_as_tensors(op._schema.name.partition("::")[2]):
        args = [
            torch.tensor(value, device="cpu")
            if isinstance(value, int | float | complex) and str(parameter.type) in ("Tensor", "Optional[Tensor]")
            else value
            for parameter, value in zip(op._schema.arguments, args, strict=False)
        ]
    return op(*args, **kwargs)


def is_composite(op: Any) -> bool:
    """Whether autograd knows the op only by its parts."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEYS.CompositeImplicitAutograd))


def in_parts(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op.decompose(*args, **kwargs)


def decomposition(op: Any) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)  # type: ignore[no-any-return]


def is_transformed() -> bool:
    """By forward-mode autograd, `vmap` or the like."""
    return bool(torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


@functools.cache
def _has_watchers(raw_keys: int) -> bool:
    keys = torch._C.DispatchKeySet.from_raw_repr(raw_keys)
    for name in _UNWATCHED:
        keys = keys.remove(getattr(_KEYS, name))
    return bool(keys.highestPriorityTypeId() != _KEYS.Undefined)


def is_watched(keys: Any) -> bool:
    """Whether anything but autograd, such as a tracer or a subclass, is still to see an op."""
    return _has_watchers(keys.raw_repr()) or torch.autograd.forward_ad._current_level >= 0


def without_key(name: str) -> contextlib.AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(_KEYS, name)))  # type: ignore[no-any-return]


def unseen_by_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Between the graphs of `torch.compile`, Dynamo would try to compile any Python that runs."""
    frames = torch._C._dynamo.eval_frame
    inner = kernel.func if isinstance(kernel, functools.partial) else kernel
    code = (inner if hasattr(inner, "__code__") else type(inner).__call__).__code__
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP))
    return kernel


def pin_by_copying(library: torch.library.Library) -> None:
    """With a device of ours, torch looks to it for pinned memory, as in `DataLoader(pin_memory=True)`."""
    library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")


def print_from_the_host(move: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """To choose a format, torch would compute on the tensor's device, and in float64."""
    plain = torch._tensor_str._tensor_str

    def text(tensor: torch.Tensor, indent: int) -> Any:
        return plain(move(tensor) if type(tensor.data) is torch.Tensor else tensor, indent)

    torch._tensor_str._tensor_str = text


def capsule_of(tensor: torch.Tensor, versioned: bool) -> Any:
    """`Tensor.__dlpack__` knows only torch's own devices."""
    return (torch._C._to_dlpack_versioned if versioned else torch._C._to_dlpack)(tensor)


def complete_shape_rules(library: torch.library.Library) -> None:
    """torch 2.11 cannot trace the backward pass of the attention that it keeps for other people's devices."""
    op = aten("_scaled_dot_product_fused_attention_overrideable_backward")

    def gradients(_: Any, query: Any, keys: Any, values: Any, mask: Any, wanted: Any, *__: Any, **___: Any) -> Any:
        return *map(torch.empty_like, (query, keys, values)), torch.empty_like(mask) if wanted[3] else None

    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta"):
        library.impl(op, gradients, "Meta")


def as_plain_tensors() -> Any:
    """A context in which subclasses have no say. A lazy module's parameter answers no questions outside it."""
    return torch._C.DisableTorchFunctionSubclass()


def move_parameters_in_place(library: torch.library.Library, is_ours: Callable[[torch.device], bool]) -> None:
    """Allow `parameter.data = moved`. Without it `Module.to` makes new parameters, and so unties tied ones."""
    op = aten("_has_compatible_shallow_copy_type")

    def is_compatible(*tensors: torch.Tensor) -> bool:
        with as_plain_tensors():
            is_ordinary = all(x.layout == torch.strided and (x.is_cpu or is_ours(x.device)) for x in tensors)
            is_subclass = any(torch._C._dispatch_keys(x).has(_KEYS.Python) for x in tensors)
            return (is_ordinary and not is_subclass) or bool(op.decompose(*tensors))

    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl(op, is_compatible, key)


def admit_to_hub_kernels(kind: str) -> None:
    """transformers asks the `kernels` package for faster layers at each `train()`, and that refuses a type of device
    that it has not heard of. One that is admitted gets the plain layers."""
    with contextlib.suppress(ImportError, AttributeError):
        importlib.metadata.distribution("kernels")  # The name is too common to import on spec.
        module: Any = inspect.getmodule(importlib.import_module("kernels").kernelize)
        check = module._validate_device_type
        module._validate_device_type = lambda name: name == kind or check(name)
