"""The conventional TRPO implementation on flattened vectors. It is a benchmark baseline and a test oracle."""

from typing import NamedTuple

import torch
from torch.nn.utils import parameters_to_vector

SQUARED_RESIDUAL_TOLERANCE = 1e-20
MAX_BACKTRACK_COUNT = 15
BACKTRACK_RATIO = 0.8


class TrpoResult(NamedTuple):
    step_size: float
    backtrack_count: int


def flatten_tensors(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def solve_cg(matvec, rhs, iterations):
    solution, residual, direction = torch.zeros_like(rhs), rhs.clone(), rhs.clone()
    squared_norm = residual @ residual
    for _ in range(iterations):
        product = matvec(direction)
        alpha = squared_norm / (direction @ product)
        solution += alpha * direction
        residual -= alpha * product
        squared_norm, previous_squared_norm = residual @ residual, squared_norm
        if squared_norm < SQUARED_RESIDUAL_TOLERANCE:
            break
        direction = residual + squared_norm / previous_squared_norm * direction
    return solution


def run_trpo_step(params, closure, max_distance=0.01, iterations=10, hvp_reg_coeff=1e-5, solver=solve_cg):
    """Update `params` in place, or restore them if the line search fails. `closure` returns `(loss, distance)`."""
    loss, distance = closure()
    loss_grad = flatten_tensors(torch.autograd.grad(loss, params, retain_graph=True))
    distance_grad = flatten_tensors(torch.autograd.grad(distance, params, create_graph=True))

    def compute_hvp(vector):
        product = flatten_tensors(torch.autograd.grad(distance_grad @ vector, params, retain_graph=True))
        return product + hvp_reg_coeff * vector

    def assign_params(vector):
        for param, values in zip(params, vector.split([param.numel() for param in params]), strict=True):
            param.copy_(values.view_as(param))

    direction = solver(compute_hvp, loss_grad, iterations)
    step_size = (2 * max_distance / (direction @ compute_hvp(direction))).sqrt()
    with torch.no_grad():
        initial_values = parameters_to_vector(params)
        for backtrack_count in range(MAX_BACKTRACK_COUNT):
            assign_params(initial_values - BACKTRACK_RATIO**backtrack_count * step_size * direction)
            new_loss, new_distance = closure()
            if new_loss < loss and new_distance <= max_distance:
                return TrpoResult(step_size.item(), backtrack_count)
        assign_params(initial_values)
    return TrpoResult(step_size.item(), MAX_BACKTRACK_COUNT)
