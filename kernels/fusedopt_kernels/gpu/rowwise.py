"""The row-wise kernels: for sparse gradients, and for programs that take a mean over each row.

The nonzeros of one row form a segment of equal keys, which the lane at the segment's head sums. A long segment would
serialize the launch, so `sum_chunks_kernel` first sums every aligned chunk of 16, 256 and 4,096 equal keys, and the
head lane reads each chunk as one term. Chunks are aligned relative to their tensor's first position, so a sum does not
depend on the other tensors of the launch.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .. import table
from .kernels import compute_dots, finalize_reduction, get_profiler_name, make_context, make_first_scalar_context
from .lowering import (
    ALIGNED,
    BLOCK_SIZE,
    UNALIGNED,
    ElementContext,
    ScalarContext,
    convert_from_storage,
    lower_phase,
    make_pointer,
)

CHUNK_RADIX = tl.constexpr(16)
CHUNK_LEVELS = tl.constexpr(3)
KEYS_PER_PROGRAM = tl.constexpr(256)


class Segments(NamedTuple):
    """The sorted nonzeros of a launch, and each lane's cursor into them."""

    keys: tl.tensor
    permutation: tl.tensor
    chunk_sums: tl.tensor
    nnz: tl.tensor
    tensor_start: tl.tensor
    """The position in `keys` of the first nonzero of the lane's tensor."""
    position: tl.tensor
    key: tl.tensor


class GradSource(NamedTuple):
    """The location of each lane's gradient row."""

    address: tl.tensor
    row: tl.tensor
    is_active: tl.tensor
    segments: Segments
    """An empty tuple for a dense gradient."""


@triton.jit(repr=get_profiler_name, do_not_specialize=["nnz", "tensor_count", "key_bits"])
def make_keys_kernel(
    tensor_starts: tl.tensor,
    keys: tl.tensor,
    nnz: tl.int32,
    tensor_count: tl.int32,
    key_bits: tl.int32,
    NAME: tl.constexpr,
) -> None:
    """Write the unsorted key of each nonzero.

    `tensor_starts` has the index of each tensor's first nonzero, followed by the address of each tensor's row indices.
    """
    nonzero = tl.program_id(0) * KEYS_PER_PROGRAM + tl.arange(0, KEYS_PER_PROGRAM)
    tensor_index, candidate_count = tl.zeros_like(nonzero), tensor_count
    while candidate_count > 1:  # binary search
        middle = tensor_index + candidate_count // 2
        tensor_index = tl.where(tl.load(tensor_starts + middle) <= nonzero, middle, tensor_index)
        candidate_count -= candidate_count // 2
    row_indices = tl.load(tensor_starts + tensor_count + tensor_index).to(tl.pointer_type(tl.int64))
    row_key = tl.load(row_indices + (nonzero - tl.load(tensor_starts + tensor_index)), nonzero < nnz, other=0) + 1
    row_key = tl.where(row_key >> key_bits == 0, row_key, 0)  # an out-of-range index must not alias another tensor
    tl.store(keys + nonzero, (tensor_index.to(tl.int64) << key_bits) + row_key, nonzero < nnz)


