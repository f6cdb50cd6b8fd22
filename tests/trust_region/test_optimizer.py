"""The `ConjugateGradient` optimizer: its step direction and size, its line search, and its input validation."""

import copy
import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.textbook import run_trpo_step
from fusedopt import ConjugateGradient, StepStatus
from fusedopt.linalg import hessian_vector_product
from tests.support import DEVICE, assert_equal, clone_params, make_params, randn


def make_policy_closure(model, observations=None):
    """Return a closure that computes the TRPO surrogate loss and the KL divergence in one forward pass."""
    observations = randn((32, 4), next(model.parameters()).dtype) if observations is None else observations
    with torch.no_grad():
        old_policy = Categorical(logits=model(observations).double())
    actions = old_policy.sample()
    advantages = randn(actions.shape, torch.float64)

    def closure():
        new_policy = Categorical(logits=model(observations).double())
        ratio = (new_policy.log_prob(actions) - old_policy.log_prob(actions)).exp()
        return -(ratio * advantages).mean(), kl_divergence(old_policy, new_policy).mean()

    return closure


def make_mlp(dtype=torch.float64):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(DEVICE, dtype)


def make_quadratic_closure(params, transform_loss=lambda loss: loss, transform_distance=lambda distance: distance):
    """Return a closure with the loss `sum((p - 3) ** 2)` and the squared distance from the current `params`."""
    initial_params = clone_params(params)

    def closure():
        distance = sum(
            (p - initial.detach()).abs().square().sum() for p, initial in zip(params, initial_params, strict=True)
        )
        return transform_loss(sum((p.double() - 3).square().sum() for p in params)), transform_distance(distance)

    return closure


def restrict_to_trials(transform):
    """Return a function that applies `transform` only in line search trials, which run with grad mode disabled."""
    return lambda value: value if torch.is_grad_enabled() else transform(value)


def add_in_trials(offset):
    return restrict_to_trials(lambda value: value + offset)


def test_steps_converge_to_minimum_of_quadratic(backend):
    matrix, linear_term = torch.tensor([[1.0, -1], [-1, 2]], device=DEVICE), torch.tensor([2.0, -3], device=DEVICE)
    x = torch.zeros(2, device=DEVICE, requires_grad=True)
    opt = ConjugateGradient([x], backend=backend)
    for _ in range(30):
        previous = x.detach().clone()
        opt.step(lambda previous=previous: (x @ matrix @ x / 2 + linear_term @ x, (x - previous).square().sum()))
    assert x.tolist() == pytest.approx([-1, 1], abs=1e-2)


@pytest.mark.parametrize("max_distance", [0.01, 2.0])
def test_step_matches_reference_trpo_step(max_distance, backend):
    model = make_mlp()
    closure, initial_weights = make_policy_closure(model), parameters_to_vector(model.parameters()).detach()
    options = {"max_distance": max_distance, "iterations": 6, "hvp_reg_coeff": 0.01}
    opt = ConjugateGradient(model.parameters(), **options, backend=backend)
    initial_loss = closure()[0].detach()
    assert_equal(opt.step(closure), initial_loss)
    actual_weights, record = parameters_to_vector(model.parameters()).detach(), opt.last_step
    assert (record.loss_final, record.distance) == pytest.approx([value.item() for value in closure()])
    assert all(p.grad is None for p in model.parameters())

    vector_to_parameters(initial_weights, model.parameters())
    step_size, backtrack_count = run_trpo_step(list(model.parameters()), closure, **options)
    torch.testing.assert_close(actual_weights, parameters_to_vector(model.parameters()).detach(), rtol=1e-7, atol=1e-9)
    assert (record.status, record.accepted, record.cg_iterations) == (StepStatus.ACCEPTED, True, 6)
    assert (record.step_size, record.backtracks) == (pytest.approx(step_size), backtrack_count)
    assert record.step_scale == pytest.approx(0.8**backtrack_count)


