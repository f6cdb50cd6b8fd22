"""The vector loop that applies a program's body to a range of elements, and the fragments that the drivers share."""

from __future__ import annotations

from collections.abc import Mapping

from .. import table
from ..ir import BLOCK_SIZE, Op, Program, ScalarType, get_buffer_types, get_output_types
from . import llvm
from .launch_params import PARAM_INDEX
from .lowering import Emitter, Value, format_int32_vector

type BufferTypes = Mapping[int, ScalarType]

LANE_COUNT = 16
DEINTERLEAVED_TYPES = {ScalarType.BFLOAT16, ScalarType.INT16, ScalarType.INT8, ScalarType.BLOCK_SCALE}
SCALAR_PARAMS = "i64* %scalar_args, i64 %step_address, i64* %row_outputs"

# Applies the body to `%numel` elements and returns the sum of the products that it yields. `%numel` is either a
# multiple of the lane count or less than the lane count.
VECTOR_LOOP = """
define internal double @{name}({scalar_params}, i32 %first_index, i64 %numel {buffer_params}) #0 {{
entry:
  %numel32 = trunc i64 %numel to i32
  {prologue}
  %in_bounds = icmp slt {int_vector} {mask_order}, {numel_splat}
  %lane_indices = add {int_vector} {first_index_splat}, {lane_order}
  %initial_indices = mul {int_vector} %lane_indices, {index_multiplier}
  br i1 {should_update}, label %loop, label %skip
loop:
  %offset = phi i64 [0, %entry], [%next_offset, %loop]
  %element_indices = phi {int_vector} [%initial_indices, %entry], [%next_indices, %loop]
  %sums = phi {double_vector} [zeroinitializer, %entry], [%next_sums, %loop]
  {body}
  %next_sums = {accumulate}
  %next_indices = add {int_vector} %element_indices, {index_stride}
  %next_offset = add i64 %offset, {lane_count}
  %has_next = icmp slt i64 %next_offset, %numel
  br i1 %has_next, label %loop, label %exit
exit:
  %sum = call double @llvm.vector.reduce.fadd.v{lane_count}f64(double 0.0, {double_vector} %next_sums)
  ret double %sum
skip:
  ret double 0.0
}}
"""

# The tail is copied to zero-padded scratch vectors and runs the same vector code, so its results are bitwise equal to
# those of a full vector.
RANGE_LOOP = """
define internal double @{name}({scalar_params}, i64 %start, i64 %numel {buffer_params}) #0 {{
entry:
  {allocate_scratch}
  %vector_numel = and i64 %numel, -{lane_count}
  %tail_numel = sub i64 %numel, %vector_numel
  %has_vectors = icmp ne i64 %vector_numel, 0
  br i1 %has_vectors, label %vectors, label %check_tail
vectors:
  %start32 = trunc i64 %start to i32
  %vector_sum = call double @{name}.unmasked({scalar_params}, i32 %start32, i64 %vector_numel {buffer_params})
  br label %check_tail
check_tail:
  %sum = phi double [0.0, %entry], [%vector_sum, %vectors]
  %has_tail = icmp ne i64 %tail_numel, 0
  br i1 %has_tail, label %tail, label %exit
tail:
  {copy_in}
  %tail_start = add i64 %start, %vector_numel
  %tail_start32 = trunc i64 %tail_start to i32
  %tail_sum = call double @{tail_loop}({scalar_params}, i32 %tail_start32, i64 %tail_numel {scratch_args})
  {copy_out}
  %total = fadd double %sum, %tail_sum
  ret double %total
exit:
  ret double %sum
}}
"""

LOAD_TENSOR_INDEX = f"""%tile_to_tensor64 = call i64* @load_pointer(i64* %params, i64 {PARAM_INDEX.tile_to_tensor})
  %tile_to_tensor = bitcast i64* %tile_to_tensor64 to i32*
  %tensor_index_ptr = getelementptr i32, i32* %tile_to_tensor, i64 %tile_index
  %tensor_index32 = load i32, i32* %tensor_index_ptr
  %tensor_index = sext i32 %tensor_index32 to i64"""
