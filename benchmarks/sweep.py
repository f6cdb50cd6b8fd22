"""Time the update kernel for each tile size and warp count, on a GPU: `python -m benchmarks.sweep`."""

import argparse
import itertools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

from tabulate import tabulate

from fusedopt.backends import triton

from .contenders import make_fusedopt_step
from .jobs import JOBS
from .measure import DEVICE, ON_GPU, describe_machine, get_copy_bandwidth, measure_device_seconds
from .workloads import WORKLOADS, Workload, WorkloadParams


class LaunchConfig(NamedTuple):
    tile_size: int
    warp_count: int


MIN_ELEMENTS_PER_WARP = 128
LAUNCH_CONFIGS = [
    LaunchConfig(tile_size, warp_count)
    for tile_size, warp_count in itertools.product((512, 1024, 2048, 4096), (2, 4, 8))
    if tile_size >= MIN_ELEMENTS_PER_WARP * warp_count
]


def sweep_launch_configs(
    job_name: str, workload: Workload, measure_seconds: Callable[..., float] = measure_device_seconds
) -> dict[str, str]:
    """Return a table row with the fraction of the copy bandwidth that each of `LAUNCH_CONFIGS` reaches."""
    job, row = JOBS[job_name], {"job": job_name}
    tensors = WorkloadParams(workload, DEVICE, job.dtype)
    for tile_size, warp_count in LAUNCH_CONFIGS:
        with (
            mock.patch.object(triton, "select_tile_size", return_value=tile_size),
            mock.patch.dict(triton.COMPILE_OPTIONS, num_warps=warp_count),
        ):
            triton.specialize_kernel.cache_clear()
            step = make_fusedopt_step(job, tensors.make_param_groups(), backend="triton")
            tensors.assign_new_grads()
            step()
            bandwidth = workload.numel * job.bytes_per_element / measure_seconds(step, tensors.assign_new_grads)
        row[f"{tile_size}/{warp_count}"] = f"{bandwidth / get_copy_bandwidth():.1%}"
    triton.specialize_kernel.cache_clear()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument(
        "--jobs",
        nargs="+",
        choices=JOBS,
        default=["sgd", "adamw", "rmsprop-full", "adamw-bf16-stochastic", "adamw-bf16-int8"],
    )
    args = parser.parse_args()
    if not ON_GPU:
        parser.error("expected a GPU, but torch.cuda.is_available() is False")
    print(f"Share of copy bandwidth by tile/warps. {describe_machine()}")
    rows = [sweep_launch_configs(job_name, WORKLOADS[args.workload]) for job_name in args.jobs]
    print(tabulate(rows, headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main()
