"""A bucket is the parameters that share a launch. Every step verifies that its cached table still describes them.

That verification dominates the host time, so it executes no Python bytecode per tensor.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import repeat
from operator import contains, itemgetter
from typing import Any

import torch
from torch import Tensor

from fusedopt_kernels.table import WORD_BYTES

from .. import backends
from ..backends import sparse
from ..backends.table import LaunchInputs, build_table
from ..compiler.hyperparameters import make_tuple_getter
from ..param_groups import find_param_name
from ..state.formats import GRAD_BUFFER, PARAM_BUFFER
from ..tensors import layout
from ..tensors.torch_internals import get_local_tensor
from .bucket_key import BucketKey
from .param_metadata import ParamMetadata, StepInputs

type Launch = tuple[Bucket, LaunchInputs, Sequence[Tensor]]
"""A bucket, its inputs and its parameters. For a DTensor parameter, the inputs have the local shard."""


class Bucket:
    """The cached table and launcher for the parameters with one `BucketKey`. It holds no reference to a parameter.

    `param_indices`, `metadata` and `group_indices` each have one item per parameter.
    """

    def __init__(
        self,
        key: BucketKey,
        param_indices: Sequence[int],
        metadata: Sequence[ParamMetadata],
        group_indices: Sequence[int],
    ) -> None:
        self.key, self.param_indices, self.trace = key, param_indices, metadata[0].trace
        self._select_members = make_tuple_getter(param_indices)
        self._state_getters = list(map(itemgetter, key.state_keys))
        self._dtensor_buffers, self._has_step_counter = key.dtensor_buffers, self.trace.schema.has_step_counter
        self._shadowing_keys = self.trace.schema.shadowing_keys

        addresses = _transpose_records([member.addresses for member in metadata])
        self._layout_hashes = b"".join(_transpose_records([member.layout_hashes for member in metadata]))
        self._addresses = b"".join(addresses)
        self.grad_addresses = self.grad_storage_addresses = b""
        """The gradients' data and storage addresses from the last call of `collect_launch`."""

        metadata_by_group = dict(zip(group_indices, metadata, strict=True))
        self._group_readers = [
            (group_index, member.trace.guard.read_scalar_args) for group_index, member in metadata_by_group.items()
        ]
        local_group_indices = {group_index: i for i, group_index in enumerate(metadata_by_group)}
        step_addresses = addresses.pop() if self._has_step_counter else ()
        self._table = build_table(
            layout.get_scalar_device(key.device),
            [member.numel for member in metadata],
            addresses,
            is_device_scalar=[dtype is not None for dtype in key.scalar_arg_dtypes],
            step_addresses=step_addresses,
            group_indices=list(map(local_group_indices.__getitem__, group_indices)),
            column_count=0 if key.fallback_reason else key.column_count,
            sparse_type=None if key.fallback_reason else key.sparse_type,
        )
        self.numel = sum(self._table.numels)
        self.launcher = backends.create_launcher(key.backend, self._table, key.update_program)

    def collect_launch(self, inputs: StepInputs, param_states: Any) -> Launch | None:
        """Return this step's launch, or None if a tensor or a static option has changed.

        `param_states` has each parameter's state, by parameter index.
        """
        builtin_args = inputs.get_builtin_args(self.key)
        scalar_args: list[Any] = []
        for group_index, read_scalar_args in self._group_readers:
            if (group_args := read_scalar_args(inputs.groups[group_index])) is None:
                return None
            scalar_args += builtin_args
            scalar_args += group_args
        buffers: list[Any] = [inputs.grads, inputs.params]
        if len(inputs.params) != len(self.param_indices):
            buffers = list(map(self._select_members, buffers))
        params = buffers[PARAM_BUFFER]
        try:
            if self._state_getters:
                member_states = self._select_members(param_states)
                buffers += [list(map(get_tensor, member_states)) for get_tensor in self._state_getters]
                for key in self._shadowing_keys:
                    if any(map(contains, member_states, repeat(key))):
                        return None
            for k in self._dtensor_buffers:
                buffers[k] = list(map(get_local_tensor, buffers[k]))
        except (AttributeError, KeyError, TypeError):  # an entry is missing, or has another type
            return None
        tensors: list[Any] = []
        for buffer in buffers:
            tensors += buffer
        layout_hashes, addresses, storage_addresses, _, _ = self.key.compute_fingerprints(tensors)
        grads_end = WORD_BYTES * len(params)
        if layout_hashes != self._layout_hashes or addresses[grads_end:] != self._addresses:
            return None
        self.grad_addresses, self.grad_storage_addresses = addresses[:grads_end], storage_addresses[:grads_end]
        step_tensors = buffers.pop() if self._has_step_counter else ()
        grad_addresses, sorted_indices = b"" if self.key.fallback_reason else self.grad_addresses, None
        try:
            if self._table.sparse_type:
                written_storages = set(memoryview(storage_addresses[grads_end:]).cast("q"))
                sorted_indices, grad_addresses = sparse.sort_indices(
                    buffers[GRAD_BUFFER], self.key.column_count, written_storages, self.key.backend
                )
            elif self.trace.signature.is_sparse:
                sparse.check_sparse_grads(buffers[GRAD_BUFFER])
        except sparse.SparseIndexError as error:
            param = params[error.tensor_index]
            raise IndexError(
                f"the sparse gradient of {find_param_name(inputs.groups, param)} has an index out of range for "
                f"shape {tuple(param.shape)}"
            ) from None
        return self, self._table.pack_inputs(buffers, grad_addresses, scalar_args, step_tensors, sorted_indices), params

    def update_params(self, inputs: LaunchInputs, params: Sequence[Tensor]) -> None:
        self.launcher.launch(self.key.update_program, inputs)
        torch.autograd.graph.increment_version(params)


def _transpose_records(records: list[bytes]) -> list[array[int]]:
    """Convert records of int64 fields to one array per field."""
    values, field_count = array("q", b"".join(records)), len(records[0]) // 8
    return [values[k::field_count] for k in range(field_count)]
