"""`step()` under `torch.compile`.

If the step is the last action of the compiled function, it is called after the graph, as it would be uncompiled.
Otherwise it is one custom operator, whose arguments let the compiler order it: the parameters, the gradients, and the
hyperparameters that the graph may change. The state is reached through a handle, so a first step can allocate it.
"""

from __future__ import annotations

import ast
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ..param_groups import PARAM_KEYS, Groups, RuleOptimizer, list_params
from ..runtime.clipping import ScalerArgs
from ..tensors import shards, torch_internals
from .step_runner import StepRunner, collect_step_args

LIVE_KEYS = (*PARAM_KEYS, "seed", "backend", "grad_norm_group", "state_dtype")
"""The group keys that traced code cannot assign, and that the operator therefore reads from `param_groups`."""

_compiled_steps: weakref.WeakValueDictionary[int, CompiledStep] = weakref.WeakValueDictionary()

torch.library.define(
    "fusedopt::step",
    "(Tensor handle, Tensor(a!)[] params, Tensor[] grads, int[] omitted_indices, Tensor[] scalars, str group_spec, "
    "Tensor? grad_scale, Tensor? found_inf, Tensor(b!)? grad_norm) -> ()",
    # The step verifies its plan in Python, so mode="reduce-overhead" must call it between CUDA graphs.
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides),
)


class CompiledStep:
    """One optimizer's entry in the registry that compiled code uses."""

    def __init__(self, optimizer: RuleOptimizer, runner: StepRunner) -> None:
        self.get_optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self.runner = runner
        with torch.inference_mode(False):
            self.handle = torch.tensor(id(self), device="cpu")
            """The registry key. It is a tensor, so that another optimizer reuses the compiled code."""
        self.is_state_traced = False
        _compiled_steps[id(self)] = self

    def trace_step(self, optimizer: RuleOptimizer, named_grads: Mapping[str, Tensor | None] | None) -> None:
        """Defer the step, add the operator to the graph, or break the graph. Dynamo traces this method."""
        if named_grads is None and _defer_step(self.handle):
            return
        groups, params, grads, scaler = collect_step_args(optimizer, named_grads)
        omitted_indices = [i for i, grad in enumerate(grads) if grad is None]
        pairs = [pair for pair in zip(params, grads, strict=True) if pair[1] is not None]
        if reason := self._get_graph_break_reason(optimizer, pairs, omitted_indices):
            torch_internals.break_graph(
                f"fusedopt's step runs between graphs, because {reason}. It is still fused there. Use fullgraph=False."
            )
            self.runner.run_step(optimizer, named_grads)
            return
        scalars: list[Tensor] = []
        group_spec = _encode_groups(groups, scalars, tensors_only=not _has_modified_groups(self.handle))
        scaler_args = [None if value is None else _convert_to_tensor(value) for value in scaler]
        with torch.no_grad():
            local_params, local_grads = _trace_local_tensors(pairs)
            clips = self.runner.executor.options.values["max_grad_norm"] is not None
            norm = _allocate_norm(self.handle, local_params) if clips else None
            torch.ops.fusedopt.step(
                self.handle, local_params, local_grads, omitted_indices, scalars, group_spec, *scaler_args, norm
            )
        if clips:
            self.runner.executor.grad_norm = norm

    def _get_graph_break_reason(
        self, optimizer: RuleOptimizer, pairs: list[tuple[Tensor, Tensor]], omitted_indices: list[int]
    ) -> str:
        """Return why the operator cannot take the step of these parameters and gradients, or "" if it can."""
        if optimizer.defaults.get("differentiable"):
            return "differentiable=True"
        if self.is_state_traced:  # the compiler could reorder that code and the operator
            return "compiled code uses opt.state"
        if not pairs and self.runner.executor.options.values["error_if_unused"]:
            return "error_if_unused=True and no parameter has a gradient"  # the operator would be dead code
        classes = {type(tensor) for pair in pairs for tensor in pair}
        if not all(map(_is_supported_class, classes)) or any(grad.is_sparse for _, grad in pairs):
            return "it has sparse gradients, or tensor subclasses other than DTensor"
        # Inductor would copy the buffer up to each such parameter, and torch 2.11 copies the wrong range.
        return "its parameters are views into a shared buffer" if _has_view_params(self.handle, omitted_indices) else ""


