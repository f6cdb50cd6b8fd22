"""`step_in_backward` is reported as one step, bounds its memory, caches its buckets and removes its hooks on exit."""

import copy
import cProfile
import gc
import pickle
import weakref

import pytest
import torch

import fusedopt
from fusedopt.runtime import bucket_cache, plan
from fusedopt.tensors import torch_internals
from fusedopt.tensors.torch_internals import ENGINE_ENTRY_POINT
from tests.support import DEVICE, make_params, randn, set_random_grads
from tests.support.backward import FAIL_ON_STEP_WARNINGS, BackwardStepPair, expect_deferral_warning

pytestmark = FAIL_ON_STEP_WARNINGS


def test_pending_gradients_stay_below_bucket_bytes_and_are_freed():
    pair, storage_refs, live_byte_counts = BackwardStepPair(bucket_bytes=100), [], []

    def record_live_bytes(param):
        live_byte_counts.append(sum(ref().nbytes() for ref in storage_refs if ref() is not None))
        storage_refs.append(weakref.ref(param.grad.untyped_storage()))

    for param in pair.model.parameters():
        param.register_post_accumulate_grad_hook(record_live_bytes)
    pair.step(3)
    assert 0 < max(live_byte_counts) < 100
    assert not any(ref() for ref in storage_refs)


def test_step_hooks_run_once_and_pre_hook_receives_all_gradients():
    pair, hook_calls = BackwardStepPair(), []

    def record_has_all_grads(*_):
        hook_calls.append(all(p.grad is not None for p in pair.model.parameters()))

    pair.optimizer.register_step_post_hook(lambda *_: hook_calls.append("post"))
    assert pair.step()
    pair.optimizer.register_step_pre_hook(record_has_all_grads)
    with expect_deferral_warning("pre-hook"):
        pair.step()
    assert hook_calls == ["post", True, "post"]


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the profiler would stay attached to the GPU")
def test_profiler_records_one_step_event_per_context():
    pair = BackwardStepPair()
    with torch.profiler.profile() as profile, pair.make_step_context():
        pair.compute_loss().backward()
    assert [event.name for event in profile.events()].count("Optimizer.step#AdamW.step") == 1


def test_explain_includes_buckets_updated_during_backward():
    pair = BackwardStepPair(bucket_bytes=160)
    pair.step()
    _, row, summary = pair.optimizer.explain().splitlines()
    assert (row.split()[2], row.split()[5], summary) == ("8", "2", "Updated during backward: 4 of 8 parameters.")
    pair.compute_loss().backward()
    pair.optimizer.step()
    assert pair.optimizer.explain().splitlines()[-1].split()[5] == "1"


def test_context_exit_restores_entry_point_and_releases_hooks_and_optimizer():
    pair, original_entry_point = BackwardStepPair(), getattr(torch.autograd, ENGINE_ENTRY_POINT)
    pair.step()
    assert getattr(torch.autograd, ENGINE_ENTRY_POINT) is original_entry_point
    assert not any(map(torch_internals.get_post_accumulate_hooks, pair.model.parameters()))
    optimizer_ref = weakref.ref(pair.optimizer)
    for make_copy in (copy.deepcopy, lambda objects: pickle.loads(pickle.dumps(objects))):
        pair.model, pair.optimizer = make_copy((pair.model, pair.optimizer))
        assert pair.step()
    gc.collect()
    assert optimizer_ref() is None


def test_context_exit_preserves_third_party_entry_point_wrapper(monkeypatch):
    # Register the original entry point, so that the teardown restores it.
    monkeypatch.setattr(torch.autograd, ENGINE_ENTRY_POINT, getattr(torch.autograd, ENGINE_ENTRY_POINT))
    pair, call_count = BackwardStepPair(), 0

    with pair.make_step_context():
        wrapped_entry_point = getattr(torch.autograd, ENGINE_ENTRY_POINT)

        def count_engine_call(*args, **kwargs):
            nonlocal call_count
            call_count += 1
            return wrapped_entry_point(*args, **kwargs)

        setattr(torch.autograd, ENGINE_ENTRY_POINT, count_engine_call)
        pair.compute_loss().backward()
    assert getattr(torch.autograd, ENGINE_ENTRY_POINT) is count_engine_call
    assert call_count == 1
    assert "during backward: 7 of 8" in pair.optimizer.explain()
    pair.step_reference_and_compare()

    # Outside a context, backward calls the wrapper, computes every gradient and updates no parameter.
    call_count = 0
    pair.compute_loss().backward()
    assert call_count == 1
    assert all(p.grad is not None for p in pair.model.parameters())
    pair.optimizer.step()
    pair.optimizer.zero_grad()
    pair.step_reference_and_compare()

    call_count = 0
    assert len(pair.step()) == 7
    assert call_count == 2  # one backward pass inside the new context, and one for `reference_model`
    assert getattr(torch.autograd, ENGINE_ENTRY_POINT) is count_engine_call


def test_cached_buckets_are_reused_until_tensors_are_replaced(monkeypatch):
    pair = BackwardStepPair(bucket_bytes=80)
    pair.step(2)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "Bucket", None)
        patch.setattr(plan.Plan, "_refresh_metadata", None)
        pair.step(2)
    for optimizer, model in pair.get_optimizers_and_models():
        model[3].weight.data = model[3].weight.data.clone()
        optimizer.state[model[2].weight]["exp_avg"] = torch.ones_like(model[2].weight)
        del optimizer.state[model[1].weight]
    assert len(pair.step(2)) == 6


def count_first_step_calls(layer_count):
    model, profiler = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layer_count))), cProfile.Profile()
    optimizer, loss = fusedopt.AdamW(model.parameters()), model(torch.ones(4)).sum()
    with profiler, optimizer.step_in_backward(model, bucket_bytes=0):
        loss.backward()
    return sum(entry.callcount for entry in profiler.getstats())


def test_function_calls_of_first_step_are_linear_in_parameter_count():
    _, small_count, large_count = map(count_first_step_calls, (2, 20, 200))
    assert large_count < 11 * small_count


def test_alternating_gradient_sets_reuse_cached_buckets(monkeypatch):
    params = make_params()
    optimizer = fusedopt.RMSprop(params)
    for step in range(8):
        if step == 4:
            monkeypatch.setattr(plan, "Bucket", None)
        set_random_grads(params, skip=[(0, 1), (2, 3)][step % 2])
        optimizer.step()


def test_bucket_cache_does_not_exceed_capacity():
    params = make_params([(5000,), *[(1,)] * 30])
    optimizer, live_buckets = fusedopt.SGD(params), weakref.WeakSet()
    set_random_grads(params)
    optimizer.step()
    for small_param in params[1:]:
        optimizer.zero_grad()
        params[0].grad, small_param.grad = randn(5000), randn(1)
        optimizer.step()
        live_buckets.update(optimizer._executor.plan.last_buckets)
    gc.collect()
    assert len(live_buckets) <= bucket_cache.BUCKET_CACHE_CAPACITY
