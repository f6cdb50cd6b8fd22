"""Fingerprints, which detect that a tensor's metadata or address has changed.

Every step fingerprints every tensor, so this dominates the host time. A native loop over torch's stable C ABI does it
at a fraction of Python's cost. Where that loop cannot be compiled, Python is the fallback.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fusedopt_kernels.table import WORD_BYTES

from . import layout, torch_internals


class Fingerprints(NamedTuple):
    """Each field has one int64 per tensor."""

    layout_hashes: bytes
    """A hash of the class, dtype, device, shape and strides, and of whether the storage is large enough."""
    addresses: bytes
    storage_addresses: bytes
    extents: bytes
    """The result of `layout.get_extent`."""
    shape_hashes: bytes
    """The part of the layout hash, under XOR, that comes from a contiguous tensor's shape and strides. May be 0."""


_FIELD_COUNT = len(Fingerprints._fields)
_MIN_NATIVE_ID_COUNT = 16
"""A foreign function call costs as much as about this many calls of `id`."""


def compute_fingerprints_python(values: list[Any]) -> Fingerprints:
    """Fingerprint values of any type."""
    records = list(map(_compute_fingerprint, values))
    return Fingerprints(*(array("q", [record[k] for record in records]).tobytes() for k in range(_FIELD_COUNT)))


def _compute_fingerprint(value: Any) -> tuple[int, ...]:
    if not isinstance(value, Tensor):
        return (0,) * _FIELD_COUNT
    memory_layout: object = value.is_sparse and value.sparse_dim()
    if layout.is_base_strided_tensor(value):
        memory_layout = value.stride(), value.is_conj(), value.is_neg(), layout.is_storage_too_small(value)
    layout_hash = hash(
        (type(value), value.dtype, value.device, value.layout, tuple(map(str, value.shape)), memory_layout)
    )
    address = layout.get_address(value)
    storage_address = address and address - int(value.storage_offset()) * value.itemsize
    return layout_hash, address, storage_address, layout.get_extent(value), 0


def compute_fingerprints_native(values: list[Any]) -> Fingerprints:
    """Fingerprint values that are expected to be base strided tensors.

    Its hashes are not comparable with those of `compute_fingerprints_python`.
    """
    if (native_loops := _compile_native_loops()) is None:
        return compute_fingerprints_python(values)
    output_struct = _get_output_struct(len(values))
    output = array("b", bytes(output_struct.size))
    native_loops.fingerprint(values, len(values), output.buffer_info()[0])
    return tuple.__new__(Fingerprints, output_struct.unpack(output))


def get_object_ids(values: list[Any]) -> array[int]:
    """Return the `id` of each value, without creating an integer object for each."""
    if len(values) < _MIN_NATIVE_ID_COUNT or (native_loops := _compile_native_loops()) is None:
        return array("q", map(id, values))
    output = array("q", bytes(WORD_BYTES * len(values)))
    native_loops.copy_ids(values, len(values), output.buffer_info()[0])
    return output


@functools.lru_cache
def _get_output_struct(tensor_count: int) -> struct.Struct:
    return struct.Struct(f"{WORD_BYTES * tensor_count}s" * _FIELD_COUNT)


def compute_fingerprints_sparse(values: list[Any]) -> Fingerprints:
    """Like `compute_fingerprints_native`, for a list that starts with sparse tensors, whose addresses are zero."""
    fingerprints, sparse_hashes = compute_fingerprints_native(values), array("q")
    for value in values:
        if not (torch_internals.has_default_dispatch(type(value)) and value.is_sparse):
            break
        sparse_hashes.append(hash((value.dtype, value.device, value.shape, value.sparse_dim())))
    strided_hashes = fingerprints.layout_hashes[WORD_BYTES * len(sparse_hashes) :]
    return fingerprints._replace(layout_hashes=sparse_hashes.tobytes() + strided_hashes)


_GETTER_BITS = {"layout": 32, "dtype": 32, "device_index": 32, "dim": 64, "sizes": 64, "strides": 64}
_GETTER_BITS |= {"data_ptr": 64, "storage_offset": 64, "storage_size": 64}
"""The width of the result of each function `aoti_torch_get_{name}`."""

