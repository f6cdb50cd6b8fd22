"""Plan invalidation: each step reflects any change to parameters, `param_groups` or `state` since the previous one."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import fusedopt
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    OptimizerPair,
    assert_close,
    assert_equal,
    clone_params,
    make_params,
    parametrize_optimizers,
    set_random_grads,
    take_snapshot,
)


def replace_param_data(optimizer, params):
    for param in params:
        param.data = param.data.clone()


def transpose_param_data(optimizer, params):
    params[0].data = params[0].data.t()


def move_to_shared_memory(optimizer, params):
    for param in params:
        param.share_memory_()
        for tensor in optimizer.state[param].values():
            tensor.share_memory_()


def replace_state_tensors(optimizer, params):
    for param in params:
        for key, tensor in optimizer.state[param].items():
            optimizer.state[param][key] = tensor * 2


def replace_state_data(optimizer, params):
    for param in params:
        for tensor in optimizer.state[param].values():
            tensor.data = tensor.data * 2


def replace_param_states(optimizer, params):
    for param in params:
        optimizer.state[param] = copy.deepcopy(optimizer.state[param])


def swap_param_states(optimizer, params):
    state = optimizer.state
    state[params[0]], state[params[1]] = state[params[1]], state[params[0]]


def scale_state_in_place(optimizer, params):
    for param in params:
        for tensor in optimizer.state[param].values():
            tensor.mul_(2)


def reorder_params(optimizer, params):
    optimizer.param_groups[0]["params"] = params[::-1]


def tie_params(optimizer, params):
    params[1].data = params[0].data


def flatten_params(optimizer, params):
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(params).detach(), params)


@parametrize_optimizers
@pytest.mark.parametrize(
    "apply_mutation",
    [
        replace_param_data,
        transpose_param_data,
        move_to_shared_memory,
        replace_state_tensors,
        replace_state_data,
        replace_param_states,
        swap_param_states,
        scale_state_in_place,
        reorder_params,
        tie_params,
        flatten_params,
    ],
)
def test_step_matches_torch_after_mutation_between_steps(name, apply_mutation, auto_backend):
    pair = OptimizerPair(name, auto_backend, make_params([(5, 5), (5, 5), (40,)]))
    pair.step(3)  # warms up the plan's caches, so that the mutation must invalidate them
    for optimizer, params in pair.get_optimizers_and_params():
        apply_mutation(optimizer, params)
    pair.step(2)


@parametrize_optimizers
def test_step_detects_param_data_replaced_in_closure(name, backend):
    def closure():
        replace_param_data(pair.fused_optimizer, pair.params)
        return 7

    pair = OptimizerPair(name, backend)
    pair.step(3)
    set_random_grads(pair.params, pair.reference_params)
    assert pair.fused_optimizer.step(closure) == 7
    pair.reference_optimizer.step()
    pair.check_parity()


@parametrize_optimizers
def test_step_converts_state_after_param_layout_or_dtype_changes(name, backend):
    pair = OptimizerPair(name, backend, make_params([(2, 3, 4, 4), (6,)]))
    pair.step(3)
    for _, params in pair.get_optimizers_and_params():
        params[0].data = params[0].data.to(memory_format=torch.channels_last)
    pair.step()
    for _, params in pair.get_optimizers_and_params():
        params[1].data = params[1].data.double()
    # torch casts state to the parameter's dtype only in `load_state_dict`.
    pair.reference_optimizer.load_state_dict(pair.reference_optimizer.state_dict())
    set_random_grads(pair.params, pair.reference_params)
    pair.fused_optimizer.step()
    pair.reference_optimizer.step()
    assert_close([param.float() for param in pair.params], pair.reference_params)


@parametrize_optimizers
def test_step_restores_state_offloaded_to_cpu(name, backend):
    pair = OptimizerPair(name, backend)
    pair.step(3)
    for param_state in pair.fused_optimizer.state.values():
        param_state.update({key: tensor.to("cpu", copy=True) for key, tensor in param_state.items()})
    pair.step(2)


@parametrize_optimizers
def test_step_reinitializes_cleared_state_without_writing_previous_tensors(name, backend):
    pair = OptimizerPair(name, backend)
    pair.step(3)
    previous_state = dict(pair.fused_optimizer.state[pair.params[0]])
    expected_state = copy.deepcopy(previous_state)
    pair.fused_optimizer.state.clear()
    pair.reference_optimizer = getattr(torch.optim, name)(pair.reference_params, **FULL_OPTIONS[name])
    pair.step(2)
    assert_equal(previous_state, expected_state)


@parametrize_optimizers
def test_step_matches_torch_with_varying_gradient_subsets(name, backend):
    pair = OptimizerPair(name, backend)
    for skipped_indices in [(0, 1), (2,), (2,), (0, 1, 2, 3), (), (1, 3), (0,)]:
        pair.step(skip=skipped_indices)


def test_step_detects_reallocation_of_param_without_gradient(backend):
    pair = OptimizerPair("RMSprop", backend, make_params([(8,), (8,)]))
    pair.step(3)
    for _, params in pair.get_optimizers_and_params():
        # `params[0]` takes the address that the plan has cached for `params[1]`.
        params[0].data, params[1].data = params[1].data, params[1].data.clone()
    pair.step(2, skip=(1,))
    pair.step(2)


def test_gradient_subset_change_does_not_refresh_param_metadata(backend, monkeypatch):
    pair = OptimizerPair("RMSprop", backend)
    pair.step()
    monkeypatch.setattr(fusedopt.runtime.plan.Plan, "_refresh_metadata", None)
    for skipped_indices in [(0,), (1, 2), ()]:
        pair.step(skip=skipped_indices)


def test_param_replaced_in_group_is_freed_at_once(backend):
    optimizer = fusedopt.AdamW(make_params(), backend=backend)
    params = optimizer.param_groups[0]["params"]
    for _ in range(2):
        set_random_grads(params)
        optimizer.step()
    refs = [weakref.ref(params[2]), weakref.ref(params[2].grad.untyped_storage())]
    del optimizer.state[params[2]]
    params[2:3] = make_params([(7,)])
    assert [ref() for ref in refs] == [None, None]


def test_plan_does_not_retain_replaced_storages(backend):
    params = make_params()
    optimizer = fusedopt.RMSprop(params, backend=backend)
    for _ in range(3):
        set_random_grads(params)
        optimizer.step()
    storage_refs = [
        weakref.ref(tensor.untyped_storage())
        for param in params
        for tensor in (param, param.grad, optimizer.state[param]["square_avg"])
    ]
    optimizer.zero_grad()
    optimizer.state.clear()
    replace_param_data(optimizer, params)
    gc.collect()
    assert all(storage_ref() is None for storage_ref in storage_refs)


@parametrize_optimizers
@pytest.mark.parametrize(
    "copy_optimizer",
    [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))],
    ids=["deepcopy", "pickle"],
)
def test_optimizer_copy_preserves_options_and_does_not_modify_original(name, copy_optimizer, backend):
    pair = OptimizerPair(name, backend, error_if_unused=True)
    pair.step(3)
    original_optimizer = pair.fused_optimizer
    expected_snapshot = take_snapshot(original_optimizer)
    pair.fused_optimizer = copy_optimizer(original_optimizer)
    pair.params = pair.fused_optimizer.param_groups[0]["params"]
    assert (pair.fused_optimizer.backend, pair.fused_optimizer.error_if_unused) == (backend, True)
    pair.step(2)
    assert_equal(take_snapshot(original_optimizer), expected_snapshot)


def test_pickle_serializes_each_state_tensor_once(backend):
    params = make_params([(256,)] * 8)
    optimizer = fusedopt.RMSprop(params, backend=backend)
    set_random_grads(params)
    optimizer.step()
    assert len(pickle.dumps(optimizer)) < 4 * 8 * 1024


def test_step_includes_group_added_through_wrapper_with_shared_attributes(backend):
    """Like Lightning's wrapper, this one subclasses the optimizer's class and copies its `__dict__`."""
    pair = OptimizerPair("RMSprop", backend)
    pair.step(3)
    wrapper = object.__new__(type("Wrapper", (fusedopt.RMSprop,), {}))
    wrapper.__dict__.update(pair.fused_optimizer.__dict__)
    added_params = make_params([(7,)])
    added_reference_params = clone_params(added_params)
    wrapper.add_param_group({"params": added_params})
    pair.reference_optimizer.add_param_group({"params": added_reference_params})
    pair.params += added_params
    pair.reference_params += added_reference_params
    pair.step(2)


@parametrize_optimizers
def test_step_uses_group_params_replaced_before_first_step(name, backend):
    """accelerate replaces `group["params"]`, and then saves and reloads the state."""
    pair = OptimizerPair(name, backend)
    pair.fused_optimizer = getattr(fusedopt, name)(make_params(), backend=backend, **FULL_OPTIONS[name])
    pair.fused_optimizer.param_groups[0]["params"] = pair.params
    pair.fused_optimizer.load_state_dict(pair.fused_optimizer.state_dict())
    pair.step(2)


@pytest.mark.parametrize("tensor_role", ["param", "grad", "state"])
@pytest.mark.parametrize("storage_offset", [0, 8])
def test_step_rejects_freed_storage_without_updating_other_params(tensor_role, storage_offset, backend):
    params = make_params([(8,), (8,)])
    optimizer = fusedopt.RMSprop([("a", params[0]), ("b", params[1])], backend=backend)
    for _ in range(3):
        set_random_grads(params)
        optimizer.step()
    tensors_by_role = {"param": params[1], "grad": params[1].grad, "state": optimizer.state[params[1]]["square_avg"]}
    view = torch.ones(16, device=DEVICE)[storage_offset : storage_offset + 8]
    tensors_by_role[tensor_role].data = view
    view.untyped_storage().resize_(0)
    expected_param = params[0].detach().clone()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="'b' has no memory"):
            optimizer.step()
    assert_equal(params[0], expected_param)


def test_step_rejects_undersized_param_storage(backend):
    pair = OptimizerPair("SGD", backend, make_params([(64,)]))
    pair.step(3)
    pair.params[0].untyped_storage().resize_(16)
    with pytest.raises(RuntimeError, match="has no memory"):
        pair.fused_optimizer.step()


def test_step_rejects_undersized_gradient_storage(backend):
    pair = OptimizerPair("SGD", backend, make_params([(64,)]))
    pair.step(3)
    pair.params[0].grad.untyped_storage().resize_(252)
    with pytest.raises(RuntimeError, match="gradient of parameter 0 of group 0 has no memory"):
        pair.fused_optimizer.step()


def test_step_recovers_after_state_validation_error(backend):
    pair = OptimizerPair("RMSprop", backend)
    pair.step(skip=(1,))
    pair.fused_optimizer.state[pair.params[1]]["step"] = torch.zeros(2)
    with pytest.raises(ValueError, match="'step' of parameter 1"):
        pair.step()
    del pair.fused_optimizer.state[pair.params[1]]["step"]
    pair.step(2)


def test_step_rejects_state_shape_mismatch_without_side_effects(backend):
    pair = OptimizerPair("RMSprop", backend)
    pair.step(3)
    pair.fused_optimizer.state[pair.params[2]]["square_avg"] = torch.zeros(3, device=DEVICE)
    expected_snapshot = take_snapshot(pair.fused_optimizer)
    with pytest.raises(ValueError, match=r"'square_avg' of parameter 2 of group 0: .* got shape \(3,\)"):
        pair.fused_optimizer.step()
    assert_equal(take_snapshot(pair.fused_optimizer), expected_snapshot)


@parametrize_optimizers
def test_state_allocated_in_inference_mode_supports_later_steps(name, backend):
    pair = OptimizerPair(name, backend)
    set_random_grads(pair.params, pair.reference_params)
    with torch.inference_mode():
        pair.fused_optimizer.step()
    pair.reference_optimizer.step()
    pair.step(2)
