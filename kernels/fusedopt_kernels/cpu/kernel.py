"""The kernel's entry point: each thread dequeues ranges of tiles and applies the program to them.

The tiles are partitioned into one work queue per thread. A thread first drains its own queue, whose memory may still be
in its cache, and then steals from the others.

The thread that completes the last tile executes the epilogue, so a step counter changes only after every tile has read
it. Each tile has its own partial sum, and these are added in index order, so a sum is independent of the thread count.
"""

from __future__ import annotations

import functools

from ..ir import BLOCK_SIZE, KERNEL_CACHE_CAPACITY, Program, ScalarType
from . import loops, rowwise
from .launch_params import CACHE_LINE_BYTES, PARAM_INDEX
from .llvm import LOAD_INT_FUNCTION, CompiledFunction, compile_function
from .lowering import Emitter, Value

TILE_SIZE = 1 << 14

FLAT_TILE = """
define internal double @process_tile(i64* %params, i64 %tile_index) #0 {{
  {load_tensor_index}
  {load_descriptor}
  %local_tile = sub i64 %tile_index, %first_tile
  %start = mul i64 %local_tile, {tile_size}
  %remaining = sub i64 %tensor_numel, %start
  %numel = call i64 @llvm.smin.i64(i64 %remaining, i64 {tile_size})
  {addresses}
  %sum = call double @body(i64* %scalar_args, i64 %step_address, i64* null, i64 %start, i64 %numel {buffer_args})
  ret double %sum
}}
"""

EPILOGUE = """
define internal void @epilogue(i64* %params, i64 %tensor_index, double %total) #0 {{
  {load_descriptor}
  {prologue}
  br i1 {should_update}, label %store, label %exit
store:
  {epilogue}
  br label %exit
exit:
  ret void
}}
"""

ENTRY_POINT = """
define void @kernel(i64* %params) #0 {{
entry:
  %tile_count = call i64 @load_int(i64* %params, i64 {param.tile_count})
  %tiles_per_task = call i64 @load_int(i64* %params, i64 {param.tiles_per_task})
  %partial_sums64 = call i64* @load_pointer(i64* %params, i64 {param.partial_sums})
  %partial_sums = bitcast i64* %partial_sums64 to double*
  %completed_ptr = getelementptr i64, i64* %params, i64 {param.completed_tile_count}
  %work_queues = call i64* @load_pointer(i64* %params, i64 {param.work_queues})
  %thread_count = call i64 @load_int(i64* %params, i64 {param.thread_count})
  %getter_address = call i64 @load_int(i64* %params, i64 {param.get_thread_index})
  %has_getter = icmp ne i64 %getter_address, 0
  br i1 %has_getter, label %identify_thread, label %begin
identify_thread:
  %get_thread_index = inttoptr i64 %getter_address to i32 ()*
  %thread_index32 = call i32 %get_thread_index()
  %thread_index = zext i32 %thread_index32 to i64
  br label %begin
begin:
  %first_queue = phi i64 [0, %entry], [%thread_index, %identify_thread]
  br label %select_queue
select_queue:
  %drained_count = phi i64 [0, %begin], [%next_drained_count, %drained]
  %unwrapped_queue = add i64 %first_queue, %drained_count
  %queue = urem i64 %unwrapped_queue, %thread_count
  %scaled_begin = mul i64 %queue, %tile_count
  %scaled_end = add i64 %scaled_begin, %tile_count
  %queue_begin = udiv i64 %scaled_begin, %thread_count
  %queue_end = udiv i64 %scaled_end, %thread_count
  %cursor_offset = mul i64 %queue, {queue_stride}
  %cursor = getelementptr i64, i64* %work_queues, i64 %cursor_offset
  br label %dequeue
drained:
  %next_drained_count = add i64 %drained_count, 1
  %has_next_queue = icmp slt i64 %next_drained_count, %thread_count
  br i1 %has_next_queue, label %select_queue, label %exit
dequeue:
  %dequeued_count = atomicrmw add i64* %cursor, i64 %tiles_per_task monotonic
  %task_begin = add i64 %queue_begin, %dequeued_count
  %unclamped_end = add i64 %task_begin, %tiles_per_task
  %task_end = call i64 @llvm.smin.i64(i64 %unclamped_end, i64 %queue_end)
  %has_task = icmp slt i64 %task_begin, %task_end
  br i1 %has_task, label %process, label %drained
process:
  %tile_index = phi i64 [%task_begin, %dequeue], [%next_tile, %process]
  %tile_sum = call double @process_tile(i64* %params, i64 %tile_index)
  %tile_sum_ptr = getelementptr double, double* %partial_sums, i64 %tile_index
  store double %tile_sum, double* %tile_sum_ptr
  %next_tile = add i64 %tile_index, 1
  %has_next_tile = icmp slt i64 %next_tile, %task_end
  br i1 %has_next_tile, label %process, label %complete
complete:
  %task_size = sub i64 %task_end, %task_begin
  %completed_before = atomicrmw add i64* %completed_ptr, i64 %task_size acq_rel
  %completed_count = add i64 %completed_before, %task_size
  %is_last = icmp eq i64 %completed_count, %tile_count
  br i1 %is_last, label %finalize, label %dequeue
finalize:
  {finalize}
exit:
  ret void
}}
"""