_NATIVE_LOOPS = """
define void @fingerprint(i8* %list, i64 %count, i64* %output) {{
entry:
  %result32 = alloca i32
  %result64 = alloca i64
  br label %next_tensor
next_tensor:
  %previous = phi i64 [-1, %entry], [%k, %check_class], [%k, %check_dispatch], [%k, %check_layout],
                      [%k, %get_metadata], [%k, %store]
  %k = add i64 %previous, 1
  %in_bounds = icmp slt i64 %k, %count
  br i1 %in_bounds, label %check_class, label %exit
check_class:
  %object = call i8* @PyList_GetItem(i8* %list, i64 %k)
  %class_pointer = call i8* @PyObject_Type(i8* %object)
  call void @Py_DecRef(i8* %class_pointer)
  %class = ptrtoint i8* %class_pointer to i64
  %is_subtype = call i32 @PyType_IsSubtype(i8* %class_pointer, i8* inttoptr (i64 {tensor_class} to i8*))
  %is_tensor = icmp ne i32 %is_subtype, 0
  br i1 %is_tensor, label %check_dispatch, label %next_tensor
check_dispatch:
  %handle = getelementptr i8, i8* %object, i64 {handle_offset}
  %impl_ptr = bitcast i8* %handle to i8**
  %impl = load i8*, i8** %impl_ptr
  %dispatch_keys_byte_ptr = getelementptr i8, i8* %impl, i64 {dispatch_keys_offset}
  %dispatch_keys_ptr = bitcast i8* %dispatch_keys_byte_ptr to i64*
  %dispatch_keys = load i64, i64* %dispatch_keys_ptr
  %python_key = and i64 %dispatch_keys, {python_dispatch_mask}
  %has_default_dispatch = icmp eq i64 %python_key, 0
  br i1 %has_default_dispatch, label %check_layout, label %next_tensor
check_layout:
  {get_layout}
  %is_strided = icmp eq i32 %layout, {strided_layout}
  br i1 %is_strided, label %get_metadata, label %next_tensor
get_metadata:
  {get_metadata}
  br i1 %succeeded, label %hash_metadata, label %next_tensor
hash_metadata:
  %sizes_ptr = inttoptr i64 %sizes to i64*
  %strides_ptr = inttoptr i64 %strides to i64*
  %dtype64 = zext i32 %dtype to i64
  %device_index64 = zext i32 %device_index to i64
  %class_hash = call i64 @combine_hash(i64 0, i64 %class)
  %keys_hash = call i64 @combine_hash(i64 %class_hash, i64 %dispatch_keys)
  %dtype_hash = call i64 @combine_hash(i64 %keys_hash, i64 %dtype64)
  %device_hash = call i64 @combine_hash(i64 %dtype_hash, i64 %device_index64)
  br label %next_dimension
next_dimension:
  %remaining_dims = phi i64 [%dim, %hash_metadata], [%d, %hash_dimension]
  %hash = phi i64 [1, %hash_metadata], [%stride_hash, %hash_dimension]
  %last_offset = phi i64 [0, %hash_metadata], [%next_last_offset, %hash_dimension]
  %numel = phi i64 [1, %hash_metadata], [%next_numel, %hash_dimension]
  %is_contiguous = phi i1 [true, %hash_metadata], [%next_is_contiguous, %hash_dimension]
  %d = sub i64 %remaining_dims, 1
  %has_dimension = icmp sge i64 %d, 0
  br i1 %has_dimension, label %hash_dimension, label %store
hash_dimension:
  %size_ptr = getelementptr i64, i64* %sizes_ptr, i64 %d
  %stride_ptr = getelementptr i64, i64* %strides_ptr, i64 %d
  %size = load i64, i64* %size_ptr
  %stride = load i64, i64* %stride_ptr
  %size_hash = call i64 @combine_hash(i64 %hash, i64 %size)
  %stride_hash = call i64 @combine_hash(i64 %size_hash, i64 %stride)
  %last_index = sub i64 %size, 1
  %dimension_offset = mul i64 %last_index, %stride
  %next_last_offset = add i64 %last_offset, %dimension_offset
  %has_contiguous_stride = icmp eq i64 %stride, %numel
  %next_is_contiguous = and i1 %is_contiguous, %has_contiguous_stride
  %next_numel = mul i64 %numel, %size
  br label %next_dimension
store:
  %itemsize = call i64 @aoti_torch_dtype_element_size(i32 %dtype)
  %last_byte_offset = mul i64 %last_offset, %itemsize
  %nonempty_extent = add i64 %last_byte_offset, %itemsize
  %is_empty = icmp eq i64 %numel, 0
  %extent = select i1 %is_empty, i64 0, i64 %nonempty_extent
  %storage_byte_offset = mul i64 %storage_offset, %itemsize
  %storage_address = sub i64 %data_ptr, %storage_byte_offset
  %required_bytes = add i64 %storage_byte_offset, %extent
  %is_in_storage = icmp sle i64 %required_bytes, %storage_size
  %is_in_storage64 = zext i1 %is_in_storage to i64
  %kind_hash = call i64 @combine_hash(i64 %device_hash, i64 %is_in_storage64)
  %layout_hash = xor i64 %kind_hash, %hash
  %shape_hash = select i1 %is_contiguous, i64 %hash, i64 0
  %hash_output = getelementptr i64, i64* %output, i64 %k
  %address_output = getelementptr i64, i64* %hash_output, i64 %count
  %storage_output = getelementptr i64, i64* %address_output, i64 %count
  %extent_output = getelementptr i64, i64* %storage_output, i64 %count
  %shape_output = getelementptr i64, i64* %extent_output, i64 %count
  store i64 %layout_hash, i64* %hash_output
  store i64 %data_ptr, i64* %address_output
  store i64 %storage_address, i64* %storage_output
  store i64 %extent, i64* %extent_output
  store i64 %shape_hash, i64* %shape_output
  br label %next_tensor
exit:
  ret void
}}
define void @copy_ids(i8* %list, i64 %count, i8** %output) {{
entry:
  br label %next_object
next_object:
  %k = phi i64 [0, %entry], [%next_k, %copy]
  %in_bounds = icmp slt i64 %k, %count
  br i1 %in_bounds, label %copy, label %exit
copy:
  %object = call i8* @PyList_GetItem(i8* %list, i64 %k)
  %id_output = getelementptr i8*, i8** %output, i64 %k
  store i8* %object, i8** %id_output
  %next_k = add i64 %k, 1
  br label %next_object
exit:
  ret void
}}
define internal i64 @combine_hash(i64 %hash, i64 %value) {{
  %combined = xor i64 %hash, %value
  %product = mul i64 %combined, -7046029254386353131
  %high_bits = lshr i64 %product, 29
  %result = xor i64 %product, %high_bits
  ret i64 %result
}}
declare i8* @PyList_GetItem(i8*, i64)
declare i8* @PyObject_Type(i8*)
declare i32 @PyType_IsSubtype(i8*, i8*)
declare void @Py_DecRef(i8*)
declare i64 @aoti_torch_dtype_element_size(i32)
{declarations}
"""


