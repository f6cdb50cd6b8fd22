"""A Triton driver that compiles kernels for a GPU without launching them, and an analysis of their machine code.

With this driver, an optimizer step on CPU tensors compiles the kernels that a GPU would run. Triton's interpreter must
be disabled in the process.
"""

import math
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, Self

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from fusedopt_kernels.gpu.lowering import decode_code
from fusedopt_kernels.ir import Op

WARP_SIZE = 32
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, WARP_SIZE),
    "sm_90": GPUTarget("cuda", 90, WARP_SIZE),
    "sm_100": GPUTarget("cuda", 100, WARP_SIZE),
    "gfx942": GPUTarget("hip", "gfx942", warp_size=64),
}
MAX_THREADS_PER_BLOCK = 1024
INSTRUCTION_BYTES = 16
VECTOR_ACCESS_PATTERN = r"(LDG|STG).*\.128"
"""Matches the opcodes of global loads and stores of 16 bytes."""

H100_SM_COUNT, H100_SCHEDULERS_PER_SM, H100_CLOCK_HZ = 132, 4, 1.755e9
H100_ISSUE_RATE = H100_SM_COUNT * H100_SCHEDULERS_PER_SM * WARP_SIZE * H100_CLOCK_HZ
"""The peak number of thread instructions per second."""
H100_BYTES_PER_SECOND = 3e12
REGISTERS_PER_SM, REGISTER_GRANULARITY, MAX_WARPS_PER_SM = 1 << 16, 8, 64
INTEGER_PIPE_PATTERN = r"IADD3|P?LOP3|SHF\b|[IF]SETP|F?SEL|V?IMNMX|VIADDMNMX|FMNMX|PRMT|LEA|[FI]2FP|MOV|SGXT|IABS|FCHK"
"""Matches the opcodes that execute in the integer pipe, which accepts a warp every second cycle."""


def install_driver(target: str = "sm_90") -> list[CompiledKernel]:
    """Activate the driver for `target`. Return a list to which each kernel is appended at its first launch."""
    kernels: list[CompiledKernel] = []
    original_init_handles = CompiledKernel._init_handles

    def record_kernel(kernel: CompiledKernel) -> None:
        if kernel.module is None:
            kernels.append(kernel)
        original_init_handles(kernel)

    def load_binary(*_: object) -> tuple[object, ...]:
        module, function, register_count, spill_count = object(), object(), 0, 0
        return module, function, register_count, spill_count, MAX_THREADS_PER_BLOCK

    CompiledKernel._init_handles = record_kernel
    utils = SimpleNamespace(
        load_binary=load_binary,
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": 1 << 16},
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            utils=utils,
            launcher_cls=lambda *_: lambda *_: None,
            get_current_target=lambda: TARGETS[target],
            get_active_torch_device=lambda: torch.device("cpu"),
            get_current_device=lambda: 0,
            get_current_stream=lambda _=0: 0,
        )
    )
    return kernels


class SassInstruction(NamedTuple):
    predicate: str
    opcode: str
    operands: str


class _PathSuffix(NamedTuple):
    """A control-flow path from one instruction to an `EXIT`."""

    vector_access_count: int
    instruction_count: int
    start_index: int | None
    """None for the empty path that follows an `EXIT`."""


def is_vector_access(opcode: str) -> bool:
    return bool(re.match(VECTOR_ACCESS_PATTERN, opcode))


