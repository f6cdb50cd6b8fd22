"""The implementations that are timed, the jobs that each supports, and how its computation differs from the job."""

import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

import fusedopt
from fusedopt.param_groups import Group
from fusedopt.timing import steps
from fusedopt.timing.steps import ROUNDS_TO_NEAREST, TORCH_IMPLEMENTATIONS, Step

from .jobs import Job
from .measure import ON_GPU

type Groups = list[Group]
type JobStepFactory = Callable[[Job, Groups], Step]


class Contender(NamedTuple):
    make_step: JobStepFactory
    """Raises ImportError if the package is missing, and NotImplementedError if it does not support this machine."""
    supports_job: Callable[[Job], bool] = lambda job: True
    describe_difference: Callable[[Job], str] = lambda job: ""
    has_same_rule: bool = True
    is_traced: bool = False
    """It compiles or captures a fixed tensor list, so workloads whose list is long or changes omit it."""
    param_dtype: torch.dtype | None = None
    """Overrides `Job.dtype`."""


def make_fusedopt_step(job: Job, groups: Groups, **extra_options: Any) -> Step:
    state_dtype = torch.int8 if job.has_int8_state else job.dtype
    if job.options.get("centered"):  # these entries are fp32 unless a dict names them, and torch's are not
        state_dtype = dict.fromkeys(("square_avg", "grad_avg", "momentum_buffer"), state_dtype)
    fusedopt_options = {
        "rounding": job.rounding,
        "state_dtype": state_dtype,
        "max_grad_norm": job.max_grad_norm,
    }
    options = job.options | fusedopt_options | extra_options
    return steps.make_fusedopt_step(getattr(fusedopt, job.optimizer_name), groups, options)


def make_torch_step(job: Job, groups: Groups, **extra_options: Any) -> Step:
    optimizer_class = getattr(torch.optim, job.optimizer_name)
    return steps.make_torch_step(optimizer_class, groups, job.options | extra_options, job.max_grad_norm)


def make_torch_fused_step(job: Job, groups: Groups) -> Step:
    if ON_GPU and job.optimizer_name == "Adagrad" and torch.__version__ < "2.12":
        raise NotImplementedError(f"fused Adagrad on a GPU requires torch >= 2.12, got {torch.__version__}")
    return make_torch_step(job, groups, fused=True)


def make_torch_capturable_step(job: Job, groups: Groups) -> Step:
    options = {} if job.optimizer_name == "RMSprop" else {"fused": True}
    if job.optimizer_name != "SGD":
        options["capturable"] = True
    return make_torch_step(job, groups, **options)


def make_compiled_step(make_step: JobStepFactory, job: Job, groups: Groups) -> Step:
    torch.compiler.reset()
    return make_step(job, groups).to_compiled()


def make_cuda_graph_step(make_step: JobStepFactory, job: Job, groups: Groups) -> Step:
    """The first call runs eagerly, and the second captures a graph. Replays read the captured gradient addresses."""
    step, graph, call_count = make_step(job, groups), torch.cuda.CUDAGraph(), 0

    def run_step() -> None:
        nonlocal call_count
        if call_count == 1:
            with torch.cuda.graph(graph):
                step()
        graph.replay() if call_count else step()
        call_count += 1

    return step._replace(run=run_step)


def make_peer_factory(
    module_name: str, make_optimizer: Callable[[ModuleType, Job, Groups], torch.optim.Optimizer]
) -> JobStepFactory:
    """Return a step factory that imports `module_name` lazily, because the peers are optional dependencies."""

    def make_step(job: Job, groups: Groups) -> Step:
        optimizer = make_optimizer(importlib.import_module(module_name), job, groups)
        return Step(optimizer, optimizer.step)

    return make_step


def make_timm_optimizer(module: ModuleType, job: Job, groups: Groups) -> torch.optim.Optimizer:
    return module.RMSpropTF(groups, **job.options)


def make_flashoptim_optimizer(module: ModuleType, job: Job, groups: Groups) -> torch.optim.Optimizer:
    if not ON_GPU:
        raise NotImplementedError("flashoptim requires a CUDA device, got cpu")
    storage_options = {"quantize": job.has_int8_state, "master_weight_bits": 32 if job.rounding == "master" else None}
    optimizer_class = getattr(module, f"Flash{job.optimizer_name}")
    return optimizer_class(groups, **job.options, **storage_options, compress_state_dict=False)


def make_bitsandbytes_optimizer(module: ModuleType, job: Job, groups: Groups) -> torch.optim.Optimizer:
    return getattr(module, f"{job.optimizer_name}8bit")(groups, **job.options, min_8bit_size=0)


def make_torchao_optimizer(module: ModuleType, job: Job, groups: Groups) -> torch.optim.Optimizer:
    return module.AdamW8bit(groups, **job.options, bf16_stochastic_round=True)


