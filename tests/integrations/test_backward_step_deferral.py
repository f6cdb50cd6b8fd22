"""`step_in_backward` defers an update to the context's exit if it would be unsafe during backward."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedopt
from fusedopt.integrations.backward_step import DEFAULT_BUCKET_BYTES
from tests.support.backward import (
    FAIL_ON_STEP_WARNINGS,
    NON_REENTRANT,
    REENTRANT,
    BackwardStepPair,
    apply_gate_without_grad,
    apply_layers,
    expect_deferral_warning,
    make_model,
)

pytestmark = FAIL_ON_STEP_WARNINGS


def apply_reentrant_checkpoint(layers, x):
    return checkpoint(apply_layers, layers, x, **REENTRANT)


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: apply_reentrant_checkpoint(model[1:], apply_reentrant_checkpoint(model[:3], x)),
        lambda model, x: apply_layers(model, apply_reentrant_checkpoint(model[2:], x)),
        lambda model, x: apply_reentrant_checkpoint(model[2:], apply_layers(model, x)),
    ],
    ids=["overlapping_segments", "checkpointed_call_first", "checkpointed_call_last"],
)
def test_reentrant_checkpointing_defers_all_updates(forward):
    with expect_deferral_warning("use_reentrant=False"):
        assert not BackwardStepPair(forward).step(2)


class RecomputeFunction(torch.autograd.Function):
    """Reentrant checkpointing as a custom function, which `step_in_backward` cannot identify in the graph."""

    @staticmethod
    def forward(ctx, layers, x):
        ctx.layers, ctx.x = layers, x.detach().requires_grad_()
        return apply_layers(layers, x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            apply_layers(ctx.layers, ctx.x).backward(grad)
        return None, ctx.x.grad


def test_nested_backward_defers_remaining_updates():
    pair = BackwardStepPair(lambda model, x: model[3](RecomputeFunction.apply(model[:3], apply_layers(model[:3], x))))
    assert pair.step(2) == {"3.weight", "3.bias"}
    assert "inside another" in pair.optimizer.explain()


def multiply_by_weight_copy(grad, weight):
    weight_copy = grad.new_empty(4, 4)
    weight_copy[:] = weight
    return grad @ weight_copy


@torch.library.custom_op("fusedopt_tests::multiply_into", mutates_args=["out"])
def multiply_into(grad: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    torch.mm(grad, weight, out=out)


def multiply_with_custom_op(grad, weight):
    multiply_into(grad, weight, out := torch.empty_like(grad))
    return out


def make_hook_registrar(compute_grad):
    """Return a `read_weight` function, which registers a hook that calls `compute_grad(grad, layer.weight)`."""

    def register_read_hook(layer, x):
        x.register_hook(lambda grad: compute_grad(grad, layer.weight))
        return x

    return register_read_hook


HOOK_READS = {
    "matmul": torch.matmul,
    "copy": multiply_by_weight_copy,
    "custom_op": multiply_with_custom_op,
    "vjp": lambda grad, weight: torch.func.vjp(torch.matmul, grad, weight)[1](grad)[0],
    "new_tensor": lambda grad, weight: grad @ grad.new_tensor(weight.detach()),
    "dlpack": lambda grad, weight: grad @ torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight)),
    "variable": lambda grad, weight: grad @ torch.autograd.Variable(weight),
    "tolist": lambda grad, weight: grad * weight.tolist()[0][0],
}


@pytest.mark.parametrize(
    "read_weight",
    [
        lambda layer, x: checkpoint(lambda x: x @ layer.weight.detach(), x, **NON_REENTRANT),
        lambda layer, x: checkpoint(apply_gate_without_grad, layer, x, **NON_REENTRANT),
        lambda layer, x: RecomputeFunction.apply([layer], x),
        *map(make_hook_registrar, HOOK_READS.values()),
    ],
    ids=["detach", "no_grad", "custom_function", *HOOK_READS],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_weight_read_outside_graph_raises_once_and_then_defers_updates(read_weight):
    pair = BackwardStepPair(lambda model, x: apply_layers(model[1:], read_weight(model[3], model[0](x))))
    with pair.expect_partial_step(r"read parameter '3\.(weight|bias)' after"):
        pair.step()
    with expect_deferral_warning("read a weight"):
        pair.step(2)


def make_saved_tensors_hooks():
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach)


@pytest.mark.parametrize(
    "make_alias",
    [torch.Tensor.detach, lambda weight: weight.data, lambda weight: weight.data.t()],
    ids=["detach", "data", "transposed_data"],
)
@pytest.mark.parametrize(
    "make_context", [contextlib.nullcontext, make_saved_tensors_hooks], ids=["no_hooks", "saved_tensors_hooks"]
)
def test_weight_with_saved_detached_alias_is_deferred(make_alias, make_context):
    def forward(model, x):
        with make_context():
            return apply_layers(model[1:], model[0](x) @ make_alias(model[3].weight))

    updated_names = BackwardStepPair(forward).step(2)
    assert "3.weight" not in updated_names
    assert "2.weight" in updated_names


def test_weight_frozen_during_one_forward_call_is_deferred():
    def forward(model, x):
        x = model[3].requires_grad_(False)(model[0](x))
        return apply_layers(model.requires_grad_()[1:], x)

    assert "3.weight" not in BackwardStepPair(forward).step(2)


def test_read_barrier_allows_access_to_shape_and_dtype():
    def forward(model, x):
        x, weight = model[0](x), model[3].weight
        x.register_hook(lambda grad: grad.to(weight).type_as(weight) + weight.new_zeros(4) + torch.ones_like(weight)[0])
        return apply_layers(model[1:], x)

    assert "3.weight" in BackwardStepPair(forward).step(2)


def test_aliased_and_duplicate_params_are_deferred():
    def make_aliased_model():
        model = make_model()
        model[3].weight.data = model[1].weight.data
        return model

    pair = BackwardStepPair(model_factory=make_aliased_model)
    for optimizer, model in pair.get_optimizers_and_models():
        optimizer.param_groups[0]["params"].append(model[2].weight)
    assert pair.step(2) & {"1.weight", "2.weight", "3.weight", "3.bias"} == {"3.bias"}


@pytest.mark.parametrize("prior_step_count", [0, 2], ids=["first_step", "third_step"])
@pytest.mark.parametrize("make_alias", [lambda tensor: tensor, torch.Tensor.detach], ids=["same_tensor", "detach"])
def test_params_with_shared_state_are_deferred(prior_step_count, make_alias):
    pair = BackwardStepPair(name="Adagrad")
    for _ in range(prior_step_count):
        pair.step()
    for optimizer, model in pair.get_optimizers_and_models():
        optimizer.state[model[1].weight]["sum"] = make_alias(optimizer.state[model[3].weight]["sum"])
    assert pair.step(2) & {"1.weight", "2.weight", "3.weight"} == {"2.weight"}


def test_compiled_autograd_defers_all_updates():
    from torch._dynamo import compiled_autograd

    def run_compiled_backward(loss):
        with compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()

    with expect_deferral_warning("compiled autograd"):
        BackwardStepPair().step(backward=run_compiled_backward)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("option", ["retain_graph", "create_graph"])
def test_retained_graph_defers_updates_to_next_backward(option):
    with expect_deferral_warning("retained"):
        assert BackwardStepPair().step(2, lambda loss: (loss.backward(**{option: True}), (2 * loss).backward()))


def test_backward_on_other_thread_defers_all_updates():
    def run_backward_in_thread(loss):
        thread = threading.Thread(target=loss.backward)
        thread.start()
        thread.join()

    assert not BackwardStepPair().step(backward=run_backward_in_thread)


def test_overridden_step_defers_all_updates():
    class ClippedAdamW(fusedopt.AdamW):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
            super().step()

    with expect_deferral_warning("overridden"):
        BackwardStepPair(optimizer_class=ClippedAdamW).step(2)


def test_model_smaller_than_bucket_bytes_defers_all_updates():
    pair = BackwardStepPair(bucket_bytes=DEFAULT_BUCKET_BYTES)
    assert not pair.step(2)
    assert "fit in one bucket" in pair.optimizer.explain()
