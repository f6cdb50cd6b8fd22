"""Wrappers that reconstruct an optimizer or replace its parameter groups, and the arguments that callers pass."""

import copy
import inspect
import pydoc

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import OneCycleLR

import fusedopt
from tests.support import (
    BACKENDS,
    DEVICE,
    FULL_OPTIONS,
    OptimizerPair,
    assert_equal,
    make_params,
    parametrize_optimizers,
    randn,
    set_random_grads,
    take_snapshot,
)


def check_clipped_step(pair, max_grad_norm):
    """Step both optimizers and compare them. Only the reference gradients go through `clip_grad_norm_`."""
    set_random_grads(pair.params, pair.reference_params)
    clip_grad_norm_(pair.reference_params, max_grad_norm)
    pair.step_with_current_grads()


def make_two_groups(params):
    return [{"params": params[:2]}, {"params": params[2:]}]


@parametrize_optimizers
@pytest.mark.parametrize("source", ["param_groups", "defaults"])
def test_reconstructed_optimizer_preserves_all_options(name, source, backend):
    pair = OptimizerPair(name, backend, groups=make_two_groups, max_grad_norm=0.5, seed=7, error_if_unused=True)
    original_optimizer, optimizer_class = pair.fused_optimizer, getattr(fusedopt, name)
    if source == "param_groups":
        optimizer = optimizer_class(original_optimizer.param_groups)
    else:
        optimizer = optimizer_class(make_two_groups(pair.params), **original_optimizer.defaults)
    assert (optimizer.seed, optimizer.backend, optimizer.error_if_unused) == (7, backend, True)
    pair.fused_optimizer = optimizer
    check_clipped_step(pair, 0.5)


@pytest.mark.parametrize("initial_max_grad_norm", [None, 100.0])
def test_max_grad_norm_assigned_in_param_groups_applies_if_all_groups_are_equal(initial_max_grad_norm, backend):
    pair = OptimizerPair("RMSprop", backend, groups=make_two_groups, max_grad_norm=initial_max_grad_norm)
    optimizer = pair.fused_optimizer
    pair.step()
    optimizer.param_groups[0]["max_grad_norm"] = 0.5
    snapshot = take_snapshot(optimizer)
    with pytest.raises(ValueError, match="max_grad_norm applies to the whole optimizer"):
        optimizer.step()
    assert_equal(take_snapshot(optimizer), snapshot)
    optimizer.param_groups[1]["max_grad_norm"] = 0.5
    check_clipped_step(pair, 0.5)
    optimizer.load_state_dict(fusedopt.RMSprop(make_two_groups(pair.params), max_grad_norm=9.0).state_dict())
    assert optimizer.max_grad_norm == optimizer.param_groups[1]["max_grad_norm"] == 0.5


class SAMWrapper(torch.optim.Optimizer):
    """Shares `param_groups` with `base_optimizer`, as common implementations of sharpness-aware minimization do."""

    def __init__(self, params, base_optimizer_class, **options):
        super().__init__(params, {"rho": 0.05, **options})
        self.base_optimizer = base_optimizer_class(self.param_groups, **options)
        self.param_groups = self.base_optimizer.param_groups
        self.defaults.update(self.base_optimizer.defaults)

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base_optimizer.param_groups = self.param_groups


@parametrize_optimizers
@pytest.mark.parametrize("checkpoint_source", ["torch", "fusedopt"])
def test_options_passed_through_sam_wrapper_persist_after_load_state_dict(name, checkpoint_source, backend):
    pair = OptimizerPair(name, backend)
    wrapper = SAMWrapper(pair.params, getattr(fusedopt, name), **FULL_OPTIONS[name], max_grad_norm=0.5, backend=backend)
    pair.fused_optimizer = wrapper.base_optimizer
    check_clipped_step(pair, 0.5)
    source_optimizer = pair.reference_optimizer if checkpoint_source == "torch" else pair.fused_optimizer
    wrapper.load_state_dict(source_optimizer.state_dict())
    check_clipped_step(pair, 0.5)


@parametrize_optimizers
@pytest.mark.parametrize(
    "convert_value", [np.float64, np.float32, np.array, torch.tensor], ids=lambda function: function.__name__
)
def test_param_groups_accept_numpy_and_tensor_hyperparameters(name, convert_value, backend):
    pair = OptimizerPair(name, backend)
    group = pair.fused_optimizer.param_groups[0]
    for key, value in FULL_OPTIONS[name].items():
        if key != "betas":
            group[key] = np.bool_(value) if isinstance(value, bool) else convert_value(value)
    pair.step(2)


def test_constructor_accepts_numpy_hyperparameters(backend):
    OptimizerPair("RMSprop", backend, options={"momentum": np.float64(0.9), "lr": np.float32(0.125)}).step(2)
    OptimizerPair("AdamW", backend, options={"betas": np.array([0.5, 0.9])}).step(2)


