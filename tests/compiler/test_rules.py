"""User-defined rules: every backend matches an eager fp64 evaluation, and unsupported code raises before any update."""

import copy
import math
import random
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt.runtime import trace_cache
from tests.support import DEVICE, assert_close, assert_equal, clone_params, make_params, set_random_grads, take_snapshot
from tests.support.rules import EagerOracle, EveryOperation, Lion, make_rule_optimizer


def compare_with_oracle(opt, step_count=3, assert_match=assert_close):
    """Step `opt` and an `EagerOracle` on the same gradients, compare them after each step, and return the oracle."""
    oracle = EagerOracle(opt)
    for _ in range(step_count):
        set_random_grads(oracle.params)
        oracle.step()
        opt.step()
        assert_match(oracle.params, oracle.weights)
    return oracle


@pytest.mark.parametrize("optimizer_class", [Lion, EveryOperation])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.conversions
def test_traced_rule_matches_eager_evaluation(optimizer_class, dtype, backend):
    opt = optimizer_class(make_params(dtype=dtype), lr=0.01, backend=backend)
    oracle = compare_with_oracle(opt)
    for p, expected_state in zip(oracle.params, oracle.states, strict=True):
        assert opt.state[p].keys() == expected_state.keys()
        assert_close([opt.state[p][key] for key in expected_state], expected_state.values())


# Each operation is continuous and keeps magnitudes near 1, so rounding errors stay small. `k` is a scalar.
OPERATIONS = [
    lambda a, b, c, k: a + b,
    lambda a, b, c, k: k - a,
    lambda a, b, c, k: (a * b - c) / 2,
    lambda a, b, c, k: a / (1 + b.abs()),
    lambda a, b, c, k: (a.square() + k).sqrt(),
    lambda a, b, c, k: torch.rsqrt(1 + a**2),
    lambda a, b, c, k: (-torch.abs(a)).exp(),
    lambda a, b, c, k: torch.log(1.5 + a.clamp(-1, 1)),
    lambda a, b, c, k: (1 + abs(a)) ** k,
    lambda a, b, c, k: k ** a.clamp(min=0),
    lambda a, b, c, k: a.lerp(b, k),
    lambda a, b, c, k: torch.lerp(a, b, c.clamp(0, 1)),
    lambda a, b, c, k: a.addcmul(b, c.clamp(-1, 1), value=0.25),
    lambda a, b, c, k: torch.addcdiv(a, b, 2 + c * c, value=-0.5),
    lambda a, b, c, k: torch.minimum(a, b) + a.maximum(c),
    lambda a, b, c, k: torch.where(a < b, a, b),
    lambda a, b, c, k: a * (a >= 0) - b.sign() * b,
    lambda a, b, c, k: a.clone().mul_(k).add_(b, alpha=0.5),
]


def make_random_rule(seed):
    def rule(p, g, state, group):
        rng = random.Random(seed)
        scalars = [0.5, group["lr"], 1 - group["betas"][0], 1 - group["betas"][1] ** state["step"] / 2]
        values = [p, g, state.get("a", 0.25), state.get("b", group["lr"])]
        for _ in range(rng.randrange(3, 12)):
            values.append(rng.choice(OPERATIONS)(*rng.choices(values[-5:], k=3), rng.choice(scalars)))
        state["a"], state["b"] = (x.clamp(-2, 2) for x in rng.choices(values, k=2))
        return values[-1].clamp(-2, 2)

    return rule


@pytest.mark.parametrize("seed", range(20))
def test_random_rule_matches_eager_evaluation(seed, backend):
    dtype, tolerance = [(torch.float32, 3e-5), (torch.float64, 1e-12)][seed % 2]

    def assert_within_tolerance(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)

    params = make_params([(37,), (64,)], dtype)
    opt = make_rule_optimizer(make_random_rule(seed), params, betas=(0.3, 0.9), backend=backend)
    compare_with_oracle(opt, 2, assert_within_tolerance)


SPECIAL_VALUES = [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0, math.inf, math.nan]


