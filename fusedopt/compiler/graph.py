"""Expression graphs, which tracing produces and the scheduler turns into programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusedopt_kernels.ir import Op, OpGroup, ScalarType

from . import interpreter


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An `Instruction` whose operands are nodes. Nodes compare by identity."""

    op: Op
    type: ScalarType
    operands: tuple[Node, ...] = ()
    immediate: Any = 0
    """Like `Instruction.immediate`, except that a constant holds its value and not its bit pattern."""
    storage_type: ScalarType = ScalarType.BOOL
    compute_type: ScalarType | None = None
    """The type to which arithmetic with numbers promotes this value if it is boolean. None for a uniform value."""
    per_row: bool = False
    """Whether the value varies between rows and is constant within each row."""

    @property
    def is_uniform(self) -> bool:
        """Whether the value is the same for all elements of a tensor. Arithmetic on such values is fp64."""
        return self.compute_type is None


def make_constant(scalar_type: ScalarType, value: Any) -> Node:
    return Node(Op.CONSTANT, scalar_type, immediate=bool(value) if scalar_type is ScalarType.BOOL else value)


def make_node(
    op: Op, result_type: ScalarType, *operands: Node, immediate: int = 0, storage_type: ScalarType = ScalarType.BOOL
) -> Node:
    """Return a node for `op`, or a constant if all operands are uniform constants."""
    if op.group is not OpGroup.WRITE and all(node.op is Op.CONSTANT and node.is_uniform for node in operands):
        return make_constant(result_type, interpreter.apply_op(op, result_type, *(x.immediate for x in operands)))
    compute_type = get_compute_type(operands)
    per_row = compute_type is not None and all(node.per_row or node.is_uniform for node in operands)
    return Node(op, result_type, operands, immediate, storage_type, compute_type, per_row)


def make_cast(node: Node, target: ScalarType) -> Node:
    return node if node.type is target else make_node(Op.CAST, target, node)


def make_yields(nodes: Sequence[Node]) -> list[Node]:
    return [Node(Op.YIELD, node.type, (node,)) for node in nodes]


def make_row_mean(a: Node, b: Node) -> Node:
    """Return the fp64 mean of `a * b` over each row. A program can have only one."""
    compute_type = get_compute_type([a, b]) or a.type
    return Node(Op.ROW_MEAN, ScalarType.FLOAT64, (a, b), compute_type=compute_type, per_row=True)


def get_compute_type(nodes: Sequence[Node]) -> ScalarType | None:
    """Return the widest `compute_type` of the nodes, or None if all are uniform."""
    return max((node.compute_type for node in nodes if node.compute_type is not None), default=None)


def sort_topologically(roots: Sequence[Node], is_leaf: Callable[[Node], bool] = lambda node: False) -> Iterator[Node]:
    """Yield each reachable node once, after its operands. The traversal stops at leaves that are not roots."""
    visited: set[Node] = set()
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            yield node
        elif node not in visited:
            visited.add(node)
            operands = () if is_leaf(node) and node not in roots else node.operands
            stack += [(node, True), *((operand, False) for operand in reversed(operands))]
