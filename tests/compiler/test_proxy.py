"""A traced rule has the semantics of eager execution under casts, aliases, in-place methods, masks and type checks."""

import numbers
import random

import pytest
import torch

import fusedopt
from tests.support import DEVICE, FULL_OPTIONS, assert_close, assert_equal, clone_params, make_params, set_random_grads
from tests.support.rules import EagerState, make_rule_optimizer

GROUP = {"lr": 0.5, "count": 3, "pair": [0.25, 2], "is_set": True, "tensor": torch.tensor(0.75)}
HEADER = "def rule(p, g, state, group):\n a, b, c, d = p, g, state.get('m', 0.5), state.get('n', 1.0)\n"

EXPRESSIONS = [
    *("{x}", "+{x}", "{x}.clone()", "{x}.float()", "{x}.double()", "{x}.bool()"),
    *("{x}.to(torch.float32)", "{x}.to({y})", "{x}.to({y}.dtype)", "{x}.type_as({y})"),
    *("{x} + {y}", "{x} * {y}", "{x} * {k}", "{k} - {x}", "{x} / 2", "{x}.abs()", "torch.maximum({x}, {y})"),
    *("{x} > {y}", "{x} <= {k}", "({x} > 0) & ({y} > 0)", "~({x} == {y})", "torch.where({x} > 0, {y}, {k})"),
    *("{x}.mul_({y})", "{x}.add_({k})", "{x}.add_({y}, alpha=2)", "{x}.gt_(0)", "{x}.neg_()", "{x}.clamp_(-1, 1)"),
    "{x} if isinstance({k}, {number_class}) else {y}",
    "{x} if torch.is_tensor({k}) else {y}",
    "{x} if isinstance(group['pair'], list) else {y}",
    "{x} if {y}.dtype == torch.float32 else {y}",
    "{x} if {x}.float() is {x} else {y}",
]
STATEMENTS = [
    *["{target} = {expression}"] * 6,
    *("{target} += {y}", "{target} *= {y}", "{target} -= {k}", "{target} &= {y}", "{target} |= {y} > 0"),
    "state['m'] = {x}.float()",
]
SCALARS = [
    *("2", "0.5", "True", "group['lr']", "group['count']", "group['pair'][1]", "group['is_set']", "group['tensor']"),
    *("(group['count'] / 2)", "(2 ** group['count'])", "(group['lr'] > 0)", "state['step']"),
]


def make_rule_source(rng):
    lines = []
    for _ in range(rng.randrange(2, 7)):
        fields = dict(zip(("target", "x", "y"), rng.choices("abcd", k=3), strict=True))
        fields |= {"k": rng.choice(SCALARS), "number_class": rng.choice(["float", "int", "bool", "numbers.Real"])}
        lines.append(rng.choice(STATEMENTS).format(expression=rng.choice(EXPRESSIONS).format(**fields), **fields))
    return HEADER + "".join(f" {line}\n" for line in lines) + " return a.double() + 2 * b + 4 * c + 8 * d + p + g"


def compile_rule(source):
    exec(source, namespace := {"torch": torch, "numbers": numbers})
    return namespace["rule"]


def make_exact_values():
    """Return multiples of 1/4, on which a few operations have no rounding error that could flip a comparison."""
    return torch.randint(-4, 5, (40,), device=DEVICE) / 4


def run_eagerly(rule, weight, grad):
    state = EagerState(weight)
    state["step"] = torch.ones((), dtype=torch.float64)
    return rule(weight.clone(), grad.clone(), state, GROUP).float(), dict(state)


def run_fused(rule, weight, grad, backend):
    param = weight.clone()
    param.grad = grad
    (opt := make_rule_optimizer(rule, [param], backend=backend, **GROUP)).step()
    return param, opt.state[param]