# Dynamo executes these functions instead of tracing them.


@torch.compiler.assume_constant_result
def _defer_step(handle: Tensor) -> bool:
    return torch_internals.defer_tail_call(_step_after_graph, handle)


@torch.compiler.assume_constant_result
def _has_modified_groups(handle: Tensor) -> bool:
    """Return whether traced code has assigned an option. That reaches `param_groups` only after the graph has run."""
    groups = (optimizer := _compiled_steps[int(handle)].get_optimizer()).param_groups
    lists = [value for group in groups for value in group.values() if isinstance(value, list)]
    containers = optimizer, groups, *groups, *lists
    return not torch_internals.get_modified_object_ids().isdisjoint(map(id, containers))


@torch.compiler.assume_constant_result
def _is_supported_class(cls: type) -> bool:
    return torch_internals.has_default_dispatch(cls) or shards.is_dtensor_class(cls)


@torch.compiler.assume_constant_result
def _has_view_params(handle: Tensor, omitted_indices: list[int]) -> bool:
    all_params = list_params(_compiled_steps[int(handle)].get_optimizer().param_groups)
    local_params = {shards.to_local(all_params[i]) for i in _list_active_indices(len(all_params), omitted_indices)}
    params = list(filter(Tensor.numel, local_params))
    return any(map(Tensor.storage_offset, params)) or len(set(map(Tensor.data_ptr, params))) < len(params)


@torch.compiler.disable(reason="fusedopt's state and options are used between graphs. Use fullgraph=False.")
def call_eagerly(function: Callable[..., None], *arguments: Any) -> None:
    function(*arguments)


