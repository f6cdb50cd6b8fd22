"""Every private torch API that the package uses. `tests/tensors/test_torch_internals.py` pins each one."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Tensors.

LIBRARY_PATH: str = torch._C.__file__
"""The shared library through which the dynamic linker resolves torch's C functions and its OpenMP runtime."""
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
with torch.utils._python_dispatch._disable_current_modes():
    _EMPTY_TENSOR = torch.empty(0, device="meta")
PYTHON_DISPATCH_MASK: int = torch._C.DispatchKeySet(torch._C.DispatchKey.Python).raw_repr()
"""The dispatch key of a tensor whose class overrides `__torch_dispatch__`."""
_DEFAULT_TORCH_FUNCTIONS = (vars(Tensor)["__torch_function__"].__func__, torch.nn.Parameter.__torch_function__)

foreach_copy: Callable[[Sequence[Tensor], Sequence[Tensor]], object] = torch._foreach_copy_  # type: ignore[assignment]
foreach_zero: Callable[[list[Tensor]], object] = torch._foreach_zero_
get_sparse_indices: Callable[[Tensor], Tensor] = Tensor._indices
get_sparse_values: Callable[[Tensor], Tensor] = Tensor._values
"""Unlike `indices()` and `values()`, these two functions accept an uncoalesced tensor."""
flatten_tree: Callable[[Any], list[Any]] = tree_leaves
have_same_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
get_version: Callable[[Tensor], int] = attrgetter("_version")
get_view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
get_tensor_use_count: Callable[[Tensor], int] = methodcaller("_use_count")


class NativeOffsets(NamedTuple):
    handle: int
    """The offset of the `at::Tensor` in a tensor's Python object. torch's C functions take a pointer to it."""
    dispatch_keys: int
    """The offset of the key set in the `TensorImpl`. Unlike the C functions, it shows lazy conjugation and negation."""


class UseCounts(NamedTuple):
    """C++ reference counts."""

    tensor: int
    storage: int


def has_default_dispatch(cls: Any) -> bool:
    """Return whether `cls` is a tensor class and overrides neither `__torch_dispatch__` nor `__torch_function__`."""
    if cls is Tensor or cls is torch.nn.Parameter:
        return True
    if not issubclass(cls, Tensor) or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return getattr(cls.__torch_function__, "__func__", cls.__torch_function__) in _DEFAULT_TORCH_FUNCTIONS


def has_own_storage(tensor: Tensor) -> bool:
    """Return False for the wrappers of `torch.func` and for autograd's symbolic zeros."""
    is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return torch._C._has_storage(tensor) and not (is_wrapper or tensor._is_zerotensor())


def is_dataless(tensor: Tensor) -> bool:
    """Return whether `tensor` is a meta or fake tensor whose operations are not being traced."""
    return (tensor.is_meta or isinstance(tensor, FakeTensor)) and not is_fx_tracing()


def is_fx_tracing() -> bool:
    """Return whether `make_fx` is recording torch's operations."""
    return bool(torch._C._get_dispatch_mode(_PROXY_MODE) or torch._ops._get_dispatch_mode_pre_dispatch(_PROXY_MODE))


def find_native_offsets() -> NativeOffsets | None:
    """Find the offsets by searching probe tensors for known values. Return None if torch's layout has changed."""
    with torch.utils._python_dispatch._disable_current_modes():
        probes = [probe := torch.empty(1, dtype=torch.complex64, device="cpu"), probe.conj()]
    handle_offset = object.__basicsize__
    if any(_read_uint64(id(probe) + handle_offset) != probe._cdata for probe in probes):
        return None
    for offset in range(0, 192, 8):
        if all(_read_uint64(probe._cdata + offset) == torch._C._dispatch_keys(probe).raw_repr() for probe in probes):
            return NativeOffsets(handle_offset, offset)
    return None