@pytest.mark.parametrize(
    "function",
    [torch.pow, torch.maximum, torch.minimum, torch.div, lambda a, b: a.sqrt(), lambda a, b: a.log() + b.sign()],
)
@pytest.mark.conversions
def test_operations_on_special_values_match_torch(function, backend):
    p, g = (column.clone() for column in torch.cartesian_prod(*[torch.tensor(SPECIAL_VALUES, device=DEVICE)] * 2).t())
    p.grad, expected = g, function(p, g)
    make_rule_optimizer(lambda p, g, state, group: function(p, g), [p], backend=backend).step()
    torch.testing.assert_close(p, expected, equal_nan=True)


def test_hyperparameter_arithmetic_uses_fp64(backend):
    def rule(p, g, state, group):
        return g * (1 - group["beta"] ** state["step"]) / (1 - group["beta"])

    p = torch.zeros(3, device=DEVICE)
    p.grad = torch.ones_like(p)
    opt = make_rule_optimizer(rule, [p], beta=1 - 1e-9, backend=backend)
    opt.step()
    opt.step()
    assert p.tolist() == pytest.approx([2] * 3, rel=1e-6)


def test_rule_is_retraced_only_for_new_static_options_branches_and_keys(backend, monkeypatch):
    trace_rule = mock.Mock(wraps=trace_cache.trace_rule)
    monkeypatch.setattr(trace_cache, "trace_rule", trace_rule)

    def rule(p, g, state, group):
        g = g.sign() if group["mode"] == "sign" else g
        g = g * group["pair"][1] if group["pair"][0] else g
        return p - (0.5 if group["lr"] > 0.5 else group["lr"]) * g * group.get("extra", 1)

    opt = make_rule_optimizer(rule, make_params([(9,)]), mode="sign", pair=(1.0, 2.0), backend=backend)
    for group_update, expected_trace_count in [
        ({}, 1),
        ({"lr": 0.2, "pair": (3.0, 4.0)}, 0),
        ({"lr": 0.9}, 1),
        ({"lr": 0.3}, 0),
        ({"mode": None}, 1),
        ({"pair": (0.0, 5.0)}, 1),
        ({"extra": 3.0}, 1),
    ]:
        opt.param_groups[0].update(group_update)
        trace_rule.reset_mock()
        compare_with_oracle(opt, 1)
        assert trace_rule.call_count == expected_trace_count


def test_rule_redefined_by_exec_or_assignment_is_retraced(backend):
    source = "class Custom(Lion):\n def rule(self, p, g, state, group):\n  return p {} g"
    p, namespace = torch.zeros(2, device=DEVICE), {"Lion": Lion}
    p.grad = torch.ones_like(p)
    for operator_source, expected in (("+", 1), ("- 3 *", -2)):
        exec(source.format(operator_source), namespace)
        (opt := namespace["Custom"]([p], backend=backend)).step()
        assert p.tolist() == [expected] * 2
    namespace["Custom"].rule = lambda self, p, g, state, group: 5 * g
    opt.step()
    assert p.tolist() == [5] * 2


def test_in_place_operations_in_rule_update_state(backend):
    def rule(p, g, state, group):
        m = state.get("m", 0.0)
        m.mul_(0.5).add_(g)
        m += 1
        lr = group["lr"]
        lr *= 2
        u = state["u"] = torch.zeros_like(p)
        u += g
        p -= lr * m + group["lr"] + state["u"] * ((g > 0) + (p > 0)).to(g)
        return p

    compare_with_oracle(make_rule_optimizer(rule, make_params(), backend=backend))


def test_rule_supports_swapped_read_only_and_constant_state(backend):
    def rule(p, g, state, group):
        state["a"], state["b"] = state.get("b", 2.0), state.get("a", 1.0)
        state["previous"], state["c"] = p, 3.0
        return state["a"] * g + state.get("initial", p) - state["b"]

    opt = make_rule_optimizer(rule, make_params([(20,)]), backend=backend)
    oracle = compare_with_oracle(opt)
    param_state = opt.state[oracle.params[0]]
    assert_close([param_state["previous"], param_state["c"]], [oracle.states[0]["previous"], torch.full((20,), 3.0)])


