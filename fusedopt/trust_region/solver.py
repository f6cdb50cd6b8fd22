"""Conjugate gradient (Hestenes and Stiefel, 1952)."""

from __future__ import annotations

import enum
import math
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedopt_kernels.table import WORD_BYTES

from .. import backends
from ..backends.table import build_table
from ..tensors import layout, transfer
from . import programs
from .flat_vector import FlatVectorLayout, ProductConverter, check_tensors, select_solver_backend
from .programs import SolverScalars


class CGStatus(enum.Enum):
    """Why a solve ended. After `BAD_CURVATURE` and `NON_FINITE`, the solution is the last finite iterate."""

    MAX_ITERATIONS = programs.RUNNING
    CONVERGED = programs.CONVERGED
    """The residual is within `rtol`, as confirmed by one extra product."""
    BAD_CURVATURE = programs.BAD_CURVATURE
    """The matrix is not positive definite. More damping helps."""
    NON_FINITE = programs.NON_FINITE
    """`b` or a product held an infinity or a NaN, or a step or the solution overflowed."""
    PRECISION_LIMIT = 4
    """The solver's estimate met `rtol`, but rounding keeps the true residual above it. Use a wider dtype."""


@dataclass(frozen=True)
class CGResult[Vector: (Tensor, list[Tensor])]:
    """The result of `cg`. `solution` has the same shapes and dtypes as `b`."""

    solution: Vector
    iterations: int
    """The number of iterations that completed."""
    residual_norm: float
    """The true norm after `CONVERGED` and `PRECISION_LIMIT`. Otherwise the solver's estimate, which can be too low."""
    status: CGStatus


def compute_max_magnitude(flat: Tensor) -> float:
    """Return the largest absolute value, or NaN if any element is NaN."""
    return float(torch.stack(flat.aminmax()).abs().max()) if len(flat) else 0.0


def solve_flat_system(
    matvec: Callable[[list[Tensor]], Any],
    matvec_name: str,
    vector_layout: FlatVectorLayout,
    b: Tensor,
    scale: float,
    *,
    iterations: int,
    rtol: float,
    damping: float,
    backend: str,
) -> tuple[SolverScalars, Tensor]:
    """Solve `(A + damping * I) x = b / scale`, and return the final scalars and the flat `x`.

    `b` is flat, and is overwritten. `scale` is its largest magnitude, which must be finite and nonzero.
    """
    x, r, p = vector_layout.make_zeros(), b, vector_layout.make_zeros()
    device = layout.get_scalar_device(vector_layout.device)
    initial_scalars = SolverScalars(programs.RUNNING, damping, scale, rtol * rtol)
    scalars = transfer.upload_bytes(array("d", initial_scalars).tobytes(), device, torch.float64)

    read_direction, converter = vector_layout.make_reader(p), ProductConverter(vector_layout, matvec_name)
    addresses = list(map(vector_layout.get_addresses, (x, r, p)))
    table = build_table(device, vector_layout.numels, addresses, is_device_scalar=[True] * len(scalars))
    start, curvature, residual, advance = programs.build_solver_programs(converter.dtype, vector_layout.compute_dtype)
    launcher = backends.create_launcher(backend, table, advance)
    # Only the eager backend accesses tensors instead of addresses.
    views, scalar_args = [vector_layout.get_views(flat) for flat in (x, r, p) if backend == "torch"], list(scalars)
    # Buffer 0 is the product, which `start` does not read.
    null_addresses = bytes(WORD_BYTES * len(table.numels))
    launcher.launch(start, table.pack_inputs([views[0], *views] if views else [], null_addresses, scalar_args))
    # On a GPU, the host reads the status of the previous iteration while the device executes the current one. The lag
    # is constant, so the number of products is the same in every run and on every rank.
    downloads, status_lag = deque[transfer.Download](), 1 if scalars.is_cuda else 0
    for _ in range(iterations):
        product = matvec(read_direction())
        with torch.no_grad():
            product, product_addresses = converter.convert_product(product)
        inputs = table.pack_inputs([product, *views], product_addresses, scalar_args)
        for program in (curvature, residual, advance):
            launcher.launch(program, inputs)
        del product, inputs
        downloads.append(transfer.Download(scalars))
        if (
            len(downloads) > status_lag
            and SolverScalars(*downloads.popleft().wait_for_values()).status != programs.RUNNING
        ):
            break
    return SolverScalars(*(downloads.pop().wait_for_values() if downloads else scalars.tolist())), x


