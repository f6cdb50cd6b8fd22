"""DDP, `ZeroRedundancyOptimizer`, and `ConjugateGradient` with a `process_group`."""

import copy
import functools
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import fusedopt
from tests.support import DEVICE, FULL_OPTIONS, assert_close, assert_equal, parametrize_optimizers

from .models import (
    FULL_BATCH,
    LOCAL_BATCH,
    RANK,
    WORLD_SIZE,
    compute_loss,
    gather_weights,
    is_equal_on_all_ranks,
    make_model,
    train_model,
)

parametrize_bucket_view = pytest.mark.parametrize("use_bucket_view", [False, True])


def train_reference_model(name, step_count):
    """Train with torch's optimizer on full batches, clipped to norm 0.1. Return the weights and the last norm."""
    model = make_model()
    optimizer = getattr(torch.optim, name)(model.parameters(), **FULL_OPTIONS[name])
    grad_norm = train_model(model, optimizer, range(step_count), max_grad_norm=0.1)
    return gather_weights(model), grad_norm


@parametrize_bucket_view
def test_ddp_matches_single_process(use_bucket_view, backend):
    model = DistributedDataParallel(make_model(), gradient_as_bucket_view=use_bucket_view)
    optimizer = fusedopt.RMSprop(model.parameters(), **FULL_OPTIONS["RMSprop"], max_grad_norm=0.1, backend=backend)
    train_model(model, optimizer, range(3), LOCAL_BATCH)
    expected_weights, _ = train_reference_model("RMSprop", 3)
    assert_close(gather_weights(model), expected_weights)


def test_bf16_replicas_stay_identical_with_different_torch_seeds(backend):
    model = DistributedDataParallel(make_model(torch.bfloat16)[:1], gradient_as_bucket_view=True)
    initial_weights = [weight.clone() for weight in gather_weights(model)]
    torch.manual_seed(RANK)
    optimizer = fusedopt.RMSprop(model.parameters(), lr=1e-4, max_grad_norm=0.1, backend=backend)
    train_model(model, optimizer, range(50), LOCAL_BATCH)
    assert is_equal_on_all_ranks([*model.parameters(), *(state["square_avg"] for state in optimizer.state.values())])
    assert not any(map(torch.equal, gather_weights(model), initial_weights))


def make_model_and_zero_optimizer(name, backend, **options):
    model = DistributedDataParallel(make_model())
    return model, ZeroRedundancyOptimizer(
        model.parameters(), getattr(fusedopt, name), **FULL_OPTIONS[name], backend=backend, **options
    )


def consolidate_state(optimizer):
    optimizer.consolidate_state_dict()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()  # torch copies the state to the host without waiting


@parametrize_optimizers
@parametrize_bucket_view
def test_zero_matches_single_process_after_resuming(name, use_bucket_view, backend):
    model, optimizer = make_model_and_zero_optimizer(name, backend, parameters_as_bucket_view=use_bucket_view)
    train_model(model, optimizer, range(2), LOCAL_BATCH, max_grad_norm=0.1)
    consolidate_state(optimizer)
    dist.broadcast_object_list(state_dicts := [optimizer.state_dict() if RANK == 0 else None])
    resumed_model, optimizer = make_model_and_zero_optimizer(name, backend, parameters_as_bucket_view=use_bucket_view)
    resumed_model.load_state_dict(model.state_dict())
    optimizer.load_state_dict(state_dicts[0])
    train_model(resumed_model, optimizer, range(2, 4), LOCAL_BATCH, max_grad_norm=0.1)
    expected_weights, _ = train_reference_model(name, 4)
    assert_close(gather_weights(resumed_model), expected_weights)


def test_max_grad_norm_is_rejected_under_zero_without_grad_norm_group():
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        make_model_and_zero_optimizer("SGD", "auto", max_grad_norm=1.0)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(make_model().parameters(), functools.partial(fusedopt.SGD, max_grad_norm=1.0))
    model, optimizer = make_model_and_zero_optimizer("SGD", "auto")
    optimizer.optim.max_grad_norm = 1.0
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        train_model(model, optimizer, [0], LOCAL_BATCH)


def test_zero_with_grad_norm_group_clips_by_global_norm(backend):
    model, optimizer = make_model_and_zero_optimizer(
        "AdamW", backend, max_grad_norm=0.1, grad_norm_group=dist.group.WORLD
    )
    train_model(model, optimizer, range(3), LOCAL_BATCH)
    expected_weights, expected_norm = train_reference_model("AdamW", 3)
    assert_close([*gather_weights(model), optimizer.optim.grad_norm], [*expected_weights, expected_norm])
    consolidate_state(optimizer)
    if RANK == 0:
        torch.save(optimizer.state_dict(), io.BytesIO())


