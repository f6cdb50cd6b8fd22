"""Row-wise tiles: for sparse gradients, and for programs that take a mean over each row.

A sparse tile is a range of positions in the sorted keys. It processes each segment whose head is in that range, and
adds the segment's nonzeros in their original order, so a sum is independent of the thread count.
"""

from __future__ import annotations

from dataclasses import replace

from ..ir import Instruction, Op, Program, ScalarType, get_buffer_types, get_output_types
from ..table import KEY_BITS
from . import loops
from .launch_params import CACHE_LINE_BYTES, PARAM_INDEX
from .lowering import PREFETCH_DECLARATION, Emitter, Value

PREFETCH_POSITIONS = 4
"""The prefetch distance for rows, in sorted positions."""
MAX_PREFETCH_BYTES = 1024
"""The limit for one row of one buffer. The hardware prefetcher covers the rest of a longer row."""

ROW_ARGS = "i64* %scalar_args, i64 %step_address, i64 %column_count, i64 %row"

# `%address0` is the address of the row's gradient.
PROCESS_ROW = """
define internal double @process_row({row_args}, i64 %address0 {buffer_params}) #0 {{
entry:
  %row_outputs = alloca i64, i64 {row_output_count}
  %start = mul i64 %row, %column_count
  {addresses}
  {row_phase}
  %sum = call double @body({scalar_params}, i64 %start, i64 %column_count {body_args})
  ret double %sum
}}
"""

ROW_PHASE = """%row_sum = call double @row_reduction({scalar_params}, i64 %start, i64 %column_count {reduction_args})
  %divisor = sitofp i64 %column_count to double
  %mean = fdiv double %row_sum, %divisor
  %offset = add i64 %row, 0
  {prologue}
  br i1 {should_update}, label %row_body, label %body
row_body:
  {row_body}
  br label %body
body:"""

DENSE_TILE = """
define internal double @process_tile(i64* %params, i64 %tile_index) #0 {{
entry:
  {load_tensor_index}
  {load_descriptor}
  %column_count = call i64 @load_int(i64* %params, i64 {param.column_count})
  %tile_rows = call i64 @load_int(i64* %params, i64 {param.tile_rows})
  %local_tile = sub i64 %tile_index, %first_tile
  %begin = mul i64 %local_tile, %tile_rows
  %unclamped_end = add i64 %begin, %tile_rows
  %row_count = udiv i64 %tensor_numel, %column_count
  %end = call i64 @llvm.smin.i64(i64 %unclamped_end, i64 %row_count)
  br label %loop
loop:
  %row = phi i64 [%begin, %entry], [%next_row, %process]
  %sum = phi double [0.0, %entry], [%next_sum, %process]
  %in_range = icmp slt i64 %row, %end
  br i1 %in_range, label %process, label %exit
process:
  %start = mul i64 %row, %column_count
  {grad_address}
  %term = call double @process_row({row_args}, i64 %address0 {buffer_args})
  %next_sum = fadd double %sum, %term
  %next_row = add i64 %row, 1
  br label %loop
exit:
  ret double %sum
}}
"""

