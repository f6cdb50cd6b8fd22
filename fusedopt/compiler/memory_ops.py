"""Builders for the operations that access memory: buffers, scalar arguments and the step counter."""

from __future__ import annotations

from typing import Any

import torch

from fusedopt_kernels.ir import Op, ScalarType

from .expr import Expr, to_node
from .graph import Node, make_cast, make_node
from .interpreter import SCALAR_TYPES


def load_scalar_arg(index: int) -> Expr:
    return Expr(Node(Op.LOAD_SCALAR_ARG, ScalarType.FLOAT64, immediate=index))


def load_device_scalar(index: int, dtype: torch.dtype = torch.float64) -> Expr:
    storage_type = SCALAR_TYPES[dtype]
    return Expr(Node(Op.LOAD_DEVICE_SCALAR, storage_type.register_type, (), index, storage_type))


def store_device_scalar(index: int, value: Any, dtype: torch.dtype = torch.float64) -> Node:
    scalar_type = SCALAR_TYPES[dtype]
    node = make_cast(to_node(value), scalar_type)
    return make_node(Op.STORE_DEVICE_SCALAR, scalar_type, node, immediate=index, storage_type=scalar_type)


def load_reduction_result() -> Expr:
    """Return the sum that a pass has computed. Only its epilogue can use it."""
    return Expr(Node(Op.PHASE_INPUT, ScalarType.FLOAT64))


def load_buffer(index: int, dtype: torch.dtype, compute_dtype: torch.dtype, *, per_row: bool = False) -> Expr:
    """Return the current element of a buffer. A floating-point element is cast to `compute_dtype`."""
    x = _build_load(index, SCALAR_TYPES[dtype], SCALAR_TYPES[compute_dtype], per_row=per_row)
    return x.cast(SCALAR_TYPES[compute_dtype]) if dtype.is_floating_point else x


def _build_load(index: int, storage_type: ScalarType, compute_type: ScalarType, *, per_row: bool = False) -> Expr:
    node = Node(
        Op.LOAD,
        storage_type.register_type,
        immediate=index,
        storage_type=storage_type,
        compute_type=compute_type,
        per_row=per_row,
    )
    return Expr(node)


def store_buffer(index: int, value: Expr, dtype: torch.dtype) -> Node:
    """A kernel truncates a store to bf16, so `value` must be rounded already. Only the eager backend rounds it."""
    storage_type = SCALAR_TYPES[dtype]
    node = value.cast(storage_type.register_type).node
    return make_node(Op.STORE, node.type, node, immediate=index, storage_type=storage_type)


def load_block_scale(index: int) -> Expr:
    return _build_load(index, ScalarType.BLOCK_SCALE, ScalarType.FLOAT32)


def store_block_scale(index: int, scale: Expr) -> Node:
    storage_type = ScalarType.BLOCK_SCALE
    return make_node(Op.STORE, storage_type.register_type, scale.node, immediate=index, storage_type=storage_type)


def load_step() -> Expr:
    return Expr(Node(Op.LOAD_STEP, ScalarType.FLOAT32))


def store_step(step: Expr) -> Node:
    return make_node(Op.STORE_STEP, ScalarType.FLOAT32, step.cast(ScalarType.FLOAT32).node)