def test_pipeline_stages_share_grad_norm_and_skip_nonfinite_step_together(backend):
    model, reference_model = make_model(), make_model()
    stage_params = list(model.parameters())[RANK::WORLD_SIZE]
    optimizer = fusedopt.SGD(stage_params, lr=0.1, max_grad_norm=0.1, grad_norm_group=dist.group.WORLD, backend=backend)
    train_model(model, optimizer, [0])
    reference_optimizer = torch.optim.SGD(reference_model.parameters(), lr=0.1)
    expected_norm = train_model(reference_model, reference_optimizer, [0], max_grad_norm=0.1)
    if RANK == 0:
        stage_params[0].grad.fill_(torch.nan)
    assert_close([optimizer.grad_norm], [expected_norm])
    optimizer.step()
    assert_close(stage_params, list(reference_model.parameters())[RANK::WORLD_SIZE])
    assert optimizer.skipped_steps == 1
    assert copy.deepcopy(optimizer).grad_norm_group is dist.group.WORLD
    torch.save(optimizer.state_dict(), io.BytesIO())


def test_bf16_replicas_stay_identical_with_different_param_order(backend):
    model = DistributedDataParallel(make_model(torch.bfloat16))
    params = list(model.parameters())
    unused_params = [torch.nn.Parameter(params[0].detach().clone()) for _ in range(RANK)]
    optimizer = fusedopt.SGD(unused_params + params[RANK:] + params[:RANK], backend=backend)
    train_model(model, optimizer, range(3), LOCAL_BATCH)
    assert is_equal_on_all_ranks(params)


def test_bf16_sgd_replicas_stay_identical_after_ddp_join_and_state_reset(backend):
    model = DistributedDataParallel(make_model(torch.bfloat16))
    optimizer = fusedopt.SGD(model.parameters(), backend=backend)
    with model.join():
        train_model(model, optimizer, range(2 + RANK), LOCAL_BATCH)
    optimizer.state.clear()  # resets the step counters, which now differ between ranks; see docs/distributed.md
    train_model(model, optimizer, range(3), LOCAL_BATCH)
    assert is_equal_on_all_ranks(model.parameters())


def run_trust_region_step(batch_shard, backend, **options):
    """Return the updated weights, the initial loss and the `StepRecord`."""
    model = make_model()
    batch = torch.randn(24, 6, dtype=torch.float64).to(model[0].weight)
    x = batch.chunk(batch_shard.dp_size)[batch_shard.dp_rank]
    initial_output = model(x).detach()

    def closure():
        return compute_loss(model, 0, batch_shard), (model(x) - initial_output).square().mean()

    optimizer = fusedopt.ConjugateGradient(model.parameters(), 0.3, 4, hvp_reg_coeff=0.1, backend=backend, **options)
    initial_loss = optimizer.step(closure)
    return gather_weights(model), initial_loss, optimizer.last_step


def test_distributed_trust_region_step_matches_full_batch_step(backend):
    weights, initial_loss, record = run_trust_region_step(LOCAL_BATCH, backend, process_group=dist.group.WORLD)
    expected_weights, expected_loss, expected_record = run_trust_region_step(FULL_BATCH, backend)
    assert record.accepted
    assert record.backtracks == expected_record.backtracks
    assert record.distance == pytest.approx(expected_record.distance)
    torch.testing.assert_close([*weights, initial_loss], [*expected_weights, expected_loss])
    assert is_equal_on_all_ranks(weights)


def compute_squared_distance(model, weights):
    return sum((p - weight.to(p)).square().sum() for p, weight in zip(model.parameters(), weights, strict=True))


def test_nan_loss_on_one_rank_rejects_trust_region_step_on_all_ranks(backend):
    model = make_model()
    initial_weights = [weight.clone() for weight in gather_weights(model)]

    def closure():
        loss_offset = torch.nan if RANK == 0 and not torch.is_grad_enabled() else 0.0  # NaN only in the line search
        return compute_loss(model, 0, LOCAL_BATCH) + loss_offset, compute_squared_distance(model, initial_weights)

    optimizer = fusedopt.ConjugateGradient(
        model.parameters(), max_backtracks=2, backend=backend, process_group=dist.group.WORLD
    )
    with pytest.warns(RuntimeWarning, match="no step"):
        optimizer.step(closure)
    assert optimizer.last_step.status is fusedopt.StepStatus.NAN_LOSS
    assert_equal(gather_weights(model), initial_weights)


@pytest.mark.parametrize("failing_call_index", range(3), ids=["initial_closure", "hvp", "line_search"])
def test_exception_on_one_rank_aborts_trust_region_step_on_all_ranks(failing_call_index, backend):
    model, call_counter, is_failing_rank = make_model(), itertools.count(), RANK == WORLD_SIZE - 1
    initial_weights = [weight.clone() for weight in gather_weights(model)]

    def inject_error(result):
        if next(call_counter) == failing_call_index and is_failing_rank:
            raise ZeroDivisionError
        return result

    def closure():
        squared_distance = compute_squared_distance(model, initial_weights)
        return inject_error((compute_loss(model, 0, LOCAL_BATCH), squared_distance))

    optimizer = fusedopt.ConjugateGradient(
        model.parameters(), iterations=1, backend=backend, process_group=dist.group.WORLD
    )
    with pytest.raises(ZeroDivisionError) if is_failing_rank else pytest.raises(RuntimeError, match="another rank"):
        optimizer.step(closure, hvp=lambda vectors: inject_error([2 * vector for vector in vectors]))
    assert_equal(gather_weights(model), initial_weights)
    optimizer.step(closure)
    assert optimizer.last_step.accepted
    assert is_equal_on_all_ranks(gather_weights(model))
    assert copy.deepcopy(optimizer).process_group is optimizer.process_group