SPARSE_TILE = """
define internal double @process_tile(i64* %params, i64 %tile_index) #0 {{
entry:
  %column_count = call i64 @load_int(i64* %params, i64 {param.column_count})
  %tile_rows = call i64 @load_int(i64* %params, i64 {param.tile_rows})
  %nnz = call i64 @load_int(i64* %params, i64 {param.nnz})
  %begin = mul i64 %tile_index, %tile_rows
  %unclamped_end = add i64 %begin, %tile_rows
  %end = call i64 @llvm.smin.i64(i64 %unclamped_end, i64 %nnz)
  %accumulator_bytes = mul i64 %column_count, {accumulator_itemsize}
  %accumulator = call i8* @malloc(i64 %accumulator_bytes)
  br label %loop
loop:
  %position = phi i64 [%begin, %entry], [%next_position, %process]
  %sum = phi double [0.0, %entry], [%next_sum, %process]
  %in_range = icmp slt i64 %position, %end
  br i1 %in_range, label %process, label %exit
process:
  %prefetch_position = add i64 %position, {prefetch_positions}
  call void @prefetch_rows(i64* %params, i64 %prefetch_position)
  %term = call double @process_segment(i64* %params, i64 %position, i8* %accumulator, i64 %accumulator_bytes)
  %next_sum = fadd double %sum, %term
  %next_position = add i64 %position, 1
  br label %loop
exit:
  call void @free(i8* %accumulator)
  ret double %sum
}}

; Returns -1 if the position is out of bounds.
define internal i64 @load_key(i64* %params, i64 %position) {{
  %nnz = call i64 @load_int(i64* %params, i64 {param.nnz})
  %in_bounds = icmp ult i64 %position, %nnz
  br i1 %in_bounds, label %load, label %out_of_bounds
load:
  %keys = call i64* @load_pointer(i64* %params, i64 {param.keys})
  %key = call i64 @load_int(i64* %keys, i64 %position)
  ret i64 %key
out_of_bounds:
  ret i64 -1
}}

define internal i64 @get_nonzero_address(i64* %params, i64 %position, i64 %values_address) {{
  %permutation = call i64* @load_pointer(i64* %params, i64 {param.permutation})
  %nonzero = call i64 @load_int(i64* %permutation, i64 %position)
  %column_count = call i64 @load_int(i64* %params, i64 {param.column_count})
  %offset = mul i64 %nonzero, %column_count
  %byte_offset = mul i64 %offset, {value_itemsize}
  %address = add i64 %values_address, %byte_offset
  ret i64 %address
}}

; Does nothing unless %head is the first position of a segment whose row is in bounds.
define internal double @process_segment(i64* %params, i64 %head, i8* %accumulator, i64 %accumulator_bytes) #0 {{
entry:
  %key = call i64 @load_key(i64* %params, i64 %head)
  %previous = sub i64 %head, 1
  %previous_key = call i64 @load_key(i64* %params, i64 %previous)
  %is_head = icmp ne i64 %key, %previous_key
  br i1 %is_head, label %decode, label %skip
decode:
  {decode_key}
  %row_count = udiv i64 %tensor_numel, %column_count
  %in_bounds = icmp ult i64 %row, %row_count
  br i1 %in_bounds, label %check_length, label %skip
check_length:
  %head_address = call i64 @get_nonzero_address(i64* %params, i64 %head, i64 %buffer0)
  %second = add i64 %head, 1
  %second_key = call i64 @load_key(i64* %params, i64 %second)
  %is_single = icmp ne i64 %second_key, %key
  %reads_in_place = and i1 %is_single, {values_have_accumulator_type}
  br i1 %reads_in_place, label %process, label %clear
clear:
  call void @llvm.memset.p0i8.i64(i8* %accumulator, i8 0, i64 %accumulator_bytes, i1 false)
  %sum_address = ptrtoint i8* %accumulator to i64
  br label %accumulate
accumulate:
  %position = phi i64 [%head, %clear], [%next_position, %accumulate]
  %values = call i64 @get_nonzero_address(i64* %params, i64 %position, i64 %buffer0)
  call double @accumulate(i64* null, i64 0, i64* null, i64 0, i64 %column_count, i64 %values, i64 %sum_address)
  %next_position = add i64 %position, 1
  %next_key = call i64 @load_key(i64* %params, i64 %next_position)
  %in_segment = icmp eq i64 %next_key, %key
  br i1 %in_segment, label %accumulate, label %process
process:
  %grad_address = phi i64 [%head_address, %check_length], [%sum_address, %accumulate]
  %sum = call double @process_row({row_args}, i64 %grad_address {buffer_args})
  ret double %sum
skip:
  ret double 0.0
}}

; The hardware prefetcher cannot predict the addresses of scattered rows. A prefetch never faults.
define internal void @prefetch_rows(i64* %params, i64 %position) #0 {{
entry:
  %key = call i64 @load_key(i64* %params, i64 %position)
  %in_bounds = icmp sge i64 %key, 0
  br i1 %in_bounds, label %decode, label %exit
decode:
  {decode_key}
  %start = mul i64 %row, %column_count
  %address0 = call i64 @get_nonzero_address(i64* %params, i64 %position, i64 %buffer0)
  {addresses}
  {prefetches}
  br label %exit
exit:
  ret void
}}

define internal void @prefetch_row(i64 %address, i64 %column_count, i64 %block_bytes) {{
entry:
  %row_bytes = call i64 @get_nbytes(i64 %column_count, i64 %block_bytes)
  %nbytes = call i64 @llvm.smin.i64(i64 %row_bytes, i64 {max_prefetch_bytes})
  %base = inttoptr i64 %address to i8*
  br label %loop
loop:
  %offset = phi i64 [0, %entry], [%next_offset, %loop]
  %cache_line = getelementptr i8, i8* %base, i64 %offset
  call void @llvm.prefetch.p0i8(i8* %cache_line, i32 0, i32 3, i32 1)
  %next_offset = add i64 %offset, {cache_line_bytes}
  %has_next = icmp slt i64 %next_offset, %nbytes
  br i1 %has_next, label %loop, label %exit
exit:
  ret void
}}
declare i8* @malloc(i64)
declare void @free(i8*)
declare void @llvm.memset.p0i8.i64(i8*, i8, i64, i1)
"""

