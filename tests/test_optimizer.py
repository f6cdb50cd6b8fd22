"""The `Optimizer` interface: parameter groups, schedulers, hooks, `grads=`, `explain()` and argument validation."""

import pytest
import torch
from torch.optim import lr_scheduler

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
    randn,
    run_python,
    set_random_grads,
)


@parametrize_optimizers
def test_step_applies_per_group_options(name, backend):
    group_options = [
        {"lr": 0.03},
        {"weight_decay": 0},
        {"maximize": True},
        {"momentum": 0} if "momentum" in FULL_OPTIONS[name] else {"eps": 0.1},
    ]

    def make_groups(params):
        return [{"params": [param], **options} for param, options in zip(params, group_options, strict=True)]

    OptimizerPair(name, backend, groups=make_groups).step(3)


@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2),
    ],
    ids=["OneCycleLR", "CyclicLR"],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_step_uses_scheduled_lr_and_momentum(name, make_scheduler, backend):
    pair = OptimizerPair(name, backend)
    schedulers = [make_scheduler(optimizer) for optimizer, _ in pair.get_optimizers_and_params()]
    for _ in range(5):
        pair.step()
        for scheduler in schedulers:
            scheduler.step()


@parametrize_optimizers
@pytest.mark.parametrize(("shape", "device"), [((), DEVICE), ((1,), DEVICE), ((), "cpu")], ids=["0d", "1d", "cpu"])
def test_tensor_lr_is_read_at_each_step(name, shape, device, backend):
    pair = OptimizerPair(name, backend)
    pair.fused_optimizer.param_groups[0]["lr"] = torch.zeros(shape, device=device)
    for lr in (0.125, 0.5, 0.25):
        pair.fused_optimizer.param_groups[0]["lr"].fill_(lr)
        pair.reference_optimizer.param_groups[0]["lr"] = lr
        pair.step()
        pair.fused_optimizer.load_state_dict(pair.fused_optimizer.state_dict())  # replaces the `lr` tensor with a copy


@parametrize_optimizers
def test_step_reads_hyperparameters_from_device_scalars(name, backend, monkeypatch):
    """`_convert_scalar` is patched because it would convert CPU tensors to Python numbers."""
    monkeypatch.setattr(fusedopt.compiler.hyperparameters, "_convert_scalar", lambda value, differentiable: value)
    pair = OptimizerPair(name, backend, groups=lambda params: [{"params": params[:2]}, {"params": params[2:]}])
    fused_group, reference_group = pair.fused_optimizer.param_groups[1], pair.reference_optimizer.param_groups[1]
    fused_group["lr"] = torch.zeros((), device=DEVICE)
    fused_group["weight_decay"] = torch.zeros((), device=DEVICE, dtype=torch.float64)
    for value in (0.125, 0.25):
        for key in ("lr", "weight_decay"):
            fused_group[key].fill_(value)
            reference_group[key] = value
        pair.step()


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "RMSpropTF", "Adagrad", "Adam", "AdamW"])
def test_step_calls_each_hook_once(name):
    optimizer, hook_calls = getattr(fusedopt, name)(make_params()), []
    optimizer.register_step_pre_hook(lambda *_: hook_calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: hook_calls.append("post"))
    optimizer.step()
    assert hook_calls == ["pre", "post"]


def test_closure_runs_with_grad_mode_enabled(backend):
    (param,) = make_params([(3,)])
    initial_param = param.detach().clone()

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        loss = fusedopt.SGD([param], lr=0.5, backend=backend).step(closure)
    assert_close([loss, param], [initial_param.sum(), initial_param - 0.5])


@pytest.mark.parametrize("use_flat_buffer", [False, True])
def test_backward_detects_params_modified_by_step(use_flat_buffer, backend):
    params = make_params([(8,), (8,)])
    if use_flat_buffer:
        torch.nn.utils.vector_to_parameters(randn((16,)), params)
    loss = params[1].square().sum()
    set_random_grads(params)
    fusedopt.RMSprop(params, backend=backend).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_step_accepts_named_grads_from_torch_func(backend):
    model, inputs = torch.nn.Linear(4, 3).to(DEVICE), randn((5, 4))

    def compute_loss(named_params):
        return torch.func.functional_call(model, named_params, inputs).square().sum()

    reference_params = clone_params(model.parameters())
    fused_optimizer = fusedopt.RMSprop(model.named_parameters(), backend=backend)
    reference_optimizer = torch.optim.RMSprop(reference_params)
    for _ in range(2):
        grads = torch.func.grad(compute_loss)(dict(model.named_parameters()))
        fused_optimizer.step(grads=grads)
        for reference_param, grad in zip(reference_params, grads.values(), strict=True):
            reference_param.grad = grad.detach()
        reference_optimizer.step()
    assert_close(model.parameters(), reference_params)
    assert model.weight.grad is None


