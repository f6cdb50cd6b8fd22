"""The Triton backend for passes over flat tiles."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fusedopt_kernels.gpu import kernels
from fusedopt_kernels.gpu.lowering import encode_code
from fusedopt_kernels.ir import (
    KERNEL_CACHE_CAPACITY,
    Code,
    Instruction,
    Op,
    Program,
    ScalarType,
    contains_op,
    get_buffer_types,
)

from ..tensors import transfer
from .launcher import Launcher
from .table import DeviceTable, LaunchInputs, TensorTable

TILE_SIZE_BY_ELEMENT_BYTES = {20: 512, 8: 1024, 6: 2048, 0: 4096}
"""The tile size, keyed by the minimum number of bytes that a program loads per element."""
MIN_BUFFER_BYTES_PER_TILE = 128 * 16
"""One 16-byte access for each of the 128 threads."""
MIN_REDUCTION_TILE_BYTES = 16 << 10
"""A reduction loads its tiles one after another, so the tile size sets its bytes in flight."""
REDUCTION_GRID_SIZE = 512
"""At 128 registers, an H100 holds 528 programs at once. A constant gives every GPU the same summation order."""
COMPILE_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "sanitize_overflow": False}  # hashes rely on wrapping
UPLOAD_CACHE_CAPACITY = 4
"""The number of `dynamic_args` arrays cached on the device. The allocator tends to reuse a few sets of addresses."""


def get_unavailability_reason(device: torch.device) -> str:
    """Return why Triton cannot launch kernels on `device`, or "" if it can."""
    if triton.knobs.runtime.interpret:
        return "" if device.type == "cpu" else "Triton's interpreter cannot dereference GPU addresses"
    try:
        active_device = triton.runtime.driver.active.get_active_torch_device()
    except Exception as error:  # no GPU, or no C compiler for Triton's launcher
        return f"Triton has no working driver ({error}); on a CPU it needs TRITON_INTERPRET=1"
    if active_device.type != device.type:
        return f"Triton's driver is for {active_device.type} tensors, and this one is on {device.type}"
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (7, 0):
        return f"Triton needs compute capability (7, 0), and this device has {capability}"
    return ""


def get_current_stream(gpu_index: int | None) -> int:
    return 0 if gpu_index is None else int(triton.runtime.driver.active.get_current_stream(gpu_index))


def select_tile_size(program: Program) -> int:
    """Return a tile size that loads at least 8 KB, which amortizes the table loads, and 16 bytes per thread and buffer.

    Larger tiles need more registers, and some programs then spill.
    """
    if program.has_reduction:
        element_bytes = max(sum(_list_itemsizes(get_buffer_types(program.body, (op,)))) for op in (Op.LOAD, Op.STORE))
        return int(triton.next_power_of_2(math.ceil(MIN_REDUCTION_TILE_BYTES / element_bytes)))
    itemsizes = _list_itemsizes(program.buffer_types) or [8]
    if program.has_block_scales:  # beside wider buffers, 16 codes per thread would need too many registers
        return MIN_BUFFER_BYTES_PER_TILE // (1 if sum(itemsizes) <= 6 else 2)
    tile_size = next(size for min_bytes, size in TILE_SIZE_BY_ELEMENT_BYTES.items() if sum(itemsizes) >= min_bytes)
    return max(MIN_BUFFER_BYTES_PER_TILE // min(itemsizes), tile_size)


def _list_itemsizes(buffer_types: Mapping[int, ScalarType]) -> list[int]:
    return [scalar_type.itemsize for scalar_type in buffer_types.values() if scalar_type is not ScalarType.BLOCK_SCALE]


class Kernel:
    """One specialization of a Triton function on one device.

    Only the first launch goes through Triton's dispatcher, which hashes every argument. All launches must therefore
    pass the same types, pointers that are 16-byte aligned, and integers on which the function does not specialize.
    """

    def __init__(self, function: triton.JITFunction, **constexprs: Any) -> None:
        self.function, self.name = function, constexprs["NAME"]
        self._constexprs = tuple(constexprs[name] for name in function.arg_names if name in constexprs)
        self.compiled: Any = None
        self._depends_on_sizes = False

    def launch(self, grid_size: int, stream: int, *arguments: Any) -> None:
        if self.compiled is not None and not (self._depends_on_sizes and any(map(_exceeds_32_bit_offsets, arguments))):
            self.compiled[grid_size, 1, 1](*arguments, *self._constexprs, stream=stream)
            return
        compiled = self.function[(grid_size,)](*arguments, *self._constexprs, **COMPILE_OPTIONS)
        if self.compiled is None and compiled is not None:  # the interpreter returns None
            # On ROCm, Triton also specializes on whether each tensor is smaller than 2 GiB.
            self.compiled, self._depends_on_sizes = compiled, compiled.metadata.target.backend == "hip"
            weakref.finalize(self, _evict_from_jit_cache, self.function, compiled).atexit = False


def _exceeds_32_bit_offsets(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.untyped_storage().nbytes() >= 2**31


def _evict_from_jit_cache(function: triton.JITFunction, compiled: Any) -> None:
    """Remove `compiled` from Triton's unbounded in-memory cache. The on-disk cache keeps it."""
    for kernels_by_key, *_ in list(function.device_caches.values()):
        for key in [key for key, kernel in list(kernels_by_key.items()) if kernel is compiled]:
            kernels_by_key.pop(key, None)


