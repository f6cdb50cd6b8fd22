"""Print statistics of each kernel's sm_90 machine code, without a GPU: `python -m benchmarks.counts`."""

from collections.abc import Callable

import torch
from tabulate import tabulate
from triton.compiler import CompiledKernel

import fusedopt
from fusedopt.backends.triton import REDUCTION_GRID_SIZE, Kernel

from . import offline
from .contenders import make_fusedopt_step
from .jobs import JOBS
from .workloads import WORKLOADS, WorkloadParams

TILED_KERNELS = ("pointwise_kernel", "reduction_kernel")


def make_job_runner(job_name: str) -> Callable[[], object]:
    tensors = WorkloadParams(WORKLOADS["300-small"], torch.device("cpu"), JOBS[job_name].dtype)
    tensors.assign_new_grads()
    return make_fusedopt_step(JOBS[job_name], tensors.make_param_groups(), backend="triton")


def run_sparse_step(optimizer_class: type[fusedopt.Optimizer]) -> None:
    table = torch.ones(512, 128)
    table.grad = table.to_sparse(1)
    optimizer_class([table], backend="triton").step()


def run_clipped_bf16_step() -> None:
    param = torch.ones(8, dtype=torch.bfloat16)
    param.grad = param.clone()
    fusedopt.AdamW([param], max_grad_norm=1.0, backend="triton").step()


def make_row(kernel: CompiledKernel) -> dict[str, object]:
    assembly, function_name = offline.Assembly.from_kernel(kernel), kernel.src.fn.__name__
    block_count = offline.compute_blocks_per_sm(kernel, assembly)
    if function_name == "reduction_kernel":
        block_count = min(block_count, -(-REDUCTION_GRID_SIZE // offline.H100_SM_COUNT))
    row = {"kernel": kernel.name.removeprefix("fusedopt_"), "registers": assembly.register_count}
    row |= {"spilled": assembly.local_bytes, "blocks per SM": block_count}
    if function_name in TILED_KERNELS and any(offline.get_constexpr(kernel, "ELEMENT_SIZES")):
        row |= {
            "bytes": int(offline.compute_bytes_per_element(kernel)),
            "tile": offline.get_constexpr(kernel, "TILE_SIZE"),
            "KB in flight": round(block_count * offline.compute_loaded_bytes_per_tile(kernel) / 1024),
            "issue slots": f"{offline.compute_issue_utilization(kernel, assembly):.0%}",
            "integer pipe": f"{offline.compute_integer_utilization(kernel, assembly):.0%}",
        }
    return row


def main() -> None:
    offline.install_driver()
    launched_kernels, original_launch, rows, listed_kernels = [], Kernel.launch, [], set()
    Kernel.launch = lambda self, *arguments: (original_launch(self, *arguments), launched_kernels.append(self))
    runners = {job_name: lambda job_name=job_name: make_job_runner(job_name)() for job_name in JOBS} | {
        "adamw-bf16-clip": run_clipped_bf16_step,
        "cg": lambda: fusedopt.linalg.cg(lambda vector: vector, torch.ones(8), iterations=1, backend="triton"),
        "sparse-adagrad": lambda: run_sparse_step(fusedopt.Adagrad),
        "sparse-rowwise": lambda: run_sparse_step(fusedopt.RowWiseAdagrad),
    }
    for job_name, run_job in runners.items():
        launched_kernels.clear()
        run_job()
        for kernel in launched_kernels:
            if kernel not in listed_kernels:
                listed_kernels.add(kernel)
                rows.append({"job": job_name, "launches": len(launched_kernels)} | make_row(kernel.compiled))
    print(tabulate(rows, headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main()
