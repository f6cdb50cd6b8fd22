"""`step_in_backward` gives the same result as `backward(); step(); zero_grad()` on an identical model."""

import contextlib
import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedopt
from fusedopt.runtime.bucket import Bucket
from tests.support import DEVICE, FULL_OPTIONS, assert_close, assert_equal, parametrize_optimizers
from tests.support.backward import (
    FAIL_ON_STEP_WARNINGS,
    NON_REENTRANT,
    BackwardStepPair,
    apply_layer_with_late_bias,
    apply_layers,
    make_batch,
    make_model,
)

pytestmark = FAIL_ON_STEP_WARNINGS


@parametrize_optimizers
def test_step_in_backward_matches_regular_step_and_torch(name, backend):
    pair, torch_model = BackwardStepPair(name=name, backend=backend, bucket_bytes=160), make_model()
    torch_optimizer = getattr(torch.optim, name)(torch_model.parameters(), **FULL_OPTIONS[name])
    for _ in range(2):
        pair.compute_loss(torch_model).backward()
        torch_optimizer.step()
        torch_optimizer.zero_grad()
        assert pair.step() == {"3.weight", "3.bias", "2.weight", "2.bias"}
    assert_close(pair.model.parameters(), torch_model.parameters())


@pytest.mark.parametrize("rounding", ["stochastic", "master"])
def test_rounding_is_independent_of_bucket_assignment(rounding, backend):
    pair = BackwardStepPair(
        model_factory=lambda: make_model(torch.bfloat16), backend=backend, rounding=rounding, bucket_bytes=80
    )
    assert pair.step(2)


def test_tied_weight_is_updated_during_backward():
    def make_tied_model():
        model = make_model()
        model[3].weight = model[1].weight
        return model

    assert "1.weight" in BackwardStepPair(model_factory=make_tied_model).step(2)


def test_gradient_accumulation_updates_params_unused_by_last_microbatch():
    pair = BackwardStepPair(lambda model, x: apply_layers(model[:2], x))
    for step in range(2):
        for model in (pair.model, pair.reference_model):
            apply_layers(model[1:3], make_batch(10 + step)).sum().backward()
        assert {"1.weight", "1.bias"} <= pair.step()
    assert [len(pair.optimizer.state.get(layer.weight, ())) > 0 for layer in pair.model] == [True, True, True, False]


def test_bucket_bytes_counts_indices_and_values_of_sparse_gradients():
    def make_embeddings():
        torch.manual_seed(0)
        return nn.ModuleList(nn.Embedding(100, 4, sparse=True) for _ in range(4)).to(DEVICE)

    def forward(model, x):
        return sum(embedding(row_indices) * x for embedding in model)

    row_indices = torch.tensor([1, 7, 1], device=DEVICE)
    grad_bytes = len(row_indices) * (8 + 4 * 4)  # one int64 index and four fp32 values per nonzero
    pair = BackwardStepPair(forward, "Adagrad", make_embeddings, bucket_bytes=2 * grad_bytes, weight_decay=0)
    assert pair.step(2) == {"3.weight", "2.weight"}


@pytest.mark.parametrize("name", ["Adagrad", "RowWiseAdagrad"])
def test_bf16_sparse_embeddings_and_dense_layer_are_updated_during_backward(name, backend):
    def make_mixed_model():
        torch.manual_seed(0)
        layers = [nn.Embedding(9, 4, sparse=True), nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4)]
        return nn.ModuleList(layers).to(DEVICE, torch.bfloat16)

    def forward(model, x):
        return model[2](model[0](row_indices) * model[1](row_indices) * x)

    row_indices = torch.randint(5, (40, 3), device=DEVICE)
    pair = BackwardStepPair(
        forward, "Adagrad", make_mixed_model, optimizer_class=getattr(fusedopt, name), weight_decay=0, backend=backend
    )
    assert len(pair.step(2)) == 3


def test_step_in_backward_supports_int8_state(backend):
    pair = BackwardStepPair(model_factory=lambda: make_model(torch.bfloat16), state_dtype="int8", backend=backend)
    assert pair.step(3)


def test_step_in_backward_supports_python_scalar_in_checkpointed_region():
    def apply_scaled_layer(layer, x):
        y = (x @ layer.weight) * 0.5 + layer.bias
        return y, y.softmax(-1)

    def forward(model, x):
        for layer in model:
            x = checkpoint(apply_scaled_layer, layer, x, **NON_REENTRANT)[0]
        return x

    assert BackwardStepPair(forward).step(2)


