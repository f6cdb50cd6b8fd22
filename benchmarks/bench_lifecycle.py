"""Construction, `state_dict`, `load_state_dict`, `zero_grad` and `add_param_group`."""

import copy
import functools

from .cells import make_cell, parametrize_cells
from .contenders import CONTENDERS
from .jobs import JOBS
from .measure import DEVICE
from .workloads import WORKLOADS, Workload, WorkloadParams

WORKLOAD_NAMES = ("resnet50", "3000-small", "mobilenet", "mlp")
LIFECYCLE_WORKLOADS = WORKLOADS | {"300-groups": Workload([(24, 3)] * 300, group_count=300)}
CONTENDER_NAMES = ("fusedopt", "torch-fused")
ADDED_GROUP_COUNT = 500


@functools.lru_cache(maxsize=1)
def get_workload_params(workload):
    return WorkloadParams(LIFECYCLE_WORKLOADS[workload], DEVICE)


@parametrize_cells(
    make_cell(workload, f"{job}-first-step", contender)
    for workload in WORKLOAD_NAMES
    for job in ("sgd", "adamw", "rmsprop")
    for contender in (*CONTENDER_NAMES, "torch-foreach")
    if CONTENDERS[contender].supports_job(JOBS[job])
)
def test_startup_time(workload, job, contender, measure_cell):
    """Time construction and the first step. The minimum over the samples excludes kernel compilation."""
    tensors, job_spec = get_workload_params(workload), JOBS[job.removesuffix("-first-step")]
    step = None  # retains the optimizer until the next sample, so that deallocating its state is not timed

    def prepare_sample():
        nonlocal step
        step = None
        tensors.assign_new_grads()

    def construct_and_step():
        nonlocal step
        step = CONTENDERS[contender].make_step(job_spec, tensors.make_param_groups())
        step()

    measure_cell(construct_and_step, prepare_sample, measure_memory=False)


@parametrize_cells(
    make_cell(workload, f"adamw-{method_name}", contender)
    for workload in (*WORKLOAD_NAMES, "300-groups")
    for method_name in ("state_dict", "load_state_dict", "resume", "zero_grad")
    for contender in CONTENDER_NAMES
)
def test_optimizer_method_time(workload, job, contender, measure_cell):
    """The job `resume` is `load_state_dict` followed by a step."""
    tensors, method_name = get_workload_params(workload), job.removeprefix("adamw-")
    step = CONTENDERS[contender].make_step(JOBS["adamw"], tensors.make_param_groups())
    tensors.assign_new_grads()
    step()
    optimizer, checkpoint, difference = step.optimizer, copy.deepcopy(step.optimizer.state_dict()), ""
    call_method = {
        "load_state_dict": lambda: optimizer.load_state_dict(checkpoint),
        "resume": lambda: (optimizer.load_state_dict(checkpoint), step()),
    }.get(method_name) or getattr(optimizer, method_name)
    if method_name in ("load_state_dict", "resume") and contender != "fusedopt":
        difference = "keeps the checkpoint's own tensors, where fusedopt copies them"
    measure_cell(call_method, tensors.assign_new_grads, difference=difference, measure_memory=False)


@parametrize_cells(
    make_cell(f"{ADDED_GROUP_COUNT}-groups", "adamw-add_param_group", contender) for contender in CONTENDER_NAMES
)
def test_add_param_group_time(workload, job, contender, measure_cell):
    group_shapes, group_count = [(16, 16), (16,)], 1 + ADDED_GROUP_COUNT
    tensors = WorkloadParams(Workload(group_shapes * group_count, group_count), DEVICE)
    group_size, optimizer = len(group_shapes), None

    def construct_with_first_group():
        nonlocal optimizer
        optimizer = CONTENDERS[contender].make_step(JOBS["adamw"], tensors.make_param_groups()[:1]).optimizer

    def add_remaining_groups():
        for start in range(group_size, len(tensors.params), group_size):
            optimizer.add_param_group({"params": tensors.params[start : start + group_size]})

    measure_cell(add_remaining_groups, construct_with_first_group, measure_memory=False)
