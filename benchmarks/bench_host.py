"""Host overhead: complete steps on tensors so small that the kernel time is negligible."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from .cells import make_cell, parametrize_cells
from .contenders import CONTENDERS
from .jobs import JOBS
from .measure import DEVICE, ON_GPU
from .workloads import Workload, WorkloadParams

SHAPE = (4,)
WORKLOADS = {
    "1-tensor": Workload([SHAPE]),
    "300-tensors": Workload([SHAPE] * 300),
    "3000-tensors": Workload([SHAPE] * 3000),
    "30000-tensors": Workload([SHAPE] * 30000),
    "new-half-of-3000": Workload([SHAPE] * 3000, active_fraction=0.5),
    "200-pairs": Workload([SHAPE] * 400, group_count=200),
}
BASIC_JOBS = ("sgd", "rmsprop", "adamw")
EXTENDED_JOBS = ("sgd-plain", "sgd", "adagrad", "adamw", "rmsprop", "rmsprop-full", "rmsprop-full-clip")


def generate_cells():
    for workload in WORKLOADS:
        for job in EXTENDED_JOBS if workload == "3000-tensors" else BASIC_JOBS:
            for contender in ("fusedopt", "torch-foreach", "torch-fused"):
                if CONTENDERS[contender].supports_job(JOBS[job]):
                    yield make_cell(workload, job, contender, full=workload == "30000-tensors")


@functools.lru_cache(maxsize=1)
def get_workload_params(workload):
    return WorkloadParams(WORKLOADS[workload], DEVICE)


@parametrize_cells(generate_cells())
def test_host_overhead(workload, job, contender, measure_cell):
    tensors = get_workload_params(workload)
    try:
        step = CONTENDERS[contender].make_step(JOBS[job], tensors.make_param_groups())
    except NotImplementedError as error:
        pytest.skip(str(error))
    tensors.assign_new_grads(include_inactive=True)
    step()
    measure_cell(step.run, tensors.assign_new_grads, measure_memory=False)


@pytest.fixture(scope="module")
def device_mesh():
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(DEVICE.type, (1,))
    dist.destroy_process_group()


# `torch-fused` is omitted, because torch's fused SGD does not support DTensor.
@parametrize_cells(
    make_cell("1000-dtensors", job, contender)
    for job in ("sgd", "rmsprop")
    for contender in ("fusedopt", "torch-foreach")
)
def test_dtensor_host_overhead(workload, job, contender, device_mesh, measure_cell):
    def make_dtensor():
        return DTensor.from_local(torch.rand(SHAPE, device=DEVICE), device_mesh, [Shard(0)])

    params = [torch.nn.Parameter(make_dtensor()) for _ in range(1000)]

    def assign_new_grads():
        for param in params:
            param.grad = make_dtensor()

    step = CONTENDERS[contender].make_step(JOBS[job], [{"params": params}])
    measure_cell(step.run, assign_new_grads, measure_memory=False)
