"""Random interleavings of steps and mutations of parameters, groups and state, compared with torch.optim."""

import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from tests.support import (
    DEVICE,
    OptimizerPair,
    assert_close,
    clone_params,
    make_params,
    parametrize_optimizers,
    set_random_grads,
)

SHAPES = [(3, 3), (2, 3, 2, 2), (16,), (), (0,)]
INDEX_STRATEGY = st.integers(0, 7)


def transpose_if_matrix(tensor):
    return tensor.t() if tensor.dim() == 2 else tensor


class OptimizerStateMachine(RuleBasedStateMachine):
    def __init__(self, name, backend):
        super().__init__()
        torch.manual_seed(0)
        self.pair = OptimizerPair(name, backend, make_params(SHAPES, torch.float64))
        self.use_fp32_tolerance = False

    def select_param(self, index):
        """Return `(optimizer, param)` for the fused and the reference optimizer. `index` wraps around."""
        return [(optimizer, params[index % len(params)]) for optimizer, params in self.pair.get_optimizers_and_params()]

    @rule(skipped_indices=st.sets(INDEX_STRATEGY, max_size=3), step_count=st.integers(1, 3))
    def step_with_random_grads(self, skipped_indices, step_count):
        for _ in range(step_count):
            set_random_grads(self.pair.params, self.pair.reference_params, skip=skipped_indices)
            self.step_with_current_grads()

    @rule()
    def step_with_current_grads(self):
        self.pair.fused_optimizer.step()
        self.pair.reference_optimizer.step()
        if self.use_fp32_tolerance:
            assert_close([param.float() for param in self.pair.params], self.pair.reference_params)
        else:
            self.pair.check_parity()

    @rule(set_to_none=st.booleans())
    def zero_grad(self, set_to_none):
        for optimizer, _ in self.pair.get_optimizers_and_params():
            optimizer.zero_grad(set_to_none)

    @rule(index=INDEX_STRATEGY, transform=st.sampled_from([torch.clone, torch.neg, transpose_if_matrix]))
    def replace_param_data(self, index, transform):
        for _, param in self.select_param(index):
            param.data = transform(param.data)

    @rule(memory_format=st.sampled_from([torch.channels_last, torch.contiguous_format]))
    def convert_memory_format(self, memory_format):
        for _, params in self.pair.get_optimizers_and_params():
            torch.nn.ParameterList(params).to(memory_format=memory_format)

    @rule(index=INDEX_STRATEGY, dtype=st.sampled_from([torch.float32, torch.float64]))
    def convert_param_dtype(self, index, dtype):
        for _, param in self.select_param(index):
            torch.nn.ParameterList([param]).to(DEVICE, dtype)
        # torch casts state to the parameter's dtype only in `load_state_dict`.
        self.pair.reference_optimizer.load_state_dict(self.pair.reference_optimizer.state_dict())
        self.use_fp32_tolerance = True

    @precondition(lambda self: len(self.pair.params) < 8)
    @rule(shape=st.sampled_from(SHAPES), lr=st.sampled_from([0.01, 0.05]))
    def add_param_group(self, shape, lr):
        added_params = make_params([shape], torch.float64)
        added_reference_params = clone_params(added_params)
        reference_optimizer = self.pair.reference_optimizer
        self.pair.fused_optimizer.add_param_group({"params": added_params, "lr": lr})
        reference_optimizer.add_param_group({"params": added_reference_params, "lr": lr})
        self.pair.params.extend(added_params)
        self.pair.reference_params.extend(added_reference_params)
        self.initialize_reference_state(added_reference_params)

    def initialize_reference_state(self, params):
        """In torch 2.11, Adagrad allocates state only in its constructor."""
        optimizer = self.pair.reference_optimizer
        if isinstance(optimizer, torch.optim.Adagrad):
            optimizer.state.update(torch.optim.Adagrad(params, **optimizer.defaults).state)

    @rule(index=INDEX_STRATEGY, key=st.sampled_from(["lr", "weight_decay"]), value=st.sampled_from([0.0, 0.02]))
    def set_hyperparameter(self, index, key, value):
        for optimizer, _ in self.pair.get_optimizers_and_params():
            optimizer.param_groups[index % len(optimizer.param_groups)][key] = value

    @rule(from_torch=st.booleans())
    def save_and_load_checkpoint(self, from_torch):
        buffer = io.BytesIO()
        torch.save((self.pair.reference_optimizer if from_torch else self.pair.fused_optimizer).state_dict(), buffer)
        buffer.seek(0)
        self.pair.fused_optimizer.load_state_dict(torch.load(buffer, weights_only=True))

    @rule()
    def reload_live_state(self):
        self.pair.fused_optimizer.load_state_dict(self.pair.fused_optimizer.state_dict())

    @rule()
    def rebuild_optimizer_from_groups(self):
        previous_optimizer = self.pair.fused_optimizer
        optimizer_class = type(previous_optimizer)
        self.pair.fused_optimizer = optimizer_class(previous_optimizer.param_groups, **previous_optimizer.defaults)
        self.pair.fused_optimizer.load_state_dict(previous_optimizer.state_dict())

    @rule()
    def assign_reference_groups(self):
        fused_optimizer, reference_groups = self.pair.fused_optimizer, self.pair.reference_optimizer.param_groups
        fused_optimizer.param_groups = [
            {**reference_group, "params": fused_group["params"]}
            for reference_group, fused_group in zip(reference_groups, fused_optimizer.param_groups, strict=True)
        ]

    @rule(index=INDEX_STRATEGY, operation=st.sampled_from(["replace_tensor", "resize_storage", "share_memory"]))
    def reallocate_state(self, index, operation):
        optimizer, param = self.select_param(index)[0]
        for key, tensor in list(optimizer.state.get(param, {}).items()):
            tensor_copy = tensor.clone()
            if operation == "replace_tensor":
                optimizer.state[param][key] = tensor_copy
            elif operation == "share_memory":
                tensor.share_memory_()
            elif tensor.untyped_storage().resizable() and not tensor.is_shared():
                tensor.untyped_storage().resize_(0)
                tensor.untyped_storage().resize_(tensor.nbytes)
                tensor.copy_(tensor_copy)

    @rule(index=INDEX_STRATEGY)
    def delete_param_state(self, index):
        (fused_optimizer, param), (reference_optimizer, reference_param) = self.select_param(index)
        fused_optimizer.state.pop(param, None)
        reference_optimizer.state.pop(reference_param, None)
        self.initialize_reference_state([reference_param])

    @rule(index=INDEX_STRATEGY)
    def step_with_numpy_weight_decay(self, index):
        groups = self.pair.fused_optimizer.param_groups
        group = groups[index % len(groups)]
        group["weight_decay"] = np.float64(group["weight_decay"])
        self.step_with_random_grads(skipped_indices=(), step_count=1)
        group["weight_decay"] = float(group["weight_decay"])  # `weights_only=True` rejects NumPy scalars

    @rule(index=INDEX_STRATEGY)
    def step_with_grad_aliasing_param(self, index):
        for _, params in self.pair.get_optimizers_and_params():
            for param in params:
                param.grad = torch.ones_like(param)
            target, source = params[index % len(params)], params[(index + 3) % len(params)]
            if target.dtype is source.dtype and target.numel() <= source.numel() and source.is_contiguous():
                target.grad = source.data.view(-1)[: target.numel()].view(target.shape)
        self.step_with_current_grads()
        self.zero_grad(set_to_none=True)

    @rule()
    def deepcopy_optimizers(self):
        pair = self.pair
        pair.fused_optimizer, pair.params = copy.deepcopy((pair.fused_optimizer, pair.params))
        pair.reference_optimizer, pair.reference_params = copy.deepcopy(
            (pair.reference_optimizer, pair.reference_params)
        )

    def teardown(self):
        self.step_with_random_grads(skipped_indices=(), step_count=1)


@parametrize_optimizers
@pytest.mark.slow_in_interpreter
def test_random_operation_sequences_match_torch(name, auto_backend):
    run_state_machine_as_test(
        lambda: OptimizerStateMachine(name, auto_backend),
        settings=settings(max_examples=15, stateful_step_count=25, derandomize=True, database=None, deadline=None),
    )