def test_step_reaches_max_distance_after_loss_of_conjugacy(backend):
    (p,) = make_params([(60,)])
    p.data.zero_()
    curvature, grad = torch.logspace(0, 6, 60, device=DEVICE), randn((60,))
    opt = ConjugateGradient(
        [p], iterations=40, hvp_reg_coeff=0, max_backtracks=1, accept_violation=True, backend=backend
    )
    opt.step(lambda: (grad @ p, (curvature * p * p).sum() / 2))
    assert opt.last_step.distance == pytest.approx(0.01, rel=2e-5)


def test_step_is_bitwise_deterministic(backend):
    results = []
    for _ in range(2):
        torch.manual_seed(4)
        model = make_mlp(torch.float32)
        ConjugateGradient(model.parameters(), backend=backend).step(make_policy_closure(model))
        results.append(list(model.parameters()))
    assert_equal(*results)


def test_step_supports_frozen_params_and_params_absent_from_loss_or_distance(backend):
    in_both, in_loss_only, in_distance_only, frozen = params = make_params([(3,)] * 4, torch.float64)
    frozen.requires_grad_(False)
    initial_params = [p.detach().clone() for p in params]

    def closure():
        distance = (in_both - initial_params[0]).square().sum() + (in_distance_only - initial_params[2]).square().sum()
        return in_both.sum() + in_loss_only.sum() + frozen.sum(), distance

    opt = ConjugateGradient(params, hvp_reg_coeff=1.0, backend=backend)
    opt.step(closure)
    assert_equal([in_distance_only, frozen], initial_params[2:])
    # With `hvp_reg_coeff`, the curvature is 0 + 1 for `in_loss_only` and 2 + 1 for `in_both`.
    torch.testing.assert_close(in_loss_only - initial_params[1], 3 * (in_both - initial_params[0]))
    assert opt.last_step.accepted


def test_step_uses_hvp_and_max_distance_arguments_without_changing_group(backend):
    params = make_params()
    initial_weights = parameters_to_vector(params).detach()
    opt = ConjugateGradient(params, backend=backend)
    closure = make_quadratic_closure(params, transform_distance=torch.Tensor.detach)
    opt.step(closure, max_distance=4.0, hvp=lambda vectors: [8 * v for v in vectors])
    expected = initial_weights + (3 - initial_weights) / (3 - initial_weights).norm()
    torch.testing.assert_close(parameters_to_vector(params).detach(), expected)
    assert opt.param_groups[0]["max_distance"] == 0.01