def _trace_local_tensors(pairs: list[tuple[Any, Any]]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the parameters and the gradients, with each DTensor replaced by this rank's shard of the parameter."""
    if any(map(_is_dtensor_class, {type(param) for param, _ in pairs})):
        pairs = [
            (param.to_local(), _match_placements(grad, param).to_local())
            if _is_dtensor_class(type(param))
            else (param, grad)
            for param, grad in pairs
        ]
    return [param for param, _ in pairs], [grad for _, grad in pairs]


@torch.compiler.assume_constant_result
def _is_dtensor_class(cls: type) -> bool:
    return shards.is_dtensor_class(cls)


def _match_placements(grad: Any, param: Any) -> Any:
    return grad if grad.placements == param.placements else grad.redistribute(placements=param.placements)


def _list_active_indices(param_count: int, omitted_indices: Sequence[int]) -> list[int]:
    return sorted(set(range(param_count)).difference(omitted_indices))


def _encode_groups(groups: Groups, scalars: list[Tensor], *, tensors_only: bool) -> str:
    """Return options by group index as a Python literal, and append their numbers to `scalars`."""
    group_spec = ""
    for group_index, group in enumerate(groups):
        keys = [key for key in group if isinstance(key, str) and key not in LIVE_KEYS]
        if keys := [key for key in keys if not tensors_only or _contains_tensor(group[key])]:
            options = "".join([f"{key!r}: {_encode_value(group[key], scalars)}, " for key in keys])
            group_spec += f"{group_index}: {{{options}}}, "
    return group_spec and "{" + group_spec + "}"


def _contains_tensor(value: Any) -> bool:
    return any(map(_contains_tensor, value)) if isinstance(value, (tuple, list)) else isinstance(value, Tensor)


def _encode_value(value: Any, scalars: list[Tensor]) -> str:
    """Return `value` as a literal. `0` denotes the next of the `scalars`, and `...` the value in the live group."""
    if isinstance(value, (tuple, list)):
        return "(" + "".join([_encode_value(item, scalars) + ", " for item in value]) + ")"
    if isinstance(value, bool):  # torch 2.16 traces the `repr` of an unguarded bool as that of a plain object
        return "True" if value else "False"
    if value is None or isinstance(value, str):
        return repr(value)
    if isinstance(value, (int, float, Tensor)):
        scalars.append(_convert_to_tensor(value))
        return "0"
    return "..."


def _decode_groups(live_groups: Groups, group_spec: str, scalars: Sequence[Tensor]) -> Groups:
    groups = list(live_groups)
    values = (scalar.item() if scalar.is_cpu and scalar.numel() == 1 else scalar for scalar in scalars)
    for i, options in _parse_group_spec(group_spec).items():
        groups[i] = groups[i] | {key: _decode_value(item, groups[i].get(key), values) for key, item in options.items()}
    return groups


def _decode_value(encoded: Any, live_value: Any, scalars: Iterator[Any]) -> Any:
    if isinstance(encoded, tuple):
        return tuple(_decode_value(item, live_value and live_value[i], scalars) for i, item in enumerate(encoded))
    return live_value if encoded is ... else next(scalars) if type(encoded) is int else encoded


_parse_group_spec = functools.lru_cache(64)(ast.literal_eval)


def _convert_to_tensor(value: float | Tensor) -> Tensor:
    # Dynamo specializes on a float that is passed to an operator. A float that is used in arithmetic instead becomes a
    # graph input once its value changes.
    return value if isinstance(value, Tensor) else torch.ones((), dtype=torch.float64, device="cpu") * value


def _allocate_norm(handle: Tensor, params: Sequence[Tensor]) -> Tensor:
    has_fp64 = any(dtype in (torch.float64, torch.complex128) for dtype in {param.dtype for param in params})
    return (params[0] if params else handle).new_zeros((), dtype=torch.float64 if has_fp64 else torch.float32)


def _step_after_graph(handle: Tensor) -> None:
    compiled_step = _compiled_steps[handle.item()]  # type: ignore[index]
    optimizer = compiled_step.get_optimizer()
    compiled_step.runner.execute_step(optimizer, *collect_step_args(optimizer, None))


@torch.library.register_fake("fusedopt::step")
def _infer_no_output(*_: Any) -> None:
    pass


@torch.library.impl("fusedopt::step", "default")
def _step_in_graph(
    handle: Tensor,
    local_params: list[Tensor],
    local_grads: list[Any],
    omitted_indices: Sequence[int],
    scalars: Sequence[Tensor],
    group_spec: str,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    grad_norm: Tensor | None,
) -> None:
    compiled_step = _compiled_steps[handle.item()]  # type: ignore[index]
    optimizer, runner = compiled_step.get_optimizer(), compiled_step.runner
    groups = _decode_groups(optimizer.param_groups, group_spec, scalars) if group_spec else optimizer.param_groups
    params, grads, redirected = list_params(groups), local_grads, []
    if omitted_indices or not all(map(is_, local_params, params)):
        grads, active_indices = [None] * len(params), _list_active_indices(len(params), omitted_indices)
        for i, target, grad in zip(active_indices, local_params, local_grads, strict=True):
            shard = shards.to_local(param := params[i])
            grads[i] = grad if shard is param else _distribute_grad(grad, param)
            # If the graph still needs a parameter's old value, it passes a copy, and writes that copy back itself.
            if target is not shard and target.data_ptr() != shard.data_ptr():
                redirected.append((shard, shard.data))
                shard.data = target
    try:
        runner.execute_step(optimizer, groups, params, grads, ScalerArgs(grad_scale, found_inf))
    finally:
        for shard, original_data in redirected:
            shard.data = original_data
    if grad_norm is not None and runner.executor.grad_norm is not None:
        grad_norm.copy_(runner.executor.grad_norm)


def _distribute_grad(local_grad: Tensor, param: Tensor) -> Any:
    """Return a DTensor with this shard. Reusing `param.grad` is much faster than constructing one."""
    return param.grad if shards.to_local(param.grad) is local_grad else shards.distribute_like(local_grad, param)
