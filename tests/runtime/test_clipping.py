"""`max_grad_norm`, compared with `clip_grad_norm_` followed by a torch.optim step."""

import copy
import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import fusedopt
from tests.support import (
    DEVICE,
    OptimizerPair,
    assert_equal,
    make_params,
    parametrize_optimizers,
    randn,
    set_random_grads,
    take_snapshot,
)


def check_clipped_step(pair, max_grad_norm):
    """Step both optimizers, and assert that their results and norms match and that fusedopt does not write `.grad`."""
    expected_norm = clip_grad_norm_(pair.reference_params, max_grad_norm)
    expected_grads = [param.grad.clone() for param in pair.params if param.grad is not None]
    pair.step_with_current_grads()
    torch.testing.assert_close(pair.fused_optimizer.grad_norm, expected_norm, check_dtype=False, rtol=1e-5, atol=0)
    assert_equal([param.grad for param in pair.params if param.grad is not None], expected_grads)


@parametrize_optimizers
@pytest.mark.parametrize("max_grad_norm", [0.5, 1000.0, math.inf])
def test_clipping_matches_torch_with_multiple_groups_and_missing_gradients(name, max_grad_norm, backend):
    def make_groups(params):
        return [{"params": params[:2], "lr": 0.03, "maximize": True}, {"params": params[2:], "weight_decay": 0}]

    pair = OptimizerPair(name, backend, groups=make_groups, max_grad_norm=max_grad_norm)
    for skipped_indices in [(), (2,), ()]:
        set_random_grads(pair.params, pair.reference_params, skip=skipped_indices)
        check_clipped_step(pair, max_grad_norm)
    assert pair.fused_optimizer.grad_norm.shape == ()
    assert pair.fused_optimizer.grad_norm.device == DEVICE


@pytest.mark.sanitizer
@pytest.mark.conversions
def test_clipping_uses_one_norm_across_mixed_dtypes(backend):
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]
    params = [torch.zeros(300, dtype=dtype, device=DEVICE) for dtype in dtypes]
    for param in params:
        param.grad = randn(300, param.dtype)
    reference_grads = [param.grad.to(torch.complex128) for param in params]
    expected_norm = torch.cat(reference_grads).norm()
    optimizer = fusedopt.SGD(params, lr=1.0, max_grad_norm=2.0, backend=backend, rounding="nearest")
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, expected_norm, rtol=1e-6, atol=0)
    for param, reference_grad in zip(params, reference_grads, strict=True):
        rtol = max(1e-6, torch.finfo(param.dtype).eps)
        torch.testing.assert_close(param.to(reference_grad), -2 * reference_grad / expected_norm, rtol=rtol, atol=1e-7)


def test_grad_norm_includes_tensors_on_eager_fallback(auto_backend):
    non_dense_param = torch.nn.Parameter(randn((8, 8))[:, ::2])
    pair = OptimizerPair("RMSprop", auto_backend, [non_dense_param, *make_params([(40,), (0,)])], max_grad_norm=0.5)
    set_random_grads(pair.params, pair.reference_params)
    check_clipped_step(pair, 0.5)
    assert "gaps" in pair.fused_optimizer.explain()


@pytest.mark.parametrize(
    ("dtype", "grad_value"),
    [(torch.float32, 1e25), (torch.float32, 3e38), (torch.bfloat16, 1e30), (torch.float16, 6e4)],
)
def test_large_finite_gradients_are_clipped_and_not_skipped(dtype, grad_value, backend):
    param = torch.zeros(2500, dtype=dtype, device=DEVICE)
    param.grad = torch.full_like(param, grad_value)
    fusedopt.SGD([param], lr=1.0, max_grad_norm=25.0, backend=backend).step()
    torch.testing.assert_close(param, torch.full_like(param, -0.5), rtol=max(1e-4, 2 * torch.finfo(dtype).eps), atol=0)


