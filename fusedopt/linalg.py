"""The parts of the trust-region step: a conjugate-gradient solver, and products with a Hessian."""

from .trust_region.hessian import hessian_vector_product
from .trust_region.solver import CGResult, CGStatus, cg

__all__ = ["CGResult", "CGStatus", "cg", "hessian_vector_product"]
