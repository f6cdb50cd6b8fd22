"""Adapts `fusedopt.timing.profiling` to the benchmark device and to pytest-benchmark."""

import ctypes
import functools
import gc
import platform
import time
from importlib.metadata import version
from typing import Any

import psutil
import torch

from fusedopt.timing import profiling
from fusedopt.timing.profiling import Callback

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
GPU_CLOCK_HZ = 2e9
"""An approximate clock rate, for converting a duration to the cycle count of `torch.cuda._sleep`."""
SLEEP_MARGIN_SECONDS = 1e-3
DEVICE_SAMPLE_COUNT = 10
BANDWIDTH_REFRESH_SECONDS = 60


def do_nothing() -> None:
    pass


def measure_wall_seconds(step: Callback) -> float:
    return profiling.StepTimer(step, do_nothing, [DEVICE]).measure_min_seconds(sample_count=1)


def measure_device_seconds(
    step: Callback, prepare: Callback = do_nothing, sample_count: int = DEVICE_SAMPLE_COUNT
) -> float:
    """Return the minimum GPU time of `step`. A preceding sleep kernel hides the host time, as a backward pass would."""
    prepare()
    sleep_seconds = 2 * (measure_wall_seconds(step) + SLEEP_MARGIN_SECONDS)
    samples = []
    for _ in range(sample_count):
        prepare()
        start_event, end_event = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(sleep_seconds * GPU_CLOCK_HZ))
        start_event.record()
        step()
        end_event.record()
        end_event.synchronize()
        samples.append(start_event.elapsed_time(end_event) / 1e3)
    return min(samples)


_bandwidth_by_interval: dict[float, float] = {}


def get_copy_bandwidth() -> float:
    """Return the maximum bandwidth measured so far. It is remeasured periodically, because transient load lowers it."""
    if (interval_index := time.monotonic() // BANDWIDTH_REFRESH_SECONDS) not in _bandwidth_by_interval:
        _bandwidth_by_interval[interval_index] = profiling.measure_copy_bandwidth(DEVICE)
    return max(_bandwidth_by_interval.values())


@functools.cache
def describe_machine() -> str:
    device_names = dict.fromkeys(map(profiling.get_device_name, [DEVICE, torch.device("cpu")]))
    versions = f"Python {platform.python_version()}, torch {version('torch')}, Triton {version('triton')}"
    return "; ".join([*device_names, versions])


def release_cached_memory() -> None:
    """Release the allocators' unused memory. Otherwise fragmentation grows to many gigabytes over a run."""
    torch.cuda.empty_cache()
    ctypes.CDLL("libc.so.6").malloc_trim(0)


def measure_available_memory() -> int:
    gc.collect()
    release_cached_memory()
    if not ON_GPU:
        return psutil.virtual_memory().available
    free_bytes, _ = torch.cuda.mem_get_info(DEVICE)
    return free_bytes


def time_step(
    benchmark: Any, step: Callback, prepare: Callback, budget_seconds: float, measure_memory: bool = True
) -> dict:
    """Time single steps on an idle device for about `budget_seconds`, and return the fields for `cells.jsonl`.

    If one step exceeds the budget, two samples follow the first step.
    """
    timer = profiling.StepTimer(step, prepare, [DEVICE])
    benchmark.pedantic(timer.record_sample, setup=timer.prepare_sample, rounds=timer.warm_up(budget_seconds))
    fields = {"wall": min(timer.wall_seconds), "host": min(timer.host_seconds), "first": timer.first_step_seconds}
    if measure_memory:
        timer.prepare_sample()
        fields["memory"] = profiling.measure_extra_memory(step, DEVICE)
    if ON_GPU:
        fields["device"] = measure_device_seconds(step, prepare, min(DEVICE_SAMPLE_COUNT, len(timer.wall_seconds)))
    return fields
