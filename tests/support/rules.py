"""Optimizers as users would write them, and an oracle that calls a rule on real tensors."""

import torch

import fusedopt


class Lion(fusedopt.Optimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0, **options):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options)

    def rule(self, p, g, state, group):
        beta1, beta2 = group["betas"]
        m = state.get("exp_avg", 0.0)
        state["exp_avg"] = torch.lerp(g, m, beta2)
        return p - group["lr"] * (torch.lerp(g, m, beta1).sign() + group["weight_decay"] * p)


class EveryOperation(fusedopt.Optimizer):
    def __init__(self, params, lr=0.1, beta=0.7, **options):
        super().__init__(params, {"lr": lr, "beta": beta}, **options)

    def rule(self, p, g, state, group):
        m, beta = state.get("m", group["beta"]), group["beta"]
        denominator = (g.abs() + 1).log().exp().rsqrt() + torch.square(p).clamp(0.25, 2).sqrt() + (g.abs() + 1) ** beta
        mixed = torch.addcdiv(torch.addcmul(m, g, p, value=beta), g, denominator, value=-1 / beta)
        state["m"] = torch.where((g > 0) & ~(p >= g) | (m == 0), torch.minimum(mixed, p), mixed.maximum(-g))
        return (
            p - group["lr"] * torch.lerp(state["m"], g.sign() * (p != 0), 1 - beta ** state["step"]) / denominator**-2
        )


def make_rule_optimizer(rule, params, **defaults):
    """Return an optimizer whose rule is a function of `(p, g, state, group)`."""
    options = {key: defaults.pop(key) for key in list(defaults) if key in fusedopt.Options.__annotations__}
    cls = type("Custom", (fusedopt.Optimizer,), {"rule": staticmethod(rule)})
    return cls(params, {"lr": 0.1, **defaults}, **options)


class EagerState(dict):
    def __init__(self, template):
        self.template = template

    def get(self, key, start=0.0, wide=False):
        return self.setdefault(key, start.clone() if torch.is_tensor(start) else torch.full_like(self.template, start))


class EagerOracle:
    """Calls a rule on fp64 copies of the tensors, with no tracing."""

    def __init__(self, opt):
        self.opt, self.params = opt, opt.param_groups[0]["params"]
        self.weights = [p.detach().to(torch.float64, copy=True) for p in self.params]
        self.states = list(map(EagerState, self.weights))

    def step(self):
        for i, (p, state) in enumerate(zip(self.params, self.states, strict=True)):
            state["step"] = dict.get(state, "step", p.new_zeros((), dtype=torch.float64)) + 1
            grad = p.grad.to(torch.float64, copy=True)
            self.weights[i] = self.opt.rule(self.weights[i].clone(), grad, state, self.opt.param_groups[0])
