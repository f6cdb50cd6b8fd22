"""Tracing an optimizer's rule into the programs that update one kind of parameter."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import torch

from fusedopt_kernels.ir import Op, Program, contains_op

from ..compiler import analysis, memory_ops, rounding
from ..compiler.expr import Expr
from ..compiler.graph import Node, make_yields, sort_topologically
from ..compiler.hyperparameters import GroupGuard, GroupProxy
from ..compiler.interpreter import SCALAR_TYPES
from ..compiler.proxy import Proxy, TensorProxy, branch_evaluator, raise_unsupported
from ..compiler.scheduler import build_program
from ..options import STORAGE_DEFAULTS, parse_state_dtype
from ..param_groups import Group, RuleOptimizer
from ..state import formats
from ..state.formats import FIRST_STATE_BUFFER, GRAD_BUFFER, PARAM_BUFFER, STEP_FORMAT, RoundingContext, StateFormat
from ..state.proxy import StateProxy, get_compute_dtype, reject_int8
from ..state.schema import MASTER_BITS_SPEC, StateSchema


class BuiltinArgs(NamedTuple):
    """The scalar arguments that precede the group's. A step that does not scale gradients has only `seed`."""

    seed: Any
    grad_multiplier: Any
    should_update: Any
    squared_norm: Any


_ARG_INDEX = BuiltinArgs(*range(len(BuiltinArgs._fields)))


class Signature(NamedTuple):
    """The properties that select a trace, apart from the group. A complex tensor counts as pairs of its real dtype."""

    param_dtype: torch.dtype
    grad_dtype: torch.dtype
    """For a sparse gradient, the dtype in which duplicates are summed."""
    is_sparse: bool = False
    uses_torch_casts: bool = False
    """Whether the tensors lack support for bitcasts, so that a store rounds as torch's cast does."""
    differentiable: bool = False
    scales_gradients: bool = False
    """Whether the step clips or unscales the gradients, and so may be skipped."""
    is_complex: bool = False


@dataclass(frozen=True, eq=False)
class Trace:
    signature: Signature
    guard: GroupGuard
    schema: StateSchema
    update_program: Program
    norm_program: Program | None
    """Adds the squared norm of the gradients to the device scalar `BuiltinArgs.squared_norm`."""
    scalar_arg_dtypes: tuple[torch.dtype | None, ...]
    """For each scalar argument: the dtype of its device scalar, or None if it is passed by value."""
    optimizer_attributes: frozenset[str]
    """The names that the rule has looked up on `self`."""


class _OptimizerProxy:
    """A rule's `self`. It exposes the optimizer's methods and not its data, which a trace would turn into constants."""

    def __init__(self, optimizer: object, accessed_names: set[str]) -> None:
        object.__setattr__(self, "fields", (optimizer, accessed_names))

    def __getattribute__(self, name: str) -> Any:
        optimizer, accessed_names = object.__getattribute__(self, "fields")
        accessed_names.add(name)
        value = getattr(optimizer, name)
        if inspect.ismethod(value) and value.__self__ is optimizer:
            return MethodType(value.__func__, self)
        if not inspect.isroutine(value) and name != "__class__":  # `super()` checks `__class__`
            raise_unsupported(
                f"self.{name}, whose value would become a constant", "Put it in the defaults, and read it from group."
            )
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        raise_unsupported(f"an assignment to self.{name}", "A rule runs only once, so keep values in state.")


class _Update(NamedTuple):
    """The loads and the results of one call of a rule."""

    grad: Expr
    """The gradient before clipping and unscaling."""
    weight: Expr
    new_weight: Expr
    state: StateProxy
    has_master_bits: bool

    def list_changes(self) -> list[tuple[Node, Node]]:
        """Return the old and the new value of the weight and of each entry."""
        entry_changes = [(entry.loaded, entry.get_new_value().node) for entry in self.state.entries.values()]
        return [(self.weight.node, self.new_weight.node), *entry_changes]


def trace_rule(optimizer: RuleOptimizer, group: Group, signature: Signature) -> Trace:
    """Call `optimizer.rule` on proxies, and build the programs from the operations that it performs."""
    builtin_dtypes = (None, *[torch.float64] * (len(BuiltinArgs._fields) - 1 if signature.scales_gradients else 0))
    group_proxy = GroupProxy(group, len(builtin_dtypes), differentiable=signature.differentiable)
    accessed_names: set[str] = set()
    update = _trace_update(_OptimizerProxy(optimizer, accessed_names).rule, group_proxy, signature)
    _annotate_entries(update)
    specs = tuple(entry.spec for entry in update.state.entries.values())
    name = f"fusedopt_{type(optimizer).__name__}_{SCALAR_TYPES[signature.param_dtype].name}"
    program = _build_update_program(re.sub(r"[^a-z0-9]", "_", name.lower()), update, signature, group_proxy["rounding"])
    if program.is_rowwise and any(spec.format is formats.INT8_FORMAT for spec in specs):
        raise ValueError("a rule with per-row values needs a floating-point state_dtype, got torch.int8")
    guard = group_proxy.build_guard()
    return Trace(
        signature=signature,
        guard=guard,
        schema=StateSchema(
            specs=(MASTER_BITS_SPEC, *specs) if update.has_master_bits else specs,
            has_step_counter=contains_op(program.epilogue, Op.STORE_STEP),
            reads_step=update.state.reads_step and not optimizer.first_step_entry,
            first_step_entry=optimizer.first_step_entry,
            differentiable=signature.differentiable,
            is_rowwise=program.is_rowwise,
            read_scalar_args=guard.read_scalar_args,
        ),
        update_program=program,
        norm_program=_build_norm_program(update.grad) if signature.scales_gradients else None,
        scalar_arg_dtypes=(*builtin_dtypes, *group_proxy.accesses.device_scalar_dtypes),
        optimizer_attributes=frozenset(accessed_names - {"__class__"}),
    )


