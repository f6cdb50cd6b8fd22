"""Compile the kernel variants for the GPU target in `argv[1]`, and print statistics of their machine code as JSON."""

import itertools
import json
import re
import sys
from typing import Any, NamedTuple

import torch

import fusedopt
from benchmarks import offline
from fusedopt.trust_region.flat_vector import FlatVectorLayout
from fusedopt.trust_region.line_search import LineSearchState
from fusedopt_kernels.gpu.kernels import get_subtile_size
from fusedopt_kernels.gpu.lowering import decode_code
from fusedopt_kernels.ir import Op, ScalarType
from tests.support import FULL_OPTIONS
from tests.support.rules import EveryOperation


class PointwiseCase(NamedTuple):
    optimizer_name: str
    options: dict[str, Any]
    dtype: torch.dtype = torch.float32


class StorageCase(NamedTuple):
    dtype: torch.dtype
    options: dict[str, Any]


class RowwiseCase(NamedTuple):
    optimizer_name: str
    options: dict[str, Any]
    dtype: torch.dtype
    column_count: int
    is_sparse: bool = True


GRAD_BUFFER, PARAM_BUFFER = 0, 1
VECTOR_LOAD_PATTERN = r"LDG.*\.128"
REDUCTION_STORE_COUNT = 2
"""A reduction stores its partial sum and resets the counter of finished programs."""

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
STATIC_OPTION_CASES = [
    PointwiseCase("SGD", {}),
    *(PointwiseCase("SGD", {"momentum": 0.9, **options}) for options in ({}, {"nesterov": True}, {"dampening": 0.5})),
    *(
        PointwiseCase("RMSprop", {"centered": centered, "eps_in_sqrt": eps_in_sqrt, **options})
        for centered, eps_in_sqrt in itertools.product([False, True], repeat=2)
        for options in ({}, {"momentum": 0.9}, {"momentum": 0.9, "lr_in_momentum": True})
    ),
    *(
        PointwiseCase("Adagrad", {"lr_decay": lr_decay, **options})
        for lr_decay in (0, 0.1)
        for options in ({}, {"eps_in_sqrt": True}, {"eps_in_sqrt": True, "delayed": True})
    ),
    PointwiseCase("Adam", {}),
    PointwiseCase("AdamW", {"amsgrad": True}),
]
STORAGE_CASES = [
    *(StorageCase(dtype, {}) for dtype in DTYPES),
    StorageCase(torch.bfloat16, {"rounding": "nearest", "max_grad_norm": 1.0}),
    StorageCase(torch.bfloat16, {"rounding": "master"}),
    StorageCase(torch.bfloat16, {"state_dtype": torch.bfloat16}),
    StorageCase(torch.bfloat16, {"state_dtype": torch.float32}),
    StorageCase(torch.float16, {"state_dtype": torch.float16, "max_grad_norm": 1.0}),
    StorageCase(torch.float32, {"state_dtype": torch.bfloat16, "max_grad_norm": 1.0}),
    StorageCase(torch.float64, {"state_dtype": torch.bfloat16, "max_grad_norm": 1.0}),
]
"""Storage is independent of a rule's static options, so these are combined only with `FULL_OPTIONS`."""
INT8_CASES = [
    PointwiseCase("AdamW", {}, torch.bfloat16),
    PointwiseCase("AdamW", {"max_grad_norm": 1.0}, torch.float32),
    PointwiseCase("AdamW", {"amsgrad": True, "rounding": "master"}, torch.bfloat16),
    PointwiseCase("SGD", FULL_OPTIONS["SGD"], torch.bfloat16),
    PointwiseCase("RMSprop", {"momentum": 0.9}, torch.bfloat16),
    PointwiseCase("Adagrad", {}, torch.bfloat16),
]
ROWWISE_CASES = [
    RowwiseCase("RowWiseAdagrad", {"max_grad_norm": 1.0}, torch.bfloat16, column_count=128),
    RowwiseCase("RowWiseAdagrad", {}, torch.float32, column_count=4096, is_sparse=False),
    RowwiseCase("RowWiseAdagrad", {}, torch.float64, column_count=1),
    RowwiseCase("Adagrad", {}, torch.float32, column_count=128),
    RowwiseCase("Adagrad", {"state_dtype": torch.int8}, torch.bfloat16, column_count=64),
    RowwiseCase("Adagrad", {"rounding": "master"}, torch.bfloat16, column_count=2100),
    RowwiseCase("SGD", {}, torch.float16, column_count=10),
]


def make_param_with_grad(dtype):
    param = torch.zeros(8, dtype=dtype)
    param.grad = param.clone()
    return param


def launch_kernels(exhaustive):
    """Launch every case if `exhaustive`, and otherwise a subset that covers each operation and each dtype."""
    pointwise_cases = list(STATIC_OPTION_CASES) if exhaustive else []
    pointwise_cases += [
        PointwiseCase(name, FULL_OPTIONS[name] | storage.options, storage.dtype)
        for name in (FULL_OPTIONS if exhaustive else ["RMSprop"])
        for storage in STORAGE_CASES
    ]
    pointwise_cases += [
        case._replace(options=case.options | {"state_dtype": torch.int8})
        for case in (INT8_CASES if exhaustive else INT8_CASES[:1])
    ]
    for case in pointwise_cases:
        param = make_param_with_grad(case.dtype)
        getattr(fusedopt, case.optimizer_name)([param], backend="triton", **case.options).step()
    for case in ROWWISE_CASES if exhaustive else ROWWISE_CASES[:2]:
        param = torch.ones(16, case.column_count, dtype=case.dtype)
        param.grad = param.to_sparse(1) if case.is_sparse else param.clone()
        getattr(fusedopt, case.optimizer_name)([param], backend="triton", **case.options).step()
    for dtype in (torch.float32, torch.float64):
        EveryOperation([make_param_with_grad(dtype)], backend="triton").step()
    for dtype in DTYPES if exhaustive else (torch.float64, torch.bfloat16):
        params = [torch.ones(8, dtype=dtype)]
        fusedopt.linalg.cg(lambda vector: vector, params, iterations=1, backend="triton")
        layout = FlatVectorLayout(params)
        LineSearchState(params, layout, layout.make_zeros(), "triton").apply_step(1.0)