@pytest.mark.parametrize("scale", [1e-25, 1e-7, 1e20])
def test_step_is_invariant_to_loss_scale(scale, backend):
    results = []
    for factor in (1.0, scale):
        torch.manual_seed(5)
        model = make_mlp(torch.float32)
        closure = make_policy_closure(model)
        opt = ConjugateGradient(model.parameters(), iterations=3, backend=backend)
        opt.step(lambda factor=factor, closure=closure: (factor * (outputs := closure())[0], outputs[1]))
        assert opt.last_step.accepted
        results.append(list(model.parameters()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def make_edge_case_params():
    """Return parameters with three dtypes, a misaligned view, several tiles, a negative zero and a subnormal."""
    params = make_params([(2100,), (3, 5)]) + make_params([(16,)], torch.bfloat16) + make_params([(5,)], torch.float16)
    params.append(nn.Parameter(randn((9,))[1:]))
    params[1].data[0, :2] = torch.tensor([-0.0, 1e-42])
    return params


def copy_bytes(params):
    return [p.detach().flatten().clone().view(torch.uint8) for p in params]


@pytest.mark.parametrize(
    ("transforms", "expected_status"),
    [
        ({"transform_loss": add_in_trials(1e6)}, "LOSS_NOT_IMPROVING"),
        ({"transform_distance": add_in_trials(1)}, "CONSTRAINT_VIOLATED"),
        ({"transform_loss": add_in_trials(1e6), "transform_distance": add_in_trials(1)}, "LOSS_NOT_IMPROVING"),
        ({"transform_loss": add_in_trials(-math.inf), "transform_distance": add_in_trials(math.nan)}, "NAN_LOSS"),
        ({"transform_loss": add_in_trials(1e6), "transform_distance": add_in_trials(math.nan)}, "NAN_CONSTRAINT"),
    ],
)
def test_failed_line_search_restores_params_bitwise(transforms, expected_status, backend, recwarn):
    params = make_edge_case_params()
    initial_bytes, addresses = copy_bytes(params), [p.data_ptr() for p in params]
    opt = ConjugateGradient(params, max_backtracks=2, backend=backend)
    opt.step(make_quadratic_closure(params, **transforms), hvp=lambda vectors: [2 * v for v in vectors])
    record = opt.last_step
    assert (record.status.name, record.accepted, record.backtracks, record.step_scale) == (expected_status, False, 2, 0)
    assert_equal(copy_bytes(params), initial_bytes)
    assert [p.data_ptr() for p in params] == addresses
    assert any("took no step" in str(warning.message) for warning in recwarn) == expected_status.startswith("NAN")


def test_step_updates_params_of_every_dtype(backend):
    params = make_edge_case_params()
    initial_weights = torch.cat([p.detach().float().flatten() for p in params])
    opt = ConjugateGradient(params, max_distance=1000.0, backend=backend)
    opt.step(make_quadratic_closure(params), hvp=lambda vectors: [4 * v for v in vectors])
    actual = torch.cat([p.detach().float().flatten() for p in params])
    expected = initial_weights + (3 - initial_weights) / (3 - initial_weights).norm() * 500**0.5
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(("factor", "expected_status"), [(0.0, "ZERO_GRADIENT"), (math.inf, "NON_FINITE_GRADIENT")])
def test_zero_or_nonfinite_gradient_leaves_params_unchanged(factor, expected_status, recwarn):
    params = make_params()
    initial_bytes, opt = copy_bytes(params), ConjugateGradient(params)
    opt.step(make_quadratic_closure(params, transform_loss=lambda loss: loss * factor))
    record = opt.last_step
    assert (record.status.name, record.accepted, len(recwarn)) == (expected_status, False, int(factor != 0))
    assert_equal(copy_bytes(params), initial_bytes)


def test_negative_curvature_leaves_params_unchanged(backend):
    params = make_params([(4,)])
    initial_bytes, opt = copy_bytes(params), ConjugateGradient(params, backend=backend)
    opt.step(lambda: (params[0].sum(), -params[0].square().sum()))
    assert (opt.last_step.status, opt.last_step.cg_iterations) == (StepStatus.BAD_CURVATURE, 0)
    assert_equal(copy_bytes(params), initial_bytes)


def make_closure_with_trial_distances(p, trial_distances):
    """Return a closure whose distance in line search trial `k` is `trial_distances[k]`."""
    initial, distances = p.detach().clone(), iter(trial_distances)
    return lambda: (p.sum(), (p - initial).square().sum() if torch.is_grad_enabled() else p.new_tensor(next(distances)))


@pytest.mark.parametrize(
    ("trial_distances", "options", "expected"),
    [
        ([0.1], {}, ("ACCEPTED", True, 0)),  # equals `max_distance`, except that fp32 rounds it up
        ([math.nan, math.inf, 0.05], {}, ("ACCEPTED", True, 2)),
        ([1, 1, 1], {"accept_violation": True}, ("CONSTRAINT_VIOLATED", True, 2)),
        ([1, 1, math.inf], {"accept_violation": True}, ("NAN_CONSTRAINT", False, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:ConjugateGradient took no step")
def test_line_search_selects_trial_by_distance_and_accept_violation(trial_distances, options, expected, backend):
    (p,) = make_params([(4,)])
    initial, opt = p.detach().clone(), ConjugateGradient([p], 0.1, max_backtracks=3, **options, backend=backend)
    opt.step(make_closure_with_trial_distances(p, trial_distances))
    record = opt.last_step
    assert (record.status.name, record.accepted, record.backtracks) == expected
    assert (p - initial).norm().item() == pytest.approx(record.accepted * 0.8**record.backtracks * 0.1**0.5, rel=1e-4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.accepted = False


def test_exception_in_trial_propagates_and_restores_params(backend):
    params = make_params()
    initial_bytes = copy_bytes(params)
    raise_in_trials = restrict_to_trials(lambda loss: Normal(loss * math.nan, 1, validate_args=True))
    with pytest.raises(ValueError, match="loc"):
        ConjugateGradient(params, backend=backend).step(make_quadratic_closure(params, raise_in_trials))
    assert_equal(copy_bytes(params), initial_bytes)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_step_supports_attention_and_compiled_models(is_compiled, backend):
    model = nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0, batch_first=True).to(DEVICE)
    closure = make_policy_closure(torch.compile(model, backend="aot_eager") if is_compiled else model, randn((3, 5, 4)))
    opt = ConjugateGradient(model.parameters(), iterations=2, backend=backend)
    opt.step(closure)
    assert opt.last_step.accepted


def test_step_supports_noncontiguous_params(auto_backend):
    permuted_tensors = randn((2, 3, 2, 2)).to(memory_format=torch.channels_last), randn((3, 4)).t()
    for params in (list(map(nn.Parameter, permuted_tensors)), [nn.Parameter(randn((4, 6))[:, ::2])]):
        initial_params = [p.detach().clone() for p in params]
        opt = ConjugateGradient(params, backend=auto_backend)
        opt.step(make_quadratic_closure(params), hvp=lambda vectors: [4 * v.contiguous() for v in vectors])
        step_size = 0.005**0.5 / torch.cat([(3 - initial).flatten() for initial in initial_params]).norm()
        expected = [initial + step_size * (3 - initial) for initial in initial_params]
        torch.testing.assert_close([p.detach() for p in params], expected)


def test_line_search_trial_is_one_launch_per_dtype(launches):
    params = make_edge_case_params()
    opt = ConjugateGradient(params, iterations=1, max_backtracks=3, backend="triton")
    opt.step(make_quadratic_closure(params, transform_distance=add_in_trials(1)), hvp=lambda vectors: vectors)
    assert launches == ["start", "curvature", "residual", "advance"] + ["trial"] * 3 * 3


def test_hyperparameters_are_stored_in_param_groups_and_must_be_equal_across_groups():
    params = make_params()
    opt = ConjugateGradient(params, backend="torch")
    opt.load_state_dict(ConjugateGradient(params, 0.5, 3).state_dict())
    opt.add_param_group({"params": make_params()})
    clone = copy.deepcopy(opt)
    assert [(group["max_distance"], group["iterations"]) for group in clone.param_groups] == [(0.5, 3)] * 2
    assert clone.backend == "torch"
    with pytest.raises(ValueError, match="their iterations differs"):
        opt.add_param_group({"params": make_params(), "iterations": 4})
    opt.param_groups[1]["max_distance"] = 0.1
    with pytest.raises(ValueError, match="their max_distance differs"):
        opt.step(make_quadratic_closure(params))
    with pytest.raises(ValueError, match="has no max_distance"):
        ConjugateGradient(params).load_state_dict(torch.optim.SGD(params).state_dict())


@pytest.mark.parametrize(
    "options",
    [{"max_distance": 0}, {"iterations": 0}, {"max_backtracks": 1.5}, {"backtrack_ratio": 1}, {"hvp_reg_coeff": -1}],
    ids=str,
)
def test_constructor_rejects_invalid_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ConjugateGradient(make_params(), **options)


@pytest.mark.parametrize(
    "compute_outputs",
    [None, lambda p: p.sum(), lambda p: (p, p.sum()), lambda p: (p.sum(), 0.1), lambda p: (p.sum().detach(), p.sum())],
)
def test_invalid_closure_raises_error_with_expected_return_values(compute_outputs):
    (p,) = make_params([(3,)])
    with pytest.raises((TypeError, ValueError), match="return loss, distance"):
        ConjugateGradient([p]).step(compute_outputs and (lambda: compute_outputs(p)))


def test_step_rejects_overlapping_params():
    buffer = randn((6,))
    params = [nn.Parameter(buffer[:4]), nn.Parameter(buffer[2:])]
    with pytest.raises(ValueError, match="share memory"):
        ConjugateGradient(params).step(make_quadratic_closure(params))


def test_trials_under_autocast_do_not_use_stale_cached_weights(backend):
    model = make_mlp(torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        closure = make_policy_closure(model)
        opt = ConjugateGradient(model.parameters(), hvp_reg_coeff=0.1, backend=backend)
        opt.step(closure)
        assert opt.last_step.accepted
        loss = closure()[0]
    assert loss.item() == opt.last_step.loss_final
    assert loss.requires_grad


@pytest.mark.parametrize(
    "change_layout",
    [lambda x: x.t().contiguous().t(), torch.Tensor.half, lambda x: x[:1].clone()],
    ids=["strides", "dtype", "shape"],
)
def test_layout_change_in_closure_raises_and_restores_params(change_layout, backend):
    (x,) = params = make_params([(2, 3)])
    initial_params, quadratic_closure = clone_params(params), make_quadratic_closure(params)

    def closure():
        outputs = quadratic_closure()
        if not torch.is_grad_enabled():
            x.data = change_layout(x.data)
        return outputs

    with pytest.raises(RuntimeError, match="changed a parameter's dtype, device, shape or strides"):
        ConjugateGradient(params, backend=backend).step(closure)
    assert_equal(params, initial_params)


def test_hvp_argument_may_include_unused_and_frozen_params(backend):
    params = make_params([(3,), (4,)], torch.float64)
    unused_param, frozen_param = make_params([(2,), (5,)], torch.float64)
    reference_params, all_params = clone_params(params), [unused_param, *params, frozen_param.requires_grad_(False)]
    closure = make_quadratic_closure(params)
    hvp = hessian_vector_product(closure()[1] + unused_param.square().sum(), all_params)
    ConjugateGradient(all_params, backend=backend).step(closure, hvp=hvp)
    ConjugateGradient(reference_params, backend=backend).step(make_quadratic_closure(reference_params))
    assert_equal(params, reference_params)


def test_step_reports_backward_in_closure_inference_mode_lazy_params_and_nan_loss():
    params = make_params([(3,)])
    opt, closure = ConjugateGradient(params), make_quadratic_closure(params)
    with pytest.raises(ValueError, match="do not call backward"):
        opt.step(make_quadratic_closure(params, lambda loss: (loss.backward(), loss)[1]))
    with torch.inference_mode(), pytest.raises(RuntimeError, match="inference_mode"):
        opt.step(closure)
    with pytest.raises(TypeError, match="run a forward pass first"):
        ConjugateGradient(nn.LazyLinear(2).parameters()).step(closure)
    with pytest.warns(RuntimeWarning, match="started from a loss that is not finite"):
        opt.step(make_quadratic_closure(params, lambda loss: loss + math.nan if torch.is_grad_enabled() else loss))


@pytest.mark.parametrize("training", [True, False])
def test_step_warns_about_dropout_only_in_training_mode(training, backend, recwarn):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)).to(DEVICE).train(training)
    opt = ConjugateGradient(model.parameters(), iterations=2, max_backtracks=2, backend=backend)
    opt.step(make_policy_closure(model))
    assert any("dropout" in str(warning.message) for warning in recwarn) == training


def test_batch_norm_statistics_are_updated_by_each_closure_call(backend):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).to(DEVICE)
    closure, opt = make_policy_closure(model), ConjugateGradient(model.parameters(), iterations=2, backend=backend)
    model[1].reset_running_stats()
    opt.step(closure)
    assert model[1].num_batches_tracked == 1 + opt.last_step.backtracks + opt.last_step.accepted


def test_step_warns_about_random_closure_with_zero_initial_distance():
    (p,) = make_params([(50,)])
    outputs = []

    def closure():
        outputs.append(output := nn.functional.dropout(p))
        return output.sum(), (output - outputs[0].detach()).square().sum()

    with pytest.warns(RuntimeWarning, match="draws random numbers"):
        ConjugateGradient([p], max_backtracks=2).step(closure)
