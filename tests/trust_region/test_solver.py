"""The conjugate gradient solver `cg`, and `hessian_vector_product`."""

import pytest
import torch
from torch.autograd.function import once_differentiable

from fusedopt.linalg import CGStatus, cg, hessian_vector_product
from tests.support import DEVICE, assert_equal, randn

SPD_MATRIX = torch.tensor([[1.0, -1.0], [-1.0, 2.0]], device=DEVICE)


def make_vector(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def make_positive_definite_matrix(size, dtype=torch.float64):
    factor = randn((size, size), dtype)
    return factor @ factor.mH / size + torch.eye(size, device=DEVICE)


@pytest.mark.sanitizer
def test_cg_solves_2x2_system_in_two_iterations(backend):
    result = cg(SPD_MATRIX.mv, make_vector(-1, 4), backend=backend)
    torch.testing.assert_close(result.solution, make_vector(2, 3))
    assert (result.status, result.iterations) == (CGStatus.CONVERGED, 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_cg_on_tensor_list_matches_direct_solve(seed, dtype, backend):
    torch.manual_seed(seed)
    shapes = [(3, 5), (), (0,), (16,), (int(torch.randint(1, 30, ())),)]
    b = [randn(shape, dtype) for shape in shapes]
    b[0] = b[0].t().contiguous().t()
    numels = [tensor.numel() for tensor in b]
    matrix, damping = make_positive_definite_matrix(sum(numels), dtype), 0.25 * seed

    def flatten_tensors(tensors):
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def apply_matrix(tensors):
        """Return misaligned views. The strides of the first differ from those of `b[0]`."""
        chunks = (matrix @ flatten_tensors(tensors)).split(numels)
        return [chunk.view(shape) for chunk, shape in zip(chunks, shapes, strict=True)]

    result = cg(apply_matrix, b, iterations=60, rtol=1e-11, damping=damping, backend=backend)
    expected = torch.linalg.solve(matrix + damping * torch.eye(len(matrix), device=DEVICE), flatten_tensors(b))
    torch.testing.assert_close(flatten_tensors(result.solution), expected, rtol=1e-9, atol=1e-10)
    assert result.status is CGStatus.CONVERGED


def test_cg_reports_residual_norm_at_iteration_limit(backend):
    matrix, b = make_positive_definite_matrix(30), 50 * randn((30,), torch.float64)
    result = cg(matrix.mv, b, iterations=3, backend=backend)
    assert (result.status, result.iterations) == (CGStatus.MAX_ITERATIONS, 3)
    assert result.residual_norm == pytest.approx((b - matrix @ result.solution).norm().item())


@pytest.mark.sanitizer
def test_cg_with_mixed_dtypes_over_many_tiles_is_deterministic(backend, monkeypatch):
    # With at most 3 programs per reduction, each program processes several tiles.
    monkeypatch.setattr("fusedopt.backends.triton.REDUCTION_GRID_SIZE", 3)
    b = [randn((9000,)), randn((2051,), torch.bfloat16), randn((3, 8), torch.float16)]
    diagonals = [(1 + torch.rand_like(tensor, dtype=torch.float32)).to(tensor.dtype) for tensor in b]
    solutions = [cg(lambda v: torch._foreach_mul(v, diagonals), b, backend=backend).solution for _ in range(2)]
    assert_equal(*solutions)
    for x, tensor, diagonal in zip(solutions[0], b, diagonals, strict=True):
        torch.testing.assert_close(x, tensor / diagonal, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("scale", [1e-38, 1e-25, 1e-7, 1e20])
def test_cg_solution_scales_linearly_with_b(scale, backend):
    matrix, b = make_positive_definite_matrix(12, torch.float32), randn((12,))
    scaled_solution, solution = (cg(matrix.mv, factor * b, backend=backend).solution for factor in (scale, 1.0))
    torch.testing.assert_close(scaled_solution.double() / scale, solution.double(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("value", "expected_status"), [(0, "CONVERGED"), (torch.nan, "NON_FINITE"), (-torch.inf, "NON_FINITE")]
)
def test_cg_returns_zero_without_iterating_for_zero_or_nonfinite_b(value, expected_status):
    result = cg(None, make_vector(0, value))
    assert (result.solution.tolist(), result.iterations, result.status.name) == ([0, 0], 0, expected_status)


def test_cg_returns_previous_iterate_on_negative_curvature(backend):
    diagonal, b = make_vector(2, 3, -1), make_vector(1, 1, 0.5)
    result = cg(diagonal.mul, b, backend=backend)
    assert (result.status, result.iterations) == (CGStatus.BAD_CURVATURE, 1)
    torch.testing.assert_close(result.solution, b * b.dot(b) / b.dot(diagonal * b))


@pytest.mark.parametrize("nonfinite_value", [torch.nan, torch.inf])
def test_cg_returns_previous_iterate_on_nonfinite_matvec_result(nonfinite_value, backend):
    matrix, b, factors = make_positive_definite_matrix(9), randn((9,), torch.float64), iter([1, 1, nonfinite_value, 1])
    result = cg(lambda v: matrix @ v * next(factors), b, backend=backend)
    assert (result.status, result.iterations) == (CGStatus.NON_FINITE, 2)
    assert_equal(result.solution, cg(matrix.mv, b, iterations=2, backend=backend).solution)


def test_cg_calls_matvec_at_most_twice_after_convergence(backend):
    calls = []
    result = cg(lambda v: calls.append(1) or v, make_vector(3, 4), iterations=100, backend=backend)
    assert (result.solution.tolist(), result.iterations) == ([3, 4], 1)
    # On a GPU the host reads the status one iteration late, and one more call computes the true residual.
    assert len(calls) <= 3


def test_cg_iteration_is_three_launches_for_any_tensor_count(launches):
    b = [randn((numel,)) for numel in range(1, 12)]
    diagonals = [1 + 9 * torch.rand_like(tensor) for tensor in b]
    cg(lambda v: torch._foreach_mul(v, diagonals), b, iterations=2, backend="triton")
    assert launches == ["start", *["curvature", "residual", "advance"] * 2]


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"matvec": lambda v: v[:1]}, ValueError, r"of shape \(2,\), got shape \(1,\)"),
        ({"matvec": lambda v: v[0], "b": [torch.ones(2)]}, TypeError, "list of 1 tensors"),
        ({"b": torch.ones(2, dtype=torch.int64)}, TypeError, "floating-point"),
        ({"b": []}, ValueError, "empty"),
        ({"iterations": 2.5}, ValueError, "iterations"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"damping": torch.nan}, ValueError, "damping"),
    ],
)
def test_cg_rejects_invalid_arguments(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        cg(**{"matvec": lambda v: v, "b": torch.ones(2), **arguments})


def test_hvp_returns_hessian_columns_and_zeros_for_linear_unused_and_frozen_params():
    x, linear_param, unused_param = (randn((2,)).requires_grad_() for _ in range(3))
    output = x @ SPD_MATRIX @ x / 2 + make_vector(2, -3) @ x + linear_param.sum()
    hvp = hessian_vector_product(output, [x, linear_param, unused_param, randn((2,))])
    for basis_vector, column in zip(torch.eye(2, device=DEVICE), SPD_MATRIX.t(), strict=True):
        assert_equal(hvp([basis_vector] * 4), [column] + [make_vector(0, 0)] * 3)
    assert x.grad is None


class OnceDifferentiableCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x),
        lambda x: torch.compile(lambda y: y.sin().sin(), backend="aot_eager")(x),
        lambda x: OnceDifferentiableCube.apply(x) + x,
    ],
    ids=["attention", "compiled", "once_differentiable"],
)
def test_hvp_without_double_backward_raises_error_with_workaround(function):
    x = randn((1, 1, 8, 8)).requires_grad_()
    with pytest.raises(RuntimeError, match="supply the product yourself"):
        hessian_vector_product(function(x).square().sum(), [x])([torch.ones_like(x)])