@pytest.mark.parametrize(
    ("invalid_grads", "error_type", "message"),
    [
        ({"c": torch.ones(2)}, ValueError, r"does not have: \['c'\]"),
        ({"b": torch.ones(3)}, ValueError, r"'b' has shape \(3,\), expected \(2,\)"),
        ({"b": torch.ones(2, device="meta")}, ValueError, "'b' is on meta"),
        ({"b": torch.ones(2, dtype=torch.int32)}, TypeError, "'b' has dtype torch.int32"),
        ({"b": [1.0, 1.0]}, TypeError, "'b' is a list"),
    ],
)
def test_step_rejects_invalid_named_grads_without_side_effects(invalid_grads, error_type, message):
    params = make_params([(2,), (2,)])
    initial_params = clone_params(params)
    optimizer = fusedopt.RMSprop(zip("ab", params, strict=True))
    with pytest.raises(error_type, match=message):
        optimizer.step(grads={"a": randn((2,)), **invalid_grads})
    assert_equal(params, initial_params)
    assert not optimizer.state


def test_grads_argument_requires_named_parameters():
    with pytest.raises(ValueError, match="named_parameters"):
        fusedopt.SGD(make_params()).step(grads={})


def test_error_if_unused_lists_each_trainable_param_without_gradient():
    params = make_params()
    params[3].requires_grad_(False)
    initial_params = clone_params(params)
    optimizer = fusedopt.SGD(zip("abcd", params, strict=True), error_if_unused=True)
    set_random_grads(params, skip=(0, 2))
    with pytest.raises(RuntimeError, match=r"for parameter 'a', parameter 'c'\. "):
        optimizer.step()
    assert_equal(params, initial_params)


def test_explain_reports_one_row_per_bucket(backend):
    params = make_params([(10, 100), (24,)]) + make_params([(8,)], torch.float16)
    optimizer = fusedopt.RMSprop(params, momentum=0.9, backend=backend)
    assert "no step" in optimizer.explain()
    set_random_grads(params)
    optimizer.step()
    _, fp32_row, fp16_row = map(str.split, optimizer.explain().splitlines()[:3])
    launch_count = "-" if backend == "torch" else "1"
    assert fp32_row[:7] == [str(DEVICE), "float32", "2", "1,024", backend, launch_count, "8,192"]
    assert fp16_row[1:9] == ["float16", "(state", "float32)", "1", "8", backend, launch_count, "64"]


def test_auto_backend_selects_kernel_by_device_type(launches, cpu_calls):
    OptimizerPair("SGD", "auto").step()
    assert (len(launches), len(cpu_calls)) == ((1, 0) if DEVICE.type == "cuda" else (0, 1))


def test_forced_backend_raises_with_fallback_reason():
    non_dense_param = torch.nn.Parameter(randn((4, 4))[:, ::2])
    set_random_grads([non_dense_param])
    with pytest.raises(RuntimeError, match="cannot process parameter 0 of group 0: a view with gaps"):
        fusedopt.SGD([non_dense_param], backend="triton").step()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("SGD", {"backend": "cuda"}, "backend must be one of"),
        ("SGD", {"backend": "inductor"}, "got 'inductor'"),
        ("SGD", {"state_dtype": torch.int32}, "state_dtype"),
        ("RMSprop", {"initial_square_avg": -1}, "initial_square_avg"),
        ("RMSpropTF", {"caution": True}, "caution"),
        ("RMSpropTF", {"corrected_weight_decay": True}, "corrected_weight_decay"),
        ("Adagrad", {"delayed": True}, "requires eps_in_sqrt"),
    ],
)
def test_constructor_rejects_invalid_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(fusedopt, name)(make_params(), **options)


@pytest.mark.parametrize(
    "invalid_options", [{"delayed": True}, {"initial_accumulator_value": -1}, {"backend": "torch"}], ids=str
)
def test_add_param_group_rejects_invalid_options_without_adding_group(invalid_options):
    optimizer = fusedopt.Adagrad(make_params(), **FULL_OPTIONS["Adagrad"])
    with pytest.raises(ValueError, match=next(iter(invalid_options))):
        optimizer.add_param_group({"params": make_params(), **invalid_options})
    assert len(optimizer.param_groups) == 1


def test_step_runs_without_triton_unless_triton_backend_is_forced():
    script = """
import sys
sys.modules["triton"] = None
import torch, fusedopt
param = torch.ones(3, requires_grad=True)
param.sum().backward()
fusedopt.SGD([param], lr=0.5).step()
try:
    fusedopt.SGD([param], backend="triton").step()
except RuntimeError as error:
    print(param.tolist(), error)
"""
    output = run_python("-c", script)
    assert "[0.5, 0.5, 0.5] backend='triton' cannot process parameter 0 of group 0: Triton is not" in output