"""Defines `%tensor_index` from `%params` and `%tile_index`."""


def emit_per_buffer(template: str, buffer_types: BufferTypes, separator: str = "\n  ") -> str:
    """Format `template` for each buffer, with its index as `{k}` and the size of one block as `{block_bytes}`."""
    return separator.join(
        template.format(k=k, block_bytes=int(BLOCK_SIZE * scalar_type.bytes_per_element))
        for k, scalar_type in buffer_types.items()
    )


def emit_offset_addresses(prefix: str, offset: str, buffer_types: BufferTypes) -> str:
    """Define `%{prefix}{k}` as the address `offset` elements after `%buffer{k}`, for each buffer."""
    return emit_per_buffer(
        f"%{prefix}.bytes{{k}} = call i64 @get_nbytes(i64 {offset}, i64 {{block_bytes}})\n"
        f"  %{prefix}{{k}} = add i64 %buffer{{k}}, %{prefix}.bytes{{k}}",
        buffer_types,
    )


def emit_buffer_args(prefix: str, buffer_types: BufferTypes) -> str:
    return emit_per_buffer(f", i64 %{prefix}{{k}}", buffer_types, "")


def emit_descriptor_loads(buffer_count: int, buffer_types: BufferTypes) -> str:
    """Load the descriptor of `%tensor_index` and the address `%buffer{k}` of each buffer in `buffer_types`."""
    fields = {k: f"%descriptor, i64 {table.BUFFER_BASE + k}" for k in buffer_types}
    if 0 in fields:
        fields[0] = "%dynamic_args, i64 %tensor_index"
    addresses = "".join(f"\n  %buffer{k} = call i64 @load_int(i64* {field})" for k, field in fields.items())
    return f"""%descriptors = call i64* @load_pointer(i64* %params, i64 {PARAM_INDEX.descriptors})
  %dynamic_args = call i64* @load_pointer(i64* %params, i64 {PARAM_INDEX.dynamic_args})
  %descriptor_offset = mul i64 %tensor_index, {table.BUFFER_BASE + buffer_count}
  %descriptor = getelementptr i64, i64* %descriptors, i64 %descriptor_offset
  %scalar_args_offset = call i64 @load_int(i64* %descriptor, i64 {table.SCALAR_ARGS_OFFSET})
  %scalar_args = getelementptr i64, i64* %dynamic_args, i64 %scalar_args_offset
  %step_address = call i64 @load_int(i64* %descriptor, i64 {table.STEP_ADDRESS})
  %first_tile = call i64 @load_int(i64* %descriptor, i64 {table.FIRST_TILE})
  %tensor_numel = call i64 @load_int(i64* %descriptor, i64 {table.NUMEL}){addresses}"""


def _select_lane_count(program: Program, has_long_ranges: bool) -> int:
    """Return the elements per iteration. A 16-bit body is a long dependency chain, which a second vector overlaps.

    Only AVX-512 has enough registers for that. A sum keeps one lane count, and so one order, on every processor.
    """
    if program.has_block_scales:
        return BLOCK_SIZE
    has_16_bit_buffer = any(scalar_type.itemsize == 2 for scalar_type in program.buffer_types.values())
    can_double = has_16_bit_buffer and has_long_ranges and not program.has_reduction
    return 2 * LANE_COUNT if can_double and "+avx512bw" in llvm.get_host_processor().features else LANE_COUNT


