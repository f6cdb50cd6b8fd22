"""Complete `step()` calls, for every workload, job and contender."""

import functools
import math
from dataclasses import replace

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from . import measure
from .cells import make_cell, parametrize_cells
from .contenders import CONTENDERS, has_torch_fused_kernel
from .jobs import JOBS
from .measure import DEVICE
from .workloads import SINGLE_TENSOR_WORKLOADS, UNTUNED_WORKLOADS, WORKLOADS, Workload, WorkloadParams

PRIMARY_WORKLOADS = ("gpt2", "3000-small", "resnet50")
"""The workloads that run every job. They run first, so that a timeout loses the least important cells."""
BASIC_JOBS = ("sgd", "rmsprop", "adamw")
NARROW_JOBS = ("adamw-int8", "adamw-bf16-stochastic", "adamw-bf16-int8", "sgd-fp16-stochastic", "adamw-fp16-stochastic")
EXTRA_JOBS_BY_WORKLOAD = {
    "llama-1b": ("sgd-bf16-nearest", "adamw-bf16-stochastic", "adamw-bf16-int8"),
    **dict.fromkeys(UNTUNED_WORKLOADS, NARROW_JOBS),
}
TRACED_WORKLOADS = ("resnet50", "gpt2", "lora", "300-small", *SINGLE_TENSOR_WORKLOADS)
TRACED_JOBS = (*BASIC_JOBS, "rmsprop-full", "sgd-bf16-stochastic", "adamw-bf16-int8", "adamw-int8")
QUICK_WORKLOADS = {"resnet50", "3000-small", "mlp", "experts", "one-1K", "one-512K"}
DTYPE_ORDER = (torch.float32, torch.bfloat16, torch.float16)
"""Jobs are sorted by dtype, so that the parameters of a workload are allocated once per dtype."""
HUGE_NUMEL = 1 << 29
MAX_MEMORY_FRACTION = 0.8
VALIDATION_STEP_COUNT = 3


def is_redundant(workload, job_name, contender_name):
    """Return whether a cell is slow and adds no information to the other cells."""
    job, contender = JOBS[job_name], CONTENDERS[contender_name]
    if contender.is_traced:
        duplicates_unquantized_job = contender_name.startswith("torch-") and job.has_int8_state
        return workload not in TRACED_WORKLOADS or job_name not in TRACED_JOBS or duplicates_unquantized_job
    if contender_name == "torch-loop" and has_torch_fused_kernel(job):
        return job_name not in BASIC_JOBS or workload not in (*PRIMARY_WORKLOADS, *SINGLE_TENSOR_WORKLOADS)
    if contender_name == "torch-foreach" and has_torch_fused_kernel(job):
        return bool(contender.describe_difference(job)) or (job.dtype is not torch.float32 and workload != "3000-small")
    if contender_name == "bitsandbytes":
        return workload != "resnet50" and (workload, job_name) != ("gpt2", "adamw-bf16-int8")
    return False


def get_markers(workload, job_name, contender_name):
    """Return whether each marker applies to a cell. pyproject.toml describes the markers."""
    job = JOBS[job_name]
    is_fp32 = job.dtype is torch.float32
    is_lengthy = (CONTENDERS[contender_name].is_traced and "graph" not in contender_name) or is_huge(workload)
    counts_launches = (
        workload in ("gpt2", "3000-small")
        and contender_name in ("fusedopt", "torch-foreach", "torch-fused")
        and is_fp32
        and not job.has_int8_state
    )
    is_minor_16_bit_case = not is_fp32 and (job.optimizer_name == "Adagrad" or workload == "3000-small")
    return {
        "full": is_lengthy or workload not in QUICK_WORKLOADS,
        "lengthy": is_lengthy,
        "untuned": workload in UNTUNED_WORKLOADS,
        # The stages of gpu_check.py select by these markers.
        "headline": workload in PRIMARY_WORKLOADS,
        "high_priority": counts_launches and has_torch_fused_kernel(job) and contender_name != "torch-foreach",
        "low_priority": contender_name == "torch-loop" or is_minor_16_bit_case,
        "launch_count": counts_launches,
        "rehearsal": counts_launches and (workload, job_name) == ("3000-small", "sgd-plain"),
    }


