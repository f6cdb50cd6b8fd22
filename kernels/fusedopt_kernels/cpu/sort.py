"""A stable LSD radix sort of one sparse gradient's row indices.

For a small batch, `torch.sort` would take longer than the update pass.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from .llvm import LOAD_INT_FUNCTION, compile_function, wrap_function


def _emit_loop(index: str, trip_count: str, body: str) -> str:
    """Emit a loop over `%{index}` from 0 to `trip_count`, which must be at least 1."""
    return f"""br label %{index}.preheader
{index}.preheader:
  br label %{index}.loop
{index}.loop:
  %{index} = phi i64 [0, %{index}.preheader], [%{index}.next, %{index}.loop]
  {body}
  %{index}.next = add i64 %{index}, 1
  %{index}.has_next = icmp slt i64 %{index}.next, {trip_count}
  br i1 %{index}.has_next, label %{index}.loop, label %{index}.exit
{index}.exit:"""


_INITIALIZE = """call void @store_int(i64* %keys, i64 %init, i64 %init)
  %init.row = call i64 @load_int(i64* %row_indices, i64 %init)
  %init.old_max = load i64, i64* %max_row_ptr
  %init.new_max = call i64 @llvm.umax.i64(i64 %init.old_max, i64 %init.row)
  store i64 %init.new_max, i64* %max_row_ptr"""

_BUILD_HISTOGRAM = """%count.row = call i64 @load_int(i64* %row_indices, i64 %count)
  call i64 @increment_bin(i64* %bins, i64 %count.row, i64 %shift)"""

_SCAN_HISTOGRAM = """%scan.size = call i64 @load_int(i64* %bins, i64 %scan)
  %scan.begin = load i64, i64* %prefix_sum_ptr
  call void @store_int(i64* %bins, i64 %scan, i64 %scan.begin)
  %scan.end = add i64 %scan.begin, %scan.size
  store i64 %scan.end, i64* %prefix_sum_ptr"""

_SCATTER = """%scatter.nonzero = call i64 @load_int(i64* %source, i64 %scatter)
  %scatter.row = call i64 @load_int(i64* %row_indices, i64 %scatter.nonzero)
  %scatter.position = call i64 @increment_bin(i64* %bins, i64 %scatter.row, i64 %shift)
  call void @store_int(i64* %target, i64 %scatter.position, i64 %scatter.nonzero)"""

_WRITE_OUTPUTS = """%write.nonzero = call i64 @load_int(i64* %target, i64 %write)
  %write.row = call i64 @load_int(i64* %row_indices, i64 %write.nonzero)
  %write.key = add i64 %write.row, %key_base
  %write.global_nonzero = add i64 %write.nonzero, %start
  call void @store_int(i64* %keys, i64 %write, i64 %write.key)
  call void @store_int(i64* %permutation, i64 %write, i64 %write.global_nonzero)"""

# Each pass sorts by one byte. Until the outputs are written, `keys` and `permutation` are the two ping-pong buffers.
_SOURCE = f"""
define i64 @sort(i64* %row_indices, i64 %nnz, i64 %key_base, i64 %start, i64* %all_keys, i64* %all_permutation) {{
entry:
  %bins = alloca i64, i64 256
  %bin_bytes = bitcast i64* %bins to i8*
  %prefix_sum_ptr = alloca i64
  %max_row_ptr = alloca i64
  store i64 0, i64* %max_row_ptr
  %keys = getelementptr i64, i64* %all_keys, i64 %start
  %permutation = getelementptr i64, i64* %all_permutation, i64 %start
  {_emit_loop("init", "%nnz", _INITIALIZE)}
  %max_row = load i64, i64* %max_row_ptr
  br label %digit
digit:
  %shift = phi i64 [0, %init.exit], [%next_shift, %scatter.exit]
  %unsorted_bits = phi i64 [%max_row, %init.exit], [%next_unsorted_bits, %scatter.exit]
  %source = phi i64* [%keys, %init.exit], [%target, %scatter.exit]
  %target = phi i64* [%permutation, %init.exit], [%source, %scatter.exit]
  call void @llvm.memset.p0i8.i64(i8* %bin_bytes, i8 0, i64 {256 * 8}, i1 false)
  store i64 0, i64* %prefix_sum_ptr
  {_emit_loop("count", "%nnz", _BUILD_HISTOGRAM)}
  {_emit_loop("scan", "256", _SCAN_HISTOGRAM)}
  {_emit_loop("scatter", "%nnz", _SCATTER)}
  %next_shift = add i64 %shift, 8
  %next_unsorted_bits = lshr i64 %unsorted_bits, 8
  %has_next_digit = icmp ne i64 %next_unsorted_bits, 0
  br i1 %has_next_digit, label %digit, label %sorted
sorted:
  {_emit_loop("write", "%nnz", _WRITE_OUTPUTS)}
  ret i64 %max_row
}}
define internal i64 @increment_bin(i64* %bins, i64 %row, i64 %shift) {{
  %shifted = lshr i64 %row, %shift
  %bin = and i64 %shifted, 255
  %old = call i64 @load_int(i64* %bins, i64 %bin)
  %new = add i64 %old, 1
  call void @store_int(i64* %bins, i64 %bin, i64 %new)
  ret i64 %old
}}
{LOAD_INT_FUNCTION}
define internal void @store_int(i64* %array, i64 %index, i64 %value) {{
  %pointer = getelementptr i64, i64* %array, i64 %index
  store i64 %value, i64* %pointer
  ret void
}}
declare i64 @llvm.umax.i64(i64, i64)
declare void @llvm.memset.p0i8.i64(i8*, i8, i64, i1)
"""


@functools.cache
def compile_sort() -> Callable[..., int]:
    """Return `sort(row_indices, nnz, key_base, start, keys, permutation)`, whose array arguments are addresses.

    It fills positions `[start, start + nnz)` of `keys` and `permutation`, and requires `nnz >= 1`. It returns the
    maximum row index as an unsigned integer, so that one comparison also detects a negative index.
    """
    prototype = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_int64] * 6)
    return wrap_function(compile_function(_SOURCE, "sort"), prototype)
