"""CUDA graphs. A replay executes no Python code, and uses the addresses from the time of capture."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from ..param_groups import PARAM_KEYS, Group, Groups, OptimizerState, RuleOptimizer, list_option_values
from ..runtime.plan import Launches, Plan
from ..state.allocation import StateRequest, collect_state_requests, materialize_state
from ..state.formats import FIRST_STATE_BUFFER, group_entries
from ..state.schema import SchemaProvider


class GraphCapture:
    """The captures of one optimizer's step."""

    def __init__(self) -> None:
        self.has_captured = False

    def begin_capture(self, plan: Plan, groups: Groups, launches: Launches) -> None:
        """Check that the launches can be captured, and dedicate their buckets to the graph."""
        for bucket, _, _ in launches:
            if (key := bucket.key).backend != "triton":
                name = plan.param_list.format_name(groups, bucket.param_indices[0])
                raise RuntimeError(
                    f"CUDA graph capture requires backend='triton', but {name} uses backend={key.backend!r}: "
                    f"{key.fallback_reason or f'on {key.device}'}"
                )
        for bucket, _, _ in launches:
            bucket.launcher.begin_capture()
        plan.release_buckets()

    def end_capture(self, launches: Launches, other_resources: list[object]) -> None:
        """Keep the tensors that the graph reads alive as long as the graph, which may outlive the optimizer.

        torch 2.11 cannot return the graph that is being captured. There the launchers and scalars live as long as the
        first parameter, which the graph needs anyway, and the user must keep the state alive, as with torch's
        optimizers.
        """
        self.has_captured = True
        resources = other_resources + [
            (bucket.launcher, inputs.step_tensors, inputs.scalar_args) for bucket, inputs, _ in launches
        ]
        get_graph = getattr(torch.cuda.CUDAGraph, "get_currently_capturing_graph", None)
        if get_graph and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            resources += [inputs.tensors[FIRST_STATE_BUFFER:] for _, inputs, _ in launches]
            weakref.finalize(get_graph(), list.clear, resources)
        elif launches:
            _, _, params = launches[0]
            weakref.finalize(params[0], list.clear, resources)

    def warn_about_changed_params(self) -> None:
        if self.has_captured:
            message = "the parameters have changed, so an earlier CUDA graph of this step must not be replayed"
            warnings.warn(message, stacklevel=2)


def check_no_host_hyperparameters(groups: Groups, keys: Container[str]) -> None:
    for group in groups:
        for key in filter(keys.__contains__, _find_tensor_keys(group)):
            if any(tensor.is_cpu for tensor in _list_tensors(group[key])):
                raise RuntimeError(f"a CUDA graph cannot read {key} from a CPU tensor; move it to the GPU")


def load_in_place(optimizer: RuleOptimizer, schemas: SchemaProvider, state: OptimizerState, groups: Groups) -> None:
    """Keep the addresses that a captured graph reads valid across loading a checkpoint.

    The values in the checkpoint's `state` and `groups` are copied into the live tensors, which then replace them. A
    live entry that the checkpoint lacks is reset to its initial value.
    """
    live_state, requests = optimizer.state, collect_state_requests(optimizer, schemas, groups, state)
    loaded_values: dict[Tensor, float] = {}
    live_options = []
    for live_group, group in zip(optimizer.param_groups, groups, strict=True):
        for key in _find_tensor_keys(live_group):
            values = list_option_values(group[key])
            for tensor, value in zip(_list_tensors(live_group[key]), values, strict=True):
                if loaded_values.setdefault(tensor, float(value)) != float(value):
                    raise ValueError(
                        f"the checkpoint's groups differ in {key} ({loaded_values[tensor]} and {float(value)}), "
                        "but a CUDA graph reads one tensor for all of them"
                    )
            live_options.append((group, key, live_group[key]))
    for params, spec, sources in requests:
        for param, source in zip(params, sources, strict=True):
            if spec.key in group_entries(live_state.get(param, {})):
                materialize_state(state, [StateRequest([param], spec, [source])])
    with torch.no_grad():
        for tensor, value in loaded_values.items():
            tensor.fill_(value)
        for group, key, live_value in live_options:
            group[key] = live_value
        for param, param_state in state.items():
            for key in param_state.keys() & live_state.get(param, {}).keys() if isinstance(param, Tensor) else ():
                loaded, live = param_state[key], live_state[param][key]
                if isinstance(loaded, Tensor) and loaded.shape == getattr(live, "shape", None):
                    param_state[key] = live.copy_(loaded)


def _list_tensors(value: Any) -> list[Tensor]:
    return [item for item in list_option_values(value) if isinstance(item, Tensor)]


def _find_tensor_keys(group: Group) -> list[str]:
    return [key for key in group if key not in PARAM_KEYS and _list_tensors(group[key])]
