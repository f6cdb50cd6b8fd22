"""An operator-overloading builder for expression graphs, and the PyTorch functions that it can express."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusedopt_kernels.ir import Op, ScalarType

from .graph import Node, get_compute_type, make_cast, make_constant, make_node


def to_node(x: Expr | float) -> Node:
    if isinstance(x, Expr):
        return x.node
    return make_constant(ScalarType.BOOL, x) if isinstance(x, bool) else make_constant(ScalarType.FLOAT64, float(x))


def _promote_operands(*operands: Any, condition: Node | None = None, keep_bool: bool = False) -> list[Node]:
    """Cast `operands` to one type.

    As in torch, uniform values take the type of the per-element values. If all are uniform, the type is fp64.
    """
    nodes = list(map(to_node, operands))
    types = {node.type for node in nodes}
    if integer_types := types & {ScalarType.INT32_HIGH16, ScalarType.INT32}:
        common_type = min(integer_types)
    elif keep_bool and types == {ScalarType.BOOL}:
        common_type = ScalarType.BOOL
    else:
        default_type = get_compute_type([*nodes, condition] if condition else nodes) or ScalarType.FLOAT64
        common_type = max((x.type for x in nodes if x.type.is_float and not x.is_uniform), default=default_type)
    return [make_cast(node, common_type) for node in nodes]


def _build_arithmetic(op: Op, *operands: Any) -> Expr:
    nodes = _promote_operands(*operands)
    return Expr(make_node(op, nodes[0].type, *nodes))


def _build_comparison(op: Op, a: Any, b: Any) -> Expr:
    return Expr(make_node(op, ScalarType.BOOL, *_promote_operands(a, b)))


def _build_bitwise(op: Op, a: Any, b: Any) -> Expr:
    x, y = _promote_operands(a, b, keep_bool=True)
    return Expr(make_node(op, x.type, x, y))


def _build_sum(op: Op, a: Any, b: Any, *, alpha: Any = None) -> Expr:
    """Add or subtract. A product term is contracted to an FMA here, so that all kernels round identically."""
    x, y = _promote_operands(a, b if alpha is None else alpha * b)
    if not x.type.is_float or not any(node.op is Op.MUL and not node.is_uniform for node in (x, y)):
        return Expr(make_node(op, x.type, x, y))

    def apply_sign(node: Node) -> Node:
        return make_node(Op.NEG, node.type, node) if op is Op.SUB else node

    if y.op is Op.MUL and not y.is_uniform:
        first, second = sorted(y.operands, key=lambda node: not node.is_uniform)  # negating a uniform factor is hoisted
        return Expr(make_node(Op.FMA, x.type, apply_sign(first), second, x))
    return Expr(make_node(Op.FMA, x.type, *x.operands, apply_sign(y)))


def where(condition: Any, input: Any, other: Any) -> Expr:
    predicate = to_node(condition)
    x, y = _promote_operands(input, other, condition=predicate, keep_bool=True)
    if predicate.op is Op.CONSTANT:
        return Expr(x if predicate.immediate else y)
    return Expr(make_node(Op.WHERE, x.type, predicate, x, y))


def _build_power(input: Any, exponent: Any) -> Expr:
    x, y = Expr(*_promote_operands(input)), Expr(to_node(exponent))
    if y.node.op is Op.CONSTANT and 2 * (power := y.node.immediate) in range(-32, 33):
        if power < 0:
            return _build_arithmetic(Op.DIV, 1, _build_power(x, -power))
        if power == 0:
            return _build_full_like(x, 1.0)
        if power in (0.5, 1):
            return x if power == 1 else _build_arithmetic(Op.SQRT, x)
        if power % 1 == 0:
            return (
                _build_arithmetic(Op.MUL, x, _build_power(x, power - 1))
                if power % 2
                else _build_power(x * x, power // 2)
            )
    return _build_arithmetic(Op.POW, x, y)


def _build_lerp(input: Any, end: Any, weight: Any) -> Expr:
    """Interpolate from the nearer endpoint, as torch does, so that both endpoints are exact."""
    is_near_start = weight < 0.5
    return _build_sum(
        Op.ADD, where(is_near_start, input, end), where(is_near_start, weight, weight - 1) * (end - input)
    )


def _build_clamp(input: Any, min: Any = None, max: Any = None) -> Expr:
    x: Expr = input if min is None else _build_arithmetic(Op.MAX, input, min)
    return x if max is None else _build_arithmetic(Op.MIN, x, max)


def _build_full_like(input: Any, fill_value: float) -> Expr:
    """Return a constant that is uniform only if `input` is, so that it takes part in type promotion like `input`."""
    (node,) = _promote_operands(input)
    return Expr(Node(Op.CONSTANT, node.type, immediate=fill_value, compute_type=node.compute_type))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "add": lambda input, other, *, alpha=None: _build_sum(Op.ADD, input, other, alpha=alpha),
    "sub": lambda input, other, *, alpha=None: _build_sum(Op.SUB, input, other, alpha=alpha),
    "mul": lambda input, other: _build_arithmetic(Op.MUL, input, other),
    "div": lambda input, other: _build_arithmetic(Op.DIV, input, other),
    "pow": _build_power,
    "neg": lambda input: _build_arithmetic(Op.NEG, input),
    "reciprocal": lambda input: 1 / input,
    "sqrt": lambda input: _build_arithmetic(Op.SQRT, input),
    "rsqrt": lambda input: 1 / input.sqrt(),
    "square": lambda input: input * input,
    "abs": lambda input: _build_arithmetic(Op.ABS, input),
    "sign": lambda input: where(input > 0, 1.0, where(input < 0, -1.0, 0.0)),
    "exp": lambda input: _build_arithmetic(Op.EXP, input),
    "log": lambda input: _build_arithmetic(Op.LOG, input),
    "lerp": _build_lerp,
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: input + value * (tensor1 / tensor2),
    "clamp": _build_clamp,
    "clamp_min": lambda input, min: _build_clamp(input, min),
    "clamp_max": lambda input, max: _build_clamp(input, None, max),
    "maximum": lambda input, other: _build_arithmetic(Op.MAX, input, other),
    "minimum": lambda input, other: _build_arithmetic(Op.MIN, input, other),
    "where": where,
    "lt": lambda input, other: _build_comparison(Op.LT, input, other),
    "le": lambda input, other: _build_comparison(Op.LE, input, other),
    "gt": lambda input, other: _build_comparison(Op.LT, other, input),
    "ge": lambda input, other: _build_comparison(Op.LE, other, input),
    "eq": lambda input, other: _build_comparison(Op.EQ, input, other),
    "ne": lambda input, other: _build_comparison(Op.NE, input, other),
    "isnan": lambda input: input != input,
    "isfinite": lambda input: abs(input) < torch.inf,
    "zeros_like": lambda input: _build_full_like(input, 0.0),
    "ones_like": lambda input: _build_full_like(input, 1.0),
    "clone": lambda input: Expr(input.node),
    "bitwise_and": functools.partial(_build_bitwise, Op.AND),
    "bitwise_or": functools.partial(_build_bitwise, Op.OR),
    "bitwise_xor": functools.partial(_build_bitwise, Op.XOR),
    "bitwise_not": lambda input: input ^ True,
}
"""The supported operations, under the names that they have as `torch` functions and as `Tensor` methods."""


def _make_operator(name: str) -> Callable[..., Expr]:
    return lambda *operands: FUNCTIONS[name](*operands)


def _make_operator_pair(name: str) -> tuple[Callable[..., Expr], Callable[..., Expr]]:
    """Return the plain and the reflected form."""
    return _make_operator(name), lambda x, y: FUNCTIONS[name](y, x)


class Expr:
    """An immutable handle to a node. Its operators and the `FUNCTIONS`, as methods, build new nodes."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __getattr__(self, name: str) -> Any:
        if name not in FUNCTIONS:
            raise AttributeError(name)
        return functools.partial(FUNCTIONS[name], self)

    def cast(self, target: ScalarType) -> Expr:
        return Expr(make_cast(self.node, target))

    def cast_to_float(self) -> Expr:
        return Expr(*_promote_operands(self))

    def bitcast(self, target: ScalarType) -> Expr:
        """Reinterpret fp32 as int32, or int32 as fp32."""
        source = ScalarType.FLOAT32 if target is ScalarType.INT32 else ScalarType.INT32
        return Expr(make_node(Op.BITCAST, target, make_cast(self.node, source)))

    def __rshift__(self, bit_count: int) -> Expr:
        return Expr(make_node(Op.SHR, self.node.type, self.node, make_constant(ScalarType.INT32, bit_count)))

    def __lshift__(self, bit_count: int) -> Expr:
        return Expr(make_node(Op.MUL, self.node.type, self.node, make_constant(ScalarType.INT32, 1 << bit_count)))

    __add__, __radd__ = _make_operator_pair("add")
    __sub__, __rsub__ = _make_operator_pair("sub")
    __mul__, __rmul__ = _make_operator_pair("mul")
    __truediv__, __rtruediv__ = _make_operator_pair("div")
    __and__, __or__, __xor__ = map(_make_operator, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __neg__, __abs__ = _make_operator("neg"), _make_operator("abs")
    __lt__, __le__, __gt__, __ge__ = map(_make_operator, ("lt", "le", "gt", "ge"))
    __eq__: Any = _make_operator("eq")
    __ne__: Any = _make_operator("ne")