def test_subclass_extends_builtin_rule_without_extra_launch(backend, launches, cpu_calls):
    class AveragedRMSprop(fusedopt.RMSprop):
        def update_average(self, average, p):
            return torch.lerp(average, p, 0.25)

        def rule(self, p, g, state, group):
            average, p = state.get("average", p), super().rule(p, g, state, group)
            state["average"] = self.update_average(average, p)
            return p

    params = make_params()
    reference_params, averages = clone_params(params), [p.detach().clone() for p in params]
    fused_optimizer = AveragedRMSprop(params, backend=backend)
    reference_optimizer = torch.optim.RMSprop(reference_params)
    for _ in range(3):
        set_random_grads(params, reference_params)
        fused_optimizer.step()
        reference_optimizer.step()
        averages = [average.lerp(p.detach(), 0.25) for average, p in zip(averages, reference_params, strict=True)]
    assert_close(params + [fused_optimizer.state[p]["average"] for p in params], reference_params + averages)
    assert len(launches + cpu_calls) == 3 * (backend != "torch")


def test_custom_rule_supports_clipping_master_weights_torch_compile_and_checkpoints(backend):
    bf16_params = make_params([(50,)], torch.bfloat16)
    fp32_params = clone_params(bf16_params, torch.float32)
    options = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.5, "state_dtype": "float32", "backend": backend}
    bf16_optimizer, fp32_optimizer = Lion(bf16_params, rounding="master", **options), Lion(fp32_params, **options)
    torch.compiler.reset()
    compiled_step = torch.compile(bf16_optimizer.step, fullgraph=True, backend="aot_eager")
    for betas in [(0.9, 0.99), (0.1, 0.5), (0.2, 0.3)]:
        bf16_optimizer.load_state_dict(copy.deepcopy(bf16_optimizer.state_dict()))
        bf16_optimizer.param_groups[0]["betas"] = fp32_optimizer.param_groups[0]["betas"] = betas
        set_random_grads(bf16_params, fp32_params)
        compiled_step()
        fp32_optimizer.step()
    assert_close(
        [bf16_optimizer.master_weight(bf16_params[0]), bf16_optimizer.state[bf16_params[0]]["exp_avg"]],
        [fp32_params[0], fp32_optimizer.state[fp32_params[0]]["exp_avg"]],
    )


def test_optional_group_key_is_read_when_groups_have_equal_key_counts(backend):
    params = [torch.ones(2, device=DEVICE, requires_grad=True) for _ in range(2)]
    sum(params).sum().backward()
    groups = [{"params": params[:1], "name": "a"}, {"params": params[1:], "scale": 0.5}]
    make_rule_optimizer(lambda p, g, state, group: p - group.get("scale", 1) * g, groups, backend=backend).step()
    assert [p.tolist() for p in params] == [[0, 0], [0.5, 0.5]]


def test_state_initialized_from_param_uses_master_weight_at_first_step(backend):
    (p,) = make_params([(4,)], torch.bfloat16)
    opt = make_rule_optimizer(
        lambda p, g, state, group: state.get("z", p, wide=True) + 0 * g, [p], rounding="master", backend=backend
    )
    weight = torch.full((4,), 1.001, device=DEVICE)
    opt.set_master_weight(p, weight)  # allocates the state before the first step
    set_random_grads([p])
    for _ in range(2):
        opt.step()
        assert_equal([opt.master_weight(p), opt.state[p]["z"]], [weight, weight])


def test_step_counter_continues_when_option_adds_state_tensor(backend):
    def rule(p, g, state, group):
        return (state.get("m", 0.0) if group["use_momentum"] else 0) + state["step"] + 0 * g

    opt = make_rule_optimizer(rule, params := make_params([(2,)]), use_momentum=False, backend=backend)
    set_random_grads(params)
    for use_momentum in (False, False, True):
        opt.param_groups[0]["use_momentum"] = use_momentum
        opt.step()
    assert params[0].tolist() == [3, 3]


