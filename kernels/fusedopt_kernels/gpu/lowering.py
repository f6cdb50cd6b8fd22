"""Lowering of IR instructions to Triton operations.

`lower_phase` iterates over the instructions at compile time, so the resulting kernel is straight-line code.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import target_info

from .. import ir

BLOCK_SIZE = tl.constexpr(ir.BLOCK_SIZE)
SQUARING_STEPS = tl.constexpr(6)
"""`Op.POW` uses repeated squaring for integer exponents of up to this many bits."""

# A step with 8-bit state is limited by NVIDIA's integer pipe, which has half the rate of the pipe that multiplies and
# adds. LLVM would rewrite each of these sequences with selects and masks, which only the integer pipe can execute.
UNPACK_BYTES = tl.constexpr("shl.b32 $0, $4, 24; shl.b32 $1, $4, 16; shl.b32 $2, $4, 8; mov.b32 $3, $4;")
PACK_BYTES = tl.constexpr(
    "{ .reg .b32 low, high; prmt.b32 low, $1, $2, 0x73; prmt.b32 high, $3, $4, 0x73; prmt.b32 $0, low, high, 0x5410; }"
)
PREDICATED_ADD = tl.constexpr("{ .reg .pred p; setp.ne.s32 p, $1, 0; mov.b32 $0, $2; @p add.s32 $0, $0, $3; }")
OPAQUE_SUB = tl.constexpr("sub.s32 $0, $1, $2;")

# Which buffers are known to start at a multiple of 16 bytes: none, all except buffer 0, or all.
UNALIGNED, ALIGNED_BUT_FIRST, ALIGNED = map(tl.constexpr, range(3))

# The offsets of an encoded instruction's fields from its opcode. Unused operand fields are zero.
TYPE, IMMEDIATE, STORAGE_TYPE, OPERAND_A, OPERAND_B, OPERAND_C, INSTRUCTION_LENGTH = map(tl.constexpr, range(1, 8))

_DTYPES_BY_TYPE = {
    ir.ScalarType.BOOL: tl.int1,
    ir.ScalarType.INT32_HIGH16: tl.int32,
    ir.ScalarType.INT32: tl.int32,
    ir.ScalarType.FLOAT32: tl.float32,
    ir.ScalarType.FLOAT64: tl.float64,
    ir.ScalarType.INT16: tl.int16,
    ir.ScalarType.FLOAT16: tl.float16,
    ir.ScalarType.BFLOAT16: tl.uint16,  # Triton's interpreter converts bf16 incorrectly, so it is moved as integers
    ir.ScalarType.INT8: tl.int8,
    ir.ScalarType.BLOCK_SCALE: tl.int8,
}
_DTYPES = tuple(map(_DTYPES_BY_TYPE.__getitem__, ir.ScalarType))


class ScalarContext(NamedTuple):
    """The memory that a prologue or an epilogue accesses."""

    scalar_args: tl.tensor
    step_address_ptr: tl.tensor
    mask: tl.tensor


class ElementContext(NamedTuple):
    """The memory that a body accesses. If the program has block scales, the last dimension of `offsets` is a block."""

    addresses: tl.tuple
    """The base address of each buffer."""
    first_index: tl.tensor
    """The index in its tensor of the element at the base address."""
    offsets: tl.tensor
    load_mask: tl.tensor
    store_mask: tl.tensor
    scale_offsets: tl.tensor
    scale_load_mask: tl.tensor
    scale_store_mask: tl.tensor


def encode_code(code: ir.Code) -> tuple[int, ...]:
    """Flatten `code` to a tuple of integers, the only constexpr form that all supported Triton versions accept."""
    return tuple(
        int(field)
        for op, scalar_type, operands, immediate, storage_type in code
        for field in (op, scalar_type, immediate, storage_type, *operands, *[0] * (3 - len(operands)))
    )


def decode_code(encoded: tuple[int, ...]) -> ir.Code:
    """The inverse of `encode_code`, for tools that inspect a compiled kernel."""
    records = zip(*[iter(encoded)] * INSTRUCTION_LENGTH.value, strict=True)
    return tuple(
        ir.Instruction(
            ir.Op(op), ir.ScalarType(result), tuple(operands[: ir.Op(op).arity]), immediate, ir.ScalarType(storage)
        )
        for op, result, immediate, storage, *operands in records
    )


@triton.constexpr_function
def _get_dtype(scalar_type: int, dtypes: tuple[tl.dtype, ...] = _DTYPES) -> tl.dtype:
    return dtypes[scalar_type]


@triton.constexpr_function
def _get_op_group(opcode: int) -> int:
    return int(ir.Op(opcode).group)


@triton.constexpr_function
def _uses_ptx() -> bool:
    return target_info.is_cuda() and not triton.knobs.runtime.interpret


@triton.jit
def make_pointer(address: tl.tensor, STORAGE: tl.constexpr, IS_ALIGNED: tl.constexpr) -> tl.tensor:
    # `multiple_of` takes effect only on the cast itself, and then applies to every use of that cast. Each access
    # therefore has its own cast, inside the branch that has checked the alignment.
    pointer = address.to(tl.pointer_type(_get_dtype(STORAGE)))
    if IS_ALIGNED:
        pointer = tl.multiple_of(pointer, (16, 16) if len(address.shape) > 0 else 16)
    return pointer


@triton.jit
def convert_from_storage(x: tl.tensor, STORAGE: tl.constexpr, RESULT: tl.constexpr) -> tl.tensor:
    if STORAGE == ir.ScalarType.BFLOAT16:
        x = (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif STORAGE == ir.ScalarType.INT8 and _uses_ptx():
        x = tl.inline_asm_elementwise(UNPACK_BYTES, "=&r,=&r,=&r,=r,r", [x], tl.int32, is_pure=True, pack=4)
    elif RESULT == ir.ScalarType.INT32_HIGH16:
        x = x.to(tl.int32) << 24
    return x.to(_get_dtype(RESULT))


@triton.jit
def _convert_to_storage(x: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    if STORAGE == ir.ScalarType.BFLOAT16:
        x = x.to(tl.uint32, bitcast=True) >> 16
    elif STORAGE == ir.ScalarType.INT8 and _uses_ptx():
        x = tl.inline_asm_elementwise(PACK_BYTES, "=r,r,r,r,r", [x], tl.int8, is_pure=True, pack=4)
    elif _get_dtype(STORAGE) == tl.int8:
        x = x >> 24
    return x.to(_get_dtype(STORAGE))


@triton.jit
def _lower_sqrt(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:  # `tl.sqrt` is approximate only in fp32
        root = tl.sqrt(x)
    elif target_info.is_hip():  # on ROCm, `sqrt_rn` flushes a subnormal in its initial estimate, and returns NaN
        is_tiny = x < 2.0**-96
        root = tl.sqrt_rn(x * tl.where(is_tiny, 2.0**32, 1.0)) * tl.where(is_tiny, 2.0**-16, 1.0)
    else:
        root = tl.sqrt_rn(x)
    return root


@triton.jit
def _lower_pow(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return `base ** exponent`, by repeated squaring for a small integer `exponent`.

    Triton's interpreter cannot call libdevice, and `exp(y * log(x))` alone is inexact even for `2 ** 3`.
    """
    base, exponent = tl.broadcast(base, exponent)
    power, one = tl.abs(base), tl.full(base.shape, 1, base.dtype)
    estimate = tl.where(power == 1, one, tl.exp(exponent * tl.log(power)))
    is_integer, is_small = tl.floor(exponent) == exponent, tl.abs(exponent) < 2**SQUARING_STEPS
    exponent_bits, product = tl.where(is_small, tl.abs(exponent), 0).to(tl.int32), one
    for bit in tl.static_range(SQUARING_STEPS):
        product = tl.where((exponent_bits >> bit) & 1 != 0, product * power, product)
        power *= power
    product = tl.where(exponent < 0, _lower_div(one, product), product)
    magnitude = tl.where(base == 1, one, tl.where(is_integer & is_small, product, estimate))
    is_even = tl.floor(exponent * 0.5) == exponent * 0.5
    signed = tl.where(is_even, magnitude, tl.where(is_integer, -magnitude, float("nan")))
    return tl.where(base < 0, signed, magnitude)


