"""The intermediate representation: straight-line SSA code for each phase of a pass over memory."""

from __future__ import annotations

import enum
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

BLOCK_SIZE = 32
"""Consecutive elements that share one quantization scale. The last block of a tensor may be shorter."""
CANONICAL_NAN_BITS = 0x7FC00000
KERNEL_CACHE_CAPACITY = 64
"""The number of compiled programs that a backend keeps for later optimizers, beyond those that are in use."""


class ScalarType(enum.IntEnum):
    """The type of a value or of a buffer's elements. A load converts a storage-only type to its `register_type`."""

    itemsize: int

    def __new__(cls, code: int, itemsize: int = 0) -> Self:
        member = int.__new__(cls, code)
        member._value_, member.itemsize = code, itemsize
        return member

    # Register types, in the order of type promotion.
    BOOL = 0, 1
    INT32_HIGH16 = 1, 4
    """An int32 whose lower 16 bits are unspecified, so that a CPU can compute it in 16-bit lanes.

    A program must mask the lower bits before it depends on them, and must not shift bits into them.
    """
    INT32 = 2, 4
    FLOAT32 = 3, 4
    FLOAT64 = 4, 8

    # Storage-only types.
    INT16 = 5, 2
    FLOAT16 = 6, 2
    BFLOAT16 = 7, 2
    INT8 = 8, 1
    """The top byte of an `INT32_HIGH16`. A load leaves all other bits unspecified."""
    BLOCK_SCALE = 9, 1
    """One `INT8` per block, whose load zeroes the other bits.

    Every element of the block loads it, and all of them must store the same value.
    """

    @property
    def register_type(self) -> ScalarType:
        match self:
            case ScalarType.FLOAT16 | ScalarType.BFLOAT16:
                return ScalarType.FLOAT32
            case ScalarType.INT16:
                return ScalarType.INT32
            case ScalarType.INT8 | ScalarType.BLOCK_SCALE:
                return ScalarType.INT32_HIGH16
        return self

    @property
    def is_float(self) -> bool:
        return self.register_type in (ScalarType.FLOAT32, ScalarType.FLOAT64)

    @property
    def bytes_per_element(self) -> float:
        """The size of a buffer of this type, divided by the `numel` of its tensor."""
        return self.itemsize / BLOCK_SIZE if self is ScalarType.BLOCK_SCALE else self.itemsize


class OpGroup(enum.IntEnum):
    """The classes of operations that compiler passes and backends distinguish."""

    CONSTANT = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()
    CONTROL = enum.auto()
    ALU = enum.auto()
    BLOCK_REDUCTION = enum.auto()
    ROW_REDUCTION = enum.auto()
    """Only expression graphs have this group. The scheduler replaces it with the two row phases of a `Program`."""