def compute_max_scalar_accesses(kernel, op):
    """Return the number of single-element accesses of type `op` that the branches for unaligned tensors may contain."""
    buffers, elements_per_thread = offline.get_accessed_buffers(kernel, op), offline.get_elements_per_thread(kernel)
    if kernel.src.fn.__name__ == "reduction_kernel":
        return elements_per_thread * len(buffers)
    # One branch accesses a subtile of every buffer by element. Another accesses a tile of an unaligned gradient by
    # element, and there Triton may also access codes and scales by byte.
    thread_count = offline.WARP_SIZE * kernel.metadata.num_warps
    subtile_elements_per_thread = get_subtile_size(offline.get_constexpr(kernel, "TILE_SIZE")) // thread_count
    byte_buffer_count = sum(offline.get_constexpr(kernel, "ELEMENT_SIZES")[buffer] <= 1 for buffer in buffers)
    unvectorized_buffer_count = (GRAD_BUFFER in buffers) + byte_buffer_count
    return subtile_elements_per_thread * len(buffers) + elements_per_thread * unvectorized_buffer_count


def count_scalar_accesses(kernel, assembly):
    """Return the counts of single-element buffer loads and stores in the kernel's PTX, and their limits."""
    # The pattern matches only predicated accesses, which excludes the prologue's. It also excludes the volatile loads
    # of partial sums. The predicated accesses of the epilogue and of the reduction are subtracted.
    opcodes = re.findall(r"@%p\d+ (ld|st)\.global\.b\d+ ", kernel.asm["ptx"])
    epilogue_ops = [instruction.op for instruction in decode_code(offline.get_constexpr(kernel, "EPILOGUE"))]
    epilogue_store_count = epilogue_ops.count(Op.STORE_DEVICE_SCALAR) + epilogue_ops.count(Op.STORE_STEP)
    reduction_store_count = REDUCTION_STORE_COUNT if assembly.count_opcodes("ATOM") else 0
    return {
        "scalar_load_count": opcodes.count("ld") - epilogue_ops.count(Op.LOAD_STEP),
        "scalar_store_count": opcodes.count("st") - epilogue_store_count - reduction_store_count,
        "max_scalar_load_count": compute_max_scalar_accesses(kernel, Op.LOAD),
        "max_scalar_store_count": compute_max_scalar_accesses(kernel, Op.STORE),
    }


def has_fp16_state(kernel):
    return any(
        instruction.op is Op.LOAD
        and instruction.immediate > PARAM_BUFFER
        and instruction.storage_type is ScalarType.FLOAT16
        for instruction in decode_code(offline.get_constexpr(kernel, "BODY"))
    )


def collect_statistics(kernel, target):
    statistics = {"name": kernel.name, "binary_bytes": len(kernel.kernel)}
    if target == "gfx942":  # the scaling is a multiplication by 2**32, or an ldexp
        statistics["scales_sqrt_input"] = "0x4f800000" in kernel.asm["amdgcn"] or "ldexp" in kernel.asm["amdgcn"]
    if target != "sm_90":
        return statistics
    assembly, function_name = offline.Assembly.from_kernel(kernel), kernel.src.fn.__name__
    statistics["local_bytes"] = assembly.local_bytes
    if function_name == "reduction_kernel":
        statistics["resident_program_count"] = offline.H100_SM_COUNT * offline.compute_blocks_per_sm(kernel, assembly)
    if function_name == "rowwise_kernel" and offline.get_constexpr(kernel, "ROWS_ALIGNED"):
        statistics["vector_load_count"] = assembly.count_opcodes(VECTOR_LOAD_PATTERN)
    if function_name in ("pointwise_kernel", "reduction_kernel") and not kernel.name.endswith("clip"):
        statistics["vector_load_count"] = assembly.count_opcodes(VECTOR_LOAD_PATTERN)
        statistics |= count_scalar_accesses(kernel, assembly)
        if ScalarType.INT8.itemsize in offline.get_constexpr(kernel, "ELEMENT_SIZES"):
            vectorized_bytes = offline.compute_vectorized_bytes_per_element(kernel, assembly)
            statistics["int8_vectorized_fraction"] = vectorized_bytes / offline.compute_bytes_per_element(kernel)
        # fp16 state is never a default, so its instruction count has no limit.
        if function_name == "pointwise_kernel" and not has_fp16_state(kernel) and "everyoperation" not in kernel.name:
            statistics["issue_utilization"] = offline.compute_issue_utilization(kernel, assembly)
            statistics["integer_utilization"] = offline.compute_integer_utilization(kernel, assembly)
    return statistics


def main():
    target = sys.argv[1]
    kernels = offline.install_driver(target)
    launch_kernels(exhaustive=target == "sm_90")
    print(json.dumps([collect_statistics(kernel, target) for kernel in kernels]))


if __name__ == "__main__":
    main()
