"""Products with a Hessian, by differentiating a gradient's graph (Pearlmutter, 1994)."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..tensors import torch_internals

MISSING_DERIVATIVE_MESSAGE = (
    "The Hessian product needs a second derivative that {}. Run the forward pass under "
    "torch.nn.attention.sdpa_kernel(SDPBackend.MATH) for attention, torch.compiler.set_stance('force_eager') for a "
    "compiled model, or torch.backends.cudnn.flags(enabled=False) for an RNN; or supply the product yourself, as "
    "ConjugateGradient.step's hvp."
)


def hessian_vector_product(output: Tensor, params: Iterable[Tensor]) -> HessianProduct:
    """Return a function `hvp` that multiplies by the Hessian of the scalar `output` with respect to `params`.

    `hvp(vectors)` takes a list with one tensor for each parameter, and returns the products in the same order and
    shapes. The gradient's graph is built once, by this call, and `.grad` is not modified. A parameter has zero
    curvature if it is frozen, or if `output` depends on it linearly or not at all.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> hessian_vector_product((x**3).sum(), [x])([torch.ones(2)])
    [tensor([ 6., 12.])]
    """
    if isinstance(params, Tensor):
        raise TypeError("params must be a list of tensors, got one tensor")
    params = list(params)
    if not isinstance(output, Tensor) or output.numel() != 1:
        actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ValueError(f"output must be a tensor with one element, got {actual}")
    if not output.requires_grad:
        raise ValueError("output must have a graph, but requires_grad is False: compute it with gradients enabled")
    with torch.enable_grad(), _explain_missing_derivative():
        grads = compute_gradients([output], params, None, create_graph=True)
    differentiable_grads = {
        id(param): grad for param, grad in zip(params, grads, strict=True) if grad is not None and grad.requires_grad
    }
    if _contains_error_node(differentiable_grads.values()):
        raise RuntimeError(MISSING_DERIVATIVE_MESSAGE.format("a function marked once_differentiable does not have"))
    return HessianProduct(params, differentiable_grads)


class HessianProduct:
    """The result of `hessian_vector_product`. `differentiable_grads` has the gradients with a graph, by `id(param)`."""

    def __init__(self, params: Sequence[Tensor], differentiable_grads: dict[int, Tensor]) -> None:
        self._params, self._differentiable_grads = params, differentiable_grads
        self._differentiable_indices = [i for i, param in enumerate(params) if id(param) in differentiable_grads]
        self._grads = [differentiable_grads[id(params[i])] for i in self._differentiable_indices]

    def restrict_to_params(self, params: Sequence[Tensor]) -> HessianProduct:
        """Return the product with only the block of the Hessian that belongs to these parameters."""
        return HessianProduct(params, self._differentiable_grads)

    def __call__(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        if isinstance(vectors, Tensor) or len(vectors) != len(self._params):
            actual = "one tensor" if isinstance(vectors, Tensor) else len(vectors)
            raise ValueError(f"vectors must be a list of {len(self._params)} tensors, one per parameter, got {actual}")
        with _explain_missing_derivative():
            products = compute_gradients(self._grads, self._params, [vectors[i] for i in self._differentiable_indices])
        return [
            torch.zeros_like(p) if product is None else product
            for p, product in zip(self._params, products, strict=True)
        ]


def compute_gradients(
    outputs: Sequence[Tensor],
    params: Sequence[Tensor],
    output_grads: Sequence[Tensor] | None,
    *,
    create_graph: bool = False,
) -> list[Tensor | None]:
    """Return a gradient for each parameter, or None where it is frozen or unused. The graph is retained."""
    trainable = [param for param in params if param.requires_grad]
    if not (outputs and trainable):
        return [None] * len(params)
    grads = iter(torch.autograd.grad(outputs, trainable, output_grads, True, create_graph, allow_unused=True))
    return [next(grads) if param.requires_grad else None for param in params]


def _contains_error_node(tensors: Iterable[Tensor]) -> bool:
    """Return whether the graph of these tensors includes a function that is marked `once_differentiable`.

    torch adds a node that should raise there, but `autograd.grad` prunes it and silently drops that curvature.
    """
    stack: list[Any] = [tensor.grad_fn for tensor in tensors]
    visited = {None}
    while stack:
        if (node := stack.pop()) not in visited:
            if torch_internals.is_error_node(node):
                return True
            visited.add(node)
            stack += [child for child, _ in node.next_functions]
    return False


@contextlib.contextmanager
def _explain_missing_derivative() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if re.search("derivative for .* not implemented|double backward|donated buffer", str(error), re.IGNORECASE):
            raise RuntimeError(MISSING_DERIVATIVE_MESSAGE.format(f"torch does not have here ({error})")) from error
        raise
