"""The `state` argument of a rule during tracing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from fusedopt_kernels.ir import Code, Op

from ..compiler.expr import Expr, where
from ..compiler.graph import Node, make_cast, make_constant, make_row_mean, sort_topologically
from ..compiler.interpreter import SCALAR_TYPES, TORCH_DTYPES
from ..compiler.proxy import TensorProxy, raise_unsupported, to_expr
from ..compiler.scheduler import linearize_expressions
from .formats import (
    CODES_SUFFIX,
    FIRST_STATE_BUFFER,
    INT8_FORMAT,
    MASTER_BITS_KEY,
    SCALES_SUFFIX,
    STEP_FORMAT,
    STEP_KEY,
    StateFormat,
    get_format,
)
from .schema import StateSpec


@dataclass
class TracedEntry:
    spec: StateSpec
    buffer_index: int
    loaded: Node
    """The value before the step."""
    value: Any
    """What the rule reads from the entry: a proxy that it may modify in place, or a number that it has assigned."""

    def get_new_value(self) -> Expr:
        value = to_expr(self.value)
        if self.spec.per_row and not (value.node.is_uniform or value.node.per_row):
            raise_unsupported(
                f"an element's value for {self.spec.key!r}, which has one per row", "Reduce it with state.row_mean."
            )
        return value


def get_compute_dtype(param_dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if param_dtype is torch.float64 else torch.float32


class StateProxy:
    """A rule's `state`. Each value is one element of a state tensor, in the compute dtype.

    Args:
        param: The initial value of the rule's argument `p`.
        param_dtype: The real dtype of the parameter.
        is_complex: Whether the parameter is complex.
        state_dtype: The group's option `state_dtype`.
        has_master_bits: Whether master bits occupy the first state buffer.
        evaluate_expression: Computes an expression of hyperparameters from a group's scalar arguments.
    """

    def __init__(
        self,
        param: Expr,
        param_dtype: torch.dtype,
        *,
        is_complex: bool,
        state_dtype: torch.dtype | Mapping[str, torch.dtype | None] | None,
        has_master_bits: bool,
        evaluate_expression: Callable[[Code, Sequence[Any]], Any],
    ) -> None:
        self._param, self._param_dtype, self._is_complex = param.node, param_dtype, is_complex
        self._state_dtype, self._compute_dtype = state_dtype, get_compute_dtype(param_dtype)
        self._evaluate_expression = evaluate_expression
        self._next_buffer_index = FIRST_STATE_BUFFER + has_master_bits
        self._has_row_mean = False
        self.entries: dict[str, TracedEntry] = {}
        self.reads_step = False

    def get(self, key: str, start: Any = None, *, wide: bool | torch.dtype = False, per_row: bool = False) -> Any:
        """Return an entry's value. Before its first step that is `start`: a number, a number from the group, or `p`.

        A `wide` entry is stored in at least fp32, unless `state_dtype` is a dict that names it. Use it where a
        subtraction causes cancellation, or for an average of the weights. `wide=torch.bfloat16` sets that lower bound
        instead. A `per_row` entry has one value per row, and is always stored in at least fp32.
        """
        if key != STEP_KEY and start is None:
            raise_unsupported(f"state.get({key!r}) with no start", "An entry is never None: write state.get(key, 0.0).")
        if key != STEP_KEY and key not in self.entries:
            self._declare_entry(key, to_expr(start).node, wide=wide, per_row=per_row)
        return self[key]

    def _declare_entry(self, key: str, start: Node, *, wide: bool | torch.dtype, per_row: bool) -> None:
        if not isinstance(key, str) or key == MASTER_BITS_KEY:
            raise_unsupported(f"{key!r} as a key of the state", "Choose another string.")
        copies_param = start is self._param
        reads_step = any(node.op is Op.LOAD_STEP for node in sort_topologically([start]))
        if not copies_param and (reads_step or not start.is_uniform):
            raise_unsupported(
                f"this start for {key!r}", "Pass a number, a number from the group or p, or use where on state['step']."
            )
        if per_row:
            self._check_has_rows()
            if copies_param:
                raise_unsupported(f"p as the start of {key!r}, which has one value per row", "Pass a number.")
        state_format = get_format(self._compute_dtype) if per_row else self._select_format(key, wide)
        if state_format is INT8_FORMAT:
            if wide is True or copies_param:
                reject_int8(key, "holds a copy of the weights" if copies_param else "the rule marks as wide")
            if key.endswith((CODES_SUFFIX, SCALES_SUFFIX)):
                raise_unsupported(f"{key!r} as a key of 8-bit state, which reserves that suffix", "Choose another key.")
        initializer = None if copies_param else self._make_initializer(start)
        loaded = state_format.build_load(self._next_buffer_index, self._compute_dtype, per_row=per_row)
        # At step 0 the value is `p` itself, since the user may have set the weights after the entry was allocated.
        value = where(STEP_FORMAT.build_load() == 0, Expr(self._param), loaded) if copies_param else loaded
        spec = StateSpec(key, state_format, initializer, per_row)
        self.entries[key] = TracedEntry(
            spec, self._next_buffer_index, loaded.node, TensorProxy(value, self._compute_dtype)
        )
        self._next_buffer_index += len(state_format.get_keys(key))

    def _make_initializer(self, start: Node) -> Callable[[Sequence[Any]], Any]:
        if start.op is Op.CONSTANT:
            return lambda _: float(start.immediate)
        return functools.partial(self._evaluate_expression, linearize_expressions(start))

    def _select_format(self, key: str, wide: bool | torch.dtype) -> StateFormat:
        state_dtype = self._state_dtype
        named_dtype, dtype = (state_dtype.get(key), None) if isinstance(state_dtype, Mapping) else (None, state_dtype)
        # The squares of typical gradients underflow in fp16.
        dtype = dtype or (torch.float32 if self._param_dtype is torch.float16 else self._param_dtype)
        if wide and dtype.itemsize < (min_dtype := wide if isinstance(wide, torch.dtype) else torch.float32).itemsize:
            dtype = min_dtype
        dtype = named_dtype or dtype
        lacks_complex_dtype = self._is_complex and dtype in (torch.bfloat16, torch.int8)
        return get_format(torch.float32 if lacks_complex_dtype else dtype)

    def __getitem__(self, key: str) -> Any:
        if key == STEP_KEY:
            self.reads_step = True
            return TensorProxy(STEP_FORMAT.build_load() + 1, torch.float64, read_only_name="state['step']")
        if key not in self.entries:
            raise_unsupported(f"state[{key!r}] before it is assigned", f"Write state.get({key!r}, 0.0).")
        return self.entries[key].value

    def __setitem__(self, key: str, value: Any) -> None:
        if key == STEP_KEY:
            raise_unsupported("an assignment to state['step']", "The optimizer increments it.")
        self.get(key, 0.0)
        to_expr(value)  # raises for an unsupported type
        self.entries[key].value = value

    def row_mean(self, x: Any) -> Any:
        """Return the mean of `x` over its row, which spans all dimensions after the first. A rule can call it once."""
        self._check_has_rows()
        node = to_expr(x).cast_to_float().node
        compute_type = SCALAR_TYPES[self._compute_dtype] if node.is_uniform else node.type
        if self._has_row_mean or any(source.per_row for source in sort_topologically([node])):
            raise_unsupported("a second row_mean, or one of per-row values", "A kernel reduces each row only once.")
        self._has_row_mean, node = True, make_cast(node, compute_type)
        factors = node.operands if node.op is Op.MUL else (node, make_constant(compute_type, 1.0))
        return TensorProxy(Expr(make_row_mean(*factors)).cast(compute_type), TORCH_DTYPES[compute_type])

    def eps(self, key: str) -> float:
        """Return the machine epsilon of the entry's storage format, or of the compute dtype if that is larger."""
        return max(self.entries[key].spec.format.eps, torch.finfo(self._compute_dtype).eps)

    def _check_has_rows(self) -> None:
        if self._is_complex:
            raise_unsupported("rows of a complex parameter", "Pass its view_as_real to the optimizer.")

    def __contains__(self, key: str) -> bool:
        raise_unsupported("`in state` or `if state`", "state.get(key, start) creates an entry on first use.")

    def __bool__(self) -> bool:
        return "" in self

    def __getattr__(self, name: str) -> Any:
        raise_unsupported(f"state.{name}", "It supports state.get(key, start), state[key] and assignment.")


def reject_int8(key: str, reason: str) -> NoReturn:
    raise ValueError(
        f"state_dtype must be floating-point for state {key!r}, which {reason}, got torch.int8. "
        "Give that entry a wider dtype, with a dict as state_dtype."
    )
