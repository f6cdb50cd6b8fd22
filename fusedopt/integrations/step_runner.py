"""A step together with the checks and the bookkeeping that the integrations need around it."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..param_groups import Groups, RuleOptimizer, get_group_sizes, list_params
from ..runtime import explain
from ..runtime.bucket import Bucket
from ..runtime.clipping import ScalerArgs
from ..runtime.executor import Executor
from ..runtime.gradients import check_no_unused_params, order_named_grads
from ..runtime.plan import Plan
from ..runtime.validation import StepConfig, get_step_config
from ..tensors import torch_internals, transfer
from . import wrappers
from .cuda_graphs import GraphCapture, check_no_host_hyperparameters
from .weight_usage import OverlapCache


@dataclass
class BackwardStepHistory:
    """The state that `step_in_backward` keeps between steps."""

    overlap_cache: OverlapCache
    placeholders: weakref.WeakKeyDictionary[Plan, dict[Any, Tensor]] = field(default_factory=weakref.WeakKeyDictionary)
    """The results of `barriers.make_placeholder`."""
    is_active: bool = False
    has_read_updated_weight: bool = False
    last_step: tuple[list[Bucket], str] | None = None
    """For `explain()`: the buckets that the last step updated during backward, and a summary."""


def collect_step_args(
    optimizer: RuleOptimizer, named_grads: Mapping[str, Tensor | None] | None
) -> tuple[Groups, list[Tensor], list[Any], ScalerArgs]:
    """Return the arguments of `StepRunner.execute_step` that follow `optimizer`."""
    groups = optimizer.param_groups
    params = list_params(groups)
    grads = [param.grad for param in params] if named_grads is None else order_named_grads(groups, named_grads)
    scaler = ScalerArgs(getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None))
    return groups, params, grads, scaler


class StepRunner:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.original_params = wrappers.OriginalParams()
        self.graph_capture = GraphCapture()
        self.backward_history = BackwardStepHistory(OverlapCache())

    @torch_internals.disable_dynamo
    def run_step(self, optimizer: RuleOptimizer, named_grads: Mapping[str, Tensor | None] | None) -> None:
        self.execute_step(optimizer, *collect_step_args(optimizer, named_grads))

    def execute_step(
        self, optimizer: RuleOptimizer, groups: Groups, params: list[Tensor], grads: list[Any], scaler: ScalerArgs
    ) -> None:
        """Run one step. `groups` may be copies of the optimizer's groups, with values that compiled code assigned."""
        executor = self.executor
        setattr(optimizer, torch_internals.HAS_STEPPED, True)
        with executor.lock:
            self.backward_history.last_step = None
            executor.options.sync_from_groups(groups)
            if executor.options.values["error_if_unused"]:
                check_no_unused_params(groups, grads)
            if clips := executor.options.values["max_grad_norm"] is not None:
                wrappers.check_not_in_backward_hook()
            if is_capturing := transfer.is_capturing():
                check_no_host_hyperparameters(optimizer.param_groups, optimizer.defaults.keys())

            unscales = scaler.grad_scale is not None or scaler.found_inf is not None
            plan = self.get_plan(optimizer, groups, params, get_step_config(optimizer, clips=clips, unscales=unscales))
            inputs = executor.make_step_inputs(optimizer, plan, groups, params, grads, is_capturing)
            launches = plan.prepare_launches(inputs)
            if is_capturing:
                self.graph_capture.begin_capture(plan, groups, launches)
            executor.execute_launches(plan, launches, scaler, is_capturing)
            if is_capturing:
                self.graph_capture.end_capture(launches, executor.clipper.release_to_graph())

    def get_plan(self, optimizer: RuleOptimizer, groups: Groups, params: list[Tensor], config: StepConfig) -> Plan:
        """Return the current plan if it is valid, and otherwise a new one. Only a new plan checks for wrappers."""
        executor, plan, group_sizes = self.executor, self.executor.plan, get_group_sizes(groups)
        rule_key = executor.traces.refresh_rule_key(optimizer)
        if plan is not None and plan.is_valid_for(params, group_sizes, config, rule_key):
            return plan
        if config.clips:
            wrappers.check_not_partitioned(has_norm_group=executor.options.values["grad_norm_group"] is not None)
        self.original_params.check_not_flattened(optimizer, executor.traces)
        if plan is not None and not plan.param_list.has_same_params(params):
            self.graph_capture.warn_about_changed_params()
        executor.plan = Plan(params, group_sizes, config, rule_key)
        return executor.plan

    def explain_last_step(self, optimizer: RuleOptimizer) -> str:
        plan, groups = self.executor.plan, optimizer.param_groups
        backward_buckets, summary = self.backward_history.last_step or ([], "")
        if plan and (backward_buckets or plan.last_buckets) and plan.param_list.group_sizes == get_group_sizes(groups):
            return explain.explain_buckets(plan.param_list, groups, [*backward_buckets, *plan.last_buckets], summary)
        return explain.explain_before_first_step(optimizer, self.executor.traces)
