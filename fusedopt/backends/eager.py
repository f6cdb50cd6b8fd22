"""The eager backend: a pass is a sequence of PyTorch operations, on any device and any tensor.

Each tensor is processed in slices, which bounds the size of the temporaries.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt_kernels.ir import BLOCK_SIZE, Instruction, Op, Program, ScalarType

from ..compiler.interpreter import TORCH_DTYPES, broadcast_blocks, evaluate_code, split_blocks, to_bits
from ..tensors import layout
from ..tensors.torch_internals import has_default_dispatch, is_dataless, is_fx_tracing
from .launcher import Launcher
from .table import LaunchInputs


def get_slice_size(device: torch.device) -> int:
    """Return the number of elements per slice.

    On a CPU, a slice fits in the caches of the cores that process it. Elsewhere the size only bounds the temporaries.
    """
    return min(torch.get_num_threads() << 16, 1 << 21) if device.type == "cpu" else 1 << 23


class EagerLauncher(Launcher):
    def launch(self, program: Program, inputs: LaunchInputs) -> None:
        table, arg_count, partial_sums = self.table, self.table.scalar_args_per_group, []
        with torch.set_grad_enabled(program.differentiable):
            for i, group_index in enumerate(table.group_indices):
                tensors = [buffer[i] for buffer in inputs.tensors]
                if any(map(is_dataless, tensors[:1])):  # a memory estimate must not count eager temporaries
                    continue
                scalar_args = inputs.scalar_args[group_index * arg_count : (group_index + 1) * arg_count]
                scalars = _ScalarMemory(scalar_args, inputs.step_tensors[i] if inputs.step_tensors else None)
                body_inputs = evaluate_code(program.prologue, scalars.read)
                scalars.should_update = body_inputs[0]
                if scalars.should_update is False:
                    return
                for tensor_slice in _iterate_slices(program, tensors, body_inputs) if program.body else ():
                    if program.is_rowwise:
                        tensor_slice.evaluate_row_phases(program)
                    if factors := evaluate_code(program.body, tensor_slice.read, tensor_slice.write):
                        partial_sums.append(_compute_dot(*factors))
                if not program.has_reduction:
                    evaluate_code(program.epilogue, scalars.read, scalars.write)
            if partial_sums:
                scalars.total = _unbox_scalar(torch.stack(partial_sums).to(table.device).sum(dtype=torch.float64))
                evaluate_code(program.epilogue, scalars.read, scalars.write)


def map_elements(program: Program, *tensors: Tensor) -> None:
    """Apply a body that has no scalar inputs to one tensor per buffer."""
    for tensor_slice in _iterate_slices(program, tensors, [True]):
        evaluate_code(program.body, tensor_slice.read, tensor_slice.write)


def _unbox_scalar(scalar: Any) -> Any:
    """Return a Python number, unless that would synchronize, drop a derivative or become a constant under `make_fx`."""
    if not isinstance(scalar, Tensor):
        return scalar
    is_readable = scalar.is_cpu and layout.is_base_strided_tensor(scalar)
    return scalar.item() if is_readable and not (scalar.requires_grad or is_fx_tracing()) else scalar.reshape(())


def _compute_dot(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.float64 if a.device.type in layout.ADDRESSABLE_DEVICE_TYPES else a.dtype
    return (a.to(dtype) * b.to(dtype)).sum()


def _apply_predicate(should_update: Any, new: Any, old: Tensor) -> Any:
    return new if should_update is True else torch.where(should_update, new, old)


def _view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _copy_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy as `dtype`. A quantized subclass, such as torchao's, has few operations: `* 1` dequantizes it."""
    return tensor.to(dtype, copy=True) if has_default_dispatch(type(tensor)) else tensor.to(dtype) * 1


class _ScalarMemory:
    """The memory accesses of a prologue and an epilogue."""

    def __init__(self, scalar_args: Sequence[Any], step: Tensor | None) -> None:
        self._scalar_args, self._step = scalar_args, step
        self.should_update: Any = True
        self.total: Any = None

    def read(self, instruction: Instruction) -> Any:
        if instruction.op is Op.PHASE_INPUT:
            return self.total
        if instruction.op is Op.LOAD_STEP:
            value = self._loaded_step = _unbox_scalar(self._step)
        else:
            value = _unbox_scalar(self._scalar_args[instruction.immediate])
        return value.to(TORCH_DTYPES[instruction.type], copy=True) if isinstance(value, Tensor) else value

    def write(self, instruction: Instruction, value: Any) -> None:
        target: Any = self._step if instruction.op is Op.STORE_STEP else self._scalar_args[instruction.immediate]
        if instruction.op is Op.STORE_STEP and layout.is_in_shared_memory(target) and self.should_update is True:
            target.add_(value - self._loaded_step)  # other processes may have incremented it since the load
        else:
            target.fill_(_apply_predicate(self.should_update, value, target))


