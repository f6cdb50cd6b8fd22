"""DTensor support. Kernels run on the local shard, and all other code sees the global tensor."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from .torch_internals import get_dtensor_spec, get_local_tensor, make_dtensor_like


class Sharding(NamedTuple):
    """The distribution of a DTensor."""

    mesh: Any
    is_partitioned: tuple[bool, ...]
    """For each mesh dimension, whether its ranks hold different shards."""


def is_dtensor(value: object) -> bool:
    if type(value) is Tensor or type(value) is Parameter:  # a fast path, at a third of the cost of the check below
        return False
    return is_dtensor_class(type(value))


def is_dtensor_class(cls: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and no DTensor can exist without it
    return module is not None and issubclass(cls, module.DTensor)


def to_local(value: Any) -> Any:
    """Return the local shard of a DTensor, and any other value unchanged."""
    return get_local_tensor(value) if is_dtensor(value) else value


def get_sharding(param: Any) -> Sharding | None:
    if not is_dtensor(param):
        return None
    return Sharding(param.device_mesh, tuple(not placement.is_replicate() for placement in param.placements))


def is_sharded_within_rows(param: Tensor) -> bool:
    """Return whether `param` is sharded along a dimension other than the first."""
    return any(getattr(placement, "dim", 0) for placement in getattr(param, "placements", ()))


def distribute_like(shard: Tensor, param: Any, shape: Sequence[int] | None = None) -> Tensor:
    """Wrap `shard` in a DTensor with the placements of `param`. If `param` is not a DTensor, return `shard`."""
    return make_dtensor_like(shard, param, shape) if is_dtensor(param) else shard


def get_matching_shard(value: Any, param: Any) -> Any:
    """Return the part of `value`, a full tensor or a DTensor, that corresponds to this rank's shard of `param`."""
    if not is_dtensor(param):
        return value.full_tensor() if is_dtensor(value) else value
    from torch.distributed.tensor import distribute_tensor

    if not is_dtensor(value) or value.device_mesh != param.device_mesh:
        full_tensor = value.full_tensor() if is_dtensor(value) else value
        value = distribute_tensor(full_tensor.detach(), param.device_mesh, param.placements, src_data_rank=None)
    elif value.placements != param.placements:
        value = value.redistribute(placements=param.placements)
    return get_local_tensor(value)


def redistribute_grads(params: Sequence[Any], grads: list[Any], param_indices: Sequence[int]) -> None:
    """In `grads`, replace each DTensor whose placements differ from its parameter's, such as a partial sum."""
    for i in param_indices:
        if hasattr(grads[i], "to_local"):
            actual, expected = get_dtensor_spec(grads[i]), get_dtensor_spec(params[i])
            if actual is not expected and actual.placements != expected.placements:
                grads[i] = grads[i].redistribute(placements=expected.placements)