@pytest.mark.conversions
def test_rule_supports_isnan_branch_and_clamp_bound_beyond_fp32_range(backend):
    def rule(p, g, state, group):
        return p if torch.isnan(group["lr"]) else g.clamp(max=group["bound"])

    set_random_grads(params := make_params([(5,)]))
    make_rule_optimizer(rule, params, bound=1e100, backend=backend).step()
    assert_equal(params[0].detach(), params[0].grad)


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_custom_rule_gives_same_result_for_sparse_and_dense_grads(weight_decay):
    def rule(p, g, state, group):
        return p - group["lr"] * g - (weight_decay * p if weight_decay else 0 * g)

    sparse_params = make_params([(6, 3)])
    dense_params = clone_params(sparse_params)
    set_random_grads(dense_params)
    dense_params[0].grad[::2] = 0
    sparse_params[0].grad = dense_params[0].grad.to_sparse(1)
    for params in (sparse_params, dense_params):
        make_rule_optimizer(rule, params).step()
    assert_close(sparse_params, dense_params)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda p, g, state, group: p - g / g.norm(), "norm"),
        (lambda p, g, state, group: p - torch.mean(g), "mean"),
        (lambda p, g, state, group: p - torch.nn.functional.relu(g), "relu"),
        (lambda p, g, state, group: p if g > 0 else -p, "branch on an element"),
        (lambda p, g, state, group: max(p, g), "branch on an element"),
        (lambda p, g, state, group: p if state["step"] == 1 else g, r"branch on state\['step'\]"),
        (lambda p, g, state, group: p - math.sqrt(group["lr"]) * g, "math module"),
        (lambda p, g, state, group: p[0], "indexing"),
        (lambda p, g, state, group: p - g.view(-1), "view"),
        (lambda p, g, state, group: p.div(g, rounding_mode="floor"), "rounding_mode"),
        (lambda p, g, state, group: p - g.to(torch.bfloat16), "bfloat16"),
        (lambda p, g, state, group: p - torch.ones(1) * g, "tensor that is not from its arguments"),
        (lambda p, g, state, group: p - torch.randn_like(g), "randn_like"),
        (lambda p, g, state, group: p - state["m"], "before it is assigned"),
        (lambda p, g, state, group: p if "m" in state else g, "in state"),
        (lambda p, g, state, group: p - state.get("m", g), "this start"),
        (lambda p, g, state, group: p - group["name"] * g, "name='x'"),
        (lambda p, g, state, group: p * (1 - group["unset"]), "unset=None"),
        (lambda p, g, state, group: p * group["mapping"]["k"], "mapping"),
        (lambda p, g, state, group: p if state.get("z") is None else g, "no start"),
        (lambda p, g, state, group: state.setdefault("z", p), "setdefault"),
        (lambda p, g, state, group: p if getattr(p, "_no_decay", False) else g, "_no_decay"),
        (lambda p, g, state, group: None, "must return"),
    ],
)
def test_unsupported_rule_raises_type_error_before_any_update(rule, message):
    params = make_params()
    set_random_grads(params)
    opt = make_rule_optimizer(rule, params, name="x", unset=None, mapping={"k": 1.0})
    snapshot = take_snapshot(opt)
    with pytest.raises(TypeError, match=message):
        opt.step()
    assert_equal(take_snapshot(opt), snapshot)


@pytest.mark.parametrize("body", ["return p - self.rate * g", "return p - self.scale_grad(g)", "self.rate += 1"])
def test_rule_that_accesses_data_attribute_of_self_raises_type_error(body):
    namespace = {"Lion": Lion}
    method_source = " def scale_grad(self, g): return getattr(self, 'rate', 1) * g"
    exec(f"class Custom(Lion):\n rate = 0.1\n{method_source}\n def rule(self, p, g, state, group): {body}", namespace)
    params = make_params()
    set_random_grads(params)
    with pytest.raises(TypeError, match=r"self\.rate"):
        namespace["Custom"](params).step()
