"""An interpreter for the IR, on Python numbers or on tensors. It serves constant folding and the eager backend."""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt_kernels.ir import BLOCK_SIZE, CANONICAL_NAN_BITS, Code, Instruction, Op, OpGroup, ScalarType

TORCH_DTYPES = {
    ScalarType.BOOL: torch.bool,
    ScalarType.INT32_HIGH16: torch.int32,
    ScalarType.INT32: torch.int32,
    ScalarType.FLOAT32: torch.float32,
    ScalarType.FLOAT64: torch.float64,
    ScalarType.INT16: torch.int16,
    ScalarType.FLOAT16: torch.float16,
    ScalarType.BFLOAT16: torch.bfloat16,
    ScalarType.INT8: torch.int8,
}
SCALAR_TYPES = {dtype: scalar_type for scalar_type, dtype in TORCH_DTYPES.items()}

_INT32_TYPES = (ScalarType.INT32_HIGH16, ScalarType.INT32)
_STRUCT_FORMATS = {ScalarType.FLOAT32: ("f", "i"), ScalarType.FLOAT64: ("d", "q")}
_GENERAL_OPS = {Op.DIV_APPROX: Op.DIV, Op.SQRT_APPROX: Op.SQRT, Op.BITCAST_COMPUTED_NAN: Op.BITCAST_CANONICAL_NAN}

_GENERIC_OPS: dict[Op, Callable[..., Any]] = {
    Op.NEG: operator.neg,
    Op.ABS: abs,
    Op.ADD: operator.add,
    Op.ADD_IF_NONZERO: lambda a, b, c: b + c * (a != 0),
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SAR: operator.rshift,
    Op.SHR: lambda a, b: (a >> b) & (2 ** (32 - b) - 1),
}
_TENSOR_OPS: dict[Op, Callable[..., Tensor]] = {
    Op.FLOOR: torch.floor,
    Op.SQRT: torch.sqrt,
    Op.EXP: torch.exp,
    Op.LOG: torch.log,
    Op.POW: torch.pow,
    Op.DIV: torch.div,
    Op.MAX: torch.maximum,
    Op.MIN: torch.minimum,
    Op.WHERE: torch.where,
    Op.BLOCK_MAX: lambda x: broadcast_blocks(split_blocks(x).amax(1), x.shape),
    Op.BLOCK_MIN: lambda x: broadcast_blocks(split_blocks(x).amin(1), x.shape),
}
_NUMBER_OPS: dict[Op, Callable[..., float]] = {
    Op.FLOOR: lambda a: float(math.floor(a)),
    Op.SQRT: math.sqrt,
    Op.EXP: math.exp,
    Op.LOG: math.log,
    Op.POW: math.pow,
    Op.DIV: operator.truediv,
    Op.MAX: lambda a, b: a if a > b or a != a else b,
    Op.MIN: lambda a, b: a if a < b or a != a else b,
    Op.FMA: lambda a, b, c: a * b + c,
}


def split_blocks(x: Tensor) -> Tensor:
    """Reshape to `(block_count, BLOCK_SIZE)`. A partial last block is padded with copies of the last element."""
    flat, padding = x.reshape(-1), -x.numel() % BLOCK_SIZE
    return (torch.cat([flat, flat[-1:].expand(padding)]) if padding else flat).view(-1, BLOCK_SIZE)


def broadcast_blocks(block_values: Tensor, shape: torch.Size) -> Tensor:
    """Return a tensor of `shape` in which each element has the value of its block."""
    return block_values.reshape(-1, 1).expand(-1, BLOCK_SIZE).reshape(-1)[: shape.numel()].view(shape)


def to_bits(scalar_type: ScalarType, number: float) -> int:
    """Return the bit pattern of `number` in a register type, as a signed integer."""
    if not scalar_type.is_float:
        return (int(number) + 2**31) % 2**32 - 2**31
    if scalar_type is ScalarType.FLOAT32 and abs(number) >= 2.0**128 - 2.0**103:
        number *= math.inf  # `struct` raises where a cast would overflow
    float_format, int_format = _STRUCT_FORMATS[scalar_type]
    return int(struct.unpack(int_format, struct.pack(float_format, number))[0])


