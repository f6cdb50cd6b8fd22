"""The trust-region conjugate-gradient optimizer."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import Optimizer, ParamsT

from .. import backends
from ..options import check_numeric_options
from ..param_groups import format_param_name
from ..runtime import explain
from ..tensors import layout, torch_internals
from ..tensors.overlap import find_overlapping, get_memory_ranges
from . import solver
from .flat_vector import FlatVectorLayout, check_tensors, select_solver_backend
from .hessian import HessianProduct, compute_gradients, hessian_vector_product
from .line_search import Evaluation, LineSearchState, StepRecord, StepStatus, run_line_search
from .replicas import Replicas

type Closure = Callable[[], tuple[Tensor, Tensor]]
type Product = Callable[[list[Tensor]], Sequence[Tensor]]

HYPERPARAMETERS = (
    "max_distance",
    "iterations",
    "max_backtracks",
    "backtrack_ratio",
    "hvp_reg_coeff",
    "accept_violation",
)
WARNING_STATUSES = (StepStatus.NAN_LOSS, StepStatus.NAN_CONSTRAINT, StepStatus.NON_FINITE_GRADIENT)
INFEASIBLE_START_WARNING = (
    "ConjugateGradient starts at a distance of {:.3g}, beyond max_distance={:.3g}, so it may reject every trial. "
    "The distance should be zero before the step. Is the closure random, as with dropout? Then call model.eval(). "
    "Or was the old policy recorded with other weights, or in another mode?"
)
RANDOM_CLOSURE_WARNING = (
    "ConjugateGradient rejected every trial, and its closure draws random numbers, as dropout does. "
    "Trials can be compared only if the closure gives the same result each time: call model.eval()."
)
CLOSURE_USAGE = """Usage:

    def closure():
        return loss, distance  # one-element tensors, computed from the parameters; do not call backward()

    opt.step(closure)"""


class ConjugateGradient(Optimizer):
    """TRPO's policy step: lower a loss while a distance, usually a KL divergence, stays within `max_distance`.

    See Schulman et al. (2015), "Trust region policy optimization". `step` takes a closure that returns
    `(loss, distance)`. With `g` the gradient of the loss and `H` the Hessian of the distance::

        solve (H + hvp_reg_coeff * I) x = g  by at most `iterations` of conjugate gradient
        step_size = sqrt(2 * max_distance / x'(H + hvp_reg_coeff * I)x)
        for i < max_backtracks:  try  p - backtrack_ratio**i * step_size * x

    The step keeps the first trial with a lower loss and `distance <= max_distance`. If it keeps none, the parameters
    are restored bit for bit. `opt.last_step` records the outcome.

    >>> x = torch.zeros(2, requires_grad=True)
    >>> opt, old = ConjugateGradient([x], max_distance=0.25), x.detach().clone()
    >>> loss = opt.step(lambda: ((x - 3).square().sum(), (x - old).square().sum()))
    >>> opt.last_step.status.name, round(opt.last_step.distance, 3)
    ('ACCEPTED', 0.25)

    Args:
        params: Tensors, (name, tensor) pairs, or dicts that define groups. All groups must have the same options.
        max_distance: The radius of the trust region.
        iterations: The maximum number of conjugate-gradient iterations in a step. Each takes one Hessian product.
        max_backtracks: The maximum number of line-search trials in a step.
        backtrack_ratio: After a rejected trial, the step's length is multiplied by this.
        hvp_reg_coeff: Damping, which is added to the Hessian's diagonal.
        accept_violation: Keep the last trial if it lowers the loss, even if it exceeds `max_distance`.
        backend: "auto" selects the kernel by device. "triton", "cpu" or "torch" (eager PyTorch) forces one.
        process_group: For data-parallel training. The loss, the distance and their derivatives are averaged over these
            ranks, so all take the same step.
    """

    def __init__(
        self,
        params: ParamsT,
        max_distance: float = 0.01,
        iterations: int = 10,
        max_backtracks: int = 15,
        backtrack_ratio: float = 0.8,
        hvp_reg_coeff: float = 1e-5,
        accept_violation: bool = False,
        *,
        backend: str = "auto",
        process_group: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        backends.check_backend_name(backend)
        self.backend, self.process_group = backend, process_group
        self.last_step: StepRecord | None = None
        values = (max_distance, iterations, max_backtracks, backtrack_ratio, hvp_reg_coeff, accept_violation)
        super().__init__(params, dict(zip(HYPERPARAMETERS, values, strict=True)))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            current = self.param_groups[0] if self.param_groups else self.defaults
            param_group = {**{key: current[key] for key in HYPERPARAMETERS}, **param_group}
            _get_shared_options([*self.param_groups[:1], param_group])
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def check_groups(_: Optimizer, saved: dict[str, Any]) -> None:
            _get_shared_options(saved["param_groups"])

        with self.register_load_state_dict_pre_hook(check_groups):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            **{key: getattr(self, key) for key in ("backend", "process_group", "last_step")},
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> ConjugateGradient:
        memo[id(self.process_group)] = self.process_group  # it cannot be copied, so both optimizers share it
        copy = memo[id(self)] = object.__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy

    @torch_internals.disable_dynamo
    def step(  # type: ignore[override]
        self, closure: Closure | None = None, *, max_distance: float | None = None, hvp: Product | None = None
    ) -> Tensor:
        """Take one step, and return the loss before it.

        Args:
            closure: Returns `(loss, distance)`, and does not call `backward()`. It is called once with gradients
                enabled, and then once for each trial without them.
            max_distance: Overrides the optimizer's `max_distance` for this step.
            hvp: Multiplies by the Hessian of the distance, instead of double backward. `hvp(vectors)` gets one tensor
                for each trainable parameter that the loss uses, and returns the products in the same order and shapes.
        """
        if not callable(closure):
            raise TypeError(f"ConjugateGradient.step needs a closure. {CLOSURE_USAGE}")
        if torch.is_inference_mode_enabled():
            raise RuntimeError("ConjugateGradient.step takes gradients, so it cannot run under inference_mode")
        options = _get_shared_options(self.param_groups, max_distance)
        self.last_step = None
        with contextlib.ExitStack() as context:
            context.callback(torch.clear_autocast_cache)
            if hvp is None:  # fused attention and compiled graphs have no second derivative
                context.enter_context(sdpa_kernel(SDPBackend.MATH))
                context.enter_context(torch.compiler.set_stance("force_eager"))
            loss, self.last_step = self._run_step(closure, options, hvp)
        status = self.last_step.status
        if status in WARNING_STATUSES or not math.isfinite(self.last_step.loss_initial):
            reason = (
                f"took no step: {status.value}"
                if status in WARNING_STATUSES
                else "started from a loss that is not finite"
            )
            warnings.warn(f"ConjugateGradient {reason}", RuntimeWarning, stacklevel=4)
        return loss

    def _run_step(self, closure: Closure, options: Mapping[str, Any], hvp: Product | None) -> tuple[Tensor, StepRecord]:
        params, is_closure_random = list(self._get_trainable_params()), False
        replicas = Replicas(self.process_group, params[0].device if params else torch.device("cpu"))

        def make_evaluation(loss: Tensor, distance: Tensor) -> Evaluation:
            max_distance = torch.tensor(options["max_distance"], dtype=torch.result_type(distance, 1.0), device="cpu")
            mean_loss, mean_distance = replicas.average_values([loss.item(), distance.item()])
            return Evaluation(mean_loss, mean_distance, max_distance.item())

        def evaluate_trial() -> Evaluation:
            nonlocal is_closure_random
            with replicas.propagate_rank_errors():
                rng_states = _get_rng_states(params)
                loss, distance = _call_closure(closure)
                is_closure_random |= not all(map(torch.equal, rng_states, _get_rng_states(params)))
            return make_evaluation(loss, distance)

        with replicas.propagate_rank_errors(), torch.enable_grad():
            loss, distance = _call_closure(closure)
            if params and not (loss.requires_grad and (hvp or distance.requires_grad)):
                name = "distance" if loss.requires_grad else "loss"
                raise ValueError(f"the closure's {name} has no graph. {CLOSURE_USAGE}")
            grads = _compute_loss_gradients(loss, params)
        initial = make_evaluation(loss, distance)
        loss = loss.detach().clone() if self.process_group is None else torch.full_like(loss, initial.loss)
        record = StepRecord(StepStatus.ZERO_GRADIENT, False, initial.loss, initial.loss, initial.distance)
        if initial.distance > initial.max_distance:
            message = INFEASIBLE_START_WARNING.format(initial.distance, initial.max_distance)
            warnings.warn(message, RuntimeWarning, stacklevel=5)

        has_grad = replicas.all_reduce_any([grad is not None for grad in grads])
        params, grads = list(compress(params, has_grad)), list(compress(grads, has_grad))
        if not params:
            return loss, record
        vector_layout = FlatVectorLayout(params)
        backend = select_solver_backend(self.backend, vector_layout.device)
        dense_grads = [
            torch.zeros_like(param) if grad is None else grad for param, grad in zip(params, grads, strict=True)
        ]
        flat_grad = replicas.average_in_place(vector_layout.flatten_tensors(dense_grads))
        del grads, dense_grads
        if not 0 < (scale := solver.compute_max_magnitude(flat_grad)) < math.inf:
            return loss, replace(record, status=StepStatus.NON_FINITE_GRADIENT) if scale else record

        with replicas.propagate_rank_errors():
            matvec = hvp.restrict_to_params(params) if isinstance(hvp, HessianProduct) else hvp
            matvec = replicas.wrap_product(matvec or hessian_vector_product(distance, params), vector_layout)
        settings = {"iterations": options["iterations"], "damping": options["hvp_reg_coeff"], "rtol": 1e-5}
        with replicas.propagate_rank_errors():
            scalars, direction = solver.solve_flat_system(
                matvec, "hvp", vector_layout, flat_grad, scale, **settings, backend=backend
            )
        del matvec, distance, flat_grad  # frees their autograd graphs before the line search
        if not (scalars.iterations and 0 < scalars.quadratic_form < math.inf):
            return loss, replace(record, status=StepStatus.BAD_CURVATURE)

        step_length = math.sqrt(2 * options["max_distance"] / scalars.quadratic_form)
        record = replace(record, step_size=step_length / scale, cg_iterations=int(scalars.iterations))
        with torch.no_grad():
            search_state = LineSearchState(params, vector_layout, direction, self.backend)
            record = run_line_search(evaluate_trial, search_state, step_length, options, record)
        if is_closure_random and not record.accepted and initial.distance <= initial.max_distance:
            warnings.warn(RANDOM_CLOSURE_WARNING, RuntimeWarning, stacklevel=5)
        return loss, record

    def explain(self) -> str:
        """Return a table of the parameters' kernels, with the reason for each that is not fused."""
        summaries = []
        for param, name in self._get_trainable_params().items():
            choice = backends.select_backend(self.backend, param.device, layout.get_fallback_reason(param, param), name)
            summaries.append(explain.ParamSummary((param.device, choice), name, param, *choice))
        return explain.format_table(
            summaries, "Launches are those of a trial. An iteration of the solver has 3 in all."
        )

    def _get_trainable_params(self) -> dict[Tensor, str]:
        """Return the name of each trainable parameter. Raise if conjugate gradient does not support one."""
        groups = self.param_groups
        names = {
            param: format_param_name(groups, group_index, i)
            for group_index, group in enumerate(groups)
            for i, param in enumerate(group["params"])
            if param.requires_grad
        }
        params = list(names)
        check_tensors(params, lambda i: names[params[i]])
        dense_params = ((i, param) for i, param in enumerate(params) if layout.is_dense(param))
        if aliased_indices := find_overlapping(get_memory_ranges(dense_params)):
            aliased_names = ", ".join(names[params[i]] for i in sorted(aliased_indices))
            raise ValueError(f"{aliased_names} share memory; tie weights by using one Parameter in both modules")
        return names


def _call_closure(closure: Closure) -> tuple[Tensor, Tensor]:
    torch.clear_autocast_cache()  # an enclosing autocast would reuse its cached casts of the previous weights
    result: Any = closure()
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"the closure must return a pair, got a {type(result).__name__}. {CLOSURE_USAGE}")
    for name, value in zip(("loss", "distance"), result, strict=True):
        if not isinstance(value, Tensor) or value.numel() != 1:
            actual = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
            raise TypeError(f"the closure's {name} {actual}, expected a one-element tensor. {CLOSURE_USAGE}")
    return result[0], result[1]


