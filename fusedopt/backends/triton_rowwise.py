"""The Triton backend for row-wise passes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from fusedopt_kernels.gpu import kernels, rowwise
from fusedopt_kernels.gpu.lowering import encode_code
from fusedopt_kernels.ir import (
    BLOCK_SIZE,
    KERNEL_CACHE_CAPACITY,
    Code,
    Instruction,
    Op,
    Program,
    ScalarType,
    get_buffer_types,
    get_output_types,
)
from fusedopt_kernels.table import WORD_BYTES

from ..compiler.interpreter import TORCH_DTYPES
from .table import LaunchInputs, SortedIndices, TensorTable
from .triton import Kernel, Prologue, TritonLauncher, get_current_stream, insert_barrier, optimize_body, split_prologue

MAX_TILE_SIZE = 1024
MAX_TILE_ROWS = 32
"""Limits register usage: each row of a tile has its own addresses and scalars."""


class TileShape(NamedTuple):
    rows: int
    columns: int


def select_tile_shape(program: Program, column_count: int) -> TileShape:
    columns = BLOCK_SIZE if program.has_block_scales else min(triton.next_power_of_2(column_count), MAX_TILE_SIZE)
    return TileShape(min(MAX_TILE_SIZE // columns, MAX_TILE_ROWS), columns)


def _replace_grad_loads(code: Code, input_index: int) -> Code:
    """Replace each load of buffer 0 with the phase input `input_index`."""
    return tuple(
        Instruction(Op.PHASE_INPUT, instruction.type, immediate=input_index)
        if instruction.op is Op.LOAD and instruction.immediate == 0
        else instruction
        for instruction in code
    )


# A `Kernel` is compiled for one device and one set of argument types, so `device` and `key_dtype` are cache keys.
@functools.lru_cache(KERNEL_CACHE_CAPACITY)
def _specialize_rowwise_kernel(
    program: Program,
    device: torch.device,
    key_dtype: torch.dtype,
    buffer_count: int,
    sparse_type: ScalarType | None,
    column_count: int,
    tile_shape: TileShape,
    rows_aligned: bool,
) -> tuple[Kernel, Prologue]:
    prologue = Prologue(program.prologue) if program.has_reduction else split_prologue(program, buffer_count)
    input_count, row_output_count = map(len, map(get_output_types, (program.prologue, program.row_body)))
    # The type is arbitrary if the program does not load the gradient.
    grad_type = sparse_type or get_buffer_types(program.row_reduction + program.body).get(0, ScalarType.INT8)
    kernel = Kernel(
        rowwise.rowwise_kernel,
        NAME=program.name,
        PROLOGUE=encode_code(prologue.code),
        ROW_REDUCTION=encode_code(_replace_grad_loads(program.row_reduction, input_count)),
        ROW_BODY=encode_code(insert_barrier(program.row_body, force=True)),
        BODY=encode_code(_replace_grad_loads(optimize_body(program), input_count + row_output_count)),
        EPILOGUE=encode_code(program.epilogue if program.has_reduction else ()),
        BUFFER_COUNT=buffer_count,
        PROLOGUE_OUTPUT_COUNT=prologue.output_count,
        IS_SPARSE=bool(sparse_type),
        GRAD_STORAGE_TYPE=int(grad_type),
        GRAD_TYPE=int(grad_type.register_type),
        REDUCES_FLOAT64=ScalarType.FLOAT64 in get_output_types(program.row_reduction),
        COLUMN_COUNT=column_count,
        TILE_ROWS=tile_shape.rows,
        TILE_COLUMNS=tile_shape.columns,
        ROWS_ALIGNED=rows_aligned,
    )
    return kernel, prologue


@functools.cache
def _specialize_sum_chunks(
    device: torch.device, key_dtype: torch.dtype, value_type: ScalarType, column_count: int
) -> Kernel:
    return Kernel(
        rowwise.sum_chunks_kernel,
        NAME="fusedopt_sum_chunks",
        GRAD_STORAGE_TYPE=int(value_type),
        GRAD_TYPE=int(value_type.register_type),
        COLUMN_COUNT=column_count,
        TILE_COLUMNS=min(triton.next_power_of_2(column_count), MAX_TILE_SIZE // 8),
    )


@functools.cache
def _specialize_make_keys(device: torch.device, key_dtype: torch.dtype) -> Kernel:
    return Kernel(rowwise.make_keys_kernel, NAME="fusedopt_make_keys")


def make_keys(tensor_starts: Tensor, nnz: int, key_bits: int, key_dtype: torch.dtype) -> Tensor:
    """Return the unsorted keys of all nonzeros. `rowwise.make_keys_kernel` describes `tensor_starts`."""
    keys, device = tensor_starts.new_empty(nnz, dtype=key_dtype), tensor_starts.device
    if nnz:
        with torch.accelerator.device_index(device.index):
            grid_size, tensor_count = math.ceil(nnz / rowwise.KEYS_PER_PROGRAM.value), len(tensor_starts) // 2
            _specialize_make_keys(device, key_dtype).launch(
                grid_size, get_current_stream(device.index), tensor_starts, keys, nnz, tensor_count, key_bits
            )
    return keys


class _SparseArgs(NamedTuple):
    """The arguments that `sum_chunks_kernel` and `rowwise_kernel` share."""

    keys: Tensor
    permutation: Tensor
    tensor_starts: Tensor | None
    chunk_sums: Tensor
    nnz: int
    key_bits: int


class RowwiseLauncher(TritonLauncher):
    def __init__(self, table: TensorTable, tiling_program: Program) -> None:
        super().__init__(table, tiling_program)
        self._tile_shape = select_tile_shape(tiling_program, table.column_count)
        self._has_aligned_rows = table.has_aligned_rows(tiling_program)
        self._used_kernels: set[Kernel | None] = set()
        """These references keep kernels loaded after their eviction from the cache, for a CUDA graph's replay."""

    def _launch_kernels(self, program: Program, inputs: LaunchInputs, stream: int, dynamic_args: Tensor) -> None:
        table, tensor_count = self.table, len(self.table.numels)
        device_table = self._get_device_table(self._tile_shape.rows * table.column_count)
        if inputs.sorted_indices:
            sparse_args = self._sum_chunks(inputs.sorted_indices, stream, dynamic_args)
            tile_count = math.ceil(sparse_args.nnz / self._tile_shape.rows)
        else:
            unused, tile_count = device_table.descriptors, len(device_table.tile_to_tensor)
            sparse_args = _SparseArgs(unused, unused, unused, unused, 0, 0)
        grad_address_low_bytes = inputs.dynamic_args[: WORD_BYTES * tensor_count : WORD_BYTES]
        kernel, prologue = _specialize_rowwise_kernel(
            program,
            table.device,
            sparse_args.keys.dtype,
            table.buffer_count,
            table.sparse_type,
            table.column_count,
            self._tile_shape,
            self._has_aligned_rows and not any(byte & 15 for byte in grad_address_low_bytes),
        )
        self._used_kernels.update((kernel, prologue.kernel))
        if prologue.kernel:
            grid_size, workspace = tile_count, dynamic_args.new_empty(prologue.output_count * tensor_count)
            self._launch_prologue(prologue.kernel, stream, device_table.descriptors, dynamic_args, workspace)
        else:
            grid_size = min(tile_count, kernels.MAX_REDUCTION_PROGRAMS.value)
            workspace = dynamic_args.new_zeros(1 + grid_size, dtype=torch.float64)
        if grid_size:
            kernel.launch(grid_size, stream, *device_table, dynamic_args, workspace, *sparse_args, tile_count)

    def _sum_chunks(self, indices: SortedIndices, stream: int, dynamic_args: Tensor) -> _SparseArgs:
        table, nnz, radix = self.table, len(indices.keys), rowwise.CHUNK_RADIX.value
        assert table.sparse_type is not None
        sum_dtype = TORCH_DTYPES[table.sparse_type.register_type]
        chunk_sums = dynamic_args.new_empty((1 + 2 * nnz // radix, table.column_count), dtype=sum_dtype)
        args = _SparseArgs(indices.keys, indices.permutation, indices.tensor_starts, chunk_sums, nnz, indices.key_bits)
        kernel = _specialize_sum_chunks(table.device, indices.keys.dtype, table.sparse_type, table.column_count)
        for level in range(1, 1 + rowwise.CHUNK_LEVELS.value):
            if (chunk_size := radix**level) <= indices.max_nnz:
                kernel.launch(nnz // chunk_size, stream, dynamic_args, *args, chunk_size)
        return args