def from_bits(scalar_type: ScalarType, bits: int) -> Any:
    if not scalar_type.is_float:
        return bool(bits) if scalar_type is ScalarType.BOOL else bits
    float_format, int_format = _STRUCT_FORMATS[scalar_type]
    return struct.unpack(float_format, struct.pack(int_format, bits))[0]


def apply_op(op: Op, result_type: ScalarType, *operands: Any) -> Any:
    """Apply an ALU operation or a block reduction. The result is a Python number unless it depends on a tensor."""
    op, a = _GENERAL_OPS.get(op, op), operands[0]
    tensor = next((x for x in operands if isinstance(x, Tensor)), None)
    if op in _GENERIC_OPS:
        result = _GENERIC_OPS[op](*operands)
        return to_bits(result_type, result) if tensor is None and result_type in _INT32_TYPES else result
    if op is Op.WHERE and not isinstance(a, Tensor):
        return operands[1 if a else 2]
    if op is Op.BITCAST_CANONICAL_NAN:
        return apply_op(Op.WHERE, result_type, a == a, apply_op(Op.BITCAST, result_type, a), CANONICAL_NAN_BITS)
    if tensor is None:
        return _apply_to_numbers(op, result_type, *operands)
    dtype = TORCH_DTYPES[result_type]
    if op in (Op.CAST, Op.BITCAST):
        return a.to(dtype) if op is Op.CAST else a.view(dtype)
    if op is Op.FMA:
        a, b, c = operands if isinstance(operands[1], Tensor) else (operands[1], a, operands[2])
        if not (isinstance(b, Tensor) and isinstance(c, Tensor)):
            return a * b + c
        return torch.addcmul(c, a, b) if isinstance(a, Tensor) else torch.add(c, b, alpha=a)
    return _TENSOR_OPS[op](*(x if isinstance(x, Tensor) else tensor.new_full((), x, dtype=dtype) for x in operands))


def _apply_to_numbers(op: Op, result_type: ScalarType, *operands: Any) -> Any:
    if op is Op.CAST:
        return from_bits(result_type, to_bits(result_type, *operands))
    if op is Op.BITCAST:
        return from_bits(result_type, *operands) if result_type.is_float else to_bits(ScalarType.FLOAT32, *operands)
    try:
        return _NUMBER_OPS[op](*operands)
    except (ArithmeticError, ValueError):  # Python raises where IEEE 754 gives an infinity or a NaN
        return _TENSOR_OPS[op](*torch.tensor(operands, dtype=torch.float64, device="cpu")).item()


def evaluate_code(
    code: Code, read: Callable[[Instruction], Any], write: Callable[[Instruction, Any], None] | None = None
) -> list[Any]:
    """Execute one phase and return its outputs. `read` and `write` implement the groups `READ` and `WRITE`."""
    values: dict[int, Any] = {}
    outputs = []
    for index, (instruction, dead_indices) in enumerate(zip(code, _find_last_uses(code), strict=True)):
        op, operands = instruction.op, [values[k] for k in instruction.operands]
        for k in dead_indices:
            del values[k]
        match op.group:
            case OpGroup.CONSTANT:
                values[index] = from_bits(instruction.type, instruction.immediate)
            case OpGroup.READ:
                values[index] = read(instruction)
            case OpGroup.WRITE:
                assert write is not None
                write(instruction, *operands)
            case OpGroup.CONTROL:  # a barrier has no operands, and no effect here
                outputs += operands
            case _:
                values[index] = apply_op(op, instruction.type, *operands)
    return outputs


@functools.lru_cache(1024)
def _find_last_uses(code: Code) -> Sequence[set[int]]:
    """Return, for each instruction, the indices of the operands that no later instruction uses."""
    last_user = {k: index for index, instruction in enumerate(code) for k in instruction.operands}
    return [{k for k in instruction.operands if last_user[k] == index} for index, instruction in enumerate(code)]
