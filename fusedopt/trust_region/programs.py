"""The vector operations of conjugate gradient, as programs. An iteration is three passes, and never synchronizes.

pass         reads      writes    sums     bytes per fp32 element
start        r          r p       r'r      12, once per solve
curvature    Hp p                 p'Ap      8
residual     Hp p r     r         r'r      16
advance      p r x      p x       x'r      20
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from fusedopt_kernels.ir import Program

from ..compiler import memory_ops
from ..compiler.expr import Expr, where
from ..compiler.graph import make_yields
from ..compiler.rounding import round_nearest_even
from ..compiler.scheduler import build_program

RUNNING, CONVERGED, BAD_CURVATURE, NON_FINITE = range(4)
PRODUCT_BUFFER, SOLUTION_BUFFER, RESIDUAL_BUFFER, DIRECTION_BUFFER = range(4)


class SolverScalars(NamedTuple):
    """The state of a solve, as fp64 device scalars. Once `status` is not `RUNNING`, the passes store nothing."""

    status: Any
    damping: Any
    scale: Any
    """The divisor of `b`, so that squares neither overflow nor underflow in the vectors' dtype."""
    squared_tolerance: Any
    """The threshold for `squared_residual`. Before the start pass, it holds `rtol ** 2`."""
    squared_residual: Any = 0.0
    alpha: Any = 0.0
    beta: Any = 0.0
    iterations: Any = 0.0
    error_reduction: Any = 0.0
    """The decrease of the error's squared A-norm, which is the sum of `alpha * squared_residual`."""
    quadratic_form: Any = 0.0
    """`x'Ax`."""


class SolverPrograms(NamedTuple):
    start: Program
    curvature: Program
    residual: Program
    advance: Program


@functools.cache
def build_solver_programs(product_dtype: torch.dtype, compute_dtype: torch.dtype) -> SolverPrograms:
    scalars = SolverScalars(*map(memory_ops.load_device_scalar, range(len(SolverScalars._fields))))
    total, finfo = memory_ops.load_reduction_result(), torch.finfo(compute_dtype)
    x, r, p = (
        memory_ops.load_buffer(index, compute_dtype, compute_dtype)
        for index in (SOLUTION_BUFFER, RESIDUAL_BUFFER, DIRECTION_BUFFER)
    )
    ap = memory_ops.load_buffer(PRODUCT_BUFFER, product_dtype, compute_dtype) + scalars.damping * p

    def build_pass(name: str, stores: dict[int, Expr], dot: tuple[Expr, Expr], **new_scalars: Expr) -> Program:
        body = [memory_ops.store_buffer(index, value, compute_dtype) for index, value in stores.items()]
        body += make_yields([factor.node for factor in dot])
        epilogue = [
            memory_ops.store_device_scalar(scalars._fields.index(field), value) for field, value in new_scalars.items()
        ]
        return build_program(f"fusedopt_cg_{name}", body, epilogue, should_update=(scalars.status == RUNNING).node)

    b = r / scalars.scale
    # Below this floor, underflow would be mistaken for bad curvature.
    tolerance = (scalars.squared_tolerance * total).clamp(min=finfo.tiny**0.5)
    stores = {RESIDUAL_BUFFER: b, DIRECTION_BUFFER: b}
    start = build_pass("start", stores, (b, b), squared_residual=total, squared_tolerance=tolerance)

    alpha = scalars.squared_residual / where(total > 0, total, scalars.squared_residual)
    status = where(total.isfinite() & (alpha <= finfo.max), where(total > 0, RUNNING, BAD_CURVATURE), NON_FINITE)
    curvature = build_pass("curvature", {}, (p, ap), alpha=alpha, status=status)

    # `x` is updated only in the next pass, so an overflow in this one preserves the last finite iterate.
    new_r, is_finite = r - scalars.alpha * ap, total <= finfo.max
    residual = build_pass(
        "residual",
        {RESIDUAL_BUFFER: new_r},
        (new_r, new_r),
        status=where(is_finite, RUNNING, NON_FINITE),
        beta=total / scalars.squared_residual,
        error_reduction=scalars.error_reduction + scalars.alpha * scalars.squared_residual,
        squared_residual=where(is_finite, total, scalars.squared_residual),
    )

    # `error_reduction` equals `x'Ax + 2 x'r`. `x'r` is zero in exact arithmetic, but not after the directions have
    # lost their conjugacy. Subtracting it makes `quadratic_form` as accurate as one more product with `A` would.
    new_x = x + scalars.alpha * p
    advance = build_pass(
        "advance",
        {SOLUTION_BUFFER: new_x, DIRECTION_BUFFER: r + scalars.beta * p},
        (new_x, r),
        status=where(scalars.squared_residual <= scalars.squared_tolerance, CONVERGED, RUNNING),
        quadratic_form=scalars.error_reduction - 2 * total,
        iterations=scalars.iterations + 1,
    )
    return SolverPrograms(start, curvature, residual, advance)


@functools.cache
def build_trial_program(param_dtype: torch.dtype, compute_dtype: torch.dtype) -> Program:
    """Return `param = saved - step_length * direction`, over buffers 0, 1 and 2 in that order."""
    saved, step_length = memory_ops.load_buffer(1, param_dtype, compute_dtype), memory_ops.load_scalar_arg(0)
    param = saved - step_length * memory_ops.load_buffer(2, compute_dtype, compute_dtype)
    store = memory_ops.store_buffer(0, round_nearest_even(param, param_dtype), param_dtype)
    return build_program("fusedopt_cg_trial", [store])
