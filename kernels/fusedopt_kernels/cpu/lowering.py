"""Lowering of IR instructions to LLVM IR text, on scalars or on vectors."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..ir import BLOCK_SIZE, CANONICAL_NAN_BITS, Code, Instruction, Op, ScalarType
from . import llvm
from .launch_params import CACHE_LINE_BYTES

PREFETCH_DISTANCE = 2048
"""The distance in bytes. On Zen 5, fp32 AdamW took 12.9 ms without prefetching, 9.4 ms at 1,024 and 8.8 ms at 2,048."""
PREFETCH_DECLARATION = "declare void @llvm.prefetch.p0i8(i8*, i32, i32, i32)"

LLVM_TYPES = {
    ScalarType.BOOL: "i1",
    ScalarType.INT32_HIGH16: "i16",
    ScalarType.INT32: "i32",
    ScalarType.FLOAT32: "float",
    ScalarType.FLOAT64: "double",
    ScalarType.INT16: "i16",
    ScalarType.FLOAT16: "half",
    ScalarType.INT8: "i8",
}
FLOAT_OPCODES = {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv", Op.DIV_APPROX: "fdiv"}
FLOAT_OPCODES |= {Op.LT: "fcmp olt", Op.LE: "fcmp ole", Op.EQ: "fcmp oeq", Op.NE: "fcmp une"}
INTEGER_OPCODES = {Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.AND: "and", Op.OR: "or", Op.XOR: "xor"}
INTEGER_OPCODES |= {Op.SHR: "lshr", Op.SAR: "ashr"}
INTEGER_OPCODES |= {Op.LT: "icmp slt", Op.LE: "icmp sle", Op.EQ: "icmp eq", Op.NE: "icmp ne"}
INTRINSICS = {Op.ABS: "fabs", Op.FLOOR: "floor", Op.SQRT: "sqrt", Op.SQRT_APPROX: "sqrt"}
INTRINSICS |= {Op.EXP: "exp", Op.LOG: "log", Op.POW: "pow", Op.FMA: "fmuladd"}


class Value(NamedTuple):
    type: ScalarType
    name: str
    """An LLVM register or a literal."""


class Emitter:
    """Accumulates the instructions of one module. The enclosing function must define these registers:

    %scalar_args, %step_address     prologue and epilogue
    %buffer0, %buffer1, ...         body: the base address of each buffer
    %offset                         body: the offset of the current vector from the base address, in elements
    %element_indices                body: the value of `Op.ELEMENT_INDEX`
    %in_bounds                      body, if `is_masked`: the lanes that hold elements

    If the program has block scales, a vector is exactly one block.
    """

    def __init__(self, *, is_sequential: bool) -> None:
        self._is_sequential = is_sequential
        """Whether consecutive calls of the body access consecutive memory."""
        self.lane_count = 1
        self.is_masked = False
        self.is_deinterleaved = False
        """Whether a vector of 32-bit values holds its even elements first, and then its odd elements.

        Two adjacent 16-bit elements then convert as one int32, which halves the instructions. This order requires that
        all buffers are bf16 or integers. Any NaN then comes from such a buffer or from the processor, so its lower 16
        bits are zero already.
        """
        self.declarations: set[str] = set()
        self._lines: list[str] = []
        self._register_names = map("%v{}".format, itertools.count())

    def flush_text(self) -> str:
        """Return the instructions that were emitted since the last call."""
        text, self._lines = "\n  ".join(self._lines), []
        return text

    def lower_phase(self, code: Code, inputs: Sequence[Value] = ()) -> list[Value]:
        """Emit one phase of a program, and return its outputs."""
        values: list[Value] = []
        for instruction in code:
            values.append(self._lower_instruction(instruction, [values[k] for k in instruction.operands], inputs))
        return [value for value, instruction in zip(values, code, strict=True) if instruction.op is Op.YIELD]

    def store_row_outputs(self, values: Sequence[Value]) -> None:
        """Store scalars in the array `%row_outputs`, through which the row phase passes them to the body."""
        for index, value in enumerate(values):
            self._emit_store(self._emit_row_output_address(index), value.type, value)

    def load_row_outputs(self, types: Sequence[ScalarType]) -> list[Value]:
        return [self._emit_load(self._emit_row_output_address(k), scalar_type) for k, scalar_type in enumerate(types)]

    def get_lane_order(self) -> list[int]:
        """Return the element offset that each lane of a 32-bit vector holds."""
        return sorted(range(self.lane_count), key=lambda lane: lane % 2 * self.is_deinterleaved)

    def canonicalize_nan(self, x: Value) -> Value:
        """Clear the payload of an fp32 NaN, as `is_deinterleaved` requires of the body's inputs."""
        if x.type is not ScalarType.FLOAT32:
            return x
        bits = self._lower_alu(Op.BITCAST_CANONICAL_NAN, ScalarType.INT32, [x])
        return self._emit_conversion("bitcast", bits, ScalarType.FLOAT32)

    def emit_splat(self, x: Value) -> Value:
        vector_type, mask_type = self._format_type(x.type), self._format_type(ScalarType.INT32)
        lane = self._emit_register(f"insertelement {vector_type} undef, {LLVM_TYPES[x.type]} {x.name}, i32 0")
        return self._emit(
            x.type, f"shufflevector {vector_type} {lane}, {vector_type} undef, {mask_type} zeroinitializer"
        )

    def emit_mask(self, x: Value, fill_bits: int = 0) -> Value:
        """Replace the out-of-bounds lanes of `x` with `fill_bits`."""
        if not self.is_masked:
            return x
        return self._emit_select(Value(ScalarType.BOOL, "%in_bounds"), x, self._make_constant(x.type, fill_bits))

    def emit_cast(self, x: Value, target: ScalarType) -> Value:
        if x.type is target:
            return x
        if target is ScalarType.INT32_HIGH16:
            return self._extract_high16(x)
        if x.type is ScalarType.INT32_HIGH16:
            return self._expand_high16(x)
        if not x.type.is_float:
            return self._emit_conversion("sitofp" if x.type is ScalarType.INT32 else "uitofp", x, target)
        opcode = "fptosi" if target is ScalarType.INT32 else "fpext" if target > x.type else "fptrunc"
        return self._emit_conversion(opcode, x, target)

    def format_operand(self, x: Value) -> str:
        return f"{self._format_type(x.type)} {x.name}"

    def _lower_instruction(self, instruction: Instruction, operands: list[Value], inputs: Sequence[Value]) -> Value:
        op, result_type, _, immediate, storage_type = instruction
        match op:
            case Op.CONSTANT:
                return self._make_constant(result_type, immediate)
            case Op.PHASE_INPUT:
                return inputs[immediate]
            case Op.LOAD_SCALAR_ARG:
                return self._emit(result_type, f"bitcast i64 {self._emit_scalar_arg(immediate)} to double")
            case Op.LOAD_DEVICE_SCALAR:
                return self._emit_load(self._emit_scalar_arg(immediate), storage_type)
            case Op.LOAD_STEP:
                return self._emit_load("%step_address", result_type)
            case Op.LOAD:
                address = self._emit_element_address(immediate, storage_type)
                if storage_type is ScalarType.BLOCK_SCALE:
                    return self.emit_splat(self._emit_as_scalar(self._emit_load, address, ScalarType.INT8))
                for line_offset in range(0, self.lane_count * storage_type.itemsize, CACHE_LINE_BYTES):
                    self._emit_prefetch(address, line_offset)
                return self._emit_load(address, storage_type)
            case Op.ELEMENT_INDEX:
                return Value(result_type, "%element_indices")
            case Op.YIELD:
                return operands[0]
            case Op.BARRIER:  # one thread executes a whole tile in program order
                return Value(result_type, "undef")
            case Op.STORE if storage_type is ScalarType.BLOCK_SCALE:
                scale = self._emit(result_type, f"extractelement {self.format_operand(operands[0])}, i32 0")
                address = self._emit_element_address(immediate, storage_type)
                return self._emit_as_scalar(self._emit_store, address, ScalarType.INT8, scale)
            case Op.STORE:
                return self._emit_store(self._emit_element_address(immediate, storage_type), storage_type, *operands)
            case Op.STORE_DEVICE_SCALAR:
                return self._emit_store(self._emit_scalar_arg(immediate), storage_type, *operands)
            case Op.STORE_STEP:
                return self._emit_store("%step_address", result_type, *operands)
            case Op.BLOCK_MAX:
                return self._emit_block_reduction("smax", self.emit_mask(operands[0], -(2**31)))
            case Op.BLOCK_MIN:
                return self._emit_block_reduction("smin", self.emit_mask(operands[0], 2**31 - 1))
        return self._lower_alu(op, result_type, operands)

    def _lower_alu(self, op: Op, result_type: ScalarType, operands: Sequence[Value]) -> Value:
        if op in INTRINSICS:
            llvm_type, vector_prefix = self._format_type(result_type), f"v{self.lane_count}" * (self.lane_count > 1)
            name = f"@llvm.{INTRINSICS[op]}.{vector_prefix}f{8 * result_type.itemsize}"
            self.declarations.add(f"declare {llvm_type} {name}({', '.join([llvm_type] * len(operands))})")
            return self._emit(result_type, f"call {llvm_type} {name}({', '.join(map(self.format_operand, operands))})")
        a, b = operands[0], operands[-1]
        match op:
            case Op.CAST:
                return self.emit_cast(a, result_type)
            case Op.BITCAST:
                return self._emit_conversion("bitcast", a, result_type)
            case Op.BITCAST_CANONICAL_NAN | Op.BITCAST_COMPUTED_NAN:
                bits = self._emit_conversion("bitcast", a, result_type)
                if self.is_deinterleaved:
                    return bits
                nan_bits = self._make_constant(result_type, CANONICAL_NAN_BITS)
                return self._emit_select(self._emit_binary("fcmp ord", a, a), bits, nan_bits)
            case Op.SHR | Op.SAR | Op.MUL if result_type is ScalarType.INT32_HIGH16:  # `b` is an INT32
                return self._emit_binary(INTEGER_OPCODES[op], a, self._emit_conversion("trunc", b, result_type))
            case Op.ADD_IF_NONZERO:
                addend = self._emit_select(self._emit_binary("icmp ne", a, 0), b, self._make_constant(result_type, 0))
                return self._emit_binary("add", operands[1], addend)
            case Op.NEG:
                return self._emit(result_type, f"fneg {self.format_operand(a)}")
            case Op.WHERE:
                return self._emit_select(*operands)
            case Op.MAX | Op.MIN if not result_type.is_float:
                return self._emit_select(self._emit_binary("icmp sgt" if op is Op.MAX else "icmp slt", a, b), a, b)
            case Op.MAX | Op.MIN:  # the inner select is one x86 instruction, which returns `b` if an operand is NaN
                is_extreme = self._emit_binary("fcmp ogt" if op is Op.MAX else "fcmp olt", a, b)
                return self._emit_select(self._emit_binary("fcmp uno", a, a), a, self._emit_select(is_extreme, a, b))
        return self._emit_binary((FLOAT_OPCODES if a.type.is_float else INTEGER_OPCODES)[op], a, b)

    def _emit_block_reduction(self, reduction: str, x: Value) -> Value:
        name = f"@llvm.vector.reduce.{reduction}.v{BLOCK_SIZE}i16"
        self.declarations.add(f"declare i16 {name}({self._format_type(x.type)})")
        return self.emit_splat(self._emit(x.type, f"call i16 {name}({self.format_operand(x)})"))

    def _emit_as_scalar(self, emit: Callable[..., Value], *arguments: Any) -> Value:
        lane_count, self.lane_count = self.lane_count, 1
        result, self.lane_count = emit(*arguments), lane_count
        return result

    def _emit_scalar_arg(self, index: int) -> str:
        pointer = self._emit_register(f"getelementptr i64, i64* %scalar_args, i64 {index}")
        return self._emit_register(f"load i64, i64* {pointer}")

    def _emit_row_output_address(self, index: int) -> str:
        pointer = self._emit_register(f"getelementptr i64, i64* %row_outputs, i64 {index}")
        return self._emit_register(f"ptrtoint i64* {pointer} to i64")

    def _emit_element_address(self, buffer_index: int, storage_type: ScalarType) -> str:
        if storage_type is ScalarType.BLOCK_SCALE:
            byte_offset = self._emit_register(f"udiv i64 %offset, {BLOCK_SIZE}")
        else:
            byte_offset = self._emit_register(f"mul i64 %offset, {storage_type.itemsize}")
        return self._emit_register(f"add i64 %buffer{buffer_index}, {byte_offset}")

    def _emit_prefetch(self, address: str, line_offset: int) -> None:
        """Prefetch `PREFETCH_DISTANCE` bytes past `address`. A prefetch never faults.

        Without the prefetch, a long body fills the reorder buffer before the next loads are issued, and the
        hardware's prefetcher stops at each page boundary.
        """
        if not self._is_sequential:
            return
        self.declarations.add(PREFETCH_DECLARATION)
        target = self._emit_register(f"add i64 {address}, {PREFETCH_DISTANCE + line_offset}")
        pointer = self._emit_register(f"inttoptr i64 {target} to i8*")
        self._lines.append(f"call void @llvm.prefetch.p0i8(i8* {pointer}, i32 0, i32 3, i32 1)")

    def _emit_load(self, address: str, storage_type: ScalarType) -> Value:
        access_type = _get_access_type(storage_type)
        llvm_type = self._format_type(access_type)
        pointer = self._emit_register(f"inttoptr i64 {address} to {llvm_type}*")
        x = self._emit(access_type, f"load {llvm_type}, {llvm_type}* {pointer}, align 1")
        match storage_type:
            case ScalarType.INT8:
                return self._emit_binary("shl", self._emit_conversion("zext", x, ScalarType.INT32_HIGH16), 8 << 16)
            case ScalarType.BFLOAT16:
                return self._emit_conversion("bitcast", self._expand_high16(x), ScalarType.FLOAT32)
            case ScalarType.INT16:
                return self._emit_binary("ashr", self._expand_high16(x), 16)
            case ScalarType.FLOAT16 if access_type is ScalarType.INT16:
                return self._decode_float16(self._emit_conversion("zext", x, ScalarType.INT32))
            case ScalarType.FLOAT16:
                return self._emit_conversion("fpext", x, ScalarType.FLOAT32)
        return x

    def _emit_store(self, address: str, storage_type: ScalarType, value: Value) -> Value:
        access_type, x = _get_access_type(storage_type), value
        match storage_type:
            case ScalarType.INT8:
                x = self._emit_conversion("trunc", self._emit_binary("lshr", x, 8 << 16), access_type)
            case ScalarType.BFLOAT16:
                x = self._extract_high16(self._emit_conversion("bitcast", x, ScalarType.INT32))
            case ScalarType.INT16:
                x = self._extract_high16(self._emit_binary("shl", x, 16))
            case ScalarType.FLOAT16 if access_type is ScalarType.INT16:
                x = self._emit_conversion("trunc", self._encode_float16(x), access_type)
            case ScalarType.FLOAT16:
                x = self._emit_conversion("fptrunc", x, access_type)
        llvm_type = self._format_type(access_type)
        pointer = self._emit_register(f"inttoptr i64 {address} to {llvm_type}*")
        self._lines.append(f"store {self.format_operand(x)}, {llvm_type}* {pointer}, align 1")
        return value

    def _expand_high16(self, x: Value) -> Value:
        """Convert 16-bit lanes to the upper halves of int32 lanes."""
        if not self.is_deinterleaved:
            return self._emit_binary("shl", self._emit_conversion("zext", x, ScalarType.INT32), 16)
        pair_count = self.lane_count // 2
        pairs_type = f"<{pair_count} x i32>"
        pairs = self._emit_register(f"bitcast {self.format_operand(x)} to {pairs_type}")
        even = self._emit_register(f"shl {pairs_type} {pairs}, {format_int32_vector([16] * pair_count)}")
        odd = self._emit_register(f"and {pairs_type} {pairs}, {format_int32_vector([-0x10000] * pair_count)}")
        return self._emit(ScalarType.INT32, _format_shuffle(pairs_type, even, odd, range(self.lane_count)))

    def _extract_high16(self, x: Value) -> Value:
        """Convert the upper halves of int32 lanes to 16-bit lanes."""
        if not self.is_deinterleaved:
            return self._emit_conversion("trunc", self._emit_binary("lshr", x, 16), ScalarType.INT32_HIGH16)
        pair_count = self.lane_count // 2
        pairs_type, int16_type = f"<{pair_count} x i32>", self._format_type(ScalarType.INT32_HIGH16)
        even, odd = (
            self._emit_register(_format_shuffle(self._format_type(x.type), x.name, x.name, range(k, k + pair_count)))
            for k in (0, pair_count)
        )
        even = self._emit_register(f"lshr {pairs_type} {even}, {format_int32_vector([16] * pair_count)}")
        even, odd = (self._emit_register(f"bitcast {pairs_type} {pairs} to {int16_type}") for pairs in (even, odd))
        blend_lanes = [lane + lane % 2 * self.lane_count for lane in range(self.lane_count)]
        return self._emit(ScalarType.INT32_HIGH16, _format_shuffle(int16_type, even, odd, blend_lanes))

    def _decode_float16(self, bits: Value) -> Value:
        """Shift the exponent and mantissa to their fp32 positions, and multiply by 2**112 to correct the bias."""
        binary, convert = self._emit_binary, self._emit_conversion
        magnitude = binary("shl", binary("and", bits, 0x7FFF), 13)
        scaled = binary("fmul", convert("bitcast", magnitude, ScalarType.FLOAT32), 0x77800000)
        is_finite = binary("icmp slt", magnitude, 0x7C00 << 13)
        nonfinite = binary("or", magnitude, 0x7F800000)
        magnitude = self._emit_select(is_finite, convert("bitcast", scaled, ScalarType.INT32), nonfinite)
        sign = binary("shl", binary("and", bits, 0x8000), 16)
        return convert("bitcast", binary("or", magnitude, sign), ScalarType.FLOAT32)

    def _encode_float16(self, x: Value) -> Value:
        """Return the fp16 bits of `x`, rounded to nearest even.

        A subnormal result is rounded by adding 0.5, whose ulp is fp16's minimum subnormal.
        """
        binary, convert = self._emit_binary, self._emit_conversion
        bits = convert("bitcast", x, ScalarType.INT32)
        magnitude = binary("and", bits, 0x7FFFFFFF)
        biased = binary("fadd", convert("bitcast", magnitude, ScalarType.FLOAT32), 0x3F000000)
        subnormal = binary("and", convert("bitcast", biased, ScalarType.INT32), 0x7FF)
        parity = binary("and", binary("lshr", magnitude, 13), 1)
        normal = binary("lshr", binary("add", binary("add", magnitude, 0xFFF - 0x38000000), parity), 13)
        result = self._emit_select(binary("icmp slt", magnitude, 0x38800000), subnormal, normal)
        for threshold, nonfinite_bits in ((0x477FFFFF, 0x7C00), (0x7F800000, 0x7E00)):  # infinity, then NaN
            nonfinite = self._make_constant(ScalarType.INT32, nonfinite_bits)
            result = self._emit_select(binary("icmp sgt", magnitude, threshold), nonfinite, result)
        return binary("or", result, binary("and", binary("lshr", bits, 16), 0x8000))

    def _make_constant(self, scalar_type: ScalarType, bits: int) -> Value:
        if scalar_type is ScalarType.FLOAT32:  # LLVM's hexadecimal literal is that of the equal fp64 value
            (bits,) = struct.unpack("q", struct.pack("d", *struct.unpack("f", struct.pack("i", bits))))
        elif scalar_type is ScalarType.INT32_HIGH16:
            bits >>= 16
        literal = f"0x{bits % 2**64:016X}" if scalar_type.is_float else str(bits)
        if self.lane_count > 1:
            literal = f"<{', '.join([f'{LLVM_TYPES[scalar_type]} {literal}'] * self.lane_count)}>"
        return Value(scalar_type, literal)

    def _emit_binary(self, opcode: str, a: Value, b: Value | int) -> Value:
        """Emit `opcode a, b`. An integer `b` is the bit pattern of a constant of `a`'s type."""
        b = self._make_constant(a.type, b) if isinstance(b, int) else b
        return self._emit(
            ScalarType.BOOL if "cmp" in opcode else a.type, f"{opcode} {self.format_operand(a)}, {b.name}"
        )

    def _emit_select(self, condition: Value, a: Value, b: Value) -> Value:
        return self._emit(a.type, f"select {', '.join(map(self.format_operand, (condition, a, b)))}")

    def _emit_conversion(self, opcode: str, x: Value, target: ScalarType) -> Value:
        return self._emit(target, f"{opcode} {self.format_operand(x)} to {self._format_type(target)}")

    def _format_type(self, scalar_type: ScalarType) -> str:
        element_type = LLVM_TYPES[scalar_type]
        return element_type if self.lane_count == 1 else f"<{self.lane_count} x {element_type}>"

    def _emit(self, result_type: ScalarType, text: str) -> Value:
        return Value(result_type, self._emit_register(text))

    def _emit_register(self, text: str) -> str:
        register = next(self._register_names)
        self._lines.append(f"{register} = {text}")
        return register


def format_int32_vector(values: Sequence[int]) -> str:
    return f"<{', '.join(f'i32 {value}' for value in values)}>"


def _format_shuffle(vector_type: str, a: str, b: str, lanes: Sequence[int]) -> str:
    return f"shufflevector {vector_type} {a}, {vector_type} {b}, <{len(lanes)} x i32> {format_int32_vector(lanes)}"


def _get_access_type(storage_type: ScalarType) -> ScalarType:
    """Return the type of a load or store: `INT16` for bf16, and for fp16 on a processor without F16C.

    Without F16C, LLVM would convert fp16 by calling a runtime library that may be missing.
    """
    lacks_f16c = storage_type is ScalarType.FLOAT16 and "-f16c" in llvm.get_host_processor().features
    return ScalarType.INT16 if lacks_f16c or storage_type is ScalarType.BFLOAT16 else storage_type
