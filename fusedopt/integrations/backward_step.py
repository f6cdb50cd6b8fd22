"""`step_in_backward`: updating parameters during backward, so that the gradients never all exist at once.

Exiting the context is an ordinary `step()` and `zero_grad()`, which is correct for any parameter. A parameter is
updated earlier only if its gradient is complete and the rest of backward does not read its value.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..param_groups import PARAM_KEYS, RuleOptimizer, get_group_sizes, list_option_values, list_params
from ..runtime.bucket import Bucket
from ..runtime.validation import get_step_config
from ..tensors import shards, torch_internals, transfer
from . import wrappers
from .autograd_entry import BackwardCall, EntryPointWrapper
from .autograd_graph import BackwardGraph
from .backward_bucketer import BackwardBucketer
from .step_runner import StepRunner
from .weight_usage import measure_baseline_use_counts

DEFAULT_BUCKET_BYTES = 32 << 20
"""Small relative to a memory-limited model, and large enough that a bucket's pass takes longer than its launch."""

_active_steps: list[_BackwardStep] = []


class BackwardStepContext:
    """The context manager. `_BackwardStep` has all of its state, so that the cleanup can outlive it.

    Args:
        has_overrides: Whether the optimizer's `step` or `zero_grad` differs from the base class's.
    """

    def __init__(
        self,
        optimizer: RuleOptimizer,
        runner: StepRunner,
        model: torch.nn.Module,
        bucket_bytes: float,
        has_overrides: bool,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"step_in_backward takes the model, which is an nn.Module, got a {type(model).__name__}")
        if not bucket_bytes >= 0:
            raise ValueError(f"bucket_bytes must be zero or more, got {bucket_bytes!r}")
        self._make_step = partial(_BackwardStep, optimizer, runner, model, bucket_bytes, has_overrides)

    @torch_internals.disable_dynamo
    def __enter__(self) -> None:
        step = self._make_step()
        # The finalizer cleans up if an interrupt arrives before the first statement of `__exit__`, or after the last of
        # this method.
        self._step, self._finalizer = step, weakref.finalize(self, step.abort)
        try:
            step.begin()
        except BaseException:
            self._finalizer()
            raise

    @torch_internals.disable_dynamo
    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._step.finish()
            else:
                self._step.abort(error)
        except BaseException as exit_error:
            self._step.abort(exit_error)
            raise
        self._finalizer.detach()
        del self._step