class Prologue(NamedTuple):
    """How a kernel obtains the outputs of a program's prologue."""

    code: Code
    """The prologue code that the main kernel executes."""
    kernel: Kernel | None = None
    """The kernel that executes the prologue and the epilogue before the main kernel, if they are split from it."""
    output_count: int = 0
    """The number of values per tensor that `kernel` stores and `code` loads."""


def split_prologue(program: Program, buffer_count: int) -> Prologue:
    """Move the prologue and the epilogue to `prologue_kernel`. Constant outputs stay inline, so that they fold."""
    outputs = [
        program.prologue[instruction.operands[0]] for instruction in program.prologue if instruction.op is Op.YIELD
    ]
    loads = [
        output if output.op is Op.CONSTANT else Instruction(Op.LOAD_SCALAR_ARG, output.type, immediate=index)
        for index, output in enumerate(outputs)
    ]
    kernel = Kernel(
        kernels.prologue_kernel,
        NAME=f"{program.name}_prologue",
        PROLOGUE=encode_code(program.prologue),
        EPILOGUE=encode_code(program.epilogue),
        BUFFER_COUNT=buffer_count,
    )
    yields = [Instruction(Op.YIELD, load.type, (index,)) for index, load in enumerate(loads)]
    return Prologue((*loads, *yields), kernel, len(loads))


@functools.lru_cache(KERNEL_CACHE_CAPACITY)
def specialize_kernel(
    program: Program, device: torch.device, buffer_count: int, tile_size: int
) -> tuple[Kernel, Prologue]:
    is_split = not program.has_reduction and contains_op(program.prologue, Op.LOAD_STEP, Op.EXP, Op.LOG, Op.POW)
    prologue = split_prologue(program, buffer_count) if is_split else Prologue(program.prologue)
    buffer_types = program.buffer_types
    kernel = Kernel(
        kernels.reduction_kernel if program.has_reduction else kernels.pointwise_kernel,
        NAME=program.name,
        PROLOGUE=encode_code(prologue.code),
        BODY=encode_code(optimize_body(program)),
        EPILOGUE=encode_code(() if is_split else program.epilogue),
        ELEMENT_SIZES=tuple(buffer_types[k].bytes_per_element if k in buffer_types else 0 for k in range(buffer_count)),
        TILE_SIZE=tile_size,
        PROLOGUE_OUTPUT_COUNT=prologue.output_count,
    )
    return kernel, prologue


def optimize_body(program: Program) -> Code:
    return _apply_fast_math(program, insert_barrier(program.body, force=program.has_block_scales))


def insert_barrier(code: Code, *, force: bool) -> Code:
    """Insert a barrier before the first store if a load could race with a store to the same buffer.

    Triton may assign an element's load and its store to different threads, which is safe only if the stored value
    depends on the loaded one. Set `force` if several threads load one value, such as a block's scale.
    """
    dependencies: list[set[int]] = []  # for each instruction, the buffers whose loads it depends on
    for instruction in code:
        operand_dependencies = set[int]().union(*(dependencies[k] for k in instruction.operands))
        dependencies.append({instruction.immediate} if instruction.op is Op.LOAD else operand_dependencies)
    loaded_buffers = get_buffer_types(code, (Op.LOAD,)).keys()
    stores = [k for k, instruction in enumerate(code) if instruction.op is Op.STORE]
    if not any(force or code[k].immediate in loaded_buffers - dependencies[k] for k in stores):
        return code
    # All operands precede the first store, so their indices do not change.
    return (*code[: stores[0]], Instruction(Op.BARRIER, ScalarType.BOOL), *code[stores[0] :])