def _read_uint64(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


class OperatorObserver(TorchDispatchMode):
    """A context in which `observe` receives each operator before it runs."""

    def __init__(self, observe: Callable[[Any], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._observe(operator)
        return operator(*args, **(kwargs or {}))


def make_empty_subclass[Subclass: Tensor](cls: type[Subclass]) -> Subclass:
    """Return an instance of a tensor subclass without data. No dispatch mode sees this call."""
    return Tensor._make_subclass(cls, _EMPTY_TENSOR)


def get_use_counts(tensor: Tensor) -> UseCounts:
    return UseCounts(tensor._use_count(), torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def forbid_data_access(tensor: Tensor, message: str) -> None:
    """Make every access to the storage of `tensor` raise `RuntimeError(message)`."""
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def list_strided_parts(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that own the memory of a strided, COO or compressed tensor."""
    if tensor.layout is torch.strided:
        return [tensor]
    if tensor.is_sparse:
        return [get_sparse_indices(tensor), get_sparse_values(tensor)]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def get_sparse_nbytes(tensor: Tensor) -> int:
    """Return the size of the uncoalesced indices and values."""
    return sum(part.nbytes for part in list_strided_parts(tensor))


# Distributed training.

get_local_tensor: Callable[[Any], Tensor] = attrgetter("_local_tensor")
"""Returns a DTensor's shard. `DTensor.to_local()` uses an autograd function, at a hundred times the cost."""
get_dtensor_spec: Callable[[Any], Any] = attrgetter("_spec")
"""Returns the spec, which has the `placements`. A parameter and its gradient often share one spec object."""


class FSDPParam(NamedTuple):
    sharded: Tensor
    unsharded: Tensor
    """The all-gathered parameter, which is the leaf of the autograd graph."""
    flat_buffers: tuple[Tensor, ...]
    """FSDP2's internal tensors that alias `sharded` or `unsharded`. The first is the padded shard."""


def make_dtensor_like(shard: Tensor, param: Any, shape: Sequence[int] | None = None) -> Tensor:
    """Return a DTensor with the placements of `param`, and with its shape unless `shape` is given.

    `DTensor.from_local` would move the shard to the mesh's device, which is wrong for an offloaded parameter.
    """
    from torch.distributed.tensor import DTensor

    meta = param._spec.tensor_meta._replace(dtype=shard.dtype)
    if shape is not None:
        meta = meta._replace(shape=torch.Size(shape), stride=torch.empty(shape, device="meta").stride())
    return DTensor(shard, replace(param._spec, tensor_meta=meta), requires_grad=False)


def resolve_process_group(group_name: str | None) -> Any:
    c10d: Any = torch.distributed
    return None if group_name is None else c10d.distributed_c10d._resolve_process_group(group_name)


def is_fsdp1_flattened(param: Tensor) -> bool:
    """Return whether `param` is FSDP1's flat parameter, or a view into it."""
    return bool(getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False))


def get_fsdp_node_type() -> type | None:
    """Return the type of the autograd node in which FSDP2 reduces gradients. Each call of a module creates one."""
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    return module.RegisterPostBackwardFunction._backward_cls if module else None


def get_fsdp_params(fsdp_node: Any) -> list[FSDPParam]:
    return [
        FSDPParam(param.sharded_param, param.unsharded_param, (param._sharded_param_data, *param.all_gather_outputs))
        for param in fsdp_node.param_group.fsdp_params
    ]


def release_all_reduce_buffer(fsdp_node: Any) -> None:
    """Drop HSDP's reference to a module's gradient buffer, and call `record_stream` for the all-reduce stream.

    HSDP would keep each buffer until backward ends, so that no other stream reuses its memory too early.
    """
    param_group = fsdp_node.param_group
    if state := param_group._all_reduce_state:
        if not state.all_reduce_input.is_cpu:
            state.all_reduce_input.record_stream(param_group.comm_ctx.all_reduce_stream)
        param_group._all_reduce_state = None


def is_fsdp_root(module: Any) -> bool:
    """Return whether FSDP2 has run a forward pass with `module` as its root."""
    return hasattr(module, "_get_fsdp_state") and bool(module._get_fsdp_state()._is_root)


# Autograd.

ENGINE_ENTRY_POINT = "_engine_run_backward"
"""The attribute of `torch.autograd` through which `backward()` and `grad()` call the engine."""
_NODE_TYPES: Any = torch._C._functions
AccumulateGrad: Any = _NODE_TYPES.AccumulateGrad
"""The type of the node that adds to the `.grad` of its `variable`."""
get_sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
"""Among the ready nodes of one device, the engine first executes the one with the highest sequence number."""


def is_error_node(node: object) -> bool:
    """Return whether `node` is the one that `once_differentiable` inserts in a graph."""
    return isinstance(node, _NODE_TYPES.Error)


def is_in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def is_compiled_autograd_enabled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def iterate_saved_tensors(node: Any) -> Iterator[Any]:
    """Yield the `SavedTensor` objects that `node` has not released. Each has `data` and an optional `unpack_hook`."""
    for name in _get_saved_attribute_names(node.__class__):
        try:
            attribute = getattr(node, name)
        except RuntimeError:  # a list of tensors that has been released
            continue
        for saved in attribute if isinstance(attribute, tuple) else [attribute]:
            if saved is not None and (saved.unpack_hook is not None or saved.data is not None):
                yield saved


@functools.lru_cache(1024)
def _get_saved_attribute_names(node_type: Any) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def get_loss_scale(scaler: Any) -> Tensor | None:
    """Return the tensor by which a `GradScaler` multiplies, or None if it has scaled nothing yet."""
    return cast(Tensor | None, getattr(scaler, "_scale", None))


def get_right_factor(node: Any) -> Any:
    """Return `b` if `node` is the `grad_fn` of `a * b`, and otherwise None."""
    return node._saved_other if isinstance(node, _NODE_TYPES.MulBackward0) else None


def has_grad_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def get_post_accumulate_hooks(param: Any) -> dict[object, Callable[[Tensor], None]]:
    """Return the live, ordered dict of hooks. Inserting into it costs a tenth of registering a hook."""
    if param._post_accumulate_grad_hooks is None:
        param.register_post_accumulate_grad_hook(id).remove()
    return cast(dict[object, Any], param._post_accumulate_grad_hooks)


# Optimizers, the profiler and the compiler.

SUPPORTS_AMP_SCALING = "_step_supports_amp_scaling"
"""A `GradScaler` sets `grad_scale` and `found_inf` on an optimizer that has this attribute."""
HAS_STEPPED = "_opt_called"
"""A scheduler warns if it steps before the optimizer has this attribute."""
_PURE_OPNAME_PREFIXES = ("NOP", "POP_TOP", "LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_FAST", "STORE_FAST")
"""The prefixes of bytecode instructions that neither call nor branch."""


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def has_step_pre_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks)


def call_state_dict_hooks(optimizer: Any, build_state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Call `build_state_dict` between the optimizer's hooks, as torch's `state_dict` does."""
    for pre_hook in optimizer._optimizer_state_dict_pre_hooks.values():
        pre_hook(optimizer)
    state_dict = build_state_dict()
    for post_hook in optimizer._optimizer_state_dict_post_hooks.values():
        if (result := post_hook(optimizer, state_dict)) is not None:
            state_dict = result
    return state_dict


def disable_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `torch.compiler.disable`, except that it imports Dynamo only at the first call."""
    return cast(Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def break_graph(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


def _get_dynamo_output() -> Any:
    """Return the graph that Dynamo is building in this thread, or None."""
    translator = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return translator and translator.output


def get_modified_object_ids() -> set[int]:
    """Return the `id` of each existing object that traced code has modified. Dynamo defers such modifications."""
    if (output := _get_dynamo_output()) is None:
        return set()
    effects = output.side_effects
    return {key for key, tracker in effects.id_to_variable.items() if tracker.source and effects.is_modified(tracker)}


def defer_tail_call(function: Callable[[Tensor], None], argument: Tensor) -> bool:
    """Make compiled code call `function` after its graph, and return True, if that cannot reorder the call.

    That requires that no modification of an object is pending, and that all frames around the traced one only return.
    Unlike a graph break, a deferred call is valid with `fullgraph=True`. `argument` must be a graph input.
    """
    output = _get_dynamo_output()
    if output is None or output.export or not output.is_root_tracer() or get_modified_object_ids():
        return False
    frame, log = output.current_tx, output.root_tx.speculation_log  # the log outlives a restart of the trace
    if hasattr(log, "has_invalid_deferral"):
        return False
    while frame := frame.parent:
        opnames = (instruction.opname for instruction in frame.instructions[frame.instruction_pointer :])
        if not next(name for name in opnames if not name.startswith(_PURE_OPNAME_PREFIXES)).startswith("RETURN_"):
            return False
    compile_subgraph, call_count = output.compile_subgraph, output.count_calls()

    def verify_and_compile(*arguments: Any, **keywords: Any) -> Any:
        if output.count_calls() != call_count:  # one instruction may make many calls, as `list(map(...))` does
            log.clear()
            log.has_invalid_deferral = True
            raise torch._dynamo.exc.RestartAnalysis
        return compile_subgraph(*arguments, **keywords)

    output.compile_subgraph = verify_and_compile
    name = output.install_global("deferred_call", torch.compiler.disable(function))
    output.root_tx.debug_locals.append((torch._dynamo.source.GlobalSource(name), [output.side_effects[argument]]))
    output.root_tx.inconsistent_side_effects = True  # with an empty graph, Dynamo would skip this code from now on
    return True


def prevent_scheduler_wrapping[Function: Callable[..., Any]](step: Function) -> Function:
    """Mark `step` as wrapped. An LR scheduler's wrapper only sets `HAS_STEPPED`, and Dynamo cannot trace it."""
    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def add_step_hooks[Function: Callable[..., Any]](step: Function) -> Function:
    """Make `step` use torch's hook wrapper only if a hook or the profiler is active.

    That wrapper costs a third of a small step's time.
    """
    hooked_step = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def dispatch_step(self: Any, *arguments: Any, **keywords: Any) -> Any:
        has_observers = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        # If a subclass overrides `step`, torch has wrapped the override, which has called the hooks already.
        needs_hooks = has_observers and type(self).step is dispatch_step
        return (hooked_step if needs_hooks else step)(self, *arguments, **keywords)

    vars(dispatch_step)["hooked"] = True
    return prevent_scheduler_wrapping(cast(Function, dispatch_step))
