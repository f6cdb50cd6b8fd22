"""A rule follows each Python value that it reads outside its arguments, as eager execution would, or raises."""

import types

import pytest
import torch

from tests.support import DEVICE
from tests.support.rules import make_rule_optimizer


def make_optimizer(source, backend="auto"):
    """Return the namespace in which `source` has defined `rule`, an optimizer with that rule, and its parameter."""
    exec(source, namespace := {"types": types})
    param = torch.zeros(2, device=DEVICE)
    param.grad = torch.ones_like(param)
    return namespace, make_rule_optimizer(namespace["rule"], [param], backend=backend), param


CHANGES = {
    "global": ("scale = 1", "scale", "scale = 2"),
    "dict_item": ("config = {'scale': 1}", "config['scale']", "config['scale'] = 2"),
    "nested_list_item": ("config = {'scales': [1]}", "config['scales'][0]", "config['scales'][0] = 2"),
    "attribute": ("config = types.SimpleNamespace(scale=1)", "config.scale", "config.scale = 2"),
    "absent_attribute": ("config = types.SimpleNamespace()", "getattr(config, 'scale', 1)", "config.scale = 2"),
    "class_attribute": ("class Config: scale = 1", "Config.scale", "Config.scale = 2"),
    "module_attribute": ("config = types.ModuleType('config'); config.scale = 1", "config.scale", "config.scale = 2"),
    "helper_global": ("scale = 1\ndef get_scale(): return scale", "get_scale()", "scale = 2"),
    "helper": ("def get_scale(): return 1", "get_scale()", "def get_scale(): return 2"),
    "helper_default": ("def get_scale(x=1): return x", "get_scale()", "get_scale.__defaults__ = (2,)"),
    "closure": ("get_scale = (lambda x: lambda: x)(1)", "get_scale()", "get_scale.__closure__[0].cell_contents = 2"),
    "tensor_item": ("import torch; scale = torch.ones(())", "scale.item()", "scale.fill_(2)"),
    "array_item": ("import numpy; scales = numpy.ones(1)", "scales[0]", "scales[0] = 2"),
    "tensor_data": ("import torch; scale = torch.ones(())", "scale.item()", "scale.data.fill_(2)"),
    "parameter": ("import torch; w = torch.nn.Parameter(torch.ones(999))", "w.mean().item()", "w.detach().add_(1)"),
    "torch_object": ("import torch; model = torch.nn.ReLU()", "(2 - model.training)", "model.eval()"),
    "library_method": ("import threading; event = threading.Event()", "(1 + event.is_set())", "event.set()"),
    "vars": ("config = types.SimpleNamespace(scale=1)", "sum(vars(config).values())", "config.scale = 2"),
    "__dict__": ("config = types.SimpleNamespace(scale=1)", "config.__dict__['scale']", "config.scale = 2"),
    "context_var": ("import contextvars; scale = contextvars.ContextVar('')", "scale.get(1)", "scale.set(2)"),
}


@pytest.mark.parametrize(("setup", "expression", "change"), CHANGES.values(), ids=CHANGES)
def test_changed_value_takes_effect_at_next_step(setup, expression, change, backend):
    source = f"{setup}\ndef rule(p, g, state, group): return p - {expression} * g"
    namespace, opt, param = make_optimizer(source, backend)
    opt.step()
    exec(change, namespace)
    opt.step()
    assert param.tolist() == [-3, -3]


def test_changed_global_takes_effect_in_compiled_step():
    namespace, opt, param = make_optimizer("scale = 1\ndef rule(p, g, state, group): return p - scale * g")
    torch.compiler.reset()
    compiled_step = torch.compile(opt.step, fullgraph=True, backend="aot_eager")
    for scale in (1, 1, 5):
        namespace["scale"] = scale
        compiled_step()
    assert param.tolist() == [-7, -7]


def test_value_that_callable_in_group_reads_takes_effect():
    namespace, opt, param = make_optimizer("def rule(p, g, state, group): return p - group['get_scale']() * g")
    opt.param_groups[0]["get_scale"] = eval("lambda: scale", namespace)
    for scale in (1, 2):
        namespace["scale"] = scale
        opt.step()
    assert param.tolist() == [-3, -3]


def test_reachable_parameter_that_rule_does_not_read_keeps_plan():
    namespace, opt, param = make_optimizer("def rule(p, g, state, group): return p - len(params) * g")
    namespace["params"] = [param.requires_grad_()]
    opt.step()
    plan = opt._executor.plan
    opt.step()
    assert opt._executor.plan is plan


def test_unrelated_global_does_not_invalidate_plan():
    namespace, opt, _ = make_optimizer("scale = 1.0\ndef rule(p, g, state, group): return p - scale * g")
    opt.step()
    plan = opt._executor.plan
    exec("iteration = 5; scale = 2.0 / 2", namespace)
    opt.step()
    assert opt._executor.plan is plan


def test_global_that_changes_at_every_step_warns_once():
    namespace, opt, param = make_optimizer("def rule(p, g, state, group): return p - scale * g", "torch")

    def run_steps():
        for scale in range(12):
            namespace["scale"] = scale
            opt.step()

    with pytest.warns(UserWarning, match="because scale changed.*put the value in the group") as caught:
        run_steps()
    assert (len(caught), param.tolist()) == (1, [-66, -66])


@pytest.mark.parametrize(
    ("setup", "statement", "message"),
    [
        ("count = 0", "global count; count += 1; k = count", "side effect on count"),
        ("history = []", "history.append(1); k = len(history)", "side effect on history"),
        ("import random", "k = random.random()", "would become a constant"),
        ("import time", "k = time.time()", "would become a constant"),
        ("import numpy", "k = numpy.random.rand()", "would become a constant"),
        ("import itertools; counter = itertools.count()", "k = next(counter)", "would become a constant"),
        ("import torch", "k = torch.rand(()).item()", "aten.rand.*would become a constant"),
        ("scale = 1", "k = globals()['scale']", "would become a constant"),
    ],
    ids=["global_counter", "list_append", "random", "time", "numpy_random", "iterator", "torch_random", "globals"],
)
def test_impure_rule_raises_type_error_before_any_update(setup, statement, message):
    _, opt, param = make_optimizer(f"{setup}\ndef rule(p, g, state, group): {statement}; return p - k * g")
    with pytest.raises(TypeError, match=message):
        opt.step()
    assert param.tolist() == [0, 0]


def test_rule_may_fill_cache_on_its_first_call():
    _, opt, param = make_optimizer("cache = {}\ndef rule(p, g, state, group): return p - cache.setdefault('k', 2) * g")
    opt.step()
    assert param.tolist() == [-2, -2]