@parametrize_optimizers
@pytest.mark.parametrize("value", [None, "1e-3", [0.1], torch.ones(2)], ids=str)
@pytest.mark.parametrize("key", ["lr", "weight_decay"])
def test_non_numeric_hyperparameter_raises_type_error_with_its_name(name, key, value):
    optimizer_class, params = getattr(fusedopt, name), make_params()
    set_random_grads(params)
    if not torch.is_tensor(value):  # for a tensor with two elements, the constructor raises torch's error
        with pytest.raises(TypeError, match=f"{key} must be a number"):
            optimizer_class(params, **{key: value})
    with pytest.raises(TypeError, match=f"{key} must be a number"):
        optimizer_class([{"params": params, key: value}])
    optimizer = optimizer_class(params)
    optimizer.step()
    snapshot = take_snapshot(optimizer)
    optimizer.param_groups[0][key] = value
    with pytest.raises(TypeError, match=f"{key} must be a number"):
        optimizer.step()
    assert_equal(take_snapshot(optimizer), snapshot)


@pytest.mark.parametrize("device", {"cpu", DEVICE.type})
def test_betas_accept_list_of_tensors_and_one_cycle_scheduler(device, backend):
    pair = OptimizerPair("AdamW", backend, make_params(dtype=torch.float64))
    beta_tensors = [torch.zeros((), dtype=torch.float64, device=device) for _ in range(2)]
    pair.fused_optimizer.param_groups[0]["betas"] = beta_tensors
    for betas in [(0.5, 0.9), (0.9, 0.9999)]:
        pair.reference_optimizer.param_groups[0]["betas"] = betas
        for tensor, beta in zip(beta_tensors, betas, strict=True):
            tensor.fill_(beta)
        pair.step()
    schedulers = [OneCycleLR(optimizer, 0.1, total_steps=5) for optimizer, _ in pair.get_optimizers_and_params()]
    for _ in range(3):
        pair.step()
        for scheduler in schedulers:
            scheduler.step()


def test_adam_bias_correction_is_accurate_on_first_step(backend):
    param = torch.zeros(3, device=DEVICE)
    param.grad = torch.tensor([1.0, -3.0, 0.7], device=DEVICE)
    fusedopt.Adam([param], lr=1.0, betas=(0.999, 0.9999), eps=0.0, backend=backend).step()
    assert param.tolist() == pytest.approx([-1, 1, -1], rel=4e-7)


@parametrize_optimizers
@pytest.mark.parametrize("alias_target", ["previous_param", "next_param", "same_param", "state"])
def test_gradient_aliasing_param_or_state_falls_back_and_matches_torch(name, alias_target, auto_backend):
    pair = OptimizerPair(name, auto_backend, make_params([(3000,), (3000,), (3000,), (5,)]))
    pair.step(3)
    for _ in range(2):
        set_random_grads(pair.params, pair.reference_params)
        for optimizer, params in pair.get_optimizers_and_params():
            state = next(tensor for tensor in optimizer.state[params[0]].values() if tensor.dim())
            targets = {"previous_param": params[0], "next_param": params[2], "same_param": params[1], "state": state}
            params[1].grad = targets[alias_target].data
        if (name, alias_target) == ("AdamW", "same_param"):  # torch's weight decay would modify the aliased gradient
            pair.reference_params[1].grad = pair.reference_params[1].grad.clone()
        pair.step_with_current_grads()
        assert "shares memory" in pair.fused_optimizer.explain()
    pair.step()
    assert "shares memory" not in pair.fused_optimizer.explain()


def test_disjoint_params_and_gradients_in_one_buffer_stay_fused(backend):
    buffer = randn(64)
    pair = OptimizerPair("RMSprop", backend, [torch.nn.Parameter(chunk) for chunk in buffer[:32].split(16)])
    for param, reference, grad in zip(pair.params, pair.reference_params, buffer[32:].split(16), strict=True):
        param.grad, reference.grad = grad, grad.clone()
    pair.step_with_current_grads()


def test_master_weight_lookups_iterate_over_param_group_once():
    class IterationCountingList(list):
        iteration_count = 0

        def __iter__(self):
            self.iteration_count += 1
            return super().__iter__()

    params = make_params([(2,)] * 50, torch.bfloat16)
    optimizer = fusedopt.SGD(params, rounding="master")
    optimizer.param_groups[0]["params"] = counting_list = IterationCountingList(params)
    assert_equal(list(map(optimizer.master_weight, params)), [p.detach().float() for p in params])
    assert counting_list.iteration_count == 1


def test_max_grad_norm_is_rejected_in_backward_hook():
    params = make_params()
    optimizer_by_param = {p: fusedopt.SGD([p], max_grad_norm=1.0) for p in params}
    initial_params = copy.deepcopy(params)
    for param in params:
        param.register_post_accumulate_grad_hook(lambda p: optimizer_by_param[p].step())
    with pytest.raises(RuntimeError, match="backward hook"):
        sum(p.sum() for p in params).backward()
    assert_equal(params, initial_params)


def flatten_groups(optimizer):
    """Replace each group's parameters with one flat vector, as DeepSpeed does, and set its gradient."""
    for group in optimizer.param_groups:
        group["params"] = [torch.cat([p.detach().flatten() for p in group["params"]]).requires_grad_()]
        set_random_grads(group["params"])


