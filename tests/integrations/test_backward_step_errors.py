"""`step_in_backward` rejects unsupported usage before any update, and reports a step that an error left partial."""

import contextlib
import gc
import itertools
import sys
import types
import warnings

import pytest
import torch
from torch import nn

import fusedopt
from fusedopt.integrations import wrappers
from fusedopt.tensors.torch_internals import ENGINE_ENTRY_POINT
from tests.support import DEVICE, take_snapshot
from tests.support.backward import FAIL_ON_STEP_WARNINGS, BackwardStepPair, apply_layers

pytestmark = FAIL_ON_STEP_WARNINGS
GRAD_ACCESS = r"\.grad of parameter '\d\.(weight|bias)' was accessed"


@pytest.mark.parametrize(
    ("option", "value"), [("max_grad_norm", 1), ("error_if_unused", True), ("differentiable", True)]
)
def test_step_in_backward_rejects_options_that_require_all_gradients(option, value):
    pair = BackwardStepPair(**{option: value})
    with pair.expect_error_without_update(f"{option} needs all gradients"), pair.make_step_context():
        pytest.fail(f"__enter__ did not raise for {option}={value}")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scale_inside_context", [False, True])
def test_step_in_backward_rejects_loss_scaled_by_grad_scaler(fused, scale_inside_context):
    pair = BackwardStepPair(fused=fused)
    pair.step()  # caches the result of the search for `GradScaler` instances before `scaler` exists
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=300.0)
    scaled_loss = None if scale_inside_context else scaler.scale(pair.compute_loss()) / 2
    with pair.expect_error_without_update("GradScaler"), pair.make_step_context():
        (scaler.scale(pair.compute_loss()) if scale_inside_context else scaled_loss).backward()
    assert pair.step(backward=lambda loss: (loss * torch.tensor(0.5, device=DEVICE)).backward())
    assert pair.step(backward=lambda loss: torch.amp.GradScaler(enabled=False).scale(loss).backward())


def test_step_in_backward_accepts_factor_equal_to_scale_of_unused_grad_scaler():
    pair, scaler = BackwardStepPair(), torch.amp.GradScaler(DEVICE.type, init_scale=2.0)
    scaler.scale(torch.ones((), device=DEVICE))  # creates the scale tensor
    assert pair.step(2, lambda loss: (loss * torch.tensor(2.0, device=DEVICE)).backward())


def test_step_in_backward_finds_grad_scaler_if_reference_counts_are_deferred(monkeypatch):
    """On free-threaded Python, a new instance does not change the reference count of its class."""
    monkeypatch.setattr(wrappers, "HAS_DEFERRED_REFERENCE_COUNTS", True)
    monkeypatch.setattr(wrappers, "sys", types.SimpleNamespace(getrefcount=lambda _: 1))
    monkeypatch.setattr(wrappers, "_scaler_finder", wrappers._InstanceFinder(torch.amp.GradScaler))
    pair = BackwardStepPair()
    pair.step()
    scaler = torch.amp.GradScaler(DEVICE.type)
    with pair.expect_error_without_update("GradScaler"), pair.make_step_context():
        (scaler.scale(pair.compute_loss()) / 2).backward()


def test_step_in_backward_rejects_grad_scaler_after_gc_freeze():
    pair, scaler = BackwardStepPair(), type("CustomScaler", (torch.amp.GradScaler,), {})(DEVICE.type)
    gc.freeze()
    try:
        with pair.expect_error_without_update("GradScaler"), pair.make_step_context():
            scaler.scale(pair.compute_loss()).backward()
    finally:
        gc.unfreeze()


def test_step_in_backward_rejects_invalid_arguments_and_nesting_on_same_params():
    pair = BackwardStepPair()
    with pytest.raises(TypeError, match="takes the model"):
        pair.optimizer.step_in_backward(pair.model.parameters())
    with pytest.raises(ValueError, match="bucket_bytes"):
        pair.optimizer.step_in_backward(pair.model, bucket_bytes=-1)
    for inner_optimizer in (pair.optimizer, fusedopt.SGD(pair.model[0].parameters())):
        with (
            pair.expect_error_without_update("already inside"),
            pair.make_step_context(),
            inner_optimizer.step_in_backward(pair.model),
        ):
            pass
    assert pair.step(backward=lambda loss: (pair.optimizer.zero_grad(), loss.backward()))


