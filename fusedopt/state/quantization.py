"""Block-quantized 8-bit tensors outside a step: conversion, resharding, and the layout of scales in checkpoints.

The codes have the parameter's shape. In live state, the scales are a flat tensor with one element per block of the
local codes, in memory order. A checkpoint may be loaded with another sharding or layout, so its scales have one of
these shapes:

    (rows, blocks per row)      if every row ends at a block boundary; they are sharded like the codes
    the parameter's shape       one scale per element, if another sharding or layout could split a block
    (blocks,)                   instead of the previous form, for a large contiguous tensor that is not sharded
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt_kernels.ir import BLOCK_SIZE, Program

from ..backends.eager import map_elements
from ..compiler import memory_ops, rounding
from ..compiler.interpreter import broadcast_blocks, split_blocks
from ..compiler.scheduler import build_program
from ..tensors import layout, shards, torch_internals

SMALL_TENSOR_NUMEL = 1 << 14
"""A tensor up to this size, such as a bias, is saved in the same form whether or not it is sharded."""


class QuantizedTensor(NamedTuple):
    codes: Any
    scales: Any


def count_blocks(numel: int) -> int:
    return -(-numel // BLOCK_SIZE)


def check_scales(value: QuantizedTensor, name: str) -> None:
    codes, scales = map(shards.to_local, value)
    block_count = count_blocks(codes.numel())
    has_valid_shape = isinstance(scales, Tensor) and (scales.shape == codes.shape or scales.numel() == block_count)
    if not (has_valid_shape or _has_misaligned_scale_shards(value)):
        actual = f"shape {tuple(scales.shape)}" if isinstance(scales, Tensor) else f"a {type(scales).__name__}"
        raise ValueError(
            f"{name}: expected {block_count} scales for {codes.numel()} codes with block size {BLOCK_SIZE}, "
            f"got {actual}"
        )
    layout.check_storage_size(scales, name)


def _has_misaligned_scale_shards(value: QuantizedTensor) -> bool:
    """Return whether torch has sharded a full checkpoint's scales at positions that are not block boundaries."""
    codes, scales = map(shards.to_local, value)
    if not shards.is_dtensor(value.scales) or (value.scales.shape == value.codes.shape and scales.shape == codes.shape):
        return False
    return not (scales.dim() == 2 and _has_block_aligned_rows(value.codes))


def _has_block_aligned_rows(codes: Any) -> bool:
    """Return whether every row of every shard ends at a block boundary."""
    shards_per_row = codes.device_mesh.size() if shards.is_sharded_within_rows(codes) else 1
    is_multiple = layout.get_column_count(codes) % (BLOCK_SIZE * shards_per_row) == 0
    return bool(codes.dim() > 1 and is_multiple and (shards_per_row == 1 or codes.dim() == 2))


@functools.cache
def _build_quantize_program(dtype: torch.dtype, is_divisor: bool) -> Program:
    """Return a program that reads values from buffer 0, and writes the nearest codes and scales to buffers 1 and 2."""
    values = memory_ops.load_buffer(0, dtype, torch.float32)
    code, scale = rounding.quantize_block(values, rounding.HALF_CODE_ULP, is_divisor=is_divisor)
    stores = [memory_ops.store_buffer(1, code, torch.int8), memory_ops.store_block_scale(2, scale)]
    return build_program("fusedopt_quantize", stores)


@functools.cache
def _build_dequantize_program(dtype: torch.dtype) -> Program:
    """Return a program that reads codes and per-element scales from buffers 1 and 2, and writes values to buffer 0."""
    code, scale = (memory_ops.load_buffer(index, torch.int8, torch.float32) for index in (1, 2))
    values = rounding.dequantize_block(code, scale)
    return build_program("fusedopt_dequantize", [memory_ops.store_buffer(0, values, dtype)])


def quantize_tensor(values: Tensor, template: Tensor, *, is_divisor: bool) -> QuantizedTensor:
    """Round `values` to the nearest codes, which get the layout of `template`."""
    result = _make_zeros(template)
    if layout.is_base_strided_tensor(values):
        map_elements(_build_quantize_program(values.dtype, is_divisor), values, *result)
    return result