def apply_checkpointed(layers, x):
    return checkpoint(apply_layers, layers, x, **NON_REENTRANT)


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: apply_checkpointed(model[2:], apply_checkpointed(model[:2], x)),
        lambda model, x: apply_checkpointed(model[1:], apply_checkpointed(model[:3], x)),
        lambda model, x: checkpoint(
            lambda x: apply_checkpointed(model[2:], apply_layers(model[:2], x)), x, **NON_REENTRANT
        ),
        lambda model, x: checkpoint(apply_layer_with_late_bias, model[3], apply_layers(model[:3], x), **NON_REENTRANT)[
            0
        ],
    ],
    ids=["disjoint_segments", "overlapping_segments", "nested_segments", "bias_read_by_recomputation"],
)
def test_non_reentrant_checkpointing_allows_updates_during_backward(forward):
    assert {"3.weight", "3.bias", "2.weight"} <= BackwardStepPair(forward).step(2)


def test_step_in_backward_matches_regular_step_on_random_graphs():
    """Layers are repeated, skipped, detached and checkpointed. `bucket_bytes` and the microbatch count vary."""
    rng, layer_calls = random.Random(0), []
    operations = [
        lambda layer, x: layer(x).tanh(),
        lambda layer, x: x + layer.bias,
        lambda layer, x: x + layer(x).sin(),
        lambda layer, x: apply_checkpointed([layer], x),
        lambda layer, x: checkpoint(apply_layer_with_late_bias, layer, x, **NON_REENTRANT)[0],
        lambda layer, x: x @ layer.weight.data,
    ]

    def forward(model, x):
        for operation, layer_index in layer_calls:
            x = operation(model[layer_index], x)
        return x

    pair, updated_count = BackwardStepPair(forward), 0
    for _ in range(150):
        for is_last_microbatch in [False] * rng.randrange(2) + [True]:
            layer_calls[:] = [(rng.choice(operations), rng.randrange(4)) for _ in range(rng.randrange(1, 7))]
            if not is_last_microbatch:
                pair.compute_loss(pair.model).backward()
                pair.compute_loss(pair.reference_model).backward()
        pair.bucket_bytes = rng.choice([0, 20, 80, 160])
        updated_count += len(pair.step())
    assert updated_count > 150


@pytest.mark.parametrize("is_single_graph", [False, True], ids=["two_graphs", "single_graph"])
def test_compiled_model_is_updated_during_backward(is_single_graph):
    torch.compiler.reset()
    apply_compiled = torch.compile(apply_layers, backend="aot_eager", fullgraph=True)

    def apply_two_graphs(model, x):
        return apply_compiled(model[2:], checkpoint(apply_compiled, model[:2], x, **NON_REENTRANT))

    pair = BackwardStepPair(apply_compiled if is_single_graph else apply_two_graphs)
    with pair.make_step_context():  # the first call compiles inside the context
        pair.compute_loss().backward()
    pair.step_reference_and_compare()
    assert len(pair.step()) >= 4


def test_step_in_backward_inside_compiled_function_updates_during_backward():
    torch.compiler.reset()
    pair = BackwardStepPair()

    @torch.compile(backend="aot_eager")
    def run_training_step(x):
        loss = apply_layers(pair.model, x).square().sum()
        with pair.optimizer.step_in_backward(pair.model, bucket_bytes=0):
            loss.backward()

    for step in range(3):
        run_training_step(make_batch(step))
        assert "during backward: 7 of 8" in pair.optimizer.explain()
        pair.step_reference_and_compare()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("use_tensor_lr", [False, True])
def test_scheduler_step_works_after_context_and_raises_inside_it(use_tensor_lr):
    pair = BackwardStepPair(name="SGD")
    optimizers = pair.optimizer, pair.reference_optimizer
    if use_tensor_lr:
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9) for optimizer in optimizers]
    for _ in range(4):
        assert pair.step()
        for scheduler in schedulers:
            scheduler.step()
    with pair.expect_partial_step("Step the scheduler after the block"):
        pair.step(backward=lambda loss: (loss.backward(), schedulers[0].step()))


def test_user_grad_hooks_run_before_update_even_if_registered_after_first_step():
    pair = BackwardStepPair()
    pair.step()
    for param in [*pair.model.parameters(), *pair.reference_model.parameters()]:
        param.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.clamp(-0.1, 0.1) + p))
    for model in (pair.model, pair.reference_model):
        model[2].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    assert len(pair.step(2)) == 6


def test_edit_of_gradient_that_is_still_pending_takes_effect():
    def run_backward_and_halve_grad(loss):
        loss.backward()
        next(models)[0].weight.grad.div_(2)

    pair = BackwardStepPair(bucket_bytes=160)
    models = itertools.cycle([pair.model, pair.reference_model])
    assert len(pair.step(2, run_backward_and_halve_grad)) == 4


