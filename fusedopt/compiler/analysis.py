"""Analyses of a traced rule that determine how it may be stored and executed."""

from __future__ import annotations

from collections.abc import Sequence

from fusedopt_kernels.ir import Op

from .graph import Node, make_constant, make_node, sort_topologically


def find_divisors(roots: Sequence[Node]) -> set[Node]:
    """Return the nodes that a divisor, a logarithm or a power's base depends on. A zero there may give infinity."""
    operand_indices = {Op.DIV: 1, Op.LOG: 0, Op.POW: 0}
    consumers = (node for node in sort_topologically(roots) if node.op in operand_indices)
    return set(sort_topologically([node.operands[operand_indices[node.op]] for node in consumers]))


def simplify_at_zero(root: Node, variable: Node) -> Node:
    """Return a simplified node that equals `root` where `variable` is zero, assuming `0 * x == 0 / x == 0`."""
    simplified = {variable: make_constant(variable.type, 0.0)}
    for node in sort_topologically([root]):
        if node is not variable:
            operands = [simplified[operand] for operand in node.operands]
            simplified[node] = _simplify_node(node, operands) if operands else node
    return simplified[root]


def _simplify_node(node: Node, operands: Sequence[Node]) -> Node:
    op = node.op
    is_constant = [operand.op is Op.CONSTANT for operand in operands]
    is_zero = [operand.op is Op.CONSTANT and not operand.immediate for operand in operands]
    if (
        (op in (Op.MUL, Op.ROW_MEAN) and any(is_zero))
        or (op is Op.DIV and is_zero[0])
        or (op is Op.SUB and operands[0] is operands[1])
    ):
        return make_constant(node.type, 0.0)
    if all(is_constant) and op is not Op.ROW_MEAN:
        return make_node(op, node.type, *(make_constant(operand.type, operand.immediate) for operand in operands))
    if op is Op.FMA and any(is_zero[:2]):
        return operands[2]
    if op in (Op.ADD, Op.SUB) and is_zero[1]:
        return operands[0]
    if op is Op.ADD and is_zero[0]:
        return operands[1]
    if op is Op.WHERE and (is_constant[0] or operands[1] is operands[2]):
        return operands[2 if is_zero[0] else 1]
    return node