@pytest.mark.parametrize(("dtype", "b_value", "eigenvalue"), [(torch.float16, 100, 1e-3), (torch.float32, 1e20, 1e-20)])
def test_cg_reports_nonfinite_status_when_solution_overflows(dtype, b_value, eigenvalue, backend):
    result = cg(lambda v: v * eigenvalue, make_vector(b_value, 1).to(dtype), backend=backend)
    assert result.status is CGStatus.NON_FINITE


def test_cg_with_zero_rtol_stops_at_precision_limit_before_underflow(backend):
    result = cg(make_positive_definite_matrix(5, torch.float32).mv, randn(5), iterations=100, rtol=0, backend=backend)
    assert result.status is CGStatus.PRECISION_LIMIT
    assert result.residual_norm < 1e-5


@pytest.mark.parametrize("scenario", ["ill_conditioned", "underflow", "bf16"])
def test_cg_reports_precision_limit_when_true_residual_exceeds_tolerance(scenario, backend):
    basis = torch.linalg.qr(randn((12, 12), torch.float64)).Q
    matrix = basis * torch.logspace(0, 6 if scenario == "ill_conditioned" else 1, 12).to(basis) @ basis.T
    matrix, b = (matrix * 1e25, randn(12) * 1e-30) if scenario == "underflow" else (matrix, randn(12))
    matrix, b = (x.to(torch.bfloat16 if scenario == "bf16" else torch.float32) for x in (matrix, b))
    result = cg(matrix.mv, b, iterations=300, backend=backend)
    true_residual_norm = (b.double() - matrix.double() @ result.solution.double()).norm().item()
    assert true_residual_norm > 1e-4 * b.double().norm()
    assert result.status is CGStatus.PRECISION_LIMIT
    assert true_residual_norm / 4 < result.residual_norm < 4 * true_residual_norm


def test_hessian_product_without_curvature_can_be_modified_in_place():
    x, linear_param = (randn((2,)).requires_grad_() for _ in range(2))
    hvp = hessian_vector_product(x.square().sum() + linear_param.sum(), [x, linear_param])
    vectors = [torch.ones_like(x)] * 2
    hvp(vectors)[1].add_(1)
    assert hvp(vectors)[1].tolist() == [0, 0]
