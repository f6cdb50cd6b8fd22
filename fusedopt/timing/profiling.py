"""Measurement of a step's time, memory and kernel launches."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import time
import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from ..tensors import torch_internals

type Callback = Callable[[], object]

MAX_SAMPLE_COUNT = 300
COPY_BYTES = 256 << 20
"""The size of the copy that measures memory bandwidth. It exceeds the caches."""
COPY_SAMPLE_COUNT = 10
ACCELERATOR_COPIES_PER_SAMPLE = 8
"""Several copies per sample amortize the launch latency."""
KINETO_SILENT_LOG_LEVEL = "6"


class StepTimer:
    """Times single calls of `step` on idle devices, after an untimed call of `prepare`.

    Callers report the minimum of the samples, because it varies least under load.

    Attributes:
        wall_seconds: For each sample, the time from the call until `devices` are synchronized.
        host_seconds: For each sample, the time from the call until it returns.
        first_step_seconds: The wall time of the first step, which `warm_up` excludes from the samples.
    """

    def __init__(self, step: Callback, prepare: Callback, devices: Sequence[torch.device]) -> None:
        self._step, self._prepare = step, prepare
        self._accelerators = [device for device in devices if device.type != "cpu"]
        self.wall_seconds: list[float] = []
        self.host_seconds: list[float] = []
        self.first_step_seconds = 0.0

    def _synchronize_devices(self) -> None:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)

    def prepare_sample(self) -> None:
        self._prepare()
        self._synchronize_devices()

    def record_sample(self) -> None:
        start_time = time.perf_counter()
        self._step()
        return_time = time.perf_counter()
        self._synchronize_devices()
        self.wall_seconds.append(time.perf_counter() - start_time)
        self.host_seconds.append(return_time - start_time)

    def measure_min_seconds(self, sample_count: int) -> float:
        """Record `sample_count` more samples, and return the minimum wall time of all samples."""
        for _ in range(sample_count):
            self.prepare_sample()
            self.record_sample()
        return min(self.wall_seconds)

    def warm_up(self, budget_seconds: float) -> int:
        """Run the first step and one steady-state step. Return the sample count that fits in `budget_seconds`."""
        self.first_step_seconds = self.measure_min_seconds(1)
        # The first step allocates state and compiles. It can also be faster than later ones, as in torch's SGD.
        self.wall_seconds.clear()
        self.host_seconds.clear()
        start_time = time.perf_counter()
        self.measure_min_seconds(1)
        return max(1, int(min(MAX_SAMPLE_COUNT, budget_seconds / (time.perf_counter() - start_time))))


def measure_copy_bandwidth(device: torch.device) -> float:
    """Return the bytes read plus written per second by a copy of `COPY_BYTES` on `device`."""
    source = torch.ones(COPY_BYTES // torch.float32.itemsize, dtype=torch.float32, device=device)
    destination = source.clone()
    copy_count = 1 if device.type == "cpu" else ACCELERATOR_COPIES_PER_SAMPLE
    timer = StepTimer(lambda: [destination.copy_(source) for _ in range(copy_count)], lambda: None, [device])
    return 2 * copy_count * COPY_BYTES / timer.measure_min_seconds(COPY_SAMPLE_COUNT)


def get_device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    thread_count = torch.get_num_threads()
    return f"{name}{' CPU' * ('CPU' not in name)}, {thread_count} thread{'s' * (thread_count > 1)}"


def compute_nbytes(value: Any) -> int:
    """Return the total size of the tensors nested in `value`, including other libraries' quantized state objects."""
    if hasattr(value, "__tensor_flatten__"):
        attribute_names, _ = value.__tensor_flatten__()
        return sum(compute_nbytes(getattr(value, name)) for name in attribute_names)
    if isinstance(value, Tensor):
        return torch_internals.get_sparse_nbytes(value) if value.is_sparse else value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(compute_nbytes, value))
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(map(compute_nbytes, members.values()))


def _profile_step(step: Callback, activity: ProfilerActivity, **options: Any) -> list[Any]:
    """Return the profiler events of one call of `step`, sorted by start time."""
    profiler: Any = torch.profiler.profile(activities=[activity], **options)
    had_log_level = "KINETO_LOG_LEVEL" in os.environ
    # By default, Kineto logs every profiler start, and an error if there is no GPU.
    os.environ.setdefault("KINETO_LOG_LEVEL", KINETO_SILENT_LOG_LEVEL)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Profiler clears events")
        with profiler:
            if not had_log_level:
                del os.environ["KINETO_LOG_LEVEL"]
            step()
    return sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())


def measure_extra_memory(step: Callback, device: torch.device) -> int:
    """Return the peak bytes allocated on `device` during one call of `step`, minus those allocated before it."""
    if device.type == "cpu":
        events = _profile_step(step, ProfilerActivity.CPU, profile_memory=True)
        return int(max(accumulate([event.nbytes() for event in events if event.name() == "[memory]"], initial=0)))
    torch.accelerator.reset_peak_memory_stats(device)
    initial_bytes = torch.accelerator.memory_allocated(device)
    step()
    return torch.accelerator.max_memory_allocated(device) - initial_bytes


def count_launches(step: Callback, prepare: Callback, devices: Sequence[torch.device]) -> int:
    """Return the number of GPU kernels and copies in a steady-state step. Later timings in this process are invalid.

    CUPTI stays attached after a GPU profile and adds overhead to every launch. `TEARDOWN_CUPTI=1` detaches it, but
    torch disables that setting when CUDA graphs are in use, because the teardown can crash.
    """
    timer = StepTimer(step, prepare, devices)
    timer.measure_min_seconds(sample_count=2)  # warm-up
    timer.prepare_sample()
    has_gpu = any(device.type == "cuda" for device in devices)  # torch raises if no requested activity is available
    events = _profile_step(timer.record_sample, ProfilerActivity.CUDA if has_gpu else ProfilerActivity.CPU)
    return sum(event.device_type().name == "CUDA" and not event.is_user_annotation() for event in events)
