"""The kernels over flat tiles: `pointwise_kernel`, `reduction_kernel` and `prologue_kernel`.

They are compiled without automatic FMA contraction, so an element's result is bitwise equal in every branch.
`ELEMENT_SIZES[k]` is `ScalarType.bytes_per_element` of buffer `k`, or 0 if the program does not access that buffer.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import ir, table
from .lowering import ALIGNED, ALIGNED_BUT_FIRST, BLOCK_SIZE, ElementContext, ScalarContext, lower_phase

TENSORS_PER_PROGRAM = tl.constexpr(128)
"""The block size of `prologue_kernel`, which has one thread per tensor."""
REDUCTION_THREADS = tl.constexpr(128)
"""The number of partial sums in a program of `reduction_kernel`. It should equal the number of threads."""
MAX_REDUCTION_PROGRAMS = tl.constexpr(2048)
"""The largest grid size that `finalize_reduction` supports."""
OVERFLOW_SCALE = tl.constexpr(2.0**-80)
"""A multiplier for fp32 factors, so that a tile's sum of products cannot overflow."""


class Tile(NamedTuple):
    tensor_index: tl.tensor
    descriptor: tl.tensor
    start: tl.tensor
    """The index in its tensor of the tile's first element."""
    numel: tl.tensor
    addresses: tl.tuple
    """The address of that element in each buffer."""
    needs_scalar_access: tl.tensor
    """Whether `numel` or the address of a buffer other than 0 rules out 16-byte accesses."""


def get_profiler_name(specialization: Any) -> str:
    return str(specialization.constants["NAME"])


@triton.constexpr_function
def _get_vector_size(element_sizes: tuple[float, ...]) -> int:
    """Return the number of elements in 16 bytes of the narrowest buffer, or in a block if there are block scales."""
    if _has_block_scales(element_sizes):
        return ir.BLOCK_SIZE
    return 16 // int(min([size for size in element_sizes if size >= 1] + [16]))


@triton.constexpr_function
def _has_block_scales(element_sizes: tuple[float, ...]) -> bool:
    return any(0 < size < 1 for size in element_sizes)