@pytest.mark.parametrize(
    ("grad_operation", "match"),
    [
        (lambda pair: pair.compute_loss().backward(), "called twice"),
        (lambda pair: pair.optimizer.step(), "takes the step itself"),
        (lambda pair: pair.optimizer.zero_grad(), GRAD_ACCESS),
        (lambda pair: pair.model[3].zero_grad(), GRAD_ACCESS),
        (lambda pair: nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1), GRAD_ACCESS),
        (lambda pair: nn.utils.clip_grad_norm_(pair.model[3].parameters(), 0.1), GRAD_ACCESS),
        (lambda pair: [p.grad.data.clamp_(max=0) for p in pair.model.parameters() if p.grad is not None], GRAD_ACCESS),
        (lambda pair: setattr(pair.model[3].bias, "grad", None), GRAD_ACCESS),
        (lambda pair: delattr(pair.model[3].bias, "grad"), GRAD_ACCESS),
        (lambda pair: pair.model[3].bias._grad, GRAD_ACCESS),
    ],
    ids=["backward", "step", "zero_grad", "zero_layer", "clip", "clip_layer", "clamp", "assign", "delete", "_grad"],
)
def test_gradient_operation_after_backward_inside_context_raises(grad_operation, match):
    pair = BackwardStepPair()
    with pair.expect_partial_step(match):
        pair.step(backward=lambda loss: (loss.backward(), grad_operation(pair)))
    assert pair.step()


def clamp_grads(params):
    for param in params:
        if param.grad is not None:
            param.grad.clamp_(-0.01, 0.01)


def register_accumulator_hooks(model):
    nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in model.parameters()]
    for param, node in zip(model.parameters(), nodes, strict=True):
        node.register_hook(lambda *_, param=param: clamp_grads([param]))
    return nodes


def register_later_hook(model):
    return model[1].bias.register_hook(lambda _: clamp_grads(model[3].parameters()))


def register_engine_callback(model):
    engine = torch.autograd.Variable._execution_engine
    return model[3].bias.register_hook(lambda _: engine.queue_callback(lambda: clamp_grads(model.parameters())))


@pytest.mark.parametrize("register_hooks", [register_accumulator_hooks, register_later_hook, register_engine_callback])
def test_hook_that_accesses_applied_gradient_raises(register_hooks):
    pair = BackwardStepPair()
    _accumulators = register_hooks(pair.model)  # a parameter references its accumulation node only weakly
    with pair.expect_partial_step(GRAD_ACCESS):
        pair.step()


def test_hook_that_assigns_data_of_updated_weight_raises():
    pair = BackwardStepPair()
    pair.model[0].bias.register_hook(lambda _: setattr(pair.model[3].bias, "data", torch.zeros(4, device=DEVICE)))
    with pair.expect_partial_step("after step_in_backward had updated it"):
        pair.step()


def test_updated_weight_keeps_its_strides_during_backward():
    pair, layouts = BackwardStepPair(), []
    weight = pair.model[3].weight
    pair.model[0].bias.register_hook(lambda _: layouts.append((weight.is_contiguous(), weight.stride())))
    assert "3.weight" in pair.step()
    assert layouts == [(True, (4, 1))]


def test_gradient_alias_from_tensor_hook_can_be_modified_after_backward():
    pair, aliases = BackwardStepPair(), []
    for _, model in pair.get_optimizers_and_models():
        model[3].bias.register_hook(lambda grad: aliases.append(grad.detach()))
    assert "3.bias" not in pair.step(backward=lambda loss: (loss.backward(), aliases.pop().mul_(0.1)))


def test_interrupt_at_any_call_leaves_model_and_optimizer_usable():
    """A signal can arrive at any call. Each iteration raises `KeyboardInterrupt` one call later than the last."""
    pair, entry_point = BackwardStepPair(bucket_bytes=160), getattr(torch.autograd, ENGINE_ENTRY_POINT)
    pair.step()

    def raise_interrupt(frame, event, argument):
        if frame.f_globals["__name__"].startswith("fusedopt.integrations") and next(call_indices) == interrupt_index:
            raise KeyboardInterrupt

    for interrupt_index in itertools.count():  # noqa: B007
        call_indices, loss, previous_trace = itertools.count(), pair.compute_loss(), sys.gettrace()
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(KeyboardInterrupt):
            sys.settrace(raise_interrupt)
            try:
                with pair.make_step_context():
                    loss.backward()
            finally:
                sys.settrace(previous_trace)
            break
        del loss
        assert getattr(torch.autograd, ENGINE_ENTRY_POINT) is entry_point
        pair.synchronize_reference()
        assert pair.step()
    assert interrupt_index > 50


@pytest.mark.parametrize("error_type", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_exception_during_backward_warns_about_partial_step(error_type):
    def raise_error(_):
        raise error_type("injected error")

    def forward(model, x):
        x = apply_layers(model[:2], x)
        x.register_hook(raise_error)
        return apply_layers(model[2:], x)

    pair = BackwardStepPair(forward, bucket_bytes=70)
    initial_weights = take_snapshot(pair.optimizer)[0]
    with pytest.warns(RuntimeWarning, match="partial.* 4 of 8"), pytest.raises(error_type, match="injected error"):
        pair.step()
    assert list(map(torch.equal, initial_weights, pair.model.parameters())) == [True] * 4 + [False] * 4
    pair.synchronize_reference()
    pair.forward = apply_layers
    assert pair.step(2)