def _get_rng_states(params: Sequence[Tensor]) -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state(param.device) for param in params[:1] if param.is_cuda)]


def _compute_loss_gradients(loss: Tensor, params: Sequence[Tensor]) -> list[Tensor | None]:
    try:
        return compute_gradients([loss], params, None)
    except RuntimeError as error:
        if "a second time" in str(error):
            raise ValueError(f"part of the loss's graph has been freed by backward(). {CLOSURE_USAGE}") from error
        raise


def _get_shared_options(groups: Sequence[Mapping[str, Any]], max_distance: float | None = None) -> dict[str, Any]:
    """Validate and return the hyperparameters. One system is solved for all groups, so they must agree."""
    for key in HYPERPARAMETERS:
        if any(key not in group for group in groups):
            raise ValueError(f"a parameter group has no {key}: it is not one of ConjugateGradient's")
        if any(group[key] != groups[0][key] for group in groups[1:]):
            raise ValueError(f"all groups share one trust region, but their {key} differs: {[g[key] for g in groups]}")
    options = {key: groups[0][key] for key in HYPERPARAMETERS}
    check_numeric_options(options, dict.fromkeys(("max_distance", "backtrack_ratio", "hvp_reg_coeff"), 0.0))
    options["max_distance"] = float(options["max_distance"] if max_distance is None else max_distance)
    if not 0 < options["max_distance"] < math.inf:
        raise ValueError(f"max_distance must be positive and finite, got {options['max_distance']!r}")
    if not 0 < options["backtrack_ratio"] < 1:
        raise ValueError(f"backtrack_ratio must lie between 0 and 1, got {options['backtrack_ratio']!r}")
    solver.check_integer("iterations", options["iterations"], 1)
    solver.check_integer("max_backtracks", options["max_backtracks"], 1)
    solver.check_non_negative("hvp_reg_coeff", options["hvp_reg_coeff"])
    return options
