"""Scheduling: assigning the nodes of an expression graph to the phases of a program, and ordering them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from fusedopt_kernels.ir import Code, Instruction, Op, OpGroup, Program, ScalarType

from .graph import Node, make_constant, make_row_mean, make_yields, sort_topologically
from .interpreter import to_bits

_interned_programs: weakref.WeakValueDictionary[tuple[Any, ...], Program] = weakref.WeakValueDictionary()


def linearize(effects: Sequence[Node], inputs: Sequence[Node] = ()) -> Code:
    """Return the code for these yields and stores, with all reads first and common subexpressions eliminated.

    The nodes in `inputs` come from an earlier phase, and become `PHASE_INPUT` instructions.
    """
    nodes = list(sort_topologically(effects, inputs.__contains__))
    nodes.sort(key=lambda node: (node.op.group is not OpGroup.READ) + (node in effects))
    code: list[Instruction] = []
    instruction_indices: dict[Instruction, int] = {}
    node_indices: dict[Node, int] = {}
    for node in nodes:
        if node.op is Op.CONSTANT:
            instruction = Instruction(node.op, node.type, immediate=to_bits(node.type, node.immediate))
        elif node in inputs:
            instruction = Instruction(Op.PHASE_INPUT, node.type, immediate=inputs.index(node))
        else:
            operands = tuple(node_indices[operand] for operand in node.operands)
            instruction = Instruction(node.op, node.type, operands, node.immediate, node.storage_type)
        if node in effects or instruction not in instruction_indices:
            instruction_indices[instruction] = len(code)
            code.append(instruction)
        node_indices[node] = instruction_indices[instruction]
    return tuple(code)


def linearize_expressions(*nodes: Node) -> Code:
    """Return code that yields the values of `nodes`."""
    return linearize(make_yields(nodes))


def build_program(
    name: str,
    body: Sequence[Node],
    epilogue: Sequence[Node] = (),
    *,
    row_body: Sequence[Node] = (),
    should_update: Node | None = None,
    is_identity_at_zero_grad: bool = False,
    differentiable: bool = False,
) -> Program:
    """Return the program whose phases have these effects.

    Uniform subexpressions are hoisted into the prologue, and per-row subexpressions into the row body. If the uniform
    predicate `should_update` is false, the pass stores nothing.
    """
    should_update = should_update or make_constant(ScalarType.BOOL, True)
    reachable = list(sort_topologically([*body, *row_body], lambda node: node.is_uniform))
    hoisted = [
        node
        for node in reachable
        if node.is_uniform and node.op is not Op.CONSTANT and node not in (should_update, *body, *row_body)
    ]
    inputs = [should_update, *hoisted]
    prologue = linearize_expressions(*inputs)
    row_reduction_code: Code = ()
    row_body_code: Code = ()
    if row_body or any(node.per_row for node in reachable):
        zero = make_constant(ScalarType.FLOAT32, 0.0)
        (mean,) = [node for node in reachable if node.op is Op.ROW_MEAN] or [make_row_mean(zero, zero)]
        frontier = sort_topologically(body, lambda node: node.per_row or node.is_uniform)
        row_outputs = [node for node in frontier if node.per_row and node not in body]
        row_reduction_code = linearize(make_yields(mean.operands), inputs)
        row_body_code = linearize([*make_yields(row_outputs), *row_body], [*inputs, mean])
        inputs += row_outputs
    phases = prologue, linearize(body, inputs), linearize(epilogue), row_reduction_code, row_body_code
    fields = name, *phases, is_identity_at_zero_grad, differentiable
    return _interned_programs.setdefault(fields, Program(*fields))
