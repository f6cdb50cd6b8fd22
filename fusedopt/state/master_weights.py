"""Reading and writing the fp32 weight that a bf16 parameter and its master bits represent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import memory_ops, rounding
from ..compiler.expr import Expr
from ..compiler.interpreter import TORCH_DTYPES, evaluate_code
from ..compiler.scheduler import linearize_expressions
from ..param_groups import Group, OptimizerState
from ..tensors import shards
from .allocation import StateRequest, materialize_state
from .formats import MASTER_BITS_FORMAT, MASTER_BITS_KEY, uses_master_bits
from .schema import MASTER_BITS_SPEC

_WEIGHT = memory_ops.load_buffer(0, torch.float32, torch.float32)
_MASTER_BITS = memory_ops.load_buffer(1, torch.int16, torch.float32)


def check_master_dtype(param: Tensor, name: str) -> None:
    if param.dtype.to_real() is torch.float16:
        raise ValueError(f"rounding='master' needs bf16, which is the upper half of fp32, but {name} is {param.dtype}")


def _evaluate_expressions(expressions: Sequence[Expr], *buffers: Tensor) -> list[Tensor]:
    code = linearize_expressions(*(expression.node for expression in expressions))
    return evaluate_code(code, lambda load: buffers[load.immediate].to(TORCH_DTYPES[load.type]))


@torch.no_grad()
def read_master_weight(param: Tensor, param_state: Mapping[str, Any], group: Group) -> Tensor:
    weight = shards.to_local(param).to(torch.promote_types(param.dtype, torch.float32), copy=True)
    if uses_master_bits(param.dtype, group["rounding"]) and MASTER_BITS_KEY in param_state:
        master_bits = shards.get_matching_shard(param_state[MASTER_BITS_KEY], param).to(weight.device)
        (weight,) = _evaluate_expressions([rounding.join_master_weight(_WEIGHT, _MASTER_BITS)], weight, master_bits)
    return shards.distribute_like(weight, param)


@torch.no_grad()
def write_master_weight(param: Tensor, weight: Tensor, state: OptimizerState, group: Group) -> None:
    target = shards.to_local(param)
    weight = shards.get_matching_shard(weight, param).to(target.device)
    if uses_master_bits(param.dtype, group["rounding"]):
        if not MASTER_BITS_FORMAT.is_compatible(state.get(param, {}).get(MASTER_BITS_KEY), param):
            materialize_state(state, [StateRequest([param], MASTER_BITS_SPEC, [0.0])])
        weight, master_bits = _evaluate_expressions(rounding.split_master_weight(_WEIGHT), weight)
        shards.to_local(state[param][MASTER_BITS_KEY]).copy_(master_bits)
    target.copy_(weight)
    torch.autograd.graph.increment_version(param)