class _TensorSlice:
    """The memory accesses of a body, on corresponding slices of all buffers."""

    def __init__(self, tensors: Sequence[Tensor], inputs: Sequence[Any], first_index: int = 0) -> None:
        self.tensors, self._inputs, self._first_index = tensors, inputs, first_index
        self._loaded: dict[int, Tensor] = {}

    def load_buffer(self, buffer_index: int) -> Tensor:
        return self.tensors[buffer_index]

    def store_buffer(self, buffer_index: int, value: Tensor, *, accumulate: bool) -> None:
        target = self.tensors[buffer_index]
        (target.add_ if accumulate else target.copy_)(value)

    def get_element_indices(self) -> Tensor:
        values = _view_as_real(self.tensors[0])
        offsets = torch.arange(values.numel(), dtype=torch.int32, device=values.device)
        return offsets.view(values.shape) + self._first_index

    def evaluate_row_phases(self, program: Program) -> None:
        a, b = evaluate_code(program.row_reduction, self.read)
        grad, prologue_outputs = self.tensors[0], self._inputs
        products = torch.broadcast_to(torch.as_tensor(a * b, device=grad.device), grad.shape)
        mean = products.mean(tuple(range(1, grad.dim())), keepdim=True) if grad.dim() > 1 else products
        self._inputs = [*prologue_outputs, mean]
        self._inputs = [*prologue_outputs, *evaluate_code(program.row_body, self.read, self.write)]

    def read(self, instruction: Instruction) -> Any:
        op, result_type, _, index, storage_type = instruction
        if op is Op.PHASE_INPUT:
            return self._inputs[index]
        if op is Op.ELEMENT_INDEX:
            return self.get_element_indices() * index
        # Copy the value, because the buffer may be overwritten while another store or autograd still needs it.
        value = self._loaded[index] = _copy_as(_view_as_real(self.load_buffer(index)), TORCH_DTYPES[result_type])
        if result_type is ScalarType.INT32_HIGH16:
            value = value << 24
        return broadcast_blocks(value, self.tensors[0].shape) if storage_type is ScalarType.BLOCK_SCALE else value

    def write(self, instruction: Instruction, value: Any) -> None:
        _, value_type, _, index, storage_type = instruction
        target = self.tensors[index]
        old = self._loaded[index] if index in self._loaded else _view_as_real(self.load_buffer(index))
        if value_type is ScalarType.INT32_HIGH16:
            value = (split_blocks(value)[:, 0] if storage_type is ScalarType.BLOCK_SCALE else value) >> 24
        if isinstance(value, Tensor):
            value = value.expand_as(old)
        else:
            value = torch.full_like(old, value, dtype=TORCH_DTYPES[value_type])
        value = _apply_predicate(self._inputs[0], value, old)
        # Other processes may have updated a shared tensor since the load. Adding the difference keeps their updates.
        if accumulate := layout.is_in_shared_memory(target) and target.dtype.to_real().itemsize > 2:
            value = torch.where(value == old, 0.0, value - old)
        value = torch.view_as_complex(value.contiguous()) if target.is_complex() else value
        self.store_buffer(index, value, accumulate=accumulate)