FINALIZE_REDUCTION = """%k = phi i64 [0, %complete], [%next_k, %finalize]
  %sum = phi double [0.0, %complete], [%total, %finalize]
  %term_ptr = getelementptr double, double* %partial_sums, i64 %k
  %term = load double, double* %term_ptr
  %total = fadd double %sum, %term
  %next_k = add i64 %k, 1
  %has_next_term = icmp slt i64 %next_k, %tile_count
  br i1 %has_next_term, label %finalize, label %reduced
reduced:
  call void @epilogue(i64* %params, i64 0, double %total)
  br label %exit"""

FINALIZE_TENSORS = f"""%k = phi i64 [0, %complete], [%next_k, %finalize]
  call void @epilogue(i64* %params, i64 %k, double 0.0)
  %tensor_count = call i64 @load_int(i64* %params, i64 {PARAM_INDEX.tensor_count})
  %next_k = add i64 %k, 1
  %has_next_tensor = icmp slt i64 %next_k, %tensor_count
  br i1 %has_next_tensor, label %finalize, label %exit"""

HELPER_FUNCTIONS = f"""
{LOAD_INT_FUNCTION}
define internal i64* @load_pointer(i64* %array, i64 %index) {{
  %address = call i64 @load_int(i64* %array, i64 %index)
  %pointer = inttoptr i64 %address to i64*
  ret i64* %pointer
}}
define internal i64 @get_nbytes(i64 %numel, i64 %block_bytes) {{
  %product = mul i64 %numel, %block_bytes
  %rounded_up = add i64 %product, {BLOCK_SIZE - 1}
  %nbytes = udiv i64 %rounded_up, {BLOCK_SIZE}
  ret i64 %nbytes
}}
define internal void @copy_elements(i64 %target_address, i64 %source_address, i64 %numel, i64 %block_bytes) {{
  %target = inttoptr i64 %target_address to i8*
  %source = inttoptr i64 %source_address to i8*
  %nbytes = call i64 @get_nbytes(i64 %numel, i64 %block_bytes)
  call void @llvm.memcpy.p0i8.p0i8.i64(i8* %target, i8* %source, i64 %nbytes, i1 false)
  ret void
}}
declare void @llvm.memcpy.p0i8.p0i8.i64(i8*, i8*, i64, i1)
declare i64 @llvm.smin.i64(i64, i64)
attributes #0 = {{ nounwind "min-legal-vector-width"="512" }}
"""


@functools.lru_cache(KERNEL_CACHE_CAPACITY)
def compile_kernel(program: Program, buffer_count: int, sparse_type: ScalarType | None = None) -> CompiledFunction:
    """Return `void kernel(LaunchParams *params)`.

    `sparse_type` is the type of the values of a sparse buffer 0. The program then loads their sum over each segment.
    """
    emitter, is_flat = Emitter(is_sequential=not sparse_type), not (sparse_type or program.is_rowwise)
    should_update = emitter.lower_phase(program.prologue)[0]
    prologue = emitter.flush_text()
    emitter.lower_phase(program.epilogue, [Value(ScalarType.FLOAT64, "%total")])
    functions = [
        EPILOGUE.format(
            load_descriptor=loops.emit_descriptor_loads(buffer_count, {}),
            prologue=prologue,
            should_update=should_update.name,
            epilogue=emitter.flush_text(),
        ),
        loops.emit_range_loop("body", program, emitter, has_long_ranges=is_flat),
        _emit_flat_tile(program, buffer_count)
        if is_flat
        else rowwise.emit_rowwise_tile(program, buffer_count, sparse_type, emitter),
        ENTRY_POINT.format(
            param=PARAM_INDEX,
            queue_stride=CACHE_LINE_BYTES // 8,
            finalize=FINALIZE_REDUCTION if program.has_reduction else FINALIZE_TENSORS,
        ),
    ]
    return compile_function("\n".join([*functions, HELPER_FUNCTIONS, *emitter.declarations]), "kernel")


def _emit_flat_tile(program: Program, buffer_count: int) -> str:
    return FLAT_TILE.format(
        load_tensor_index=loops.LOAD_TENSOR_INDEX,
        load_descriptor=loops.emit_descriptor_loads(buffer_count, program.buffer_types),
        addresses=loops.emit_offset_addresses("address", "%start", program.buffer_types),
        buffer_args=loops.emit_buffer_args("address", program.buffer_types),
        tile_size=TILE_SIZE,
    )