def _apply_fast_math(program: Program, body: Code) -> Code:
    """Approximate division and square root if the state has 8 bits and the weights have 16.

    The exact forms would then exhaust a GPU's issue slots, and the stores discard the bits in which they differ.
    """
    exact_types = {ScalarType.FLOAT32, ScalarType.FLOAT64, ScalarType.INT16}  # INT16 holds master bits
    is_low_precision = program.has_block_scales and exact_types.isdisjoint(program.buffer_types.values())
    if not is_low_precision or triton.knobs.runtime.interpret:  # the interpreter has no inline assembly
        return body
    approximations = {Op.DIV: Op.DIV_APPROX, Op.SQRT: Op.SQRT_APPROX}
    return tuple(
        instruction._replace(op=approximations.get(instruction.op, instruction.op))
        if instruction.type is ScalarType.FLOAT32
        else instruction
        for instruction in body
    )


class _CachedLaunch(NamedTuple):
    kernel: Kernel
    prologue: Prologue
    device_table: DeviceTable
    tile_count: int
    workspace: Tensor


class TritonLauncher(Launcher):
    def __init__(self, table: TensorTable, tiling_program: Program) -> None:
        super().__init__(table, tiling_program)
        self._gpu_index = table.device.index if table.device.type == "cuda" else None
        self._stream: int | None = None
        self._device_tables: dict[int, DeviceTable] = {}
        """The uploads of the table, by tile size."""
        self._launch_cache: dict[Program, _CachedLaunch] = {}
        self._upload_cache: list[tuple[bytes, Tensor]] = []
        self._is_capturing = False

    def launch(self, program: Program, inputs: LaunchInputs) -> None:
        if self._gpu_index is not None and torch.cuda.current_device() != self._gpu_index:
            with torch.cuda.device(self._gpu_index):
                return self.launch(program, inputs)
        stream = get_current_stream(self._gpu_index)
        # The caching allocator orders a block's reuse only on the stream that allocated it, so each stream needs its
        # own arrays. The arrays that a CUDA graph uses are never freed.
        if self._stream != stream and not (self._is_capturing and self._stream is not None):
            self._stream, self._device_tables, self._launch_cache, self._upload_cache = stream, {}, {}, []
        return self._launch_kernels(program, inputs, stream, self._upload_dynamic_args(inputs.dynamic_args))

    def begin_capture(self) -> None:
        """Discard the cached uploads of `dynamic_args`, because the graph must contain its own."""
        self._is_capturing, self._upload_cache = True, []

    def _launch_kernels(self, program: Program, inputs: LaunchInputs, stream: int, dynamic_args: Tensor) -> None:
        cached_launch = self._launch_cache.get(program) or self._prepare_launch(program)
        kernel, prologue, device_table, tile_count, workspace = cached_launch
        if kernel.function is kernels.reduction_kernel:
            return kernel.launch(len(workspace) - 1, stream, *device_table, dynamic_args, workspace, tile_count)
        if prologue.kernel:
            self._launch_prologue(prologue.kernel, stream, device_table.descriptors, dynamic_args, workspace)
        return kernel.launch(tile_count, stream, *device_table, dynamic_args, workspace)

    def _launch_prologue(
        self, kernel: Kernel, stream: int, descriptors: Tensor, dynamic_args: Tensor, outputs: Tensor
    ) -> None:
        tensor_count = len(self.table.numels)
        grid_size = math.ceil(tensor_count / kernels.TENSORS_PER_PROGRAM.value)
        kernel.launch(grid_size, stream, descriptors, dynamic_args, outputs, tensor_count)

    def _get_device_table(self, tile_size: int) -> DeviceTable:
        if tile_size not in self._device_tables:
            self._device_tables[tile_size] = self.table.upload(tile_size)
        return self._device_tables[tile_size]

    def _prepare_launch(self, program: Program) -> _CachedLaunch:
        table, device_table = self.table, self._get_device_table(tile_size := select_tile_size(program))
        kernel, prologue = specialize_kernel(program, table.device, table.buffer_count, tile_size)
        tile_count, workspace = len(device_table.tile_to_tensor), device_table.descriptors  # a placeholder, if unused
        if program.has_reduction:
            workspace = workspace.new_zeros(1 + min(tile_count, REDUCTION_GRID_SIZE), dtype=torch.float64)
        elif prologue.kernel:
            workspace = workspace.new_empty(prologue.output_count * len(table.numels))
        self._launch_cache[program] = _CachedLaunch(kernel, prologue, device_table, tile_count, workspace)
        return self._launch_cache[program]

    def _upload_dynamic_args(self, dynamic_args: bytes) -> Tensor:
        for cached_args, tensor in self._upload_cache:
            if cached_args == dynamic_args:
                return tensor
        tensor = transfer.upload_bytes(dynamic_args, self.table.device)
        self._upload_cache = [(dynamic_args, tensor), *self._upload_cache[: UPLOAD_CACHE_CAPACITY - 1]]
        return tensor