@pytest.mark.parametrize("seed", range(2))
def test_random_rule_matches_eager_execution_or_raises(seed, backend):
    rng, compared_count = random.Random(seed), 0
    rule_count = 150 if backend == "torch" else 20  # the other backends compile each rule
    for _ in range(rule_count):
        source, weight, grad = make_rule_source(rng), make_exact_values(), make_exact_values()
        try:
            expected_weight, expected_state = run_eagerly(compile_rule(source), weight, grad)
        except (RuntimeError, TypeError):
            continue
        try:
            actual_weight, actual_state = run_fused(compile_rule(source), weight, grad, backend)
        except TypeError:
            continue
        actual, expected = (
            [actual_weight, *map(actual_state.get, "mn")],
            [expected_weight, *map(expected_state.get, "mn")],
        )
        torch.testing.assert_close(actual, expected, msg=lambda text, source=source: f"{text}\n{source}")
        compared_count += 1
    assert compared_count > rule_count / 3


@pytest.mark.parametrize(
    "body",
    [
        "c.float().mul_(0.5).add_(g); return p - c",
        "c.to(g.dtype).lerp_(g, 0.25); return p - c",
        "p.float().add_(g, alpha=-group['lr']); return p",
        "c.double().mul_(0.5); return p - c",
        "return torch.ops.aten.add(p, torch.ops.aten.abs(g))",
        "return g.clone().gt_(0) + p.clone().gt_(0)",
        "return g * ((g > 0) * (p > 0) + (g > 0.5))",
        "mask = alias = g > 0; alias &= p > 0; return g * mask",
        "wide = (g + 2).to(torch.float64) * 2.0**-100; return wide / (wide * wide).sqrt()",
        "return g if isinstance(group['lr'], float) and isinstance(group['count'], int) else p",
        "return g if torch.is_tensor(g) and not torch.is_tensor(group['lr']) else p",
        "return g if isinstance(group['pair'], list) and isinstance(group['tensor'], torch.Tensor) else p",
        "return g if group['lr'] != None and not group['lr'] == 'auto' and not hasattr(group['lr'], 'sqrt') else p",
        "return torch.where(state['step'] * 8 == 2 ** group['count'], g, p)",
        "return torch.where(state['step'] * 1000 == 10 ** group['count'], g, p)",
    ],
)
def test_rule_matches_eager_execution_exactly(body, backend):
    rule, weight, grad = compile_rule(f"{HEADER} {body}"), make_exact_values(), make_exact_values()
    actual_weight, actual_state = run_fused(rule, weight, grad, backend)
    expected_weight, expected_state = run_eagerly(rule, weight, grad)
    assert_equal([actual_weight, actual_state["m"]], [expected_weight, expected_state["m"]])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return group['tensor'].mul_(2) * g", "in-place mul on the tensor group"),
        ("return state['step'].add_(1) * g", r"in-place add on state\['step'\]"),
        ("return ~(group['lr'] > 0) * g", "~ on a Python bool"),
        ("return g if type(group['lr']) is float else p", "Use isinstance"),
        ("return g if str(group['count']) == '3' else p", "as a string"),
        ("return g if group['count'] in {1, 2} else p", "in a set"),
    ],
)
def test_construct_without_eager_semantics_raises_type_error(body, message):
    with pytest.raises(TypeError, match=message):
        run_fused(compile_rule(f"{HEADER} {body}"), make_exact_values(), make_exact_values(), "auto")


def test_division_by_zero_hyperparameter_raises_before_update():
    set_random_grads(params := make_params([(3,)]))
    (optimizer := make_rule_optimizer(lambda p, g, state, group: p - 1 / group["k"] * g, params, k=2.0)).step()
    optimizer.param_groups[0]["k"], expected = 0.0, clone_params(params)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert_equal(params, expected)


@pytest.mark.parametrize("name", FULL_OPTIONS)
def test_builtin_rule_accepts_modified_gradient(name, backend):
    class Clamped(getattr(fusedopt, name)):
        def rule(self, p, g, state, group):
            return super().rule(p, g.clamp(-1, 1), state, group)

    reference_params = clone_params(params := make_params())
    opt = Clamped(params, backend=backend, **FULL_OPTIONS[name])
    reference_optimizer = getattr(torch.optim, name)(reference_params, **FULL_OPTIONS[name])
    for _ in range(2):
        set_random_grads(params, reference_params)
        torch.nn.utils.clip_grad_value_(reference_params, 1)
        opt.step()
        reference_optimizer.step()
    assert_close(params, reference_params)