@triton.constexpr_function
def get_subtile_size(tile_size: int) -> int:
    """Return the elements per iteration of the scalar-access branch. A whole tile would raise the register count."""
    return min(512, tile_size // 2)


@triton.jit
def _load_tile_info(
    tile_to_tensor: tl.tensor,
    descriptors: tl.tensor,
    dynamic_args: tl.tensor,
    tile_index: tl.tensor,
    ELEMENT_SIZES: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> Tile:
    tensor_index = tl.load(tile_to_tensor + tile_index)
    descriptor = descriptors + tensor_index * (table.BUFFER_BASE + len(ELEMENT_SIZES))
    start = (tile_index - tl.load(descriptor + table.FIRST_TILE)) * TILE_SIZE
    numel = tl.minimum(tl.load(descriptor + table.NUMEL) - start, TILE_SIZE).to(tl.int32)
    addresses: tl.tuple = ()
    address_bits = tl.full((), 0, tl.int64)
    for k in tl.static_range(len(ELEMENT_SIZES)):
        address = tl.full((), 0, tl.int64)
        if ELEMENT_SIZES[k] >= 1:
            address = tl.load(descriptor + table.BUFFER_BASE + k if k else dynamic_args + tensor_index)
            address += start * ELEMENT_SIZES[k]
            if k:
                address_bits = address_bits | address
        elif ELEMENT_SIZES[k] > 0:
            address = tl.load(descriptor + table.BUFFER_BASE + k) + start // BLOCK_SIZE
        addresses = addresses + (address,)
    needs_scalar_access = (address_bits & 15 != 0) | (numel % _get_vector_size(ELEMENT_SIZES) != 0)
    return Tile(tensor_index, descriptor, start, numel, addresses, needs_scalar_access)


@triton.jit
def _make_vector_mask(offsets: tl.tensor, numel: tl.tensor, ELEMENT_SIZES: tl.constexpr) -> tl.tensor:
    # `numel` is a multiple of the vector size already. Rounding it down again proves to the compiler that the mask is
    # constant over each vector. Without that proof, every access would be scalar.
    return offsets < numel // _get_vector_size(ELEMENT_SIZES) * _get_vector_size(ELEMENT_SIZES)


@triton.jit(repr=get_profiler_name)
def pointwise_kernel(
    tile_to_tensor: tl.tensor,
    descriptors: tl.tensor,
    dynamic_args: tl.tensor,
    prologue_outputs: tl.tensor,
    NAME: tl.constexpr,
    PROLOGUE: tl.constexpr,
    BODY: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ELEMENT_SIZES: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    PROLOGUE_OUTPUT_COUNT: tl.constexpr,
) -> None:
    """Load one tile of every buffer, apply the body, and store the tile.

    If `PROLOGUE_OUTPUT_COUNT` is nonzero, `prologue_kernel` has written that many values per tensor to
    `prologue_outputs`, and `PROLOGUE` only loads them as its scalar arguments.
    """
    tile = _load_tile_info(tile_to_tensor, descriptors, dynamic_args, tl.program_id(0), ELEMENT_SIZES, TILE_SIZE)
    if PROLOGUE_OUTPUT_COUNT:
        scalar_args = prologue_outputs + tile.tensor_index * PROLOGUE_OUTPUT_COUNT
    else:
        scalar_args = dynamic_args + tl.load(tile.descriptor + table.SCALAR_ARGS_OFFSET)
    scalar_context = ScalarContext(scalar_args, tile.descriptor + table.STEP_ADDRESS, True)
    inputs = lower_phase(PROLOGUE, (), scalar_context)
    should_update = inputs[0]
    # A skipped step masks only the stores, so the loads do not depend on the predicate.
    store_numel = tl.where(should_update, tile.numel, 0)
    first_index = tile.start.to(tl.int32)

    if tile.needs_scalar_access:  # the last tile of a tensor, or a view into a flat buffer
        # These offsets need a different shape from those of the vector branches. In their layout, adjacent threads are
        # one vector apart, so scalar stores would be transposed through shared memory.
        SUBTILE_SIZE: tl.constexpr = get_subtile_size(TILE_SIZE)
        LINE_SIZE: tl.constexpr = BLOCK_SIZE if _has_block_scales(ELEMENT_SIZES) else 128
        line_starts = tl.arange(0, SUBTILE_SIZE // LINE_SIZE)[:, None] * LINE_SIZE
        subtile = line_starts + tl.arange(0, LINE_SIZE)[None, :]
        base = 0
        while base < store_numel:
            mask, line_mask = subtile < store_numel - base, line_starts < store_numel - base
            subtile_context = ElementContext(
                addresses=tile.addresses,
                first_index=first_index,
                offsets=base + subtile,
                load_mask=mask,
                store_mask=mask,
                scale_offsets=(base + line_starts) // BLOCK_SIZE,
                scale_load_mask=line_mask,
                scale_store_mask=line_mask,
            )
            lower_phase(BODY, inputs, subtile_context)
            base += SUBTILE_SIZE
    else:
        blocks = tl.arange(0, TILE_SIZE // BLOCK_SIZE)[:, None]
        if _has_block_scales(ELEMENT_SIZES):
            offsets = blocks * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
        else:
            offsets = tl.arange(0, TILE_SIZE)
        context = ElementContext(
            addresses=tile.addresses,
            first_index=first_index,
            offsets=offsets,
            load_mask=_make_vector_mask(offsets, tile.numel, ELEMENT_SIZES),
            store_mask=_make_vector_mask(offsets, store_numel, ELEMENT_SIZES),
            scale_offsets=blocks,
            scale_load_mask=blocks * BLOCK_SIZE < tile.numel,
            scale_store_mask=blocks * BLOCK_SIZE < store_numel,
        )
        if tile.addresses[0] & 15 != 0:  # DDP's and FSDP2's gradients are views into communication buffers
            lower_phase(BODY, inputs, context, ALIGNED_BUT_FIRST)
        else:
            lower_phase(BODY, inputs, context, ALIGNED)

    if len(EPILOGUE) > 0:  # noqa: SIM102 (the outer condition is evaluated at compile time)
        if should_update & (tile.start == 0):
            lower_phase(EPILOGUE, (), scalar_context)


@triton.jit(repr=get_profiler_name, do_not_specialize=["tensor_count"])
def prologue_kernel(
    descriptors: tl.tensor,
    dynamic_args: tl.tensor,
    prologue_outputs: tl.tensor,
    tensor_count: tl.int32,
    NAME: tl.constexpr,
    PROLOGUE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BUFFER_COUNT: tl.constexpr,
) -> None:
    """Execute the prologue and the epilogue with one thread per tensor, and store the outputs in `prologue_outputs`.

    In `pointwise_kernel`, incrementing a step counter would race with the tiles that load it, and every tile would
    repeat the fp64 powers of a bias correction.
    """
    tensor_index = tl.program_id(0) * TENSORS_PER_PROGRAM + tl.arange(0, TENSORS_PER_PROGRAM)
    in_bounds = tensor_index < tensor_count
    descriptor = descriptors + tl.minimum(tensor_index, tensor_count - 1) * (table.BUFFER_BASE + BUFFER_COUNT)
    scalar_args = dynamic_args + tl.load(descriptor + table.SCALAR_ARGS_OFFSET)
    outputs = lower_phase(PROLOGUE, (), ScalarContext(scalar_args, descriptor + table.STEP_ADDRESS, in_bounds))
    for k in tl.static_range(len(outputs)):
        pointer = (prologue_outputs + tensor_index * len(outputs) + k).to(tl.pointer_type(outputs[k].dtype))
        tl.store(pointer, outputs[k], in_bounds)
    should_update = outputs[0]
    lower_phase(EPILOGUE, (), ScalarContext(scalar_args, descriptor + table.STEP_ADDRESS, in_bounds & should_update))


@triton.jit(repr=get_profiler_name, do_not_specialize=["tile_count"])
def reduction_kernel(
    tile_to_tensor: tl.tensor,
    descriptors: tl.tensor,
    dynamic_args: tl.tensor,
    workspace: tl.tensor,
    tile_count: tl.int32,
    NAME: tl.constexpr,
    PROLOGUE: tl.constexpr,
    BODY: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ELEMENT_SIZES: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Apply a program with a reduction to all tiles. The sum is deterministic and independent of alignment.

    All tensors use the scalar arguments of tensor 0. `finalize_reduction` describes `workspace`.
    """
    scalar_context = make_first_scalar_context(descriptors, dynamic_args)
    inputs = lower_phase(PROLOGUE, (), scalar_context)
    should_update = inputs[0]
    if should_update:
        thread_sums = tl.zeros((REDUCTION_THREADS,), tl.float64)
        offsets = tl.arange(0, TILE_SIZE)
        # With consecutive tiles, the two dependent table loads of each iteration hit the L1 cache.
        tiles_per_program = tl.cdiv(tile_count, tl.num_programs(0))
        tile_index = tl.program_id(0) * tiles_per_program
        end_index = tl.minimum(tile_index + tiles_per_program, tile_count)
        while tile_index < end_index:
            tile = _load_tile_info(tile_to_tensor, descriptors, dynamic_args, tile_index, ELEMENT_SIZES, TILE_SIZE)
            first_index, vector_mask = tile.start.to(tl.int32), _make_vector_mask(offsets, tile.numel, ELEMENT_SIZES)
            if tile.needs_scalar_access | (tile.addresses[0] & 15 != 0):
                mask = offsets < tile.numel
                a, b = lower_phase(BODY, inputs, make_context(tile.addresses, first_index, offsets, mask))
            else:
                a, b = lower_phase(
                    BODY, inputs, make_context(tile.addresses, first_index, offsets, vector_mask), ALIGNED
                )
            # In this shape the middle dimension is the thread, so no sum in the loop needs a shuffle or a barrier.
            VECTOR_SIZE: tl.constexpr = _get_vector_size(ELEMENT_SIZES)
            SHAPE: tl.constexpr = TILE_SIZE // (REDUCTION_THREADS * VECTOR_SIZE), REDUCTION_THREADS, VECTOR_SIZE
            thread_sums += compute_dots(tl.reshape(a, SHAPE), tl.reshape(b, SHAPE))
            tile_index += 1
        finalize_reduction(workspace, tl.sum(thread_sums), EPILOGUE, scalar_context)


@triton.jit
def make_first_scalar_context(descriptors: tl.tensor, dynamic_args: tl.tensor) -> ScalarContext:
    scalar_args = dynamic_args + tl.load(descriptors + table.SCALAR_ARGS_OFFSET)
    return ScalarContext(scalar_args, descriptors + table.STEP_ADDRESS, True)


@triton.jit
def make_context(addresses: tl.tuple, first_index: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> ElementContext:
    """Return the context of a phase that has no block scales and one mask for loads and stores."""
    return ElementContext(addresses, first_index, offsets, mask, mask, offsets, mask, mask)


@triton.jit
def compute_dots(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return the sums of `a * b` over the first and the last of three dimensions, in fp64."""
    sums = tl.sum(tl.sum(a * b, 2), 0)
    # The factors may be finite, and their sum of products representable only in fp64.
    scaled_sums = tl.sum(tl.sum((a * OVERFLOW_SCALE) * (b * OVERFLOW_SCALE), 2), 0)
    rescaled_sums = scaled_sums.to(tl.float64) * (1 / OVERFLOW_SCALE) * (1 / OVERFLOW_SCALE)
    return tl.where(tl.abs(sums) < float("inf"), sums.to(tl.float64), rescaled_sums)


@triton.jit
def finalize_reduction(
    workspace: tl.tensor, partial_sum: tl.tensor, EPILOGUE: tl.constexpr, scalar_context: ScalarContext
) -> None:
    """Store `partial_sum` in the fp64 array `workspace`, at index `1 + program_id`.

    `workspace[0]` is a completion counter that starts at zero. The last program to increment it adds the partial sums
    in index order, executes the epilogue and resets the counter.
    """
    tl.store(workspace + 1 + tl.program_id(0), partial_sum)
    tl.debug_barrier()  # the release below must cover the stores of all threads of this program
    completed_count = tl.atomic_add(workspace.to(tl.pointer_type(tl.int32)), 1, sem="acq_rel")
    if completed_count == tl.num_programs(0) - 1:
        tl.store(workspace, 0.0)
        program_ids = tl.arange(0, MAX_REDUCTION_PROGRAMS)
        partial_sums = tl.load(workspace + 1 + program_ids, program_ids < tl.num_programs(0), other=0.0, volatile=True)
        lower_phase(EPILOGUE, (tl.sum(partial_sums),), scalar_context)
