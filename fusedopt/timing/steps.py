"""The steps that are timed: that of a fusedopt optimizer, and each equivalent implementation in torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..optimizer import Optimizer
from ..options import Options
from ..param_groups import Group
from .profiling import Callback, compute_nbytes
from .synthetic_params import SyntheticParams

TORCH_CLASS_NAMES = {"RowWiseAdagrad": "Adagrad"}
"""The most similar class in `torch.optim`, for each fusedopt class that has none of the same name."""
TORCH_IMPLEMENTATIONS = {
    "torch-loop": {"foreach": False},
    "torch-foreach": {"foreach": True},
    "torch-fused": {"fused": True},
}
"""The constructor options that select each implementation, by contender name."""
ROUNDS_TO_NEAREST = "rounds to nearest, and so drops small updates"


class Step(NamedTuple):
    """An optimizer, and a callback that runs its complete step, including gradient clipping."""

    optimizer: torch.optim.Optimizer
    run: Callback
    clips_grads: bool = False

    def __call__(self) -> object:
        return self.run()

    def to_compiled(self) -> Step:
        return self._replace(run=torch.compile(self.run))

    def compute_state_bytes(self, params: list[Tensor]) -> int:
        """Return the size of the optimizer state of `params`, excluding step counters."""
        param_states = [self.optimizer.state.get(param, {}) for param in params]
        return sum(compute_nbytes(value) for state in param_states for key, value in state.items() if key != "step")

    def compute_bytes_moved(self) -> int:
        """Return the memory traffic of one pass that reads dense gradients, and reads and writes weights and state."""
        params = [param for group in self.optimizer.param_groups for param in group["params"] if param.grad is not None]
        param_bytes, grad_read_count = compute_nbytes(params), 2 if self.clips_grads else 1
        return grad_read_count * param_bytes + 2 * (param_bytes + self.compute_state_bytes(params))


type StepFactory = Callable[[], Step]


class Contenders(NamedTuple):
    step_factories: dict[str, StepFactory]
    """The factory of each step, by contender name. The first is "fusedopt"."""
    torch_differences: list[str]
    """How the computation of torch's steps differs from fusedopt's."""


def make_fusedopt_step(optimizer_class: Callable[..., Optimizer], groups: list[Group], options: Group) -> Step:
    optimizer = optimizer_class(groups, **options)
    return Step(optimizer, optimizer.step, clips_grads=optimizer.max_grad_norm is not None)


def make_torch_step(optimizer_class: Any, groups: list[Group], options: Group, max_grad_norm: float | None) -> Step:
    optimizer = optimizer_class(groups, **options)
    if max_grad_norm is None:
        return Step(optimizer, optimizer.step)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return Step(
        optimizer, lambda: (torch.nn.utils.clip_grad_norm_(params, max_grad_norm), optimizer.step()), clips_grads=True
    )


def _disable_fusion(step: Step) -> Step:
    cast(Optimizer, step.optimizer).backend = "torch"
    return step


def _find_torch_class(optimizer_class: type[Optimizer]) -> Any:
    """Return the `torch.optim` class with the rule that `optimizer_class` defines or inherits, or None."""
    for base_class in optimizer_class.__mro__:
        name = TORCH_CLASS_NAMES.get(base_class.__name__, base_class.__name__)
        if base_class.__module__.startswith("fusedopt.") and base_class is not Optimizer and hasattr(torch.optim, name):
            return getattr(torch.optim, name)
        if "rule" in vars(base_class):
            break
    return None


def _list_torch_differences(optimizer: Optimizer, shared_keys: set[str]) -> list[str]:
    """Describe each enabled option of `optimizer` that torch lacks. Both libraries support `shared_keys`."""
    groups = optimizer.param_groups
    fusedopt_keys = optimizer.defaults.keys() - shared_keys - {"foreach", "fused", *Options.__annotations__}
    differences = [f"has no {key}" for key in sorted(fusedopt_keys) if any(group[key] for group in groups)]
    if any(
        group["rounding"] != "nearest" and param.requires_grad and param.itemsize == 2
        for group in groups
        for param in group["params"]
    ):
        differences.append(ROUNDS_TO_NEAREST)
    return differences


def make_contenders(
    synthetic_params: SyntheticParams, optimizer_class: type[Optimizer], options: Group, compiled: bool
) -> Contenders:
    def make_fused_step() -> Step:
        return make_fusedopt_step(optimizer_class, synthetic_params.make_param_groups(), options)

    step_factories: dict[str, StepFactory] = {"fusedopt": make_fused_step}
    # The constructor validates `options`, and copies the defaults into each group.
    optimizer = optimizer_class(synthetic_params.make_param_groups(), **options)
    if optimizer.grad_norm_group is not None:
        raise ValueError(
            f"grad_norm_group must be None, because compare times a single process, got {optimizer.grad_norm_group!r}"
        )
    if (torch_class := _find_torch_class(optimizer_class)) is None:
        return Contenders(step_factories | {"unfused": lambda: _disable_fusion(make_fused_step())}, [])

    torch_keys = torch_class([torch.empty(0)]).defaults.keys()
    shared_keys = torch_keys - {"foreach", "fused"}
    groups = [{key: group[key] for key in group.keys() & {"params", *shared_keys}} for group in optimizer.param_groups]
    max_grad_norm = optimizer.max_grad_norm

    def make_peer_step(implementation: Group) -> Step:
        return make_torch_step(torch_class, [dict(group) for group in groups], implementation, max_grad_norm)

    for name, implementation in TORCH_IMPLEMENTATIONS.items():
        if implementation.keys() <= torch_keys:
            step_factories[name] = functools.partial(make_peer_step, implementation)
    if compiled:  # cached across rounds, because a new optimizer would trigger recompilation
        step_factories["fusedopt-compiled"] = functools.cache(lambda: make_fused_step().to_compiled())
        step_factories["torch-compiled"] = functools.cache(lambda: make_peer_step({}).to_compiled())
    return Contenders(step_factories, _list_torch_differences(optimizer, shared_keys))