def generate_cells():
    for workload in dict.fromkeys([*PRIMARY_WORKLOADS, *WORKLOADS]):
        job_names = JOBS if workload in PRIMARY_WORKLOADS else BASIC_JOBS + EXTRA_JOBS_BY_WORKLOAD.get(workload, ())
        for job_name in sorted(job_names, key=lambda name: DTYPE_ORDER.index(JOBS[name].dtype)):
            for contender_name, contender in CONTENDERS.items():
                if contender.supports_job(JOBS[job_name]) and not is_redundant(workload, job_name, contender_name):
                    markers = get_markers(workload, job_name, contender_name)
                    yield make_cell(workload, job_name, contender_name, **markers)


@functools.cache
def is_huge(workload):
    return WORKLOADS[workload].numel > HUGE_NUMEL


def compute_param_delta(contender, job):
    """Return the parameter change after `VALIDATION_STEP_COUNT` steps with constant gradients at fixed addresses."""
    tensors = WorkloadParams(Workload([(64, 100), (37,), (16,)]), DEVICE, contender.param_dtype or job.dtype)
    initial_values = parameters_to_vector(tensors.params).double()
    step = contender.make_step(job, tensors.make_param_groups())
    tensors.assign_new_grads()
    grads = [param.grad for param in tensors.params]
    grad_values = [grad.clone() for grad in grads]
    for _ in range(VALIDATION_STEP_COUNT):
        for param, grad, values in zip(tensors.params, grads, grad_values, strict=True):
            param.grad = grad.copy_(values)  # some contenders overwrite `grad` or set it to None
        step()
    return (parameters_to_vector(tensors.params) - initial_values).detach()


@functools.cache
def check_correctness(contender_name, job_name):
    """Assert that the contender's update matches that of `torch-loop`, or of timm for `RMSpropTF`."""
    contender, job = CONTENDERS[contender_name], JOBS[job_name]
    lr = 10.0 if job.max_grad_norm else 0.2  # makes the update much larger than a bf16 ulp
    job = replace(job, options=job.options | {"lr": lr})
    reference_contender = CONTENDERS["timm" if job.optimizer_name == "RMSpropTF" else "torch-loop"]
    actual, expected = compute_param_delta(contender, job), compute_param_delta(reference_contender, job)
    if contender.has_same_rule:
        relative_tolerance = 0.1 if job.has_int8_state else 1e-4 if job.dtype is torch.float32 else 0.03
        assert (actual - expected).norm() < relative_tolerance * expected.norm()
    else:
        assert torch.cosine_similarity(actual, expected, dim=0) > 0.95


def estimate_peak_bytes(workload, job, contender_name):
    """Return the total size of the parameters, the gradients, the state and the contender's temporaries."""
    if contender_name in ("fusedopt", "fusedopt-graph", "torch-fused", "torch-fused-fp32"):
        temporary_numel = 0
    elif contender_name == "torch-loop":
        temporary_numel = max(map(math.prod, workload.shapes))
    else:
        temporary_numel = workload.numel
    itemsize = (CONTENDERS[contender_name].param_dtype or job.dtype).itemsize
    return itemsize * ((2 + job.state_count) * workload.numel + (1 + job.state_count) * temporary_numel)


def make_workload_params(workload, dtype):
    return WorkloadParams(WORKLOADS[workload], DEVICE, dtype)


get_cached_workload_params = functools.lru_cache(maxsize=2)(make_workload_params)


@parametrize_cells(generate_cells())
def test_step_time(workload, job, contender, measure_cell):
    try:
        check_correctness(contender, job)
    except (ImportError, NotImplementedError) as error:
        pytest.skip(str(error))
    workload_spec, job_spec, contender_spec = WORKLOADS[workload], JOBS[job], CONTENDERS[contender]
    dtype = contender_spec.param_dtype or job_spec.dtype
    if is_huge(workload):
        get_cached_workload_params.cache_clear()
        usable_bytes = MAX_MEMORY_FRACTION * measure.measure_available_memory()
        if estimate_peak_bytes(workload_spec, job_spec, contender) > usable_bytes:
            pytest.skip("not enough memory")
        tensors = make_workload_params(workload, dtype)
    else:
        tensors = get_cached_workload_params(workload, dtype)
    tensors.reset_values()
    with torch.compiler.config.patch(force_disable_caches=contender.endswith("compiled")):
        step = contender_spec.make_step(job_spec, tensors.make_param_groups())
        if workload_spec.active_fraction < 1:  # allocate all state before the timed steps
            tensors.assign_new_grads(include_inactive=True)
            step()
        measure_cell(
            step,
            tensors.assign_new_grads,
            difference=contender_spec.describe_difference(job_spec),
            measure_memory=workload not in SINGLE_TENSOR_WORKLOADS,
        )
