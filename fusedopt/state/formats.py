"""The storage formats of optimizer state.

An entry is one logical value in `optimizer.state[param]`, such as "exp_avg". Its `StateFormat` defines which tensors
store it, the IR that loads and stores them, and how they are allocated, validated, converted and exported.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt_kernels.ir import ScalarType

from ..compiler import memory_ops, rounding
from ..compiler.expr import Expr
from ..compiler.graph import Node
from ..compiler.interpreter import SCALAR_TYPES
from ..tensors import layout, shards, torch_internals
from . import quantization
from .quantization import QuantizedTensor

GRAD_BUFFER, PARAM_BUFFER, FIRST_STATE_BUFFER = range(3)
"""The buffer indices of an update. Each state tensor except the step counter has one buffer."""

STEP_KEY = "step"
MASTER_BITS_KEY = "master_bits"
CODES_SUFFIX, SCALES_SUFFIX = "_codes", "_scales"
"""8-bit tensors have keys of their own, so that other code cannot mistake the codes for values."""


class RoundingContext(NamedTuple):
    """The rounding mode and the random bits of a store."""

    mode: str | None
    """The option `rounding`, or None if the store is a torch cast, which does the rounding."""
    random_bits: Expr
    weyl_bits: Expr


class StateFormat(abc.ABC):
    """One way to store an entry.

    A `value` is the entry as `group_entries` gives it. A `template` is a tensor with the shape, layout, device and
    sharding that the entry must have. Call the methods that read a `value` on the format that `detect_format` returns
    for it.
    """

    dtype: torch.dtype

    def get_keys(self, key: str) -> tuple[str, ...]:
        """Return the keys in `optimizer.state[param]` of the entry's tensors. They occupy consecutive buffers."""
        return (key,)

    def get_nbytes(self, numel: int) -> int:
        return numel * self.dtype.itemsize

    @property
    def eps(self) -> float:
        return torch.finfo(self.dtype).eps

    @abc.abstractmethod
    def build_load(self, buffer_index: int, compute_dtype: torch.dtype, *, per_row: bool = False) -> Expr: ...

    @abc.abstractmethod
    def build_stores(
        self, buffer_index: int, value: Expr, context: RoundingContext, is_divisor: bool = False
    ) -> list[Node]: ...

    def validate(self, value: Any, template: Tensor, name: str) -> None:
        """Raise unless `value` can be converted to an entry for `template`."""
        if not isinstance(value, Tensor) or value.shape != template.shape:
            actual = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ValueError(f"{name}: expected a tensor of shape {tuple(template.shape)}, got {actual}")
        if value.is_complex() and not template.is_complex():
            raise ValueError(f"{name}: expected a real dtype, like the parameter's, got {value.dtype}")
        layout.check_storage_size(shards.to_local(value), name)

    def is_compatible(self, value: Any, template: Tensor) -> bool:
        """Return whether a step can use a validated `value` in place."""
        if not isinstance(value, Tensor):
            return False
        if shards.is_dtensor(template) or shards.is_dtensor(value):
            if any(
                getattr(value, name, None) != getattr(template, name, None) for name in ("device_mesh", "placements")
            ):
                return False
            value, template = shards.to_local(value), shards.to_local(template)
        if value.dtype is not self.get_tensor_dtype(template) or value.device != template.device:
            return False
        if not layout.is_base_strided_tensor(template):
            return True
        if not layout.is_base_strided_tensor(value) or value.is_conj() or value.is_neg():
            return False
        return layout.have_same_strides(template, value) if layout.is_dense(template) else layout.is_dense(value)

    def get_tensor_dtype(self, template: Tensor) -> torch.dtype:
        return self.dtype.to_complex() if template.is_complex() else self.dtype

    def is_lossless_from(self, source_dtype: torch.dtype, template: Tensor) -> bool:
        """Return whether this format represents every value that is stored as `source_dtype`."""
        dtype = self.get_tensor_dtype(template)
        if source_dtype is torch.int8:  # 8-bit codes have the exponent range of fp32
            return dtype is not torch.float16
        return torch.promote_types(source_dtype, dtype) is dtype

    def allocate(self, source: Any, template: Tensor, *, is_divisor: bool = False) -> Any:
        """Return a new value in this format. `source` is a number, or a validated value in any format."""
        return shards.distribute_like(_decode_shard(source, template, self.get_tensor_dtype(template)), template)

    def allocate_columns(
        self, sources: Sequence[Any], templates: Sequence[Tensor], *, is_divisor: bool = False
    ) -> Sequence[Sequence[Tensor]]:
        """Like `allocate`, for the members of a cohort. Return one sequence of tensors for each of `get_keys`."""
        source, template = sources[0], templates[0]
        is_zero = type(source) is float and source == 0
        is_copy = isinstance(source, Tensor) and source.shape == template.shape and not template.is_complex()
        if len(templates) == 1 or not (is_zero or is_copy):
            return [list(map(self.allocate, sources, templates))]
        dtype = self.get_tensor_dtype(template)
        allocate = torch.empty_like if dtype is template.dtype else functools.partial(torch.empty_like, dtype=dtype)
        tensors: list[Tensor] = list(map(allocate, templates))
        if is_zero:
            torch_internals.foreach_zero(tensors)
        else:
            torch_internals.foreach_copy(tensors, sources)
        return [tensors]

    def export(self, value: Any, param: Tensor) -> Any:
        """Return `value` in the form for a checkpoint, which can be gathered and sharded again."""
        return value

    def copy_into(self, target: Any, source: Any, *, is_divisor: bool) -> None:
        """Overwrite `target`, which is in this format or in its exported form, with a value in any format."""
        target.copy_(self.allocate(source, target) if isinstance(source, QuantizedTensor) else source)

    def is_alias(self, value: Any, other: Any) -> bool:
        """Return whether both values are the same view of the same memory."""
        if not (isinstance(value, Tensor) and isinstance(other, Tensor)):
            return False
        a, b = shards.to_local(value), shards.to_local(other)
        if not (torch_internals.have_same_storage(a, b) and 0 != layout.get_address(a) == layout.get_address(b)):
            return value is other
        return a.dtype is b.dtype and a.device == b.device and bool(a.is_set_to(b))


