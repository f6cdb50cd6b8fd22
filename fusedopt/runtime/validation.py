"""The checks of a parameter and its gradient, and the selection of their trace."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..options import requests_int8_state
from ..param_groups import Group, RuleOptimizer
from ..state.formats import uses_master_bits
from ..state.master_weights import check_master_dtype
from ..tensors import layout, shards, torch_internals
from .tracing import Signature


class StepConfig(NamedTuple):
    """The settings that all parameters of a step share."""

    backend: str
    differentiable: bool
    clips: bool
    scales_gradients: bool
    """Whether the step clips the gradients, or unscales them on behalf of a `GradScaler`."""


_intern_config = functools.cache(StepConfig)  # a lookup is faster than the constructor


def get_step_config(optimizer: RuleOptimizer, *, clips: bool = False, unscales: bool = False) -> StepConfig:
    backend = backends.get_effective_backend(optimizer.backend)
    return _intern_config(backend, bool(optimizer.defaults.get("differentiable")), clips, clips or unscales)


def check_param_and_grad(param: Any, grad: Tensor, config: StepConfig, name: str) -> None:
    """Raise if no backend can update `param` with `grad`."""
    for tensor_name, tensor in ((name, param), (f"the gradient of {name}", grad)):
        if tensor.dtype.to_real() not in layout.FLOAT_DTYPES:
            raise TypeError(
                f"{tensor_name} has dtype {tensor.dtype}, expected one of {layout.FLOAT_DTYPES} or a complex dtype. "
                "Freeze or convert it."
            )
        layout.check_storage_size(shards.to_local(tensor), tensor_name)
    if grad.shape != param.shape:
        raise ValueError(f"the gradient of {name} has shape {tuple(grad.shape)}, expected {tuple(param.shape)}")
    if shards.is_dtensor(param) and config.differentiable:
        raise TypeError(f"{name} is a DTensor, which needs differentiable=False")
    if shards.is_dtensor(param) and any(placement.is_partial() for placement in param.placements):
        raise TypeError(f"{name} is a DTensor with placements {param.placements}, expected no partial sum")
    if (grad_mesh := getattr(grad, "device_mesh", None)) != (param_mesh := getattr(param, "device_mesh", None)):
        raise TypeError(
            f"{name} and its gradient must both be DTensors on one mesh, or neither be one. "
            f"Their meshes are {param_mesh} and {grad_mesh}."
        )
    if config.clips and torch_internals.is_fsdp1_flattened(param):
        raise ValueError(f"max_grad_norm would see only this rank's shard of {name}; use FSDP's own clip_grad_norm_")
    param, grad = shards.to_local(param), shards.to_local(grad)
    if grad.device != param.device:
        raise ValueError(f"the gradient of {name} is on {grad.device}, but the parameter is on {param.device}")
    if grad.is_complex() != param.is_complex():
        raise TypeError(f"the gradient of {name} has dtype {grad.dtype}, but the parameter has {param.dtype}")
    if layout.is_base_strided_tensor(param) and layout.is_expanded(param):
        raise RuntimeError(
            f"{name} is an expanded tensor with strides {param.stride()}, so its elements alias. Clone it."
        )


def get_signature(param: Tensor, grad: Tensor, group: Group, config: StepConfig, name: str) -> Signature:
    """Return the signature for `param` and `grad`. Raise if they do not support the group's storage options."""
    param, grad = shards.to_local(param), shards.to_local(grad)
    is_sparse, param_dtype = grad.layout is not torch.strided, param.dtype.to_real()
    has_base_tensors = layout.is_base_strided_tensor(param) and (is_sparse or layout.is_base_strided_tensor(grad))
    uses_torch_casts = config.differentiable or not (has_base_tensors or torch_internals.is_dataless(param))
    if group.get("rounding") == "master":
        check_master_dtype(param, name)
    if uses_torch_casts:
        is_master = uses_master_bits(param_dtype, group.get("rounding"))
        if is_master or requests_int8_state(group):
            raise ValueError(
                f"{"rounding='master'" if is_master else 'state_dtype=torch.int8'} needs a plain tensor and "
                f"differentiable=False, but {name} is a {type(param).__name__} with a gradient of type "
                f"{type(grad).__name__} and differentiable={config.differentiable}"
            )
    grad_dtype = torch.promote_types(grad.dtype, torch.float32) if is_sparse else grad.dtype
    return Signature(
        param_dtype=param_dtype,
        grad_dtype=grad_dtype.to_real(),
        is_sparse=is_sparse,
        uses_torch_casts=uses_torch_casts,
        differentiable=config.differentiable,
        scales_gradients=config.scales_gradients,
        is_complex=param.is_complex(),
    )
