"""Steps under `torch.compile`, on tensors so small that the compiler's overhead shows. `first` is the compile time."""

import torch

from .cells import make_cell, parametrize_cells
from .contenders import CONTENDERS, make_fusedopt_step
from .jobs import JOBS
from .measure import DEVICE
from .workloads import Workload, WorkloadParams

WORKLOADS = {f"{3 * count}-mixed": Workload([(72,), (12, 9), (3, 5, 7)] * count) for count in (2, 30, 100)}

torch.library.define("benchmarks::do_nothing", "(Tensor(a!)[] params, Tensor[] grads) -> ()")
torch.library.impl("benchmarks::do_nothing", "default")(lambda params, grads: None)
torch.library.register_fake("benchmarks::do_nothing")(lambda params, grads: None)


def make_in_graph_step(job, groups):
    """Compile a function that continues after the step, which is then an operator in the graph."""
    step = make_fusedopt_step(job, groups)
    return step._replace(run=torch.compile(lambda: (step.optimizer.step(), abs(0)), fullgraph=True))


def make_floor_step(job, groups):
    """Call a compiled operator that only receives the tensors, and then the eager step."""
    step, params = make_fusedopt_step(job, groups), groups[0]["params"]

    @torch.compile(fullgraph=True)
    def call_empty_operator():
        with torch.no_grad():
            torch.ops.benchmarks.do_nothing(params, [param.grad for param in params])

    return step._replace(run=lambda: (call_empty_operator(), step.run()))


STEP_FACTORIES = {
    **{name: CONTENDERS[name].make_step for name in ("fusedopt", "fusedopt-compiled", "torch-compiled")},
    "fusedopt-in-graph": make_in_graph_step,
    "fusedopt-after-empty-operator": make_floor_step,
}


@parametrize_cells(
    make_cell(workload, job, contender, full=True, lengthy=True)
    for workload in WORKLOADS
    for job in ("rmsprop", "adamw")
    for contender in STEP_FACTORIES
)
def test_compiled_step_time(workload, job, contender, measure_cell):
    tensors = WorkloadParams(WORKLOADS[workload], DEVICE)
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        step = STEP_FACTORIES[contender](JOBS[job], tensors.make_param_groups())
        measure_cell(step.run, tensors.assign_new_grads, measure_memory=False, budget_multiplier=3)