@dataclass(frozen=True)
class Assembly:
    """The SASS instructions and the resource usage of a kernel."""

    register_count: int
    local_bytes: int
    """The size of the stack and of local memory, which hold register spills."""
    instructions: list[SassInstruction]

    @classmethod
    def from_kernel(cls, kernel: CompiledKernel) -> Self:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
            listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        usage = {key: int(value) for key, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing)}
        matches = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\d\s+)?([A-Z][\w.]*)([^;]*);", listing)
        return cls(usage["REG"], usage["STACK"] + usage["LOCAL"], [SassInstruction(*match) for match in matches])

    def count_opcodes(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, instruction.opcode)) for instruction in self.instructions)

    def find_aligned_path(self) -> list[SassInstruction]:
        """Return what a thread executes for an aligned tile: the longest path with most vector accesses.

        Paths through a `CALL` are excluded. Division and square root execute one only for subnormal or special values.
        """
        best_paths: dict[int, _PathSuffix] = {}
        next_indices: dict[int, int | None] = {}
        for index, (predicate, opcode, operands) in reversed(list(enumerate(self.instructions))):
            falls_through = predicate or "," in operands or not opcode.startswith(("BRA", "EXIT"))
            successors = [index + 1] if falls_through else []
            if opcode.startswith("BRA"):
                successors.append(int(operands.split()[-1], base=16) // INSTRUCTION_BYTES)
            candidates = [best_paths[successor] for successor in successors if successor in best_paths]
            if opcode == "EXIT":
                candidates.append(_PathSuffix(vector_access_count=0, instruction_count=0, start_index=None))
            if candidates and not opcode.startswith(("CALL", "RET")):
                suffix = max(candidates, key=lambda path: (path.vector_access_count, path.instruction_count))
                vector_access_count = suffix.vector_access_count + is_vector_access(opcode)
                best_paths[index] = _PathSuffix(vector_access_count, suffix.instruction_count + 1, index)
                next_indices[index] = suffix.start_index
        path, index = [], 0
        while index is not None:
            path.append(self.instructions[index])
            index = next_indices[index]
        return path


def get_constexpr(kernel: CompiledKernel, name: str):
    """Return the value of the constexpr argument `name` of `kernel`."""
    return kernel.src.constants[kernel.src.fn.arg_names.index(name),]


def get_elements_per_thread(kernel: CompiledKernel) -> int:
    return get_constexpr(kernel, "TILE_SIZE") // (WARP_SIZE * kernel.metadata.num_warps)


def get_accessed_buffers(kernel: CompiledKernel, op: Op) -> list[int]:
    """Return the buffer index of each `op`, which is `Op.LOAD` or `Op.STORE`, in the body of the kernel's program."""
    return [instruction.immediate for instruction in decode_code(get_constexpr(kernel, "BODY")) if instruction.op is op]


def compute_bytes_per_element(kernel: CompiledKernel) -> float:
    """Return the bytes that the body of the kernel's program loads and stores per element."""
    element_sizes = get_constexpr(kernel, "ELEMENT_SIZES")
    return sum(element_sizes[buffer] for op in (Op.LOAD, Op.STORE) for buffer in get_accessed_buffers(kernel, op))


def compute_vectorized_bytes_per_element(kernel: CompiledKernel, assembly: Assembly) -> float:
    """Return the bytes per element that an aligned tile moves with accesses of 8 or 16 bytes, table loads aside."""
    path = assembly.find_aligned_path()
    narrow_count = sum(bool(re.match(r"(LDG|STG).*\.64" if x.predicate else r"STG.*\.64", x.opcode)) for x in path)
    return (16 * sum(is_vector_access(x.opcode) for x in path) + 8 * narrow_count) / get_elements_per_thread(kernel)


def compute_issue_utilization(kernel: CompiledKernel, assembly: Assembly, pattern: str = "") -> float:
    """Return the fraction of an H100's issue slots that the opcodes matching `pattern` need at full bandwidth."""
    instruction_count = sum(bool(re.match(pattern, x.opcode)) for x in assembly.find_aligned_path())
    instructions_per_element = instruction_count / get_elements_per_thread(kernel)
    return instructions_per_element * H100_BYTES_PER_SECOND / compute_bytes_per_element(kernel) / H100_ISSUE_RATE


def compute_integer_utilization(kernel: CompiledKernel, assembly: Assembly) -> float:
    return 2 * compute_issue_utilization(kernel, assembly, INTEGER_PIPE_PATTERN)


def compute_blocks_per_sm(kernel: CompiledKernel, assembly: Assembly) -> int:
    """Return the number of programs that one SM holds at once. No kernel uses enough shared memory to lower it."""
    registers_per_warp = WARP_SIZE * REGISTER_GRANULARITY * math.ceil(assembly.register_count / REGISTER_GRANULARITY)
    return min(MAX_WARPS_PER_SM, REGISTERS_PER_SM // registers_per_warp) // kernel.metadata.num_warps


def compute_loaded_bytes_per_tile(kernel: CompiledKernel) -> float:
    element_sizes = get_constexpr(kernel, "ELEMENT_SIZES")
    return get_constexpr(kernel, "TILE_SIZE") * sum(element_sizes[k] for k in get_accessed_buffers(kernel, Op.LOAD))