class _NativeLoops(NamedTuple):
    fingerprint: Callable[[list[Any], int, int], None]
    copy_ids: Callable[[list[Any], int, int], None]


@functools.cache
def _compile_native_loops() -> _NativeLoops | None:
    """Return the compiled `_NATIVE_LOOPS`, or None if they are unavailable.

    They hold the GIL. `fingerprint` leaves zeros in the output for a value that is not a strided tensor with storage.
    """
    library = ctypes.CDLL(torch_internals.LIBRARY_PATH)
    names = ["aoti_torch_dtype_element_size", *(f"aoti_torch_get_{name}" for name in _GETTER_BITS)]
    try:
        from fusedopt_kernels.cpu.llvm import compile_function, wrap_function

        functions = {name: getattr(library, name) for name in names}
        offsets = torch_internals.find_native_offsets()
    except (ImportError, AttributeError):
        return None
    if offsets is None:
        return None
    python_names = "PyList_GetItem", "PyObject_Type", "PyType_IsSubtype", "Py_DecRef"
    functions |= {name: getattr(ctypes.pythonapi, name) for name in python_names}
    get_layout, *get_metadata = [
        f"%status{k} = call i32 @aoti_torch_get_{name}(i8* %handle, i{bits}* %result{bits})\n"
        f"  %{name} = load i{bits}, i{bits}* %result{bits}\n"
        f"  %errors{k} = or i32 %status{k}, {f'%errors{k - 1}' if k else 0}"
        for k, (name, bits) in enumerate(_GETTER_BITS.items())
    ]
    source = _NATIVE_LOOPS.format(
        tensor_class=id(Tensor),
        python_dispatch_mask=torch_internals.PYTHON_DISPATCH_MASK,
        handle_offset=offsets.handle,
        dispatch_keys_offset=offsets.dispatch_keys,
        strided_layout=library.aoti_torch_layout_strided(),
        get_layout=get_layout,
        get_metadata="\n  ".join([*get_metadata, f"%succeeded = icmp eq i32 %errors{len(get_metadata)}, 0"]),
        declarations="\n".join(
            f"declare i32 @aoti_torch_get_{name}(i8*, i{result_bits}*)" for name, result_bits in _GETTER_BITS.items()
        ),
    )
    symbols = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
    prototype = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p)
    compiled = compile_function(source, "fingerprint", symbols)
    addresses = map(compiled.engine.get_function_address, _NativeLoops._fields)
    return _NativeLoops(*(wrap_function(compiled._replace(address=address), prototype) for address in addresses))
