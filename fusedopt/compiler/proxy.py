"""The tracer: proxies for the tensors and numbers of a rule, which record operations as expressions.

A proxy has the semantics of the object that it replaces: its class for `isinstance`, its dtype under torch's type
promotion, and its aliasing under casts and in-place operations. Anything else raises `TypeError`.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from fusedopt_kernels.ir import Op, ScalarType

from ..tensors.torch_internals import make_empty_subclass
from .expr import FUNCTIONS, Expr, to_node
from .graph import Node
from .interpreter import SCALAR_TYPES

branch_evaluator: ContextVar[Callable[[Node], bool]] = ContextVar("branch_evaluator")
"""During tracing, the function that evaluates the uniform condition of an `if`."""

_BOOLEAN_FUNCTIONS = {"lt", "le", "gt", "ge", "eq", "ne", "isnan", "isfinite"}
_FLOATING_FUNCTIONS = {"div", "reciprocal", "sqrt", "rsqrt", "exp", "log", "lerp", "addcdiv"}
"""The functions whose result is floating-point even for integer operands."""
_CAST_METHODS = {"float": torch.float32, "double": torch.float64, "bool": torch.bool}
_TORCH_FUNCTION_NAMES = {
    getattr(namespace, name): name
    for namespace in (torch, Tensor, torch.ops.aten)
    for name in FUNCTIONS
    if hasattr(namespace, name)
}


def raise_unsupported(construct: str, advice: str = "") -> NoReturn:
    advice = advice or f"A rule is element-wise. It can use arithmetic, comparisons and: {', '.join(FUNCTIONS)}."
    raise TypeError(f"an optimizer's rule cannot use {construct}. {advice}")


def to_expr(x: Any) -> Expr:
    if isinstance(x, Proxy):
        return x.expr
    if isinstance(x, Tensor):
        raise_unsupported(
            "a tensor that is not from its arguments",
            "Write a Python number, use clamp for a bound, or put the tensor in the group.",
        )
    if not isinstance(x, numbers.Real):
        raise_unsupported(f"{x!r} as a number", "Hyperparameters must be numbers or one-element tensors.")
    return Expr(to_node(x if isinstance(x, bool) else float(x)))


def _get_dtype(x: Any) -> torch.dtype:
    if isinstance(x, TensorProxy):
        return x.dtype
    return torch.bool if isinstance(x, bool) else torch.int64 if isinstance(x, numbers.Integral) else torch.float32


def _infer_dtype(name: str, operands: Sequence[Any]) -> torch.dtype:
    """Apply torch's type promotion.

    Among floating-point operands, per-element values take precedence over 0-dim tensors, and those over numbers.
    """
    if name in _BOOLEAN_FUNCTIONS:
        return torch.bool
    floats = [x for x in operands if isinstance(x, TensorProxy) and x.dtype.is_floating_point]
    floats = [x for x in floats if not x.expr.node.is_uniform] or floats
    dtype: torch.dtype = functools.reduce(torch.promote_types, map(_get_dtype, floats or operands))
    if name in _FLOATING_FUNCTIONS:
        return torch.promote_types(dtype, torch.float32)
    return torch.promote_types(dtype, torch.int64) if name == "square" else dtype


def _call_function(name: str, *arguments: Any, returns_tensor: bool = False, **keywords: Any) -> Proxy:
    if unsupported_keywords := keywords.keys() & {"out", "rounding_mode", "memory_format", "device", "dtype"}:
        raise_unsupported(f"{name} with {unsupported_keywords.pop()}=", "Omit that argument.")
    operands = [
        x
        for x in (*arguments, *(x for keyword, x in keywords.items() if keyword not in ("alpha", "value")))
        if x is not None
    ]
    tensors = [x for x in operands if isinstance(x, TensorProxy)]
    if name == "where" and _get_dtype(operands.pop(_find_condition_index(arguments, keywords))) is not torch.bool:
        raise_unsupported("a number as the condition of where", "Pass the result of a comparison.")
    dtype = _infer_dtype(name, operands)
    if name.startswith("bitwise") and dtype is not torch.bool:
        raise_unsupported(f"a {name.replace('_', ' ')} of numbers", "Its operands must be results of comparisons.")
    if name == "div" and not (tensors or returns_tensor) and isinstance(operands[1], Proxy) and not operands[1]:
        raise ZeroDivisionError("division by zero")
    expr_arguments = [x if x is None else to_expr(x) for x in arguments]
    expr = FUNCTIONS[name](*expr_arguments, **{key: x if x is None else to_expr(x) for key, x in keywords.items()})
    if not (tensors or returns_tensor):
        return NumberProxy(expr, _infer_number_type(name, dtype, operands))
    elements = [x for x in tensors if not x.expr.node.is_uniform]
    is_sparse = bool(elements) and (any if name == "mul" else all)(x.is_sparse for x in elements)
    return TensorProxy(_convert_expr(expr, dtype), dtype, is_sparse=is_sparse)


def _find_condition_index(arguments: Sequence[Any], keywords: dict[str, Any]) -> int:
    return 0 if arguments else list(keywords).index("condition")


def _infer_number_type(name: str, dtype: torch.dtype, operands: Sequence[Any]) -> type:
    """Return the result's Python type. It differs from torch's for booleans and for negative powers of integers."""
    if name == "bitwise_not":
        raise_unsupported("~ on a Python bool, which gives -1 or -2", "Use `not`, or the opposite comparison.")
    if name in _BOOLEAN_FUNCTIONS or name.startswith("bitwise"):
        return bool
    return float if dtype.is_floating_point or (name == "pow" and operands[1] < 0) else int


def _convert_expr(expr: Expr, dtype: torch.dtype) -> Expr:
    """Convert between booleans and numbers as `dtype` requires. Integers are represented as floating-point values."""
    if dtype is not torch.bool:
        return expr.cast_to_float()
    return expr if expr.node.type is ScalarType.BOOL else expr != 0


def _make_operator(name: str) -> Callable[..., Proxy]:
    return lambda *operands: _call_function(name, *operands)


def _make_equality_operator(name: str) -> Callable[..., Any]:
    """For an operand that is not numeric, such as None or a string, Python then compares identities."""
    return lambda x, y: _call_function(name, x, y) if isinstance(y, Tensor | numbers.Number) else NotImplemented


def _make_binary_operators(name: str) -> tuple[Callable[..., Proxy], ...]:
    """Return the plain, the reflected and the augmented form."""
    return _make_operator(name), lambda x, y: _call_function(name, y, x), lambda x, y: x.apply_augmented(name, y)


def _make_unsupported_operator(construct: str, advice: str = "") -> Callable[..., Any]:
    return lambda *_: raise_unsupported(construct, advice)


class Proxy:
    """The operators that tensors and numbers share."""

    expr: Expr
    __array_ufunc__ = None  # makes numpy scalars defer to the reflected operators

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Proxy:
        if function not in _TORCH_FUNCTION_NAMES:
            raise_unsupported(function.__name__)
        return _call_function(_TORCH_FUNCTION_NAMES[function], *arguments, returns_tensor=True, **(keywords or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in FUNCTIONS:
            raise_unsupported(name)
        return functools.partial(_call_function, name, self)

    def apply_augmented(self, name: str, other: Any) -> Proxy:
        return _call_function(name, self, other)

    def __bool__(self) -> bool:
        if not self.expr.node.is_uniform:
            raise_unsupported(
                "a branch on an element's value (if, and, or, max, min)", "Use torch.where or torch.maximum."
            )
        condition = _convert_expr(self.expr, torch.bool).node
        return bool(condition.immediate) if condition.op is Op.CONSTANT else branch_evaluator.get()(condition)

    def __pos__(self) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<traced {self.expr.node.op.name.lower()}>"

    __add__, __radd__, __iadd__ = _make_binary_operators("add")
    __sub__, __rsub__, __isub__ = _make_binary_operators("sub")
    __mul__, __rmul__, __imul__ = _make_binary_operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _make_binary_operators("div")
    __pow__, __rpow__, __ipow__ = _make_binary_operators("pow")
    __and__, __rand__, __iand__ = _make_binary_operators("bitwise_and")
    __or__, __ror__, __ior__ = _make_binary_operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _make_binary_operators("bitwise_xor")
    __neg__, __abs__, __invert__ = map(_make_operator, ("neg", "abs", "bitwise_not"))
    __lt__, __le__, __gt__, __ge__ = map(_make_operator, ("lt", "le", "gt", "ge"))
    __eq__: Any = _make_equality_operator("eq")
    __ne__: Any = _make_equality_operator("ne")
    __float__ = __int__ = __index__ = _make_unsupported_operator(
        "float(), int() or the math module", "Use operators and torch functions, such as x ** 0.5 and torch.exp(x)."
    )
    __getitem__ = __setitem__ = __len__ = __iter__ = _make_unsupported_operator("indexing or len()")
    __mod__, __floordiv__, __matmul__, __round__ = map(_make_unsupported_operator, ("%", "//", "@", "round()"))


class NumberProxy(Proxy):
    """An immutable proxy for a Python number from the group, or for a result of arithmetic on such numbers."""

    def __init__(self, expr: Expr, number_type: type) -> None:
        self.expr, self.number_type = expr, number_type

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` reads `__class__`
        return self.number_type

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.number_type, name):
            raise AttributeError(f"{self.number_type.__name__!r} object has no attribute {name!r}")
        raise_unsupported(name)

    __hash__ = _make_unsupported_operator("a hyperparameter in a set or as a key", "Compare it with ==.")
    __str__ = __format__ = _make_unsupported_operator("a hyperparameter as a string", "Compare it with ==.")


class TensorProxy(Proxy, Tensor):  # type: ignore[misc]
    """A proxy for one element of a tensor, or for a 0-dim tensor.

    It is a real `Tensor`, because torch's C++ code would dereference an object that only overrides `__class__`.

    Args:
        expr: The value. If `dtype` results from promotion and not from a cast, `expr` may be more precise.
        dtype: The dtype that eager execution would give.
        is_sparse: Whether eager execution would give a sparse tensor.
        read_only_name: The name for error messages, if the tensor outlives the step and a modification would be lost.
    """

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return make_empty_subclass(cls)

    def __init__(self, expr: Expr, dtype: torch.dtype, *, is_sparse: bool = False, read_only_name: str = "") -> None:
        vars(self).update(expr=expr, dtype=dtype, is_sparse=is_sparse, read_only_name=read_only_name)

    def __getattribute__(self, name: str) -> Any:
        """Hide the attributes of `Tensor`, so that `__getattr__` receives their names."""
        attributes = object.__getattribute__(self, "__dict__")
        if name in attributes:
            return attributes[name]
        if name.startswith("__") or name in vars(TensorProxy):
            return object.__getattribute__(self, name)
        raise AttributeError(name)

    def __getattr__(self, name: str) -> Any:
        if name in _CAST_METHODS:
            return functools.partial(self.to, _CAST_METHODS[name])
        if name.endswith("_") and name[:-1] in FUNCTIONS:
            return functools.partial(self._apply_in_place, name[:-1])
        return super().__getattr__(name)

    def where(self, condition: Any, other: Any) -> Any:
        return _call_function("where", condition, self, other)

    def to(self, dtype: Any) -> TensorProxy:  # type: ignore[override]
        """As in torch, the result is `self` if the dtype does not change."""
        dtype = dtype.dtype if isinstance(dtype, TensorProxy) else dtype
        if dtype not in _CAST_METHODS.values():
            raise_unsupported(
                f"to({dtype})", "Its arithmetic is fp32 or fp64, and state_dtype sets how state is stored."
            )
        if dtype is self.dtype:
            self.expr = self.expr.cast(ScalarType.FLOAT64) if dtype is torch.float64 else self.expr
            return self
        expr = self.expr != 0 if dtype is torch.bool else self.expr.cast(SCALAR_TYPES[dtype])
        return TensorProxy(expr, dtype, is_sparse=self.is_sparse)

    type_as = to  # type: ignore[assignment]

    def apply_augmented(self, name: str, other: Any) -> Proxy:
        if self.expr.node.is_uniform and not to_expr(other).node.is_uniform:  # a 0-dim tensor cannot hold the result
            return _call_function(name, self, other)
        return self._apply_in_place(name, other)

    def _apply_in_place(self, name: str, *arguments: Any, **keywords: Any) -> TensorProxy:
        if read_only_name := vars(self)["read_only_name"]:
            raise_unsupported(f"an in-place {name} on {read_only_name}", "Write x = x * y instead of x *= y.")
        result: Any = _call_function(name, self, *arguments, **keywords)
        if not torch.can_cast(result.dtype, self.dtype):
            raise_unsupported(f"an in-place {name} that stores {result.dtype} in {self.dtype}", "Call .float() first.")
        is_narrowed = (result.dtype, self.dtype) == (torch.float64, torch.float32)
        self.expr = result.expr.cast(ScalarType.FLOAT32) if is_narrowed else _convert_expr(result.expr, self.dtype)
        return self