@parametrize_optimizers
@pytest.mark.parametrize("nonfinite_value", [math.inf, math.nan])
def test_nonfinite_grad_norm_skips_step(name, nonfinite_value, backend):
    pair = OptimizerPair(name, backend, max_grad_norm=1.0)
    for _ in range(2):  # the first iteration skips the optimizer's first step, and the second skips a later step
        set_random_grads(pair.params)
        pair.params[2].grad[1050] = nonfinite_value
        expected_params, expected_state = take_snapshot(pair.fused_optimizer)
        pair.fused_optimizer.step()
        actual_params, actual_state = take_snapshot(pair.fused_optimizer)
        assert not pair.fused_optimizer.grad_norm.isfinite()
        assert_equal(actual_params, expected_params)
        if any(expected_state):  # a skipped first step still allocates the state
            assert_equal(actual_state, expected_state)
        set_random_grads(pair.params, pair.reference_params)
        check_clipped_step(pair, 1.0)


def test_grad_norm_is_bitwise_independent_of_gradient_alignment(launches):
    grad_values, norms = randn(9000), []
    for offset in (0, 1, 0, 3):
        param = torch.zeros_like(grad_values)
        param.grad = randn(9004)[offset : offset + 9000].copy_(grad_values)
        optimizer = fusedopt.SGD([param], max_grad_norm=1.0, backend="triton")
        optimizer.step()
        norms.append(optimizer.grad_norm.item())
    assert len(set(norms)) == 1
    assert launches == ["squares", "clip", "update"] * 4


def test_returned_grad_norm_is_not_overwritten_by_later_steps(backend):
    (param,) = make_params([(4,)])
    optimizer, norms = fusedopt.SGD([param], max_grad_norm=1.0, backend=backend), []
    for grad_value in (1.0, 2.0, None):
        param.grad = None if grad_value is None else torch.full_like(param, grad_value)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    assert [norm.item() for norm in norms] == [2.0, 4.0, 0.0]


def test_assigned_max_grad_norm_applies_to_next_step_and_to_deepcopy(backend):
    pair = OptimizerPair("SGD", backend, max_grad_norm=1.0)
    for max_grad_norm in (1.0, 0.25):
        pair.fused_optimizer.max_grad_norm = max_grad_norm
        set_random_grads(pair.params, pair.reference_params)
        check_clipped_step(pair, max_grad_norm)
    assert copy.deepcopy(pair.fused_optimizer).max_grad_norm == 0.25


@pytest.mark.parametrize("max_grad_norm", [0, -1.0, math.nan])
def test_constructor_rejects_nonpositive_or_nan_max_grad_norm(max_grad_norm):
    with pytest.raises(ValueError, match="max_grad_norm must be positive"):
        fusedopt.SGD(make_params(), max_grad_norm=max_grad_norm)


def test_constructor_rejects_per_group_max_grad_norm():
    with pytest.raises(ValueError, match="for one group"):
        fusedopt.SGD([{"params": make_params(), "max_grad_norm": 1.0}, {"params": make_params()}])


def test_max_grad_norm_setter_rejects_invalid_values_and_accepts_none():
    params = make_params()
    optimizer = fusedopt.SGD(params, max_grad_norm=1.0)
    for invalid_value in (-1.0, 0, math.nan):
        with pytest.raises(ValueError, match="must be positive"):
            optimizer.max_grad_norm = invalid_value
    set_random_grads(params)
    optimizer.step()
    assert optimizer.grad_norm > 1
    optimizer.max_grad_norm = None
    assert optimizer.grad_norm is None


def test_step_counts_skips_and_raises_at_consecutive_skip_limit(backend):
    (param,) = make_params([(4,)])
    initial_param = param.detach().clone()
    optimizer = fusedopt.SGD([param], lr=0.0, max_grad_norm=1.0, backend=backend)
    assert_equal(optimizer.skipped_steps, torch.zeros((), dtype=torch.int32, device=DEVICE))

    def run_steps(step_count, grad_value):
        param.grad = torch.full_like(param, grad_value)
        for _ in range(step_count):
            optimizer.step()
            torch.get_device_module(DEVICE).synchronize()  # simulates `loss.item()` in a training loop

    for _ in range(2):
        run_steps(60, math.nan)
        run_steps(1, 1.0)
    assert optimizer.skipped_steps == 120
    run_steps(95, math.inf)
    with pytest.raises(RuntimeError, match=r"not finite in 1\d\d consecutive steps"):
        run_steps(30, math.nan)
    run_steps(25, 1.0)
    assert_equal(param, initial_param)
