"""A model with uneven and empty shards, its parallelization strategies, and its training loop."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support import DEVICE

RANK, WORLD_SIZE = dist.get_rank(), dist.get_world_size()
SHARED_DIRECTORY = Path(os.environ["RANKS_SHARED_DIRECTORY"])


class BatchShard(NamedTuple):
    """The chunk of each batch that a rank processes: its data-parallel rank, and the number of chunks."""

    dp_rank: int
    dp_size: int


FULL_BATCH, LOCAL_BATCH = BatchShard(0, 1), BatchShard(RANK, WORLD_SIZE)


@functools.cache
def get_mesh(ndim=1):
    if ndim == 1:
        return init_device_mesh(DEVICE.type, (WORLD_SIZE,))
    if WORLD_SIZE != 4:
        pytest.skip("needs four ranks")
    return init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("outer", "inner"))


def make_model(dtype=torch.float64):
    torch.manual_seed(0)
    layers = nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 5), nn.LayerNorm(5), nn.Linear(5, 1)
    return nn.Sequential(*layers).to(DEVICE, dtype)


def parallelize_model(model, strategy, **fsdp_options):
    """Apply `strategy` ("fsdp", "hsdp", "tp" or "fsdp+tp") in place, and return this rank's `BatchShard`."""
    if strategy in ("tp", "fsdp+tp"):  # with "tp", the parameters of the last two layers are not DTensors
        tp_mesh = get_mesh() if strategy == "tp" else get_mesh(2)["inner"]
        parallelize_module(model, tp_mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if strategy == "tp":
        return FULL_BATCH
    dp_mesh = get_mesh() if strategy == "fsdp" else get_mesh(2) if strategy == "hsdp" else get_mesh(2)["outer"]
    fully_shard(model[0], mesh=dp_mesh, **fsdp_options)
    fully_shard(model, mesh=dp_mesh, **fsdp_options)
    return LOCAL_BATCH if dp_mesh.size() == WORLD_SIZE else BatchShard(dp_mesh.get_local_rank(), dp_mesh.size())


def compute_loss(model, step, batch_shard=FULL_BATCH):
    batch = torch.randn(24, 6, generator=torch.Generator().manual_seed(step))
    x = batch.chunk(batch_shard.dp_size)[batch_shard.dp_rank].to(DEVICE, next(model.parameters()).dtype)
    return (model(x) - x[:, :1]).square().mean()


def train_model(model, optimizer, steps, batch_shard=FULL_BATCH, max_grad_norm=None):
    """Return the last gradient norm from `clip_grad_norm_`, or None if `max_grad_norm` is None."""
    for step in steps:
        optimizer.zero_grad()
        compute_loss(model, step, batch_shard).backward()
        grad_norm = max_grad_norm and nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
    return grad_norm


def gather_tensor(tensor):
    """Return the unsharded tensor on the CPU."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu()
    if tensor.dtype is torch.int16:  # NCCL does not support int16
        return gather_tensor(tensor.int())
    return tensor.detach().to(DEVICE).full_tensor().cpu()


def gather_weights(model):
    return [gather_tensor(p) for p in model.parameters()]


def is_equal_on_all_ranks(tensors):
    tensors_by_rank = [None] * WORLD_SIZE
    dist.all_gather_object(tensors_by_rank, [tensor.detach().cpu() for tensor in tensors])
    return all(all(map(torch.equal, tensors_by_rank[0], rank_tensors)) for rank_tensors in tensors_by_rank)
