"""Optimizers of one class share their traces, unless that could change a result or keep data alive."""

import gc
import weakref

import pytest
import torch

import fusedopt
from fusedopt.runtime import trace_cache
from tests.support import DEVICE, make_params, set_random_grads


@pytest.fixture
def traced_groups(monkeypatch):
    groups, trace_rule = [], trace_cache.trace_rule
    monkeypatch.setattr(trace_cache, "trace_rule", lambda *args: (groups.append(args[1]), trace_rule(*args))[1])
    return groups


def make_class(namespace, expression):
    exec(f"def rule(self, p, g, state, group): return p - {expression} * g", namespace)
    return type("Custom", (fusedopt.Optimizer,), {"rule": namespace["rule"]})


def compute_first_update(optimizer_class):
    param = torch.zeros((), device=DEVICE)
    param.grad = torch.ones_like(param)
    optimizer_class([param], {}).step()
    return -param.item()


def test_new_optimizers_and_loaded_groups_reuse_trace(traced_groups):
    set_random_grads(params := make_params([(2,)] * 5))
    for lr in (0.1, 0.2):
        (optimizer := fusedopt.AdamW([{"params": [param]} for param in params], lr=lr)).step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert len(traced_groups) == 1


def test_new_optimizer_retraces_only_after_global_has_changed(traced_groups):
    optimizer_class, updates = make_class(namespace := {}, "scale"), []
    for scale in (1, 1, 2, 2):
        namespace["scale"] = scale
        updates.append(compute_first_update(optimizer_class))
    assert (updates, len(traced_groups)) == ([1, 1, 2, 2], 2)


def test_method_of_one_instance_does_not_affect_other_instances():
    optimizer_class = make_class({}, "self.get_scale()")
    optimizer_class.get_scale = lambda self: 1

    def make_patched_optimizer(*arguments):
        (optimizer := optimizer_class(*arguments)).get_scale = lambda: 3
        return optimizer

    assert list(map(compute_first_update, [optimizer_class, make_patched_optimizer, optimizer_class])) == [1, 3, 1]


def test_data_that_rule_reads_is_freed_with_its_optimizer():
    optimizer_class = make_class(namespace := {"scale": torch.tensor(2.0)}, "scale.item()")
    assert compute_first_update(optimizer_class) == 2
    reference = weakref.ref(namespace.pop("scale"))
    gc.collect()
    assert reference() is None


def test_instance_attribute_is_rejected_after_trace_without_it():
    optimizer_class = make_class({}, "getattr(self, 'scale', 1)")
    assert compute_first_update(optimizer_class) == 1
    set_random_grads(params := make_params([(2,)]))
    (optimizer := optimizer_class(params, {})).scale = 2
    with pytest.raises(TypeError, match=r"self\.scale"):
        optimizer.step()


def test_method_assigned_after_first_step_is_not_shared():
    optimizer_class = make_class({}, "self.get_scale()")
    optimizer_class.get_scale = lambda self: 1
    params = make_params([(), ()], torch.float64)
    (optimizer := optimizer_class(params, {})).init_state()
    optimizer.get_scale, params[1].data = lambda: 3, params[1].data.float()
    optimizer.init_state()
    assert compute_first_update(optimizer_class) == 1


def test_class_with_shared_traces_can_be_pickled_and_freed():
    cloudpickle, optimizer_class = pytest.importorskip("cloudpickle"), make_class({}, "2")
    compute_first_update(optimizer_class)
    assert cloudpickle.dumps(optimizer_class)
    reference = weakref.ref(optimizer_class)
    del optimizer_class
    gc.collect()
    assert reference() is None