class Op(enum.IntEnum):
    """Every operation, with its group and its operand count. `a`, `b` and `c` denote the operands in order."""

    group: OpGroup
    arity: int

    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> int:
        # Opcodes are part of Triton's on-disk cache key, so adding an operation must not renumber the others.
        return zlib.crc32(name.encode()) >> 16

    def __new__(cls, opcode: int, group: OpGroup = OpGroup.ALU, arity: int = 0) -> Self:
        member = int.__new__(cls, opcode)
        member._value_, member.group, member.arity = opcode, group, arity
        return member

    CONSTANT = enum.auto(), OpGroup.CONSTANT, 0  # `immediate` is the bit pattern

    PHASE_INPUT = enum.auto(), OpGroup.READ, 0  # input number `immediate` of this phase
    LOAD_SCALAR_ARG = enum.auto(), OpGroup.READ, 0  # the value of scalar argument `immediate`
    LOAD_DEVICE_SCALAR = enum.auto(), OpGroup.READ, 0  # the target of the pointer in scalar argument `immediate`
    LOAD_STEP = enum.auto(), OpGroup.READ, 0  # the tensor's step counter
    LOAD = enum.auto(), OpGroup.READ, 0  # the current element of buffer `immediate`
    ELEMENT_INDEX = enum.auto(), OpGroup.READ, 0  # index * `immediate`; a program has only one such multiplier

    STORE = enum.auto(), OpGroup.WRITE, 1  # to buffer `immediate`; a value for BFLOAT16 must be rounded already
    STORE_DEVICE_SCALAR = enum.auto(), OpGroup.WRITE, 1  # through the pointer in scalar argument `immediate`
    STORE_STEP = enum.auto(), OpGroup.WRITE, 1

    YIELD = enum.auto(), OpGroup.CONTROL, 1  # appends `a` to the outputs of this phase
    BARRIER = enum.auto(), OpGroup.CONTROL, 0  # orders the earlier loads of all threads of a tile before later stores

    BLOCK_MAX = enum.auto(), OpGroup.BLOCK_REDUCTION, 1  # the maximum INT32_HIGH16 value in the element's block
    BLOCK_MIN = enum.auto(), OpGroup.BLOCK_REDUCTION, 1
    ROW_MEAN = enum.auto(), OpGroup.ROW_REDUCTION, 2  # the mean of a * b over the element's row

    CAST = enum.auto(), OpGroup.ALU, 1
    BITCAST = enum.auto(), OpGroup.ALU, 1
    BITCAST_CANONICAL_NAN = enum.auto(), OpGroup.ALU, 1  # fp32 to int32; a NaN's lower 16 bits become zero
    BITCAST_COMPUTED_NAN = enum.auto(), OpGroup.ALU, 1  # the same, where `a` is the result of an arithmetic instruction
    NEG = enum.auto(), OpGroup.ALU, 1
    ABS = enum.auto(), OpGroup.ALU, 1
    FLOOR = enum.auto(), OpGroup.ALU, 1
    SQRT = enum.auto(), OpGroup.ALU, 1  # correctly rounded
    SQRT_APPROX = enum.auto(), OpGroup.ALU, 1  # within a few ulps
    EXP = enum.auto(), OpGroup.ALU, 1
    LOG = enum.auto(), OpGroup.ALU, 1
    ADD = enum.auto(), OpGroup.ALU, 2
    SUB = enum.auto(), OpGroup.ALU, 2
    MUL = enum.auto(), OpGroup.ALU, 2
    DIV = enum.auto(), OpGroup.ALU, 2  # correctly rounded
    DIV_APPROX = enum.auto(), OpGroup.ALU, 2  # within a few ulps
    POW = enum.auto(), OpGroup.ALU, 2  # exact for a small integer `b` if the result is representable
    MAX = enum.auto(), OpGroup.ALU, 2  # propagates NaN
    MIN = enum.auto(), OpGroup.ALU, 2  # propagates NaN
    LT = enum.auto(), OpGroup.ALU, 2
    LE = enum.auto(), OpGroup.ALU, 2
    EQ = enum.auto(), OpGroup.ALU, 2
    NE = enum.auto(), OpGroup.ALU, 2
    AND = enum.auto(), OpGroup.ALU, 2
    OR = enum.auto(), OpGroup.ALU, 2
    XOR = enum.auto(), OpGroup.ALU, 2
    SHR = enum.auto(), OpGroup.ALU, 2  # logical shift to the right
    SAR = enum.auto(), OpGroup.ALU, 2  # arithmetic shift to the right
    FMA = enum.auto(), OpGroup.ALU, 3  # a * b + c; the kernels contract no other operations
    ADD_IF_NONZERO = enum.auto(), OpGroup.ALU, 3  # for integers: b + c if a is nonzero, and otherwise b
    WHERE = enum.auto(), OpGroup.ALU, 3


class Instruction(NamedTuple):
    op: Op
    type: ScalarType
    """The register type of the result, or of the value that a store writes."""
    operands: tuple[int, ...] = ()
    """Indices of earlier instructions in the same phase."""
    immediate: int = 0
    storage_type: ScalarType = ScalarType.BOOL
    """The type in memory. Only accesses to buffers and device scalars use it."""


type Code = tuple[Instruction, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """One pass over a tensor table. The scheduler interns programs, so they compare and hash by identity."""

    name: str
    prologue: Code
    """Runs per tensor. It yields the store predicate, followed by the body's scalar coefficients."""
    body: Code
    """Runs per element, on the prologue's outputs. If it yields `(a, b)`, the pass computes the sum of `a * b`."""
    epilogue: Code
    """Runs per tensor after the body. With a reduction it runs once, and its input is the fp64 sum."""
    row_reduction: Code = ()
    """Row-wise programs only. Runs per element before the body, and yields `(a, b)`."""
    row_body: Code = ()
    """Row-wise programs only. Runs per row, on the prologue's outputs followed by the row's mean of `a * b`.

    Its buffers have one element per row. Its outputs are appended to the inputs of the body.
    """
    is_identity_at_zero_grad: bool = False
    """Elements where buffer 0 is zero do not change, so a pass over a sparse buffer 0 may omit them."""
    differentiable: bool = False
    """Autograd must record the pass, so only the eager backend can execute it."""

    @property
    def has_reduction(self) -> bool:
        return contains_op(self.body, Op.YIELD)

    @property
    def has_block_scales(self) -> bool:
        return ScalarType.BLOCK_SCALE in self.buffer_types.values()

    @property
    def is_rowwise(self) -> bool:
        return bool(self.row_body)

    @property
    def buffer_types(self) -> dict[int, ScalarType]:
        """The storage type of each buffer that the body accesses, by buffer index."""
        return get_buffer_types(self.body)


def get_buffer_types(code: Code, ops: tuple[Op, ...] = (Op.LOAD, Op.STORE)) -> dict[int, ScalarType]:
    """Return the storage type of each buffer that `code` accesses with one of `ops`, by buffer index."""
    return {instruction.immediate: instruction.storage_type for instruction in code if instruction.op in ops}


def get_output_types(code: Code) -> list[ScalarType]:
    return [instruction.type for instruction in code if instruction.op is Op.YIELD]


def contains_op(code: Code, *ops: Op) -> bool:
    return any(instruction.op in ops for instruction in code)
