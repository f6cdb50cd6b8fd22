"""The trust-region optimizer: its solver, Hessian products and line search."""

from .optimizer import ConjugateGradient

__all__ = ["ConjugateGradient"]