@pytest.mark.parametrize("make_alias", [lambda grad: grad, torch.Tensor.detach, lambda grad: grad.view(-1)])
def test_gradient_that_hook_keeps_is_deferred_so_that_later_edit_takes_effect(make_alias):
    def run_backward_and_halve_grad(loss):
        loss.backward()
        kept_grads.pop().div_(2)

    pair, kept_grads = BackwardStepPair(), []
    for model in (pair.model, pair.reference_model):
        model[3].weight.register_post_accumulate_grad_hook(lambda p: kept_grads.append(make_alias(p.grad)))
    assert pair.step(2, run_backward_and_halve_grad) & {"3.weight", "3.bias", "2.weight"} == {"3.bias", "2.weight"}


def test_parameter_subclass_is_updated_during_backward_and_keeps_its_class():
    class TaggedParameter(nn.Parameter):
        pass

    model = make_model()
    model[3].weight = TaggedParameter(model[3].weight.detach())
    optimizer = fusedopt.SGD(model.parameters())
    with optimizer.step_in_backward(model, bucket_bytes=0):
        apply_layers(model, make_batch(0)).sum().backward()
    assert "during backward: 7 of 8" in optimizer.explain()
    assert type(model[3].weight) is TaggedParameter


def test_nested_contexts_of_two_optimizers_match_single_optimizer():
    pair = BackwardStepPair(name="SGD")
    submodules = pair.model[:2], pair.model[2:]
    optimizers = [fusedopt.SGD(submodule.parameters(), **FULL_OPTIONS["SGD"]) for submodule in submodules]
    for _ in range(2):
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                stack.enter_context(optimizer.step_in_backward(pair.model, bucket_bytes=0))
            pair.compute_loss().backward()
        assert all("during backward: 3 of 4" in optimizer.explain() for optimizer in optimizers)
        pair.compute_loss(pair.reference_model).backward()
        pair.reference_optimizer.step()
        pair.reference_optimizer.zero_grad()
    assert_equal(list(pair.model.parameters()), list(pair.reference_model.parameters()))


def test_backward_with_inputs_argument_updates_only_those_params():
    pair = BackwardStepPair()
    with pair.make_step_context():
        pair.compute_loss().backward(inputs=list(pair.model[1:3].parameters()))
    assert "during backward: 3 of 8" in pair.optimizer.explain()
    pair.step_reference_and_compare(lambda loss: loss.backward(inputs=list(pair.reference_model[1:3].parameters())))


@pytest.mark.gpu
def test_multi_device_model_is_updated_from_per_device_autograd_threads():
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]

    def make_multi_device_model():
        return nn.ModuleList(make_model().to(device) for device in devices)

    def forward(model, x):
        return sum(apply_layers(layers, x.to(layers[0].bias.device)).cpu() for layers in model)

    pair = BackwardStepPair(forward, model_factory=make_multi_device_model, bucket_bytes=80)
    assert len(pair.step(3)) >= 8


@pytest.mark.gpu
def test_update_runs_on_stream_that_produced_gradient(monkeypatch):
    side_stream, update_params, stream_by_param = torch.cuda.Stream(), Bucket.update_params, {}

    def forward(model, x):
        x = apply_layers(model[:2], x)
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            x = apply_layers(model[2:], x)
        torch.cuda.current_stream().wait_stream(side_stream)
        return x

    def record_stream(bucket, launch_inputs, params):
        stream_by_param.update(dict.fromkeys(params, torch.cuda.current_stream()))
        update_params(bucket, launch_inputs, params)

    monkeypatch.setattr(Bucket, "update_params", record_stream)
    pair = BackwardStepPair(forward, bucket_bytes=240)
    assert len(pair.step(2)) == 6
    assert [stream_by_param[layer.weight] == side_stream for layer in pair.model] == [False, False, True, True]


@pytest.mark.gpu
def test_update_waits_for_side_stream_that_reads_detached_weight():
    side_stream = torch.cuda.Stream()

    def forward(model, x):
        main_stream, x = torch.cuda.current_stream(), model[0](x)
        main_output = apply_layers(model[1:3], x)
        side_stream.wait_stream(main_stream)
        with torch.cuda.stream(side_stream):
            side_output = x @ model[2].weight.detach()
        side_output.register_hook(lambda _: torch.cuda._sleep(10**7))  # delays the backward read of the weight
        main_stream.wait_stream(side_stream)
        x.record_stream(side_stream)
        side_output.record_stream(main_stream)
        return model[3](main_output + side_output)

    assert "2.weight" in BackwardStepPair(forward).step(3)
