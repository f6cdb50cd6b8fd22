"""The base class of all optimizers that apply a rule to each element. It implements torch's interface by delegating."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar, Unpack, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from .integrations import cuda_graphs, torch_compile, wrappers
from .integrations.backward_step import DEFAULT_BUCKET_BYTES, BackwardStepContext
from .integrations.step_runner import StepRunner
from .options import (
    GLOBAL_DEFAULTS,
    STORAGE_DEFAULTS,
    Options,
    document_options,
    validate_group,
    validate_storage_options,
)
from .param_groups import Group, OptimizerState, ParamGroupIndex, format_param_name, list_params
from .runtime.executor import Executor
from .state import access, allocation, master_weights, migrations, saving
from .state.formats import uses_master_bits
from .state.loading import CheckpointLoader
from .state.proxy import StateProxy
from .state.write_back import write_back_state
from .tensors import torch_internals


def _make_option_property(key: str, convert: Callable[[Any], Any] | None = None) -> Any:
    def get_option(self: Optimizer) -> Any:
        value = self._executor.options.values[key]
        return convert(value) if convert else value

    def set_option(self: Optimizer, value: Any) -> None:
        torch_compile.call_eagerly(self._executor.options.set_option, key, value, self.param_groups)

    return property(get_option, set_option, doc=f"See `{key}` in `fusedopt.Options`.")


@document_options
class Optimizer(torch.optim.Optimizer):
    """An optimizer that is defined by its `rule`: ordinary PyTorch code for one element.

    The rule is traced, and runs as one fused pass over all parameters, on every device and in every precision.

    >>> class SignSGD(Optimizer):
    ...     def __init__(self, params, lr=0.25, **options):
    ...         super().__init__(params, {"lr": lr}, **options)
    ...
    ...     def rule(self, p, g, state, group):
    ...         return p - group["lr"] * g.sign()
    >>> p = torch.ones(2, requires_grad=True)
    >>> p.grad = torch.tensor([3.0, -5.0])
    >>> SignSGD([p]).step()
    >>> p.tolist()
    [0.75, 1.25]

    Args:
        params: As for any `torch.optim` optimizer.
        defaults: Each group's hyperparameters. As in torch, `"fused": True` lets a `GradScaler` step without
            synchronizing with the GPU, and `"differentiable": True` lets autograd record the step.
    """

    eager_state: ClassVar[bool] = False
    """Whether a trainable parameter has its state before its first step, as in torch's Adagrad."""
    first_step_entry: ClassVar[str | None] = None
    """An entry whose absence marks a first step, as in torch's SGD. Creating it resets `state["step"]`."""

    backend = _make_option_property("backend")
    seed = _make_option_property("seed")
    error_if_unused = _make_option_property("error_if_unused")
    max_grad_norm = _make_option_property("max_grad_norm")
    grad_norm_group = _make_option_property("grad_norm_group", torch_internals.resolve_process_group)

    def __init__(self, params: ParamsT, defaults: Mapping[str, Any], **options: Unpack[Options]) -> None:
        if unknown_keys := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {unknown_keys.pop()!r}")
        explicit_options = {
            key: value for key, value in options.items() if key not in GLOBAL_DEFAULTS or value != GLOBAL_DEFAULTS[key]
        }
        defaults = {
            **defaults,
            **{key: defaults.get(key, value) for key, value in STORAGE_DEFAULTS.items()},
            **explicit_options,
        }
        validate_storage_options(defaults)
        self._create_runtime(defaults)
        if not isinstance(params, Tensor):  # torch rejects a tensor
            params = cast(Any, params if isinstance(params, set) else list(params))  # torch warns about a set
            groups = [group for group in params if isinstance(group, dict)]
            for key in explicit_options.keys() & GLOBAL_DEFAULTS.keys():  # a group must not contradict an argument
                group_values = [{key: group[key]} for group in groups if key in group]
                self._executor.options.sync_from_groups(group_values, allow_change=False)
            self._executor.options.sync_from_groups(groups)
        if self.max_grad_norm is not None:
            wrappers.check_not_partitioned(has_norm_group=self.grad_norm_group is not None)
        torch.optim.Optimizer.__init__(self, params, defaults)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "step" in vars(cls):  # an inherited `step`, such as Lightning's, may belong to other optimizers too
            torch_internals.prevent_scheduler_wrapping(cls.step)

    def _create_runtime(self, defaults: Group) -> None:
        self._executor = Executor(defaults)
        self._runner = StepRunner(self._executor)
        self._compiled_step = torch_compile.CompiledStep(self, self._runner)
        self._group_index = ParamGroupIndex()
        # With this attribute, Lightning rejects gradient clipping and accelerate cannot detect skipped steps.
        if defaults.get("fused"):
            setattr(self, torch_internals.SUPPORTS_AMP_SCALING, True)

    # Methods that a subclass overrides.

    def rule(self, p: Tensor, g: Tensor, state: StateProxy, group: Mapping[str, Any]) -> Tensor:
        """Return the new value of an element `p`, whose gradient `g` has been unscaled and clipped.

        `state.get(key, start)` reads an entry that has the parameter's shape, and `state[key] = x` writes one.
        `state["step"]` counts the parameter's steps from 1. Numbers in `group` may change without recompilation, and
        any other value selects a kernel.
        """
        raise NotImplementedError(f"{type(self).__name__} must define rule(self, p, g, state, group)")

    def check_group(self, group: Group) -> None:
        """Raise if a group's options are invalid. This method is called when a group is added, loaded or retraced."""

    def convert_group(self, saved: Group) -> None:
        """Rewrite a checkpoint's group in place, if it is from a library whose options have other meanings."""

    # The step.

    @torch_internals.add_step_hooks
    def step(
        self, closure: Callable[[], Any] | None = None, *, grads: Mapping[str, Tensor | None] | None = None
    ) -> Any:
        """Update every parameter that has a gradient, and return the closure's result.

        Args:
            closure: Computes the loss and its gradients.
            grads: Gradients by parameter name, used instead of `.grad`, such as the output of `torch.func.grad`.
                The optimizer must have been built from `model.named_parameters()`.
        """
        if self._runner.backward_history.is_active:
            raise RuntimeError("step() was called inside step_in_backward, which takes the step itself. Remove it.")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            self._compiled_step.trace_step(self, grads)
            return loss
        self._runner.run_step(self, grads)
        return loss

    @torch_internals.disable_dynamo
    def step_in_backward(
        self, model: torch.nn.Module, *, bucket_bytes: float = DEFAULT_BUCKET_BYTES
    ) -> AbstractContextManager[None]:
        """Return a context manager that replaces `loss.backward(); opt.step(); opt.zero_grad()`, in less memory.

        Inside it, parameters are updated one bucket at a time as their gradients become complete, and those gradients
        are freed. Exiting it updates the rest. To accumulate gradients, run the earlier micro-batches outside it.

        >>> import fusedopt
        >>> model = torch.nn.Linear(2, 1)
        >>> opt = fusedopt.AdamW(model.parameters())
        >>> with opt.step_in_backward(model):
        ...     model(torch.ones(2)).backward()
        >>> model.weight.grad is None
        True

        Args:
            model: The model that is being trained, with any wrappers around it.
            bucket_bytes: Complete gradients are applied as soon as their total size reaches this value.
        """
        methods = [(getattr(self, name), getattr(Optimizer, name)) for name in ("step", "zero_grad")]
        has_overrides = any(getattr(method, "__func__", method) is not base_method for method, base_method in methods)
        return BackwardStepContext(self, self._runner, model, bucket_bytes, has_overrides)

    @property
    def grad_norm(self) -> Tensor | None:
        """With `max_grad_norm`, the norm of the last step's gradients before clipping."""
        norm = None if self.max_grad_norm is None else self._executor.grad_norm
        # After a capture, the caller needs the tensor that each replay overwrites.
        return norm if norm is None or self._runner.graph_capture.has_captured else norm.clone()

    @property
    def skipped_steps(self) -> Tensor:
        """A live 0-dim tensor on the device that counts the steps skipped because of a non-finite gradient norm."""
        return self._executor.clipper.get_skipped_steps(list_params(self.param_groups))

    def explain(self) -> str:
        """Return a table of the last step's buckets, which names each tensor that is not fused and the reason."""
        return self._runner.explain_last_step(self)

    # Groups and state.

    def add_param_group(self, param_group: Group) -> None:
        options, groups = self._executor.options, self.param_groups
        if isinstance(param_group, dict):
            if not options.is_in_sync(groups[-1:]):  # checking all groups would make repeated additions quadratic
                options.sync_from_groups(groups)
            options.sync_from_groups([param_group], allow_change=False)
            validate_group(self, param_group)
        super().add_param_group(param_group)
        try:  # only now is `param_group["params"]` a list of tensors
            for i, param in enumerate(param_group["params"] if param_group["rounding"] == "master" else ()):
                master_weights.check_master_dtype(param, format_param_name(groups, len(groups) - 1, i))
            if self.eager_state:
                allocation.initialize_state(self, self._executor.traces, first_group_index=len(groups) - 1)
        except Exception:
            groups.pop()
            raise
        self._runner.original_params.add_params(param_group["params"])

    @property
    def state(self) -> OptimizerState:
        if torch.compiler.is_dynamo_compiling():
            torch_compile.call_eagerly(setattr, self._compiled_step, "is_state_traced", True)
        if "state" not in vars(self):
            raise AttributeError("state")  # makes Lightning's wrapper delegate to the optimizer inside it
        return cast(OptimizerState, vars(self)["state"])

    @state.setter
    def state(self, state: OptimizerState) -> None:
        write_back_state(vars(self).get("state", {}))
        if type(state) is defaultdict and not state:
            state = allocation.LazyStateDict(dict)
            state.initializer = weakref.WeakMethod(self._initialize_on_lookup)
        vars(self)["state"] = state

    def init_state(self) -> None:
        """Allocate the state of every trainable parameter now, instead of at its first step."""
        allocation.initialize_state(self, self._executor.traces)

    def _initialize_on_lookup(self, key: Any) -> None:
        if isinstance(key, Tensor) and (group := self._group_index.find_group(self.param_groups, key)):
            allocation.initialize_on_lookup(self, self._executor.traces, key, group)

    def _get_group(self, param: Tensor) -> Group:
        if (group := self._group_index.find_group(self.param_groups, param)) is None:
            raise ValueError("param is not one of the optimizer's parameters")
        return group

    def get_state(self, param: Tensor, key: str) -> Tensor:
        """Return a decoded copy of a state entry in at least fp32, whatever its storage format.

        Before the parameter's first step, that is the entry's initial value.
        """
        return access.read_entry(self, self._executor.traces, param, self._get_group(param), key)

    def set_state(self, param: Tensor, key: str, value: Tensor | float) -> None:
        """Encode `value` as the state entry `key`. `value` has the entry's shape, or is a number that fills it."""
        access.write_entry(self, self._executor.traces, param, self._get_group(param), key, value)

    def master_weight(self, param: Tensor) -> Tensor:
        """Return a copy of `param` in at least fp32. With `rounding="master"`, the copy is the exact fp32 weight."""
        return master_weights.read_master_weight(param, self.state.get(param, {}), self._get_group(param))

    def set_master_weight(self, param: Tensor, weight: Tensor) -> None:
        """Set `param` from an fp32 weight. With `rounding="master"`, all bits of `weight` are kept."""
        group = self._get_group(param)
        if weight.shape != param.shape:
            raise ValueError(f"weight has shape {tuple(weight.shape)}, but param has shape {tuple(param.shape)}")
        if not self.state and uses_master_bits(param.dtype, group["rounding"]):
            self.init_state()  # `torch.distributed.checkpoint` loads only existing entries, unless there are none
        master_weights.write_master_weight(param, weight, self.state, group)

    # Checkpoints and copies.

    @torch_internals.disable_dynamo
    def state_dict(self) -> StateDict:
        """Return a checkpoint in torch's format. As in torch, it shares tensors and dicts with the live state."""
        build_state_dict = partial(saving.build_state_dict, self, self._executor.traces)
        return torch_internals.call_state_dict_hooks(self, build_state_dict)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a checkpoint of this class or of torch's class of the same name. An invalid one changes nothing."""
        traces, has_captured = self._executor.traces, self._runner.graph_capture.has_captured
        loader = CheckpointLoader(
            self, traces, partial(cuda_graphs.load_in_place, self, traces) if has_captured else None
        )
        with (
            self.register_load_state_dict_pre_hook(loader.convert_state_dict),
            self.register_load_state_dict_post_hook(loader.install_state, prepend=True),
        ):
            super().load_state_dict(state_dict)
        loader.warn_about_precision()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" in state:  # unpickling or copying; `load_state_dict` calls this method without defaults
            migrations.migrate_pickled_options(state)
            self._create_runtime(state["defaults"])
            self._runner.original_params.add_params(list_params(state["param_groups"]))
        torch.optim.Optimizer.__setstate__(self, state)
        self.state = defaultdict(dict)
        vars(self)["state"].update(state["state"])