class _SparseRows(_TensorSlice):
    """A slice of only those rows in which a sparse gradient has nonzeros."""

    def __init__(self, tensors: Sequence[Tensor], inputs: Sequence[Any]) -> None:
        grad = layout.promote_sparse(tensors[0]).to_sparse_coo().coalesce()
        super().__init__([grad.values(), *tensors[1:]], inputs)
        self._indices, self._shape = tuple(grad.indices()), grad.shape

    def load_buffer(self, buffer_index: int) -> Tensor:
        return self.tensors[buffer_index][self._indices] if buffer_index else self.tensors[0]

    def store_buffer(self, buffer_index: int, value: Tensor, *, accumulate: bool) -> None:
        target = self.tensors[buffer_index]
        target.index_put_(self._indices, value.to(target.dtype), accumulate=accumulate)

    def get_element_indices(self) -> Tensor:
        values, sparse_dim = _view_as_real(self.tensors[0]), len(self._indices)
        column_count = math.prod(values.shape[1:])
        rows = sum(index * math.prod(self._shape[dim + 1 : sparse_dim]) for dim, index in enumerate(self._indices))
        indices = torch.arange(column_count, device=values.device) + torch.as_tensor(rows).unsqueeze(1) * column_count
        return indices.int().view(values.shape)


def _iterate_slices(program: Program, tensors: Sequence[Tensor], inputs: Sequence[Any]) -> Iterator[_TensorSlice]:
    if tensors[0].layout is not torch.strided:
        has_whole_rows = tensors[0].is_sparse and tensors[0].sparse_dim() == 1
        can_omit_zeros = program.is_identity_at_zero_grad and not program.has_block_scales
        if can_omit_zeros and (has_whole_rows or not program.is_rowwise):
            yield _SparseRows(tensors, inputs)
            return
        tensors = [layout.promote_sparse(tensors[0]).to_dense(), *tensors[1:]]
    if program.differentiable or not all(map(layout.is_base_strided_tensor, tensors)):
        yield _TensorSlice(tensors, inputs)
    elif program.is_rowwise:
        yield from _iterate_row_slices(tensors, inputs)
    else:
        yield from _iterate_flat_slices(program, tensors, inputs)


def _iterate_flat_slices(program: Program, tensors: Sequence[Tensor], inputs: Sequence[Any]) -> Iterator[_TensorSlice]:
    buffer_types = program.buffer_types
    scales = {k: tensors[k] for k, scalar_type in buffer_types.items() if scalar_type is ScalarType.BLOCK_SCALE}
    views = [tensors[k if k in buffer_types and k not in scales else 0] for k in range(len(tensors))]
    first_view, start = views[0], 0
    if layout.is_dense(first_view) and all(layout.have_same_strides(first_view, view) for view in views):
        views = list(map(layout.flatten_in_memory_order, views))  # element indices then equal those of a kernel
    elif scales:  # blocks follow the memory order of the codes, whose buffer precedes that of their scales
        codes = views[min(scales) - 1]
        permutation = sorted(range(first_view.dim()), key=codes.stride, reverse=True)
        views = [view.permute(permutation) for view in views]
    for slices in map(list, _split_tensors(views, get_slice_size(first_view.device), BLOCK_SIZE if scales else 1)):
        end = start + layout.get_real_numel(slices[0])
        for k, scale in scales.items():
            slices[k] = scale[start // BLOCK_SIZE : -(-end // BLOCK_SIZE)]
        yield _TensorSlice(slices, inputs, to_bits(ScalarType.INT32, start))
        start = end


def _iterate_row_slices(tensors: Sequence[Tensor], inputs: Sequence[Any]) -> Iterator[_TensorSlice]:
    first_tensor = tensors[0]
    if not first_tensor.dim() or not first_tensor.numel():
        yield from [_TensorSlice(tensors, inputs)] * first_tensor.numel()
        return
    column_count = layout.get_column_count(first_tensor)
    slice_rows = max(1, get_slice_size(first_tensor.device) // column_count)
    for row in range(0, len(first_tensor), slice_rows):
        slices = [tensor[row : row + slice_rows] for tensor in tensors]
        yield _TensorSlice(slices, inputs, to_bits(ScalarType.INT32, row * column_count))


def _split_tensors(tensors: Sequence[Tensor], max_numel: int, alignment: int) -> Iterator[Sequence[Tensor]]:
    """Split tensors of one shape into views of about `max_numel` elements that start at multiples of `alignment`."""
    first_tensor = tensors[0]
    if first_tensor.numel() <= max_numel:
        yield tensors
    elif (column_count := layout.get_column_count(first_tensor)) <= max_numel or column_count % alignment:
        slice_rows = max(max_numel // column_count // alignment, 1) * alignment
        yield from zip(*[tensor.split(slice_rows) for tensor in tensors], strict=True)
    else:
        for rows in zip(*tensors, strict=True):
            yield from _split_tensors(rows, max_numel, alignment)