def quantize_constant(value: float, template: Tensor) -> QuantizedTensor:
    result = _make_zeros(template)
    if value:
        element = template.new_full((1,), value, dtype=torch.float32)
        for tensor, byte in zip(result, quantize_tensor(element, element, is_divisor=True), strict=True):
            tensor.fill_(byte[0])
    return result


def _make_zeros(template: Tensor) -> QuantizedTensor:
    codes = torch.zeros_like(template, dtype=torch.int8)
    return QuantizedTensor(codes, codes.new_zeros(count_blocks(codes.numel())))


def dequantize_shard(value: QuantizedTensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values for this rank's shard of `param`."""
    return _dequantize_elements(_copy_to_layout(value, param), dtype)


def _dequantize_elements(value: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    values = torch.empty_like(value.codes, dtype=dtype)
    if layout.is_base_strided_tensor(values):
        map_elements(_build_dequantize_program(dtype), values, *value)
    return values


def reshard_quantized(value: QuantizedTensor, param: Tensor, *, is_divisor: bool) -> QuantizedTensor:
    """Return a copy for this rank's shard of `param`. It is requantized only if the blocks have changed."""
    copy = _copy_to_layout(value, param)
    scales = split_blocks(layout.flatten_in_memory_order(copy.scales))
    if layout.is_base_strided_tensor(scales) and not torch.equal(scales.amin(1), scales.amax(1)):
        return quantize_tensor(_dequantize_elements(copy, torch.float32), copy.codes, is_divisor=is_divisor)
    return QuantizedTensor(copy.codes, scales[:, 0].clone(memory_format=torch.contiguous_format))


def _copy_to_layout(value: QuantizedTensor, param: Tensor) -> QuantizedTensor:
    """Return the codes and one scale per element, with the layout of this rank's shard of `param`."""
    targets = (torch.empty_like(shards.to_local(param), dtype=torch.int8) for _ in range(2))
    if _has_misaligned_scale_shards(value):
        local_scales, row_count = shards.to_local(value.scales), len(value.codes)
        block_count = count_blocks(value.codes.numel())
        global_shape = (block_count,) if local_scales.dim() == 1 else (row_count, block_count // row_count)
        scales: Any = shards.distribute_like(local_scales, value.scales, global_shape)
        value = QuantizedTensor(value.codes.full_tensor().contiguous(), scales.full_tensor())
    sources = (shards.get_matching_shard(tensor, param) for tensor in (value.codes, expand_scales(value)))
    return QuantizedTensor(*map(Tensor.copy_, targets, sources))


def expand_scales(value: QuantizedTensor) -> Tensor:
    """Return one scale per element."""
    codes, scales = map(shards.to_local, value)
    if scales.shape != codes.shape:
        block_scales, scales = scales, torch.empty_like(codes, dtype=scales.dtype)
        layout.flatten_in_memory_order(scales).copy_(broadcast_blocks(block_scales, torch.Size([codes.numel()])))
    return shards.distribute_like(scales, value.codes)


def export_quantized(value: QuantizedTensor, param: Any) -> QuantizedTensor:
    """Return `value` with its scales in a checkpoint's form. Either both tensors alias `value`, or neither does."""
    codes, scales = value
    local_codes = shards.to_local(codes)
    # An entry that the rule does not use keeps the form in which it was loaded.
    has_live_form = scales.shape == (count_blocks(local_codes.numel()),)
    if has_live_form and local_codes.is_contiguous() and not torch_internals.is_fsdp1_flattened(param):
        if _has_block_aligned_rows(codes):
            row_scales = scales.view(len(local_codes), layout.get_column_count(local_codes) // BLOCK_SIZE)
            global_shape = len(codes), layout.get_column_count(codes) // BLOCK_SIZE
            return QuantizedTensor(codes, shards.distribute_like(row_scales, codes, global_shape))
        if codes.numel() > SMALL_TENSOR_NUMEL and not shards.is_dtensor(codes):
            return value
    return QuantizedTensor(codes.clone(), expand_scales(value).clone())
