"""Conjugate gradient, compared with sb3-contrib's solver and with a textbook TRPO step."""

import functools
import itertools

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence

import fusedopt

from .cells import make_cell, parametrize_cells
from .measure import DEVICE
from .textbook import SQUARED_RESIDUAL_TOLERANCE, flatten_tensors, run_trpo_step, solve_cg

pytestmark = pytest.mark.headline

ITERATION_COUNT, DAMPING, BATCH_SIZE, MAX_DISTANCE = 10, 0.1, 64, 0.01
BYTES_PER_ELEMENT = 44
"""The memory traffic of one conjugate-gradient iteration in fp32."""
LAYER_WIDTHS = {
    "policy-5K": [8, 64, 64, 4],
    "policy-10M": [256, *[1120] * 9, 16],
    "policy-100M": [256, *[2880] * 13, 16],
}


def generate_cells(job):
    for workload, contender in itertools.product(LAYER_WIDTHS, ["fusedopt", "textbook", "sb3-contrib"]):
        is_lengthy = workload == "policy-100M"  # takes minutes on a CPU
        yield make_cell(workload, job, contender, full=is_lengthy, lengthy=is_lengthy)


def get_peer_solver(contender):
    """Return a function with the signature of `solve_cg`."""
    if contender == "textbook":
        return solve_cg
    solver = pytest.importorskip("sb3_contrib.common.utils", exc_type=ImportError).conjugate_gradient_solver
    return functools.partial(solver, residual_tol=SQUARED_RESIDUAL_TOLERANCE)


@functools.lru_cache(maxsize=1)
def get_policy(workload):
    torch.manual_seed(0)
    layers = [nn.Linear(*features, device=DEVICE) for features in itertools.pairwise(LAYER_WIDTHS[workload])]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return nn.Sequential(*[module for layer in layers for module in (layer, nn.Tanh())][:-1])


@parametrize_cells(generate_cells("solver"))
def test_solver_time(workload, job, contender, measure_cell):
    """Time only the solver, by replaying recorded matrix-vector products. Each is a tensor list, as from autograd."""
    rhs = [torch.randn_like(param) for param in get_policy(workload).parameters()]
    diagonals = [torch.rand_like(tensor) * 100 for tensor in rhs]
    recorded_products = []

    def run_solver(matvec):
        if contender == "fusedopt":
            return fusedopt.linalg.cg(matvec, rhs, iterations=ITERATION_COUNT, rtol=0, damping=DAMPING).solution

        def compute_flat_product(vector):
            return flatten_tensors(matvec(vector.split([tensor.numel() for tensor in rhs]))) + DAMPING * vector

        torch.manual_seed(0)  # sb3-contrib's initial guess is random
        return [get_peer_solver(contender)(compute_flat_product, flatten_tensors(rhs), ITERATION_COUNT)]

    def record_product(tensors):
        product = [diagonal * tensor.view_as(diagonal) for diagonal, tensor in zip(diagonals, tensors, strict=True)]
        recorded_products.append(product)
        return product

    def replay_solve():
        products = iter(recorded_products)
        return run_solver(lambda _: next(products))

    expected = solve_cg((flatten_tensors(diagonals) + DAMPING).mul, flatten_tensors(rhs), ITERATION_COUNT)
    run_solver(record_product)
    assert (flatten_tensors(replay_solve()) - expected).norm() < 0.02 * expected.norm()
    measure_cell(replay_solve, bytes_moved=BYTES_PER_ELEMENT * ITERATION_COUNT * len(expected))


@parametrize_cells(generate_cells("whole-step"))
def test_trpo_step_time(workload, job, contender, measure_cell):
    policy = get_policy(workload)
    torch.manual_seed(0)
    params, observations = list(policy.parameters()), torch.randn(BATCH_SIZE, policy[0].in_features, device=DEVICE)
    initial_values = [param.detach().clone() for param in params]
    old_distribution = Categorical(logits=policy(observations).detach())
    actions, advantages = old_distribution.sample(), torch.randn(BATCH_SIZE, device=DEVICE)

    def closure():
        new_distribution = Categorical(logits=policy(observations))
        ratio = (new_distribution.log_prob(actions) - old_distribution.log_prob(actions)).exp()
        return -(ratio * advantages).mean(), kl_divergence(old_distribution, new_distribution).mean()

    def restore_params():
        with torch.no_grad():
            torch._foreach_copy_(params, initial_values)

    options = {"max_distance": MAX_DISTANCE, "iterations": ITERATION_COUNT, "hvp_reg_coeff": DAMPING}
    optimizer = fusedopt.ConjugateGradient(params, **options)

    def run_step():
        if contender == "fusedopt":
            return optimizer.step(closure)
        return run_trpo_step(params, closure, **options, solver=get_peer_solver(contender))

    initial_loss = closure()[0].item()
    run_step()
    loss, distance = closure()
    assert loss < initial_loss
    assert 0.002 < distance <= MAX_DISTANCE
    measure_cell(run_step, restore_params)
    restore_params()