def _get_weight_storage(signature: Signature, *, has_master_bits: bool) -> tuple[StateFormat, int]:
    """Return the format through which the weight is loaded and stored, and that format's buffer index."""
    if has_master_bits:
        return MASTER_BITS_SPEC.format, FIRST_STATE_BUFFER
    return formats.get_format(signature.param_dtype), PARAM_BUFFER


def _trace_update(rule: Callable[..., Any], group_proxy: GroupProxy, signature: Signature) -> _Update:
    compute_dtype = get_compute_dtype(signature.param_dtype)
    has_master_bits = formats.uses_master_bits(signature.param_dtype, group_proxy["rounding"])
    weight_format, weight_buffer = _get_weight_storage(signature, has_master_bits=has_master_bits)
    scaled_grad = grad = memory_ops.load_buffer(GRAD_BUFFER, signature.grad_dtype, compute_dtype)
    if signature.scales_gradients:
        scaled_grad = memory_ops.load_device_scalar(_ARG_INDEX.grad_multiplier) * grad
    weight = weight_format.build_load(weight_buffer, compute_dtype)
    p, g = TensorProxy(weight, compute_dtype), TensorProxy(scaled_grad, compute_dtype, is_sparse=signature.is_sparse)
    state = StateProxy(
        weight,
        signature.param_dtype,
        is_complex=signature.is_complex,
        state_dtype=parse_state_dtype(group_proxy.read_static_option("state_dtype")),
        has_master_bits=has_master_bits,
        evaluate_expression=group_proxy.accesses.evaluate_expression,
    )
    new_weight = _call_rule(rule, p, g, state, group_proxy)
    return _Update(grad, weight, new_weight, state, has_master_bits)


def _annotate_entries(update: _Update) -> None:
    """Mark the entries by which the rule divides, and reject an 8-bit entry that is assigned the weight."""
    divisors = analysis.find_divisors([new for _, new in update.list_changes()])
    for entry in update.state.entries.values():
        entry.spec = entry.spec._replace(is_divisor=entry.loaded in divisors)
        is_weight = entry.get_new_value().node in (update.weight.node, update.new_weight.node)
        if is_weight and entry.spec.format is formats.INT8_FORMAT:
            reject_int8(entry.spec.key, "holds a copy of the weights")


def _build_update_program(name: str, update: _Update, signature: Signature, rounding_mode: str) -> Program:
    seed = memory_ops.load_scalar_arg(_ARG_INDEX.seed)
    cyclic_step = rounding.increment_step_cyclically(STEP_FORMAT.build_load())
    context = RoundingContext(
        mode=None if signature.uses_torch_casts else rounding_mode,
        random_bits=rounding.generate_random_bits(seed, cyclic_step, update.weight, update.grad),
        weyl_bits=rounding.generate_weyl_bits(seed, cyclic_step),
    )
    weight_format, weight_buffer = _get_weight_storage(signature, has_master_bits=update.has_master_bits)
    body, row_body = weight_format.build_stores(weight_buffer, update.new_weight, context), list[Node]()
    for entry in update.state.entries.values():
        if (value := entry.get_new_value()).node is not entry.loaded:
            # Repeated stochastic rounding would raise a running maximum to the next code.
            is_extremum = value.node.op in (Op.MAX, Op.MIN) and entry.loaded in value.node.operands
            entry_context = context._replace(weyl_bits=rounding.HALF_CODE_ULP) if is_extremum else context
            stores = entry.spec.format.build_stores(entry.buffer_index, value, entry_context, entry.spec.is_divisor)
            (row_body if entry.spec.per_row else body).extend(stores)

    epilogue = []
    if cyclic_step.node in set(sort_topologically(body)):  # the rounding noise depends on the step count
        epilogue = STEP_FORMAT.build_stores(0, cyclic_step, context)
    elif update.has_master_bits or update.state.entries or update.state.reads_step:
        epilogue = STEP_FORMAT.build_stores(0, STEP_FORMAT.build_load() + 1, context)
    should_update = memory_ops.load_device_scalar(_ARG_INDEX.should_update) != 0
    return build_program(
        name,
        body,
        epilogue,
        row_body=row_body,
        should_update=should_update.node if signature.scales_gradients else None,
        is_identity_at_zero_grad=signature.is_sparse
        and all(analysis.simplify_at_zero(new, update.grad.node) is old for old, new in update.list_changes()),
        differentiable=signature.differentiable,
    )


def _call_rule(rule: Callable[..., Any], p: Proxy, g: Proxy, state: StateProxy, group: GroupProxy) -> Expr:
    token = branch_evaluator.set(group.evaluate_and_guard)
    try:
        result = rule(p, g, state, group)
    except TypeError as error:
        if options := group.format_non_numeric_options(STORAGE_DEFAULTS):  # such as a number parsed as a string
            error.add_note(f"The rule has read these options, which are not numbers: {options}.")
        raise
    finally:
        branch_evaluator.reset(token)
    if not isinstance(result, Proxy):
        raise TypeError(f"an optimizer's rule must return the new value of p, got {result!r}")
    return result.expr


def _build_norm_program(grad: Expr) -> Program:
    total = memory_ops.load_device_scalar(_ARG_INDEX.squared_norm) + memory_ops.load_reduction_result()
    epilogue = [memory_ops.store_device_scalar(_ARG_INDEX.squared_norm, total)]
    return build_program("fusedopt_grad_squares", make_yields([grad.node] * 2), epilogue, is_identity_at_zero_grad=True)
