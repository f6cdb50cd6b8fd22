"""The runtime state of one optimizer, and the execution of its steps."""

from __future__ import annotations

import threading
from typing import Any

from torch import Tensor

from ..param_groups import Group, Groups, RuleOptimizer
from ..tensors import torch_internals
from .bucket_key import BucketKey
from .clipping import GradClipper, ScalerArgs
from .global_options import GlobalOptions
from .param_metadata import StepInputs
from .plan import Launches, Plan
from .trace_cache import TraceCache
from .tracing import BuiltinArgs


class Executor:
    """An optimizer's runtime state, which neither a copy of the optimizer nor a checkpoint contains.

    It is a separate object because Dynamo drops assignments to an optimizer, and Lightning's wrapper intercepts them.
    """

    def __init__(self, defaults: Group) -> None:
        self.options = GlobalOptions(defaults)
        self.traces = TraceCache()
        self.clipper = GradClipper()
        self.lock = threading.RLock()
        self.plan: Plan | None = None
        self.grad_norm: Tensor | None = None

    def make_step_inputs(
        self,
        optimizer: RuleOptimizer,
        plan: Plan,
        groups: Groups,
        params: list[Tensor],
        grads: list[Any],
        is_capturing: bool = False,
    ) -> StepInputs:
        get_builtin_args = self._get_scaling_args if plan.config.scales_gradients else self._get_seed_arg
        return StepInputs(
            optimizer, groups, optimizer.state, params, grads, self.traces, get_builtin_args, is_capturing
        )

    def _get_seed_arg(self, key: BucketKey) -> tuple[int]:
        return (self.options.hashed_seed,)

    def _get_scaling_args(self, key: BucketKey) -> BuiltinArgs:
        return self.clipper.get_builtin_args(self.options.hashed_seed, key)

    def execute_launches(self, plan: Plan, launches: Launches, scaler: ScalerArgs, is_capturing: bool) -> None:
        if plan.config.scales_gradients:
            self.grad_norm = self.clipper.compute_grad_multiplier(
                plan,
                launches,
                max_norm=self.options.values["max_grad_norm"],
                norm_group=torch_internals.resolve_process_group(self.options.values["grad_norm_group"]),
                scaler=scaler,
                is_capturing=is_capturing,
            )
        for bucket, inputs, params in launches:
            bucket.update_params(inputs, params)