def emit_range_loop(
    name: str, program: Program, emitter: Emitter, *, mask_tail: bool = False, has_long_ranges: bool = False
) -> str:
    """Emit a function that applies the body to `numel` elements, the first of which has the index `start`:

        double name(scalar_args, step_address, row_outputs, start, numel, that element's address in each buffer...)

    Lanes past the end load zeros. Set `mask_tail` if the body would turn those into nonzero terms of its sum.
    """
    lane_count = _select_lane_count(program, has_long_ranges)
    buffer_types, scratch_type = program.buffer_types, f"<{lane_count} x i64>"
    loops = _emit_vector_loop(tail_loop := f"{name}.unmasked", program, emitter, lane_count, is_masked=False)
    if mask_tail or program.has_block_scales:
        loops += _emit_vector_loop(tail_loop := f"{name}.masked", program, emitter, lane_count, is_masked=True)
    copy_in = emit_per_buffer(
        f"store {scratch_type} zeroinitializer, {scratch_type}* %scratch_ptr{{k}}\n"
        "  call void @copy_elements(i64 %scratch{k}, i64 %tail{k}, i64 %tail_numel, i64 {block_bytes})",
        buffer_types,
    )
    return loops + RANGE_LOOP.format(
        name=name,
        tail_loop=tail_loop,
        lane_count=lane_count,
        scalar_params=SCALAR_PARAMS,
        buffer_params=emit_buffer_args("buffer", buffer_types),
        scratch_args=emit_buffer_args("scratch", buffer_types),
        allocate_scratch=emit_per_buffer(
            f"%scratch_ptr{{k}} = alloca {scratch_type}\n"
            f"  %scratch{{k}} = ptrtoint {scratch_type}* %scratch_ptr{{k}} to i64",
            buffer_types,
        ),
        copy_in=f"{emit_offset_addresses('tail', '%vector_numel', buffer_types)}\n  {copy_in}",
        copy_out=emit_per_buffer(
            "call void @copy_elements(i64 %tail{k}, i64 %scratch{k}, i64 %tail_numel, i64 {block_bytes})",
            get_buffer_types(program.body, (Op.STORE,)),
        ),
    )


def _emit_vector_loop(name: str, program: Program, emitter: Emitter, lane_count: int, *, is_masked: bool) -> str:
    int_vector, double_vector = f"<{lane_count} x i32>", f"<{lane_count} x double>"
    emitter.declarations.add(f"declare double @llvm.vector.reduce.fadd.v{lane_count}f64(double, {double_vector})")
    scalars = emitter.lower_phase(program.prologue) + emitter.load_row_outputs(get_output_types(program.row_body))
    scalars = list(map(emitter.canonicalize_nan, scalars))

    emitter.lane_count, emitter.is_masked = lane_count, is_masked
    emitter.is_deinterleaved = DEINTERLEAVED_TYPES.issuperset(program.buffer_types.values())
    inputs = list(map(emitter.emit_splat, scalars))
    first_index, numel = (emitter.emit_splat(Value(ScalarType.INT32, name)) for name in ("%first_index", "%numel32"))
    prologue, lane_order = emitter.flush_text(), emitter.get_lane_order()
    accumulate = f"bitcast {double_vector} %sums to {double_vector}"
    if factors := emitter.lower_phase(program.body, inputs):  # summed in fp64, where fp32 products cannot overflow
        a, b = (emitter.format_operand(emitter.emit_cast(emitter.emit_mask(x), ScalarType.FLOAT64)) for x in factors)
        fma = f"{double_vector} @llvm.fmuladd.v{lane_count}f64"
        accumulate = f"call {fma}({a}, {b}, {double_vector} %sums)"
        emitter.declarations.add(f"declare {fma}({double_vector}, {double_vector}, {double_vector})")
    emitter.lane_count, emitter.is_deinterleaved, emitter.is_masked = 1, False, False

    multiplier = next((instruction.immediate for instruction in program.body if instruction.op is Op.ELEMENT_INDEX), 0)
    return VECTOR_LOOP.format(
        name=name,
        scalar_params=SCALAR_PARAMS,
        buffer_params=emit_buffer_args("buffer", program.buffer_types),
        prologue=prologue,
        first_index_splat=first_index.name,
        numel_splat=numel.name,
        lane_order=format_int32_vector(lane_order),
        # Block reductions mask INT32_HIGH16 vectors, whose lanes are never deinterleaved.
        mask_order=format_int32_vector(range(lane_count) if program.has_block_scales else lane_order),
        index_multiplier=format_int32_vector([multiplier] * lane_count),
        index_stride=format_int32_vector([lane_count * multiplier % 2**32] * lane_count),
        should_update=scalars[0].name,
        body=emitter.flush_text(),
        accumulate=accumulate,
        int_vector=int_vector,
        double_vector=double_vector,
        lane_count=lane_count,
    )