@triton.jit
def _get_chunk_row(position: tl.tensor, nnz: tl.tensor, chunk_size: tl.tensor) -> tl.tensor:
    """Return the row of `chunk_sums` for the chunk at `position`. All levels fit in `2 * nnz // CHUNK_RADIX` rows."""
    return (nnz // chunk_size + position // chunk_size).to(tl.int64)


@triton.jit(repr=get_profiler_name, do_not_specialize=["nnz", "key_bits", "chunk_size"])
def sum_chunks_kernel(
    dynamic_args: tl.tensor,
    keys: tl.tensor,
    permutation: tl.tensor,
    tensor_starts: tl.tensor,
    chunk_sums: tl.tensor,
    nnz: tl.int32,
    key_bits: tl.int32,
    chunk_size: tl.int32,
    NAME: tl.constexpr,
    GRAD_STORAGE_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Sum each chunk of `chunk_size` equal keys from its `CHUNK_RADIX` chunks of the next smaller level.

    Program `i` handles the chunk that starts within positions `[i * chunk_size, (i + 1) * chunk_size)`.
    """
    window_last = (tl.program_id(0) + 1) * chunk_size - 1
    key = tl.load(keys + window_last)
    first = window_last - (window_last - tl.load(tensor_starts + (key >> key_bits))) % chunk_size
    last = first + chunk_size - 1
    if (tl.load(keys + first) == key) & (tl.load(keys + last, last < nnz, other=-1) == key):
        positions = first + tl.arange(0, CHUNK_RADIX)[:, None] * (chunk_size // CHUNK_RADIX)
        for first_column in range(0, COLUMN_COUNT, TILE_COLUMNS):
            columns = first_column + tl.arange(0, TILE_COLUMNS)[None, :]
            mask = columns < COLUMN_COUNT
            if chunk_size == CHUNK_RADIX:
                values = make_pointer(tl.load(dynamic_args + (key >> key_bits)), GRAD_STORAGE_TYPE, False)
                terms = tl.load(values + tl.load(permutation + positions) * COLUMN_COUNT + columns, mask, other=0)
                terms = convert_from_storage(terms, GRAD_STORAGE_TYPE, GRAD_TYPE)
            else:
                term_rows = _get_chunk_row(positions, nnz, chunk_size // CHUNK_RADIX)
                terms = tl.load(chunk_sums + term_rows * COLUMN_COUNT + columns, mask, other=0)
            total = tl.sum(terms, 0, keep_dims=True)
            tl.store(chunk_sums + _get_chunk_row(first, nnz, chunk_size) * COLUMN_COUNT + columns, total, mask)


@triton.jit
def _load_grad(
    source: GradSource,
    columns: tl.tensor,
    STORAGE_TYPE: tl.constexpr,
    TYPE: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Return `columns` of each lane's gradient row. For a sparse gradient that is the sum over its segment."""
    segments, is_active, in_bounds = source.segments, source.is_active, columns < COLUMN_COUNT
    values = make_pointer(source.address, STORAGE_TYPE, IS_ALIGNED)
    if len(segments) == 0:
        total = tl.load(values + (source.row * COLUMN_COUNT + columns), is_active & in_bounds, other=0)
        total = convert_from_storage(total, STORAGE_TYPE, TYPE)
    else:
        keys, nnz, position = segments.keys, segments.nnz, segments.position
        total = convert_from_storage(tl.where(is_active & in_bounds, 0, 0), TYPE, TYPE)
        while tl.max(is_active.to(tl.int32)) > 0:
            chunk_size = tl.full(position.shape, 1, tl.int32)
            for level in tl.static_range(1, CHUNK_LEVELS + 1):
                last = position + CHUNK_RADIX**level - 1
                may_start = is_active & ((position - segments.tensor_start) % CHUNK_RADIX**level == 0) & (last < nnz)
                starts_chunk = tl.load(keys + last, may_start, other=-1) == segments.key
                chunk_size = tl.where(starts_chunk, CHUNK_RADIX**level, chunk_size)
            is_single, is_chunk = is_active & (chunk_size == 1), is_active & (chunk_size > 1)
            nonzero = tl.load(segments.permutation + position, is_single, other=0)
            term = tl.load(values + (nonzero * COLUMN_COUNT + columns), is_single & in_bounds, other=0)
            total += convert_from_storage(term, STORAGE_TYPE, TYPE)
            chunk_offsets = _get_chunk_row(position, nnz, chunk_size) * COLUMN_COUNT + columns
            total += tl.load(segments.chunk_sums + chunk_offsets, is_chunk & in_bounds, other=0)
            position += chunk_size
            is_active &= tl.load(keys + position, is_active & (position < nnz), other=-1) == segments.key
    return total


@triton.jit
def _make_row_context(
    addresses: tl.tuple,
    row: tl.tensor,
    is_active: tl.tensor,
    first_column: tl.tensor,
    tile_columns: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
) -> ElementContext:
    """Return the context for `tile_columns` of each row. With block scales, they must span exactly one block."""
    columns = first_column + tile_columns
    offsets, mask = row * COLUMN_COUNT + columns, is_active & (columns < COLUMN_COUNT)
    scale_offsets = (row * COLUMN_COUNT + first_column) // BLOCK_SIZE
    return ElementContext(addresses, 0, offsets, mask, mask, scale_offsets, is_active, is_active)


@triton.jit(repr=get_profiler_name, do_not_specialize=["nnz", "key_bits", "tile_count"])
def rowwise_kernel(
    tile_to_tensor: tl.tensor,
    descriptors: tl.tensor,
    dynamic_args: tl.tensor,
    workspace: tl.tensor,
    keys: tl.tensor,
    permutation: tl.tensor,
    tensor_starts: tl.tensor,
    chunk_sums: tl.tensor,
    nnz: tl.int32,
    key_bits: tl.int32,
    tile_count: tl.int32,
    NAME: tl.constexpr,
    PROLOGUE: tl.constexpr,
    ROW_REDUCTION: tl.constexpr,
    ROW_BODY: tl.constexpr,
    BODY: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BUFFER_COUNT: tl.constexpr,
    PROLOGUE_OUTPUT_COUNT: tl.constexpr,
    IS_SPARSE: tl.constexpr,
    GRAD_STORAGE_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    REDUCES_FLOAT64: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    ROWS_ALIGNED: tl.constexpr,
) -> None:
    """Apply a program to tiles of `TILE_ROWS` rows, or sorted positions if `IS_SPARSE`, `TILE_COLUMNS` at a time.

    `ROW_REDUCTION` and `BODY` take the gradient as their last input instead of loading buffer 0. `workspace` holds the
    outputs of `prologue_kernel` or, for a program with a reduction, the array of `finalize_reduction`.
    `ROWS_ALIGNED` means that every row of every buffer starts at a multiple of 16 bytes.
    """
    ALIGNMENT: tl.constexpr = ALIGNED if ROWS_ALIGNED else UNALIGNED
    partial_sums = tl.zeros((TILE_ROWS,), tl.float64)
    tile_index = tl.program_id(0)
    while tile_index < tile_count:
        lanes = tl.arange(0, TILE_ROWS)[:, None]
        if IS_SPARSE:
            position = tile_index * TILE_ROWS + lanes
            key = tl.load(keys + position, position < nnz, other=0)
            is_head = key != tl.load(keys + position - 1, (position > 0) & (position < nnz), other=0)
            tensor_index = key >> key_bits
            row = (key - (tensor_index << key_bits)).to(tl.int64) - 1
            descriptor = descriptors + tensor_index * (table.BUFFER_BASE + BUFFER_COUNT)
        else:
            tensor_index, is_head = tl.load(tile_to_tensor + tile_index), lanes >= 0
            descriptor = descriptors + tensor_index * (table.BUFFER_BASE + BUFFER_COUNT)
            row = (tile_index - tl.load(descriptor + table.FIRST_TILE)) * TILE_ROWS + lanes
        scalar_args = workspace + tensor_index * PROLOGUE_OUTPUT_COUNT
        inputs = lower_phase(PROLOGUE, (), ScalarContext(scalar_args, descriptor + table.STEP_ADDRESS, True))
        should_update = inputs[0]
        row_count = tl.where(should_update, tl.load(descriptor + table.NUMEL) // COLUMN_COUNT, 0)
        is_active = is_head & (row >= 0) & (row < row_count)
        addresses: tl.tuple = (tl.load(dynamic_args + tensor_index),)
        for k in tl.static_range(1, BUFFER_COUNT):
            addresses = addresses + (tl.load(descriptor + table.BUFFER_BASE + k),)
        segments: tl.tuple = ()
        if IS_SPARSE:
            tensor_start = tl.load(tensor_starts + tensor_index).to(tl.int32)
            segments = Segments(keys, permutation, chunk_sums, nnz, tensor_start, position, key)

        tile_columns = tl.arange(0, TILE_COLUMNS)[None, :]
        grad_source = GradSource(addresses[0], row, is_active, segments)
        if COLUMN_COUNT <= TILE_COLUMNS:  # one load serves both the row reduction and the body
            whole_row = _load_grad(grad_source, tile_columns, GRAD_STORAGE_TYPE, GRAD_TYPE, COLUMN_COUNT, ROWS_ALIGNED)
        if len(ROW_REDUCTION) > 0:
            products = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float64 if REDUCES_FLOAT64 else tl.float32)
            for reduce_column in range(0, COLUMN_COUNT, TILE_COLUMNS):
                if COLUMN_COUNT <= TILE_COLUMNS:
                    reduce_grad = whole_row
                else:
                    columns = reduce_column + tile_columns
                    reduce_grad = _load_grad(
                        grad_source, columns, GRAD_STORAGE_TYPE, GRAD_TYPE, COLUMN_COUNT, ROWS_ALIGNED
                    )
                reduce_context = _make_row_context(addresses, row, is_active, reduce_column, tile_columns, COLUMN_COUNT)
                a, b = lower_phase(ROW_REDUCTION, inputs + (reduce_grad,), reduce_context, ALIGNMENT)
                products += tl.where(reduce_context.load_mask, a * b, 0).to(products.dtype)
            mean = tl.sum(products, 1, keep_dims=True).to(tl.float64) / COLUMN_COUNT
            inputs = inputs + lower_phase(ROW_BODY, inputs + (mean,), make_context(addresses, 0, row, is_active))
        for first_column in range(0, COLUMN_COUNT, TILE_COLUMNS):
            if COLUMN_COUNT <= TILE_COLUMNS:
                grad = whole_row
            else:
                body_columns = first_column + tile_columns
                grad = _load_grad(grad_source, body_columns, GRAD_STORAGE_TYPE, GRAD_TYPE, COLUMN_COUNT, ROWS_ALIGNED)
            context = _make_row_context(addresses, row, is_active, first_column, tile_columns, COLUMN_COUNT)
            factors = lower_phase(BODY, inputs + (grad,), context, ALIGNMENT)
            if len(factors) > 0:
                partial_sums += compute_dots(factors[0][None, :, :], factors[1][None, :, :])
        tile_index += tl.num_programs(0)
    if len(EPILOGUE) > 0:
        scalar_context = make_first_scalar_context(descriptors, dynamic_args)
        finalize_reduction(workspace, tl.sum(partial_sums), EPILOGUE, scalar_context)