def make_optimi_optimizer(module: ModuleType, job: Job, groups: Groups) -> torch.optim.Optimizer:
    return module.SGD(groups, **job.options, kahan_sum=job.rounding == "master")


def make_heavyball_optimizer(module: ModuleType, job: Job, groups: Groups) -> torch.optim.Optimizer:
    options = {"lr": job.options["lr"], "storage_dtype": str(job.dtype).removeprefix("torch.")}
    if job.optimizer_name == "SGD":
        return module.SGD(groups, beta=job.options["momentum"], weight_decay=job.options["weight_decay"], **options)
    return module.RMSprop(groups, betas=(0.0, 0.99), eps=job.options["eps"], **options)


def has_torch_optimizer(job: Job) -> bool:
    return job.optimizer_name != "RMSpropTF"


def has_torch_fused_kernel(job: Job) -> bool:
    return job.optimizer_name in ("SGD", "Adagrad", "AdamW")


def is_unclipped_deterministic_sgd(job: Job) -> bool:
    return job.optimizer_name == "SGD" and not job.max_grad_norm and job.rounding != "stochastic"


def is_supported_by_heavyball(job: Job) -> bool:
    return (
        job.state_count == 1
        and job.optimizer_name != "Adagrad"
        and not (job.max_grad_norm or job.has_int8_state)
        and (job.dtype, job.rounding) in ((torch.float32, "nearest"), (torch.bfloat16, "stochastic"))
    )


def describe_rounding_difference(job: Job) -> str:
    return "" if job.rounding == "nearest" or job.dtype is torch.float32 else ROUNDS_TO_NEAREST


def describe_torch_difference(job: Job) -> str:
    return "; ".join(filter(None, ["holds wider state" * job.has_int8_state, describe_rounding_difference(job)]))


CONTENDERS = {
    "fusedopt": Contender(make_fusedopt_step),
    "fusedopt-compiled": Contender(partial(make_compiled_step, make_fusedopt_step), is_traced=True),
    "fusedopt-graph": Contender(
        partial(make_cuda_graph_step, make_fusedopt_step), supports_job=lambda job: ON_GPU, is_traced=True
    ),
    **{
        name: Contender(
            partial(make_torch_step, **TORCH_IMPLEMENTATIONS[name]), has_torch_optimizer, describe_torch_difference
        )
        for name in ("torch-loop", "torch-foreach")
    },
    "torch-fused": Contender(make_torch_fused_step, has_torch_fused_kernel, describe_torch_difference),
    "torch-fused-fp32": Contender(
        make_torch_fused_step,
        supports_job=lambda job: job.has_int8_state and job.dtype is not torch.float32,
        describe_difference=lambda job: "holds weights, gradients and state in fp32",
        param_dtype=torch.float32,
    ),
    "torch-compiled": Contender(
        partial(make_compiled_step, make_torch_step), has_torch_optimizer, describe_torch_difference, is_traced=True
    ),
    "torch-graph": Contender(
        partial(make_cuda_graph_step, make_torch_capturable_step),
        supports_job=lambda job: ON_GPU and job.optimizer_name in ("SGD", "RMSprop", "AdamW"),
        describe_difference=describe_torch_difference,
        is_traced=True,
    ),
    "timm": Contender(
        make_peer_factory("timm.optim", make_timm_optimizer), supports_job=lambda job: job.optimizer_name == "RMSpropTF"
    ),
    "flashoptim": Contender(
        make_peer_factory("flashoptim", make_flashoptim_optimizer),
        supports_job=lambda job: job.has_int8_state or is_unclipped_deterministic_sgd(job),
        describe_difference=lambda job: describe_rounding_difference(job) if job.has_int8_state else "",
    ),
    "bitsandbytes": Contender(
        make_peer_factory("bitsandbytes.optim", make_bitsandbytes_optimizer),
        supports_job=lambda job: job.has_int8_state,
        describe_difference=describe_rounding_difference,
    ),
    "torchao": Contender(
        make_peer_factory("torchao.optim", make_torchao_optimizer),
        supports_job=lambda job: job.has_int8_state and job.optimizer_name == "AdamW",
        is_traced=True,
    ),
    "optimi": Contender(
        make_peer_factory("optimi", make_optimi_optimizer),
        supports_job=is_unclipped_deterministic_sgd,
        describe_difference=lambda job: "Kahan summation in place of master bits" if job.rounding == "master" else "",
    ),
    "heavyball": Contender(
        make_peer_factory("heavyball", make_heavyball_optimizer),
        supports_job=is_supported_by_heavyball,
        describe_difference=lambda job: (
            "its weight decay is decoupled" if job.optimizer_name == "SGD" else "it corrects the average's bias"
        ),
        has_same_rule=False,
        is_traced=True,
    ),
}