class _BackwardStep:
    """One step. It decides whether a backward pass may update parameters, and updates the rest when it finishes."""

    def __init__(
        self,
        optimizer: RuleOptimizer,
        runner: StepRunner,
        model: torch.nn.Module,
        bucket_bytes: float,
        has_overrides: bool,
    ) -> None:
        self._optimizer, self._runner, self._history = optimizer, runner, runner.backward_history
        self._model, self._bucket_bytes, self._has_overrides = model, bucket_bytes, has_overrides
        self._thread_id, self._owns_grads, self._deferral_reason = threading.get_ident(), False, ""
        self._bucketer: BackwardBucketer | None = None
        self._settings: list[Any] = []
        self._entry_point = EntryPointWrapper(self._run_backward)
        params = self._list_params()
        self._check_supported(params)
        active_ids = {id(param) for step in _active_steps for param in step._list_params()}
        if self._history.is_active or (active_ids and not active_ids.isdisjoint(map(id, params))):
            raise RuntimeError("these parameters are already inside step_in_backward; use one block for each step")

    def begin(self) -> None:
        measure_baseline_use_counts()
        _active_steps.append(self)
        self._history.is_active = True
        self._entry_point.install()

    def finish(self) -> None:
        self._release()
        if self._get_updated_buckets():
            self._check_unchanged()
        self._optimizer.step()
        self._optimizer.zero_grad()
        reason = f", because {self._deferral_reason}" if self._deferral_reason else ""
        summary = f"Updated during backward: {self._format_progress()}{reason}."
        self._history.last_step, self._bucketer, self._owns_grads = (self._get_updated_buckets(), summary), None, False

    def abort(self, error: BaseException | None = None) -> None:
        """Discard the remaining gradients.

        The caller does not call `zero_grad()`, so they would accumulate into the next step.
        """
        self._release()
        if not self._owns_grads:
            return
        is_fsdp_reset = wrappers.reset_fsdp(self._model)
        self._optimizer.zero_grad()
        has_updates, progress = bool(self._get_updated_buckets()), self._format_progress()
        self._bucketer, self._owns_grads = None, False
        if has_updates:
            message = (
                f"This step was partial: step_in_backward had updated {progress} before the error. "
                "The other gradients have been discarded. Training can continue, or resume from a checkpoint."
            )
            if not is_fsdp_reset and any(map(shards.is_dtensor, self._list_params())):
                message += (
                    " FSDP2 gives wrong gradients after an interrupted backward pass, so to continue, first call "
                    "reset_iter_state() on its root module. If your torch lacks that method, build the model again."
                )
            if error is not None:
                error.add_note(message)
            warnings.warn(message, RuntimeWarning, stacklevel=1)  # the caller may catch the error to skip a batch

    def _release(self) -> None:
        """Undo every change to torch and to the parameters. This method is idempotent, so an interrupt is safe."""
        if self in _active_steps:
            self._entry_point.uninstall()
            if self._bucketer:
                self._bucketer.finish_backward()
                for barrier in self._bucketer.barriers.values():
                    barrier.remove()
            self._history.is_active = False
            _active_steps.remove(self)

    def _list_params(self) -> list[Tensor]:
        return list_params(self._optimizer.param_groups)

    def _get_updated_buckets(self) -> list[Bucket]:
        return self._bucketer.updated_buckets if self._bucketer else []

    def _format_progress(self) -> str:
        updated_count = sum(len(bucket.param_indices) for bucket in self._get_updated_buckets())
        return f"{updated_count:,} of {sum(get_group_sizes(self._optimizer.param_groups)):,} parameters"

    def _check_supported(self, params: list[Tensor]) -> None:
        options = self._runner.executor.options
        options.sync_from_groups(self._optimizer.param_groups)
        for option, is_set in {
            "max_grad_norm": options.values["max_grad_norm"] is not None,
            "error_if_unused": options.values["error_if_unused"],
            "differentiable": self._optimizer.defaults.get("differentiable"),
        }.items():
            if is_set:
                raise RuntimeError(
                    f"{option} needs all gradients at once, which step_in_backward never has. "
                    f"Leave {option} unset, or call backward() and then step()."
                )
        wrappers.check_no_late_reduction(self._model, params)

    def _run_backward(self, call: BackwardCall, run_engine: Callable[[], Any]) -> Any:
        if torch_internals.is_in_backward():  # a nested pass may accumulate into any gradient
            if self._bucketer:
                self._bucketer.defer_remaining_params()
                self._deferral_reason = "one backward pass ran inside another"
            return run_engine()
        if threading.get_ident() != self._thread_id:
            return run_engine()
        if self._get_updated_buckets():
            raise RuntimeError(
                "backward() was called twice inside step_in_backward, and the first call has updated parameters. "
                "Run all but the last call before the block, or sum the losses."
            )
        params = self._list_params()
        self._check_supported(params)
        wrappers.check_loss_not_scaled(call)
        self._owns_grads = True
        if sum([param.nbytes for param in params if param.layout is torch.strided]) < self._bucket_bytes:
            self._deferral_reason = "all gradients fit in one bucket"
            return run_engine()
        graph = BackwardGraph(call)
        self._deferral_reason = self._get_deferral_reason(call, graph)
        if self._deferral_reason:
            message = f"step_in_backward keeps all gradients to its end, because {self._deferral_reason}"
            warnings.warn(message, stacklevel=1)
            return run_engine()
        optimizer = self._optimizer
        plan = self._runner.get_plan(optimizer, optimizer.param_groups, params, get_step_config(optimizer))
        self._settings = self._snapshot_settings()
        bucketer = self._bucketer = BackwardBucketer(optimizer, self._runner, plan, params, graph, self._bucket_bytes)
        try:
            bucketer.install_hooks()
            return run_engine()
        except RuntimeError as error:
            self._history.has_read_updated_weight |= bucketer.is_read_error(error)
            raise
        finally:
            bucketer.finish_backward()

    def _get_deferral_reason(self, call: BackwardCall, graph: BackwardGraph) -> str:
        """Return why no parameter can be updated during this pass, or "" if some can."""
        reasons = {
            "step() or zero_grad() is overridden": self._has_overrides,
            "a step pre-hook may need them": torch_internals.has_step_pre_hooks(self._optimizer),
            "the graph is retained for another pass": call.retain_graph or call.create_graph,
            "reentrant checkpointing hides which weights it uses (pass use_reentrant=False)": graph.is_reentrant,
            "an earlier backward pass read a weight after its update": self._history.has_read_updated_weight,
            "compiled autograd may reorder hooks": torch_internals.is_compiled_autograd_enabled(),
            "a CUDA graph is being captured": transfer.is_capturing(),
        }
        return next((reason for reason, applies in reasons.items() if applies), "")

    def _snapshot_settings(self) -> list[Any]:
        """Return a snapshot of the rule and the options. Two snapshots are equal if neither has changed."""
        values: list[Any] = []
        for group in self._optimizer.param_groups:
            for key, value in group.items():
                if key not in PARAM_KEYS:
                    values += list_option_values(value)
        rule_key = self._runner.executor.traces.refresh_rule_key(self._optimizer)
        # A snapshot keeps each object alive, so that its `id` is not reused.
        versions = [(id(x), torch_internals.get_version(x), x) if isinstance(x, Tensor) else x for x in values]
        return [(id(rule_key), rule_key), *versions]

    def _check_unchanged(self) -> None:
        """Raise if the rest of the step would be inconsistent with the part that is complete."""
        if self._snapshot_settings() != self._settings:
            raise RuntimeError(
                "param_groups, or a value that the rule reads, changed inside step_in_backward after some parameters "
                "had been updated. Step the scheduler after the block."
            )
        for barrier in self._bucketer.barriers.values() if self._bucketer else ():
            if barrier.is_updated and barrier.param.grad is not None:
                raise RuntimeError(
                    f"{barrier.get_name()} received another gradient after step_in_backward had updated it. "
                    "Run only one backward pass in the block."
                )