@dataclass(frozen=True)
class FloatFormat(StateFormat):
    """One floating-point tensor, as in torch. For a complex parameter it has the corresponding complex dtype."""

    dtype: torch.dtype

    def build_load(self, buffer_index: int, compute_dtype: torch.dtype, *, per_row: bool = False) -> Expr:
        return memory_ops.load_buffer(buffer_index, self.dtype, compute_dtype, per_row=per_row)

    def build_stores(
        self, buffer_index: int, value: Expr, context: RoundingContext, is_divisor: bool = False
    ) -> list[Node]:
        if self.dtype.itemsize == 2 and context.mode == "nearest":
            value = rounding.round_nearest_even(value, self.dtype)
        elif self.dtype.itemsize == 2 and context.mode is not None:
            value = rounding.round_stochastic(value, self.dtype, context.random_bits, buffer_index)
        return [memory_ops.store_buffer(buffer_index, value, self.dtype)]


class MasterBitsFormat(StateFormat):
    """An fp32 weight, stored as the bf16 parameter and an int16 entry with the remaining bits.

    Its load and its stores cover the whole weight, and so access `PARAM_BUFFER` too.
    """

    dtype = torch.int16

    def build_load(self, buffer_index: int, compute_dtype: torch.dtype, *, per_row: bool = False) -> Expr:
        weight = memory_ops.load_buffer(PARAM_BUFFER, torch.bfloat16, compute_dtype)
        return rounding.join_master_weight(weight, memory_ops.load_buffer(buffer_index, self.dtype, compute_dtype))

    def build_stores(
        self, buffer_index: int, value: Expr, context: RoundingContext, is_divisor: bool = False
    ) -> list[Node]:
        weight, master_bits = rounding.split_master_weight(value.cast(ScalarType.FLOAT32))
        return [
            memory_ops.store_buffer(buffer_index, master_bits, self.dtype),
            memory_ops.store_buffer(PARAM_BUFFER, weight, torch.bfloat16),
        ]

    def validate(self, value: Any, template: Tensor, name: str) -> None:
        super().validate(value, template, name)
        if value.dtype not in (torch.int16, torch.float32):
            raise ValueError(f"{name}: expected torch.int16, got {value.dtype}. A cast has destroyed its bits.")

    def is_lossless_from(self, source_dtype: torch.dtype, template: Tensor) -> bool:
        return True

    def export(self, value: Any, param: Tensor) -> Any:
        """Return a DTensor as fp32, because neither NCCL nor gloo can gather int16.

        fp32 represents int16 exactly, and the loaders cast between the two.
        """
        return value.float() if shards.is_dtensor(value) else value


