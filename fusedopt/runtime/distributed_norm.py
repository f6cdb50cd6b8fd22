"""The reduction of the gradient norm over devices and ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..tensors.shards import Sharding


def all_reduce_squared_norm(
    partial_sums: Iterable[tuple[Sharding | None, Tensor]],
    shardings: Sequence[Sharding],
    norm_group: Any,
    found_inf: Tensor,
) -> tuple[Tensor, Tensor]:
    """Sum `partial_sums` over devices and ranks, counting replicas once, and reset them to zero.

    Return the total and the reduced `found_inf`, both on the device of `found_inf`. An overflow or a non-finite sum on
    any rank skips the step on all ranks. Each sharding contributes a sum even if it has no gradients on this rank, so
    all ranks issue the same collectives: one per mesh dimension, and one for the process group `norm_group`.
    """
    device = found_inf.device
    totals = {sharding: found_inf.new_zeros((), dtype=torch.float64) for sharding in (None, *shardings)}
    for sharding, partial_sum in partial_sums:
        if sharding in totals:
            totals[sharding] = totals[sharding] + partial_sum.to(device)
            partial_sum.zero_()
    nonfinite_flag = 0 * sum(totals.values()) + found_inf.double()  # NaN if a sum is not finite
    for process_group, (device_type, partitioned) in _group_by_mesh_dimension(shardings).items():
        local_values = [nonfinite_flag, *(totals[sharding] for sharding in partitioned)]
        nonfinite_flag, *reduced = _all_reduce_scalars(local_values, process_group, device_type)
        totals.update(zip(partitioned, reduced, strict=True))
    total = torch.stack(list(totals.values())).sum()
    if norm_group is not None:
        needs_gpu = dist.get_backend(norm_group) == "nccl" and device.type == "cpu"
        nonfinite_flag, total = _all_reduce_scalars(
            [nonfinite_flag, total], norm_group, "cuda" if needs_gpu else device
        )
    return total + 0 * nonfinite_flag, nonfinite_flag.float()


def _group_by_mesh_dimension(shardings: Sequence[Sharding]) -> dict[Any, tuple[str, list[Sharding]]]:
    """Return, by the process group of each mesh dimension, its device type and the shardings partitioned along it."""
    dimensions: dict[Any, tuple[str, list[Sharding]]] = {}
    for sharding in shardings:
        if sharding.mesh.get_coordinate() is not None:
            for process_group, is_partitioned in zip(
                sharding.mesh.get_all_groups(), sharding.is_partitioned, strict=True
            ):
                _, partitioned = dimensions.setdefault(process_group, (sharding.mesh.device_type, []))
                partitioned += [sharding] * is_partitioned
    return dimensions


def _all_reduce_scalars(scalars: list[Tensor], process_group: Any, device: Any) -> list[Tensor]:
    stacked = torch.stack(scalars).to(device)
    dist.all_reduce(stacked, group=process_group)
    return list(stacked.to(scalars[0].device))
