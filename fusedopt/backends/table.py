"""A backend's inputs: the `TensorTable`, which is constant between launches, and the `LaunchInputs` of each launch."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt_kernels import table as fields
from fusedopt_kernels.ir import Program, ScalarType, get_buffer_types
from fusedopt_kernels.table import WORD_BYTES

from ..tensors.transfer import upload_bytes


class SortedIndices(NamedTuple):
    """The sparse gradients of a launch. `fusedopt_kernels.table` describes `keys`, `permutation` and `key_bits`."""

    keys: Tensor
    permutation: Tensor
    key_bits: int
    tensor_starts: Tensor | None
    """For Triton: the position in `keys` of each tensor's first nonzero."""
    max_nnz: int
    """The largest number of nonzeros in one tensor."""
    values: Sequence[Tensor]
    """The gradients' values, or copies of them. These references keep the memory of buffer 0 alive."""


class LaunchInputs(NamedTuple):
    """The inputs of one launch. A backend keeps no reference to them."""

    tensors: Sequence[Sequence[Tensor]]
    """The tensors of all buffers, indexed as `tensors[buffer_index][tensor_index]`."""
    step_tensors: Sequence[Tensor]
    scalar_args: Sequence[Any]
    """The scalar arguments of all groups, concatenated."""
    dynamic_args: bytes
    """The array `dynamic_args` of `fusedopt_kernels.table`."""
    sorted_indices: SortedIndices | None = None


class DeviceTable(NamedTuple):
    """The two constant arrays of `fusedopt_kernels.table`."""

    tile_to_tensor: Tensor
    descriptors: Tensor


@dataclass(frozen=True, slots=True)
class TensorTable:
    """The tensors of a launch. `build_table` creates one, and describes the fields."""

    device: torch.device
    numels: Sequence[int]
    buffer_addresses: Sequence[Sequence[int]]
    step_addresses: Sequence[int]
    group_indices: Sequence[int]
    column_count: int
    sparse_type: ScalarType | None
    scalar_args_per_group: int
    device_scalar_indices: Sequence[int]
    """The indices of the device scalars among the scalar arguments of all groups."""
    scalar_args_struct: struct.Struct

    @property
    def buffer_count(self) -> int:
        return 1 + len(self.buffer_addresses)

    def pack_inputs(
        self,
        tensors: Sequence[Sequence[Tensor]],
        first_buffer_addresses: bytes,
        scalar_args: list[Any],
        step_tensors: Sequence[Tensor] = (),
        sorted_indices: SortedIndices | None = None,
    ) -> LaunchInputs:
        """Return the inputs of one launch. `first_buffer_addresses` is empty if the tensors are not addressable.

        A device scalar that is on another device is replaced, in `scalar_args`, by a copy on this table's device.
        """
        values = scalar_args.copy() if self.device_scalar_indices else scalar_args
        for i in self.device_scalar_indices:
            if scalar_args[i].device != self.device:
                scalar_args[i] = scalar_args[i].to(self.device)
            values[i] = scalar_args[i].data_ptr() if first_buffer_addresses else 0
        dynamic_args = first_buffer_addresses + self.scalar_args_struct.pack(*values)
        return LaunchInputs(tensors, step_tensors, scalar_args, dynamic_args, sorted_indices)

    def has_aligned_rows(self, program: Program) -> bool:
        """Return whether every row of every buffer is 16-byte aligned, provided that buffer 0's first row is."""
        buffer_types = get_buffer_types(program.row_reduction + program.body)
        if self.sparse_type:
            buffer_types[0] = self.sparse_type
        return all(
            self.column_count * scalar_type.itemsize % 16 == 0
            and not (k and any(address & 15 for address in self.buffer_addresses[k - 1]))
            for k, scalar_type in buffer_types.items()
            if scalar_type is not ScalarType.BLOCK_SCALE
        )

    def upload(self, tile_size: int) -> DeviceTable:
        """Build the arrays on the device. A sparse pass tiles its keys instead, so each tensor gets one tile."""
        tensor_count, descriptor_size = len(self.numels), fields.BUFFER_BASE + self.buffer_count
        has_one_tile_each = bool(self.sparse_type) or max(self.numels) <= tile_size  # fast path for many small tensors
        tile_counts = (
            repeat(1, tensor_count) if has_one_tile_each else [-(-numel // tile_size) or 1 for numel in self.numels]
        )
        first_tiles = array("q", accumulate(tile_counts, initial=0))
        columns = {
            fields.FIRST_TILE: first_tiles[:-1],
            fields.NUMEL: self.numels,
            fields.SCALAR_ARGS_OFFSET: [
                tensor_count + self.scalar_args_per_group * group_index for group_index in self.group_indices
            ],
            fields.STEP_ADDRESS: self.step_addresses,
            **dict(enumerate(self.buffer_addresses, fields.BUFFER_BASE + 1)),
        }
        values = array("q", bytes(WORD_BYTES * tensor_count * descriptor_size))
        for field, column in columns.items():
            values[field::descriptor_size] = array("q", column)
        descriptors = upload_bytes((values + first_tiles[1:-1]).tobytes(), self.device)
        if has_one_tile_each:
            return DeviceTable(torch.arange(tensor_count, dtype=torch.int32, device=self.device), descriptors)
        tile_indices, boundaries = torch.arange(first_tiles[-1], device=self.device), descriptors[len(values) :]
        return DeviceTable(torch.searchsorted(boundaries, tile_indices, right=True, out_int32=True), descriptors)


def build_table(
    device: torch.device,
    numels: Sequence[int],
    buffer_addresses: Sequence[Sequence[int]] = (),
    *,
    is_device_scalar: Sequence[bool],
    step_addresses: Sequence[int] = (),
    group_indices: Sequence[int] = (),
    column_count: int = 0,
    sparse_type: ScalarType | None = None,
) -> TensorTable:
    """Build the table for a list of tensors.

    Args:
        device: Where the table and the device scalars are stored.
        numels: The number of real elements of each tensor.
        buffer_addresses: For buffers 1, 2 and so on, one address per tensor. Buffer 0 is passed at each launch.
        is_device_scalar: For each scalar argument of a group, whether it is a tensor.
        step_addresses: The address of each tensor's step counter, if the programs have one.
        group_indices: For each tensor, the index of its set of scalar arguments. By default all share one set.
        column_count: The number of elements per row, for a row-wise pass.
        sparse_type: The type of buffer 0's values, if it is sparse.
    """
    zeros = [0] * len(numels)
    is_pointer = list(is_device_scalar) * (1 + max(group_indices, default=0))
    return TensorTable(
        device=device,
        numels=numels,
        buffer_addresses=buffer_addresses,
        step_addresses=step_addresses or zeros,
        group_indices=group_indices or zeros,
        column_count=column_count,
        sparse_type=sparse_type,
        scalar_args_per_group=len(is_device_scalar),
        device_scalar_indices=[i for i, is_tensor in enumerate(is_pointer) if is_tensor],
        scalar_args_struct=struct.Struct("".join("q" if is_tensor else "d" for is_tensor in is_pointer)),
    )