class Int8Format(StateFormat):
    """A `QuantizedTensor`: an 8-bit code per element and a scale per block."""

    dtype = torch.int8
    eps = 2**-3

    def get_keys(self, key: str) -> tuple[str, ...]:
        return key + CODES_SUFFIX, key + SCALES_SUFFIX

    def get_nbytes(self, numel: int) -> int:
        return numel + quantization.count_blocks(numel)

    def build_load(self, buffer_index: int, compute_dtype: torch.dtype, *, per_row: bool = False) -> Expr:
        code = memory_ops.load_buffer(buffer_index, self.dtype, compute_dtype)
        value = rounding.dequantize_block(code, memory_ops.load_block_scale(buffer_index + 1))
        return value.cast(SCALAR_TYPES[compute_dtype])

    def build_stores(
        self, buffer_index: int, value: Expr, context: RoundingContext, is_divisor: bool = False
    ) -> list[Node]:
        code, scale = rounding.quantize_block(value, context.weyl_bits, is_divisor=is_divisor)
        return [
            memory_ops.store_block_scale(buffer_index + 1, scale),
            memory_ops.store_buffer(buffer_index, code, self.dtype),
        ]

    def validate(self, value: Any, template: Tensor, name: str) -> None:
        super().validate(value.codes, template, f"the codes of {name}")
        quantization.check_scales(value, name)

    def is_compatible(self, value: Any, template: Tensor) -> bool:
        if not isinstance(value, QuantizedTensor):
            return False
        scales, shard = value.scales, shards.to_local(template)
        expected = (quantization.count_blocks(shard.numel()),), self.dtype, shard.device
        has_live_scales = (scales.shape, scales.dtype, scales.device) == expected and not shards.is_dtensor(scales)
        return has_live_scales and scales.is_contiguous() and super().is_compatible(value.codes, template)

    def is_lossless_from(self, source_dtype: torch.dtype, template: Tensor) -> bool:
        return source_dtype is self.dtype

    def allocate(self, source: Any, template: Tensor, *, is_divisor: bool = False) -> Any:
        shard = shards.to_local(template)
        if isinstance(source, QuantizedTensor):
            codes, scales = quantization.reshard_quantized(source, template, is_divisor=is_divisor)
        elif isinstance(source, Tensor):
            values = _decode_shard(source, template, torch.float32)
            codes, scales = quantization.quantize_tensor(values, shard, is_divisor=is_divisor)
        else:
            codes, scales = quantization.quantize_constant(source, shard)
        return QuantizedTensor(shards.distribute_like(codes, template), scales)

    def allocate_columns(
        self, sources: Sequence[Any], templates: Sequence[Tensor], *, is_divisor: bool = False
    ) -> Sequence[Sequence[Tensor]]:
        values = map(functools.partial(self.allocate, is_divisor=is_divisor), sources, templates)
        return list(zip(*values, strict=True))

    def export(self, value: Any, param: Tensor) -> Any:
        return quantization.export_quantized(value, param)

    def copy_into(self, target: Any, source: Any, *, is_divisor: bool) -> None:
        value = self.allocate(source, target.codes, is_divisor=is_divisor)
        target_scales = shards.to_local(target.scales)
        is_per_element = target.scales.shape == target.codes.shape
        scales = shards.to_local(quantization.expand_scales(value)) if is_per_element else value.scales
        target.codes.copy_(value.codes)
        target_scales.copy_(scales.reshape(target_scales.shape))

    def is_alias(self, value: Any, other: Any) -> bool:
        if not (isinstance(other, QuantizedTensor) and super().is_alias(value.codes, other.codes)):
            return False
        return layout.get_address(value.scales) == layout.get_address(other.scales) != 0


class StepCounterFormat(StateFormat):
    """A 0-dim fp32 tensor on the parameter's device. It is not a buffer: the table has a field for its address."""

    dtype = torch.float32

    def build_load(self, buffer_index: int = 0, compute_dtype: Any = None, *, per_row: bool = False) -> Expr:
        return memory_ops.load_step()

    def build_stores(
        self, buffer_index: int, value: Expr, context: RoundingContext, is_divisor: bool = False
    ) -> list[Node]:
        return [memory_ops.store_step(value)]

    def validate(self, value: Any, template: Tensor, name: str) -> None:
        if not hasattr(value, "__float__"):
            raise ValueError(f"{name}: expected one number, got a {type(value).__name__}")
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"{name}: expected one number, got shape {tuple(value.shape)}")
            layout.check_storage_size(value, name)

    def is_compatible(self, value: Any, template: Tensor) -> bool:
        if not isinstance(value, Tensor) or shards.is_dtensor(value):
            return False
        if layout.is_base_strided_tensor(shards.to_local(template)) and not layout.is_base_strided_tensor(value):
            return False
        return value.dtype is self.dtype and value.device == layout.get_scalar_device(template.device)

    def is_lossless_from(self, source_dtype: torch.dtype, template: Tensor) -> bool:
        return True

    def allocate(self, source: Any, template: Tensor, *, is_divisor: bool = False) -> Any:
        device = layout.get_scalar_device(template.device)
        if isinstance(source, Tensor) and not (source.is_cpu and layout.is_base_strided_tensor(source)):
            return shards.to_local(source).reshape(()).to(device, self.dtype, copy=True)
        return torch.full((), float(source), dtype=self.dtype, device=device)  # a copy from the host would synchronize

    def allocate_columns(
        self, sources: Sequence[Any], templates: Sequence[Tensor], *, is_divisor: bool = False
    ) -> Sequence[Sequence[Tensor]]:
        device = layout.get_scalar_device(templates[0].device)
        if getattr(sources[0], "device", device) != device:
            return [list(map(self.allocate, sources, templates))]
        return super().allocate_columns(sources, [torch.empty((), dtype=self.dtype, device=device)] * len(templates))