@pytest.mark.parametrize("scenario", ["all_groups", "single_group", "deepcopy", "zero_init", "in_place"])
def test_rowwise_adagrad_rejects_flattened_matrices(scenario):
    bias, matrix = make_params([(12,), (3, 4)])
    if scenario == "zero_init":  # `deepspeed.zero.Init` partitions a parameter before the optimizer is constructed
        matrix.ds_shape, matrix.data = matrix.shape, matrix.data.new_empty(0)
    optimizer = fusedopt.RowWiseAdagrad([{"params": [bias]}, {"params": [matrix]}])
    if scenario == "deepcopy":
        optimizer = copy.deepcopy(optimizer)
    if scenario == "in_place":
        optimizer.state.clear()
        matrix.data = matrix.data.flatten()
        set_random_grads([bias, matrix])
    else:
        flatten_groups(optimizer)
    if scenario == "single_group":
        optimizer.param_groups = optimizer.param_groups[:1]
    params = [group["params"][0] for group in optimizer.param_groups]
    initial_params = copy.deepcopy(params)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"whole rows.*flatten.*DeepSpeed"):
            optimizer.step()
    assert_equal(params, initial_params)


@pytest.mark.parametrize("scenario", ["unchanged", "deepcopy", "matrix_removed", "only_vectors", "elementwise_rule"])
def test_flattening_check_accepts_groups_without_flattened_rows(scenario):
    params = make_params([(5,), (3,) if scenario == "only_vectors" else (3, 4)])
    optimizer = (fusedopt.Adagrad if scenario == "elementwise_rule" else fusedopt.RowWiseAdagrad)(params)
    if scenario in ("only_vectors", "elementwise_rule"):
        flatten_groups(optimizer)
    elif scenario != "unchanged":
        optimizer.param_groups[0]["params"] = copy.deepcopy(params) if scenario == "deepcopy" else params[:1]
    vector_params = optimizer.param_groups[0]["params"][:1]
    reference_params = copy.deepcopy(vector_params)
    set_random_grads(vector_params, reference_params)
    optimizer.step()
    torch.optim.Adagrad(reference_params).step()
    torch.testing.assert_close(vector_params, reference_params)


def test_flattening_check_accepts_group_replaced_by_fewer_matrices():
    original_params, new_params = make_params([(3, 4), (3,), (3, 3), (3,)]), make_params([(2, 3), (2,)])
    optimizer, reference_params = fusedopt.RowWiseAdagrad(original_params), copy.deepcopy(new_params[1:])
    optimizer.param_groups[0]["params"] = new_params
    set_random_grads(new_params[1:], reference_params)
    optimizer.step()
    torch.optim.Adagrad(reference_params).step()
    torch.testing.assert_close(new_params[1:], reference_params)


@pytest.mark.parametrize("name", [*FULL_OPTIONS, "Adam", "RMSpropTF", "ConjugateGradient", "Optimizer"])
def test_help_text_documents_every_constructor_argument(name):
    optimizer_class = getattr(fusedopt, name)
    arguments = inspect.signature(optimizer_class).parameters.keys()
    assert name == "ConjugateGradient" or arguments >= fusedopt.Options.__annotations__.keys()
    help_text = pydoc.render_doc(optimizer_class, renderer=pydoc.plaintext).partition("Method resolution order")[0]
    assert [argument for argument in arguments if f" {argument}: " not in help_text.partition("Args:")[2]] == []


def test_unknown_option_raises_type_error_with_its_name():
    with pytest.raises(TypeError, match="max_grad_nrom"):
        fusedopt.AdamW(make_params(), max_grad_nrom=1.0)


@pytest.mark.parametrize("name", ["AdamW", "ConjugateGradient"])
def test_explain_reports_unfused_params_before_first_step(name):
    tensors = {"contiguous": randn((4, 4)), "strided": randn((4, 4))[:, ::2], "frozen": randn((4, 4))[:, ::2]}
    named_params = [(key, torch.nn.Parameter(tensor, key != "frozen")) for key, tensor in tensors.items()]
    optimizer = getattr(fusedopt, name)(named_params)
    initial_state = copy.deepcopy(optimizer.state)
    assert "Not fused (a view with gaps): parameter 'strided'\n" in optimizer.explain()
    assert ("triton" if DEVICE.type == "cuda" else "cpu") in optimizer.explain().splitlines()[1].split()[4]
    assert optimizer.state == initial_state


def test_explain_reports_overlapping_params_before_first_step():
    buffer = randn(8)
    assert "shares memory" in fusedopt.SGD([torch.nn.Parameter(buffer[:5]), torch.nn.Parameter(buffer[3:])]).explain()


@pytest.mark.parametrize("kernel", [name for name in BACKENDS if name != "torch"])
def test_explicit_kernel_backend_rejects_aliased_gradient_until_it_is_replaced(kernel):
    pair = OptimizerPair("SGD", kernel, make_params([(8,)] * 3))
    pair.step()
    pair.params[1].grad = pair.params[0].data
    for _ in range(3):
        with pytest.raises(RuntimeError, match="shares memory"):
            pair.fused_optimizer.step()
    pair.step()
