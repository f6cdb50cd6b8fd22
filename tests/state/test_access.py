"""`get_state`, `set_state` and assignment to `optimizer.state`, in every storage format."""

import copy

import pytest
import torch

import fusedopt
from tests.support import (
    DEVICE,
    OptimizerPair,
    assert_equal,
    clone_params,
    make_params,
    randn,
    set_random_grads,
    take_snapshot,
)
from tests.support.int8 import dequantize_entry
from tests.support.rules import make_rule_optimizer

parametrize_state_dtypes = pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])


def run_step(optimizer, param, grad_value):
    """Return the mean update for a constant gradient."""
    param.zero_().grad = torch.full_like(param, grad_value)
    optimizer.step()
    return -param.mean().item()


@parametrize_state_dtypes
def test_get_state_returns_decoded_fp32_copy(state_dtype, backend):
    set_random_grads(params := make_params([(5, 40)]))
    (optimizer := fusedopt.Adam(params, state_dtype=state_dtype, backend=backend)).step()
    param_state, snapshot = optimizer.state[params[0]], take_snapshot(optimizer)
    expected = dequantize_entry(param_state, "exp_avg") if state_dtype == "int8" else param_state["exp_avg"]
    assert_equal(value := optimizer.get_state(params[0], "exp_avg"), expected.to(DEVICE, torch.float32))
    step = optimizer.get_state(params[0], "step")
    assert step == 1
    value.zero_(), step.zero_()
    assert_equal(take_snapshot(optimizer), snapshot)


def test_get_state_before_first_step_returns_initial_value_without_allocating():
    optimizer = fusedopt.RMSpropTF(params := make_params([(3,)], torch.bfloat16))
    assert_equal(optimizer.get_state(params[0], "square_avg"), torch.ones(3, device=DEVICE))
    assert not optimizer.state


@parametrize_state_dtypes
def test_set_state_takes_effect_at_next_step(state_dtype, backend):
    param = torch.zeros(70, device=DEVICE)
    optimizer = fusedopt.SGD([param], lr=1.0, momentum=0.5, state_dtype=state_dtype, backend=backend)
    optimizer.set_state(param, "momentum_buffer", 4.0)  # before the first step, which would otherwise overwrite it
    assert run_step(optimizer, param, 1.0) == 3
    optimizer.set_state(param, "momentum_buffer", torch.full((70,), -8, dtype=torch.float64))
    assert run_step(optimizer, param, 1.0) == -3


@parametrize_state_dtypes
def test_pruning_rows_with_get_and_set_state_keeps_their_state(state_dtype, backend):
    (weight,), kept_rows = make_params([(6, 64)]), [0, 2, 5]
    optimizer = fusedopt.Adam([weight], state_dtype=state_dtype, backend=backend)
    for _ in range(3):
        set_random_grads([weight])
        optimizer.step()
    moments = {key: optimizer.get_state(weight, key)[kept_rows] for key in ("exp_avg", "exp_avg_sq")}
    pruned_state = moments | {"step": optimizer.get_state(weight, "step").cpu()}
    pruned_weight = torch.nn.Parameter(weight.detach()[kept_rows])
    del optimizer.state[weight]
    optimizer.param_groups[0]["params"] = [pruned_weight]
    for key, value in pruned_state.items():
        optimizer.set_state(pruned_weight, key, value)

    reference_optimizer = torch.optim.Adam(reference_params := clone_params([pruned_weight]))
    reference_optimizer.state[reference_params[0]] = pruned_state
    set_random_grads([pruned_weight], reference_params)
    optimizer.step()
    reference_optimizer.step()
    torch.testing.assert_close([pruned_weight], reference_params, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("key", "value", "error_type", "message"),
    [
        ("momentum", 0.0, KeyError, "exp_avg_sq.*got 'momentum'"),
        ("exp_avg", torch.zeros(3), ValueError, "shape"),
        ("exp_avg", "zero", (TypeError, ValueError), "exp_avg"),
    ],
)
def test_set_state_rejects_invalid_argument_without_side_effects(key, value, error_type, message):
    (pair := OptimizerPair("AdamW", "auto", make_params([(4,)]))).step()
    with pytest.raises(error_type, match=message):
        pair.fused_optimizer.set_state(pair.params[0], key, value)
    with pytest.raises(ValueError, match="not one of the optimizer's parameters"):
        pair.fused_optimizer.get_state(randn(4), "exp_avg")
    pair.step()


@parametrize_state_dtypes
def test_assigned_entry_takes_effect_at_next_step_only(state_dtype, backend):
    param = torch.zeros(64, device=DEVICE)
    optimizer = fusedopt.SGD([param], lr=1.0, momentum=0.5, state_dtype=state_dtype, backend=backend)
    assert [run_step(optimizer, param, 4.0) for _ in range(2)] == [4, 6]
    optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
    assert run_step(optimizer, param, 4.0) == 4
    optimizer.add_param_group({"params": make_params([(1,)])})  # discards the plan
    assert run_step(optimizer, param, 4.0) == 6


def test_checkpoint_after_assignment_to_int8_entry_has_assigned_value():
    param = torch.zeros(64, device=DEVICE)
    optimizer, resumed_optimizer = (fusedopt.SGD([param], lr=1.0, momentum=0.5, state_dtype="int8") for _ in range(2))
    run_step(optimizer, param, 1.0)
    optimizer.state[param]["momentum_buffer"] = torch.full_like(param, 8.0)
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert run_step(resumed_optimizer, param, 1.0) == run_step(optimizer, param, 1.0) == 5


@parametrize_state_dtypes
def test_assigning_none_resets_entry(state_dtype, backend):
    param = torch.zeros(70, device=DEVICE)
    optimizer = fusedopt.SGD([param], lr=1.0, momentum=0.5, state_dtype=state_dtype, backend=backend)
    run_step(optimizer, param, 8.0)
    optimizer.state[param]["momentum_buffer"] = None
    assert [run_step(optimizer, param, 1.0) for _ in range(2)] == [1, 1.5]


def test_set_state_of_entry_that_starts_at_param_needs_positive_step():
    param = torch.zeros(2, device=DEVICE)
    optimizer = make_rule_optimizer(lambda p, g, state, group: state.get("anchor", p) - g, [param])
    with pytest.raises(ValueError, match="'anchor' starts as a copy of param"):
        optimizer.set_state(param, "anchor", 5.0)
    with pytest.raises(ValueError, match="at least 0, got -1"):
        optimizer.set_state(param, "step", -1)
    optimizer.set_state(param, "step", 1)
    optimizer.set_state(param, "anchor", torch.tensor(5.0))
    assert run_step(optimizer, param, 1.0) == -4