@triton.jit
def _lower_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def _call_ptx(ASSEMBLY: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(ASSEMBLY, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _lower_alu(OP: tl.constexpr, RESULT: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if OP == ir.Op.FMA:
        a, b = tl.broadcast(a, b)
        x = tl.fma(a, b, c)
    elif OP == ir.Op.MUL:
        x = a * b
    elif OP == ir.Op.ADD:
        x = a + b
    elif OP == ir.Op.ADD_IF_NONZERO and _uses_ptx():
        x = tl.inline_asm_elementwise(PREDICATED_ADD, "=&r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)
    elif OP == ir.Op.ADD_IF_NONZERO:
        x = b + tl.where(a != 0, c, 0)
    elif OP == ir.Op.SUB and RESULT == ir.ScalarType.INT32_HIGH16 and _uses_ptx():
        x = tl.inline_asm_elementwise(OPAQUE_SUB, "=r,r,r", [a, b], tl.int32, is_pure=True, pack=1)
    elif OP == ir.Op.SUB:
        x = a - b
    elif OP == ir.Op.DIV:
        x = _lower_div(a, b)
    elif OP == ir.Op.DIV_APPROX:
        x = a * _call_ptx("rcp.approx.ftz.f32 $0, $1;", b) if target_info.is_cuda() else tl.div_rn(a, b)
    elif OP == ir.Op.SQRT_APPROX:  # `tl.sqrt` flushes subnormals to zero, and the result may be a divisor
        x = _call_ptx("sqrt.approx.f32 $0, $1;", a) if target_info.is_cuda() else _lower_sqrt(a)
    elif OP == ir.Op.CAST:
        x = a.to(_get_dtype(RESULT))
    elif OP == ir.Op.BITCAST:
        x = a.to(_get_dtype(RESULT), bitcast=True)
    elif OP == ir.Op.BITCAST_COMPUTED_NAN and _uses_ptx():  # NVIDIA's fp32 arithmetic returns only the NaN 0x7FFFFFFF
        x = tl.minimum(a.to(tl.int32, bitcast=True), ir.CANONICAL_NAN_BITS)
    elif OP == ir.Op.BITCAST_CANONICAL_NAN or OP == ir.Op.BITCAST_COMPUTED_NAN:
        x = tl.where(a == a, a.to(tl.int32, bitcast=True), ir.CANONICAL_NAN_BITS)
    elif OP == ir.Op.WHERE:
        x = tl.where(a, b, c)
    elif OP == ir.Op.NEG:
        x = a * -1  # Triton lowers `-a` to `0 - a`, which loses the sign of zero and does not fold into an FMA
    elif OP == ir.Op.ABS:
        x = tl.abs(a)
    elif OP == ir.Op.FLOOR:
        x = tl.floor(a)
    elif OP == ir.Op.SQRT:
        x = _lower_sqrt(a)
    elif OP == ir.Op.EXP:
        x = tl.exp(a)
    elif OP == ir.Op.LOG:
        x = tl.log(a)
    elif OP == ir.Op.POW:
        x = _lower_pow(a, b)
    elif OP == ir.Op.MAX:
        x = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL) if a.dtype.is_floating() else tl.maximum(a, b)
    elif OP == ir.Op.MIN:
        x = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL) if a.dtype.is_floating() else tl.minimum(a, b)
    elif OP == ir.Op.LT:
        x = a < b
    elif OP == ir.Op.LE:
        x = a <= b
    elif OP == ir.Op.EQ:
        x = a == b
    elif OP == ir.Op.NE:
        x = a != b
    elif OP == ir.Op.AND:  # Triton's interpreter broadcasts a scalar boolean as a float, so `&` and `|` would raise
        x = tl.where(a, b, a) if RESULT == ir.ScalarType.BOOL else a & b
    elif OP == ir.Op.OR:
        x = tl.where(a, a, b) if RESULT == ir.ScalarType.BOOL else a | b
    elif OP == ir.Op.XOR:
        x = a != b if RESULT == ir.ScalarType.BOOL else a ^ b
    elif OP == ir.Op.SAR:
        x = a >> b
    else:
        tl.static_assert(OP == ir.Op.SHR)
        x = (a.to(tl.uint32) >> b.to(tl.uint32)).to(tl.int32)
    return x


@triton.jit
def _lower_constant(RESULT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    if RESULT == ir.ScalarType.BOOL:
        x = tl.full((), BITS, tl.int1)
    else:
        bits = tl.full((), BITS, tl.int64 if RESULT == ir.ScalarType.FLOAT64 else tl.int32)
        x = bits.to(_get_dtype(RESULT), bitcast=True)
    return x


@triton.jit
def _make_element_pointers(
    BUFFER: tl.constexpr, STORAGE: tl.constexpr, context: ElementContext, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    if STORAGE == ir.ScalarType.BLOCK_SCALE:
        pointers = make_pointer(context.addresses[BUFFER], STORAGE, False) + context.scale_offsets
    else:
        IS_ALIGNED: tl.constexpr = ALIGNMENT == ALIGNED if BUFFER == 0 else ALIGNMENT != UNALIGNED
        pointers = make_pointer(context.addresses[BUFFER], STORAGE, IS_ALIGNED) + context.offsets
    return pointers


@triton.jit
def _lower_read(
    OP: tl.constexpr,
    RESULT: tl.constexpr,
    INDEX: tl.constexpr,
    STORAGE: tl.constexpr,
    context: tl.tuple,
    ALIGNMENT: tl.constexpr,
) -> tl.tensor:
    if OP == ir.Op.LOAD:
        mask = context.scale_load_mask if STORAGE == ir.ScalarType.BLOCK_SCALE else context.load_mask
        x = tl.load(_make_element_pointers(INDEX, STORAGE, context, ALIGNMENT), mask, other=0)
        x = convert_from_storage(x, STORAGE, RESULT)
    elif OP == ir.Op.ELEMENT_INDEX:
        x = (context.first_index + context.offsets).to(tl.int32) * INDEX
    elif OP == ir.Op.LOAD_SCALAR_ARG:
        x = tl.load((context.scalar_args + INDEX).to(tl.pointer_type(_get_dtype(RESULT))))
    elif OP == ir.Op.LOAD_DEVICE_SCALAR:
        x = tl.load(make_pointer(tl.load(context.scalar_args + INDEX), STORAGE, False))
        x = convert_from_storage(x, STORAGE, RESULT)
    else:
        tl.static_assert(OP == ir.Op.LOAD_STEP)
        x = tl.load(make_pointer(tl.load(context.step_address_ptr), RESULT, False), context.mask, other=0)
    return x


@triton.jit
def _lower_write(
    OP: tl.constexpr,
    INDEX: tl.constexpr,
    STORAGE: tl.constexpr,
    value: tl.tensor,
    context: tl.tuple,
    ALIGNMENT: tl.constexpr,
) -> None:
    if OP == ir.Op.STORE:
        mask = context.scale_store_mask if STORAGE == ir.ScalarType.BLOCK_SCALE else context.store_mask
        tl.store(_make_element_pointers(INDEX, STORAGE, context, ALIGNMENT), _convert_to_storage(value, STORAGE), mask)
    else:
        tl.debug_barrier()  # every thread must have loaded the old value
        if OP == ir.Op.STORE_DEVICE_SCALAR:
            pointer = make_pointer(tl.load(context.scalar_args + INDEX), STORAGE, False)
            tl.store(pointer, _convert_to_storage(value, STORAGE), context.mask)
        else:
            tl.static_assert(OP == ir.Op.STORE_STEP)
            tl.store(make_pointer(tl.load(context.step_address_ptr), ir.ScalarType.FLOAT32, False), value, context.mask)


@triton.jit
def _mask_block(x: tl.tensor, FILL: tl.constexpr, context: ElementContext, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Replace the elements past the end of a tensor. The aligned branches have only whole blocks."""
    return tl.where(context.load_mask, x, FILL) if ALIGNMENT == UNALIGNED else x


@triton.jit
def lower_phase(
    CODE: tl.constexpr, inputs: tl.tuple, context: tl.tuple, ALIGNMENT: tl.constexpr = UNALIGNED
) -> tl.tuple:
    """Unroll one phase, which `encode_code` has flattened, and return its outputs.

    `context` is a `ScalarContext` for a prologue or an epilogue, and an `ElementContext` for the other phases.
    """
    values: tl.tuple = ()
    outputs: tl.tuple = ()
    for k in tl.static_range(0, len(CODE), INSTRUCTION_LENGTH):
        if CODE[k] == ir.Op.CONSTANT:
            x = _lower_constant(CODE[k + TYPE], CODE[k + IMMEDIATE])
        elif CODE[k] == ir.Op.PHASE_INPUT:
            x = inputs[CODE[k + IMMEDIATE]]
        elif CODE[k] == ir.Op.YIELD:
            x = values[CODE[k + OPERAND_A]]
            outputs = outputs + (x,)
        elif CODE[k] == ir.Op.BARRIER:
            tl.debug_barrier()
        elif CODE[k] == ir.Op.BLOCK_MAX:
            x = tl.max(_mask_block(values[CODE[k + OPERAND_A]], -(2**31), context, ALIGNMENT), -1, keep_dims=True)
        elif CODE[k] == ir.Op.BLOCK_MIN:
            x = tl.min(_mask_block(values[CODE[k + OPERAND_A]], 2**31 - 1, context, ALIGNMENT), -1, keep_dims=True)
        elif _get_op_group(CODE[k]) == ir.OpGroup.READ:
            x = _lower_read(CODE[k], CODE[k + TYPE], CODE[k + IMMEDIATE], CODE[k + STORAGE_TYPE], context, ALIGNMENT)
        elif _get_op_group(CODE[k]) == ir.OpGroup.WRITE:
            x = values[CODE[k + OPERAND_A]]
            _lower_write(CODE[k], CODE[k + IMMEDIATE], CODE[k + STORAGE_TYPE], x, context, ALIGNMENT)
        else:
            a, b, c = values[CODE[k + OPERAND_A]], values[CODE[k + OPERAND_B]], values[CODE[k + OPERAND_C]]
            x = _lower_alu(CODE[k], CODE[k + TYPE], a, b, c)
        values = values + (x,)
    return outputs