def _compute_true_residual(
    matvec: Callable[[list[Tensor]], Any], vector_layout: FlatVectorLayout, b: Tensor, solution: Tensor, damping: float
) -> tuple[float, float]:
    """Return the norms of `b - (A + damping * I) solution` and of `b`. Both flat vectors are overwritten."""
    # Dividing by a power of two is exact, and gives `matvec` the magnitudes that it had during the solve.
    b_scale, x_scale = compute_max_magnitude(b), 2.0 ** (math.frexp(compute_max_magnitude(solution))[1] - 1)
    b.div_(b.new_full((), b_scale))
    product = matvec(vector_layout.make_reader(solution.div_(b.new_full((), x_scale)))())
    with torch.no_grad():
        product, _ = ProductConverter(vector_layout, "matvec").convert_product(product)
        product = vector_layout.flatten_tensors(product).add_(solution, alpha=damping)
    residual = product.mul_(x_scale / b_scale).sub_(b)
    return b_scale * float(residual.norm()), b_scale * float(b.norm())


def check_integer(name: str, value: Any, minimum: int) -> None:
    if not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def check_non_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value!r}")


def cg[Vector: (Tensor, list[Tensor])](
    matvec: Callable[[Vector], Any],
    b: Vector,
    *,
    iterations: int = 10,
    rtol: float = 1e-5,
    damping: float = 0.0,
    backend: str = "auto",
) -> CGResult[Vector]:
    """Solve `(A + damping * I) x = b` from zero, for a symmetric positive-definite `A`.

    Args:
        matvec: Multiplies by `A`. It must not modify or keep its argument, since the solver reuses that memory.
        b: A tensor, or a list of tensors that together form one vector. `matvec`'s argument and result, and the
            solution, have the same shapes and dtypes. The solver works in at least fp32.
        iterations: The maximum number of iterations. Each calls `matvec` once.
        rtol: Stop once the residual's norm is at most `rtol` times that of `b`. One extra product confirms it.
        damping: Added to the diagonal of `A`.
        backend: "auto" selects the kernel by device. "triton", "cpu" or "torch" (eager PyTorch) forces one.

    >>> A = torch.tensor([[1.0, -1.0], [-1.0, 2.0]])
    >>> cg(A.mv, torch.tensor([-1.0, 4.0])).solution
    tensor([2.0000, 3.0000])
    """
    backends.check_backend_name(backend)
    check_integer("iterations", iterations, 0)
    check_non_negative("rtol", rtol)
    check_non_negative("damping", damping)
    is_single = isinstance(b, Tensor)
    untyped_matvec: Any = matvec
    list_matvec = (lambda vectors: [untyped_matvec(vectors[0])]) if is_single else untyped_matvec
    tensors: list[Any] = [b] if is_single else list(b)
    if not tensors:
        raise ValueError("b must have at least one tensor, got an empty list")
    check_tensors(tensors, lambda i: "b" if is_single else f"b[{i}]")
    vector_layout = FlatVectorLayout(tensors)
    backend = select_solver_backend(backend, vector_layout.device)

    flat = vector_layout.flatten_tensors(tensors)
    scale = compute_max_magnitude(flat)
    if 0 < scale < math.inf:
        options: dict[str, Any] = {"iterations": iterations, "rtol": rtol, "damping": damping, "backend": backend}
        scalars, flat = solve_flat_system(list_matvec, "matvec", vector_layout, flat, scale, **options)
        flat, status, iteration_count = flat.mul_(scale), CGStatus(scalars.status), int(scalars.iterations)
        residual_norm = scale * math.sqrt(scalars.squared_residual)
    else:
        flat, status = flat.zero_(), CGStatus.NON_FINITE if scale else CGStatus.CONVERGED
        iteration_count, residual_norm = 0, scale
    solutions = vector_layout.make_reader(flat)()
    narrowest_max = min(torch.finfo(dtype).max for dtype in set(vector_layout.dtypes))
    if not (compute_max_magnitude(flat) <= narrowest_max or all(tensor.isfinite().all() for tensor in solutions)):
        status = CGStatus.NON_FINITE
    if status is CGStatus.CONVERGED and scale:  # the estimated residual drifts, and the solution may underflow
        flat_b, flat_solution = map(vector_layout.flatten_tensors, (tensors, solutions))
        residual_norm, b_norm = _compute_true_residual(list_matvec, vector_layout, flat_b, flat_solution, damping)
        status = status if residual_norm <= rtol * b_norm else CGStatus.PRECISION_LIMIT
    solution: Any = solutions[0] if is_single else solutions
    return CGResult(solution, iteration_count, residual_norm, status)