DECODE_KEY = f"""%tensor_index = lshr i64 %key, {KEY_BITS}
  %row_key = and i64 %key, {(1 << KEY_BITS) - 1}
  %row = sub i64 %row_key, 1
  %column_count = call i64 @load_int(i64* %params, i64 {PARAM_INDEX.column_count})
  """


def emit_rowwise_tile(program: Program, buffer_count: int, sparse_type: ScalarType | None, emitter: Emitter) -> str:
    """Emit `@process_tile` and every function that it calls, except `@body`."""
    reduction = replace(program, body=program.row_reduction, row_body=())
    element_buffers = reduction.buffer_types | program.buffer_types
    grad_buffer = {0: element_buffers.pop(0, sparse_type or ScalarType.FLOAT32)}
    other_buffers = element_buffers | get_buffer_types(program.row_body)
    load_descriptor = loops.emit_descriptor_loads(buffer_count, grad_buffer | other_buffers)
    buffer_args = loops.emit_buffer_args("buffer", other_buffers)
    addresses = loops.emit_offset_addresses("address", "%start", element_buffers)

    text = loops.emit_range_loop("row_reduction", reduction, emitter, mask_tail=True) if program.is_rowwise else ""
    text += PROCESS_ROW.format(
        row_args=ROW_ARGS,
        scalar_params=loops.SCALAR_PARAMS,
        buffer_params=buffer_args,
        row_output_count=1 + len(get_output_types(program.row_body)),
        addresses=addresses,
        row_phase=_emit_row_phase(program, reduction, emitter) if program.is_rowwise else "",
        body_args=loops.emit_buffer_args("address", program.buffer_types),
    )
    if sparse_type is None:
        return text + DENSE_TILE.format(
            param=PARAM_INDEX,
            row_args=ROW_ARGS,
            load_tensor_index=loops.LOAD_TENSOR_INDEX,
            load_descriptor=load_descriptor,
            grad_address=loops.emit_offset_addresses("address", "%start", grad_buffer),
            buffer_args=buffer_args,
        )
    emitter.declarations.add(PREFETCH_DECLARATION)
    text += loops.emit_range_loop("accumulate", _build_accumulate_program(sparse_type), emitter)
    return text + SPARSE_TILE.format(
        param=PARAM_INDEX,
        row_args=ROW_ARGS,
        decode_key=DECODE_KEY + load_descriptor,
        buffer_args=buffer_args,
        addresses=addresses,
        prefetches=loops.emit_per_buffer(
            "call void @prefetch_row(i64 %address{k}, i64 %column_count, i64 {block_bytes})",
            {0: sparse_type} | element_buffers,
        ),
        prefetch_positions=PREFETCH_POSITIONS,
        max_prefetch_bytes=MAX_PREFETCH_BYTES,
        cache_line_bytes=CACHE_LINE_BYTES,
        value_itemsize=sparse_type.itemsize,
        accumulator_itemsize=sparse_type.register_type.itemsize,
        values_have_accumulator_type=str(sparse_type is sparse_type.register_type).lower(),
    )


def _emit_row_phase(program: Program, reduction: Program, emitter: Emitter) -> str:
    inputs = emitter.lower_phase(program.prologue)
    prologue = emitter.flush_text()
    emitter.store_row_outputs(emitter.lower_phase(program.row_body, [*inputs, Value(ScalarType.FLOAT64, "%mean")]))
    return ROW_PHASE.format(
        scalar_params=loops.SCALAR_PARAMS,
        reduction_args=loops.emit_buffer_args("address", reduction.buffer_types),
        prologue=prologue,
        should_update=inputs[0].name,
        row_body=emitter.flush_text(),
    )


def _build_accumulate_program(value_type: ScalarType) -> Program:
    """Return the program `buffer1 += buffer0`."""
    sum_type = value_type.register_type
    prologue = Instruction(Op.CONSTANT, ScalarType.BOOL, immediate=1), Instruction(Op.YIELD, ScalarType.BOOL, (0,))
    body = (
        Instruction(Op.LOAD, sum_type, immediate=0, storage_type=value_type),
        Instruction(Op.LOAD, sum_type, immediate=1, storage_type=sum_type),
        Instruction(Op.ADD, sum_type, (0, 1)),
        Instruction(Op.STORE, sum_type, (2,), immediate=1, storage_type=sum_type),
    )
    return Program("accumulate", prologue, body, ())