MASTER_BITS_FORMAT, INT8_FORMAT, STEP_FORMAT = MasterBitsFormat(), Int8Format(), StepCounterFormat()
_RESERVED_KEY_FORMATS: dict[Any, StateFormat] = {MASTER_BITS_KEY: MASTER_BITS_FORMAT, STEP_KEY: STEP_FORMAT}


@functools.cache
def get_format(dtype: torch.dtype) -> StateFormat:
    """Return the format that `state_dtype=dtype` selects."""
    return INT8_FORMAT if dtype is torch.int8 else FloatFormat(dtype)


def detect_format(key: Any, value: Any) -> StateFormat:
    """Return the format in which an existing entry is stored."""
    if isinstance(value, QuantizedTensor):
        return INT8_FORMAT
    return _RESERVED_KEY_FORMATS.get(key) or FloatFormat(getattr(value, "dtype", torch.float64))


def uses_master_bits(param_dtype: torch.dtype, rounding_mode: str | None) -> bool:
    return rounding_mode == "master" and param_dtype is torch.bfloat16


def group_entries(param_state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries by key, with the codes and scales of each 8-bit entry as one `QuantizedTensor`.

    A value that is assigned to the entry's own key, even None, takes precedence over its codes.
    """
    entries = dict(param_state)
    for key in _find_int8_keys(*param_state):
        quantized = QuantizedTensor(entries.pop(key + CODES_SUFFIX), entries.pop(key + SCALES_SUFFIX))
        entries[key] = param_state.get(key, quantized)
    return entries


@functools.lru_cache
def _find_int8_keys(*names: Any) -> list[str]:
    keys = [name.removesuffix(CODES_SUFFIX) for name in names if str(name).endswith(CODES_SUFFIX)]
    return [key for key in keys if key + SCALES_SUFFIX in names]


def has_shadowed_entries(param_state: Mapping[str, Any]) -> bool:
    """Return whether some entry has both codes and a value under its own key."""
    return any(f"{key}{CODES_SUFFIX}" in param_state for key in param_state)


def flatten_entry(key: str, value: Any) -> dict[str, Any]:
    """The inverse of `group_entries`, for one entry."""
    return (
        dict(zip(INT8_FORMAT.get_keys(key), value, strict=True)) if isinstance(value, QuantizedTensor) else {key: value}
    )


def get_first_tensor(value: Any) -> Any:
    """Return the codes of an 8-bit entry, and any other entry unchanged. The result has the template's shape."""
    return value.codes if isinstance(value, QuantizedTensor) else value


def has_integer_entries(keys: Iterable[Any]) -> bool:
    """Return whether one of the state keys belongs to an entry that `export_param_state` may change."""
    return any(key == MASTER_BITS_KEY or str(key).endswith(CODES_SUFFIX) for key in keys)


def export_param_state(param_state: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """Return a shallow copy of one parameter's state, with each entry in the form for a checkpoint."""
    exported = dict(param_state)
    if has_integer_entries(param_state):
        for key, value in group_entries(param_state).items():
            exported.update(flatten_entry(key, detect_format(key, value).export(value, param)))
        if torch_internals.is_fsdp1_flattened(param):  # FSDP1 gathers all of a parameter's state as one dtype
            return {key: value.float() if isinstance(value, Tensor) else value for key, value in exported.items()}
    return exported


def _decode_shard(source: Any, template: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a new tensor with the values of `source` for this rank's shard of `template`."""
    if isinstance(source, QuantizedTensor):
        return quantization.dequantize_shard(source, template, dtype)
    shard = shards.to_local(template)
    if type(source) is float and source == 0:
        return torch.zeros_like(shard, dtype=dtype)
    # A subclass may implement only `zeros_like`, which torch's optimizers use.
    result = (torch.empty_like if layout.is_base_strided_tensor(shard) else torch.zeros_like)(shard, dtype=dtype)
    has_template_shape = isinstance(source, Tensor) and source.shape == template.shape
    if has_template_shape and (source.dim() or source.is_complex() or not result.is_complex()):
        dense = source if source.layout is result.layout else layout.promote_sparse(source).to_dense()
        return result.copy_(shards.get_matching_shard(dense, template))
    return result.fill_(source * (1 + 1j) if result.is_complex() else source)
