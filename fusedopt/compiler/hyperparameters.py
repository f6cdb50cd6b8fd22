"""A parameter group during tracing, and the guard that checks at each step whether the trace still applies.

A number in the group becomes a scalar argument of the program. Any other value is a static option, which is compiled
into the program.
"""

from __future__ import annotations

import copy
import enum
import numbers
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fusedopt_kernels.ir import Code, Op

from . import memory_ops
from .graph import Node, sort_topologically
from .interpreter import SCALAR_TYPES, evaluate_code
from .proxy import NumberProxy, TensorProxy, raise_unsupported
from .scheduler import linearize_expressions

_NUMBER_TYPES = (float, int, Tensor, numbers.Real)  # the abstract class is the slowest to test
STATIC_OPTION_TYPES = (bool, str, type(None), torch.dtype, enum.Enum, Mapping)


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBER_TYPES) and not isinstance(value, bool)


def is_sequence(value: Any) -> bool:
    """Return whether `value` is a `Sequence` other than a string, or a 1-dim array other than a tensor."""
    if isinstance(value, str | Tensor):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1


def make_tuple_getter(keys: Sequence[Any]) -> Callable[[Any], Sequence[Any]]:
    """Like `itemgetter(*keys)`, except that the result is a tuple for zero or one key too."""
    return itemgetter(*keys) if len(keys) > 1 else lambda items: tuple([items[key] for key in keys])


def _make_sequence_like(original: Any, items: list[Any]) -> Sequence[Any]:
    """Return `items` as a list or a named tuple if `original` is one, and otherwise as a tuple.

    A rule may test the type, or use the field names.
    """
    if isinstance(original, list):
        return items
    return original._make(items) if hasattr(type(original), "_make") else tuple(items)


def _is_static_option(value: Any) -> bool:
    return isinstance(value, STATIC_OPTION_TYPES) or callable(value)


def _convert_scalar(value: Any, differentiable: bool) -> float | Tensor:
    """Convert to a float, unless reading a tensor would synchronize with its device or detach it from autograd."""
    if not isinstance(value, Tensor):
        return float(value)
    if type(value) in (Tensor, torch.nn.Parameter) and value.is_cpu and not differentiable:
        return float(value.item())
    return value if value.dtype in SCALAR_TYPES and value.is_floating_point() else value.double()


@dataclass
class GroupAccesses:
    """What a rule has read from its group during tracing."""

    first_arg_index: int
    """The index of the first scalar argument that comes from the group."""
    differentiable: bool
    group_size: int
    keys: list[str] = field(default_factory=list)
    absent_keys: list[str] = field(default_factory=list)
    all_keys: set[str] | None = None
    """The group's keys if the rule has iterated over the group, and otherwise None."""
    sequence_types: dict[str, tuple[type, int]] = field(default_factory=dict)
    """The type and the length of each sequence."""
    device_scalar_dtypes: list[torch.dtype | None] = field(default_factory=list)
    """For each scalar argument: the dtype of its tensor, or None if it is passed by value."""
    nonzero_guards: list[tuple[int, bool]] = field(default_factory=list)
    """`(index, is_nonzero)` for each branch on one scalar argument. This common case needs no interpreter."""
    branch_guards: list[tuple[Code, bool]] = field(default_factory=list)
    """`(condition, outcome)` for each other branch."""

    def evaluate_expression(self, code: Code, scalar_args: Sequence[Any]) -> Any:
        return evaluate_code(code, lambda instruction: scalar_args[instruction.immediate - self.first_arg_index])[0]

    def evaluate_guard(self, code: Code, scalar_args: Sequence[Any]) -> bool:
        """Evaluate a branch condition. A device scalar counts as 1.0, because reading it would synchronize."""
        return bool(self.evaluate_expression(code, [1.0 if isinstance(x, Tensor) else x for x in scalar_args]))


class GroupProxy(Mapping[str, Any]):
    """The `group` argument of a rule during tracing."""

    def __init__(self, group: Mapping[str, Any], first_arg_index: int, *, differentiable: bool) -> None:
        self._group = group
        self.accesses = GroupAccesses(first_arg_index, differentiable, len(group))
        self._traced_values: dict[str, Any] = {}
        self._leaves: list[tuple[str, Any]] = []
        """`(key, value)` for each value that was read, with sequences flattened."""
        self._scalar_args: list[Any] = []

    def __getitem__(self, key: str) -> Any:
        if key not in self._traced_values:
            if key not in self._group:
                self.accesses.absent_keys.append(key)
            value = self._group[key]
            if is_sequence(value) and key != "params":
                items = [self._trace_leaf(key, item) for item in value]
                self._traced_values[key] = _make_sequence_like(value, items)
                self.accesses.sequence_types[key] = type(value), len(value)
            else:
                self._traced_values[key] = self._trace_leaf(key, value)
            self.accesses.keys.append(key)
        return self._traced_values[key]

    def __iter__(self) -> Iterator[str]:
        self.accesses.all_keys = set(self._group)
        return (key for key in self._group if key not in ("params", "param_names"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def read_static_option(self, key: str) -> Any:
        """Return a copy of `group[key]`, which may have any type, such as dict. The guard compares with the copy."""
        self.accesses.keys.append(key)
        self._leaves.append((key, value := copy.copy(self._group[key])))
        return value

    def _trace_leaf(self, key: str, value: Any) -> Any:
        if _is_static_option(value) and not isinstance(value, Mapping):
            self._leaves.append((key, value))
            return value
        if not hasattr(value, "__float__") or (isinstance(value, Tensor) and value.numel() != 1):
            raise_unsupported(
                f"group[{key!r}], a {type(value).__name__}",
                "It can read numbers, one-element tensors, booleans, strings, None, and tuples of those.",
            )
        self._leaves.append((key, value))
        scalar = _convert_scalar(value, self.accesses.differentiable)
        index = self.accesses.first_arg_index + len(self._scalar_args)
        self._scalar_args.append(scalar)
        self.accesses.device_scalar_dtypes.append(dtype := scalar.dtype if isinstance(scalar, Tensor) else None)
        expr = memory_ops.load_device_scalar(index, dtype) if dtype else memory_ops.load_scalar_arg(index)
        if isinstance(value, Tensor):
            return TensorProxy(expr, torch.float64, read_only_name=f"the tensor group[{key!r}]")
        return NumberProxy(expr, type(value))

    def evaluate_and_guard(self, condition: Node) -> bool:
        """Evaluate the condition of an `if` in the rule, and record a guard on its outcome."""
        reads = [node for node in sort_topologically([condition]) if not node.operands and node.op is not Op.CONSTANT]
        if any(node.op is Op.LOAD_STEP for node in reads):
            raise_unsupported("a branch on state['step'], which is on the device", "Use torch.where.")
        operands = [node.operands[0] if node.op is Op.CAST else node for node in condition.operands]
        zeros = [node for node in operands if node.op is Op.CONSTANT and not node.immediate]
        compares_with_zero = len(reads) == len(zeros) == 1 and reads[0] in operands
        if compares_with_zero and condition.op is Op.NE and reads[0].op is Op.LOAD_SCALAR_ARG:
            index = reads[0].immediate - self.accesses.first_arg_index
            self.accesses.nonzero_guards.append((index, outcome := bool(self._scalar_args[index])))
            return outcome
        if not compares_with_zero and any(node.op is Op.LOAD_DEVICE_SCALAR for node in reads):
            raise_unsupported("a branch on a hyperparameter that is a tensor on a device", "Use torch.where.")
        code = linearize_expressions(condition)
        self.accesses.branch_guards.append((code, outcome := self.accesses.evaluate_guard(code, self._scalar_args)))
        return outcome

    def format_non_numeric_options(self, excluded_keys: Container[str]) -> str:
        """List the options that the rule has read and that are strings or None, for an error message."""
        leaves = [(key, value) for key, value in self._leaves if key not in excluded_keys]
        return ", ".join(f"{key}={value!r}" for key, value in leaves if value is None or isinstance(value, str))

    def build_guard(self) -> GroupGuard:
        return GroupGuard(self.accesses, [value for _, value in self._leaves])


class GroupGuard:
    """Checks that a group selects the same trace as the traced group. It keeps no reference to that group."""

    def __init__(self, accesses: GroupAccesses, leaves: Sequence[Any]) -> None:
        self.accesses = accesses
        self._get_values = make_tuple_getter(accesses.keys)
        types = accesses.sequence_types
        self._sequences = [(i, *types[key]) for i, key in enumerate(accesses.keys) if key in types][::-1]
        self._leaf_types = tuple(map(type, leaves))
        self._get_static_options = make_tuple_getter([i for i, x in enumerate(leaves) if _is_static_option(x)])
        self._get_scalars = make_tuple_getter([i for i, x in enumerate(leaves) if not _is_static_option(x)])
        self._static_options = self._get_static_options(leaves)
        self._needs_conversion = not {float, int}.issuperset(self._get_scalars(self._leaf_types))

    def read_scalar_args(self, group: Mapping[str, Any]) -> Sequence[Any] | None:
        """Return the scalar arguments from `group`, or None if the rule would trace differently for it."""
        accesses = self.accesses
        try:
            leaves = self._get_values(group)
            for i, sequence_type, length in self._sequences:
                if type(leaves[i]) is not sequence_type or len(leaves[i]) != length:
                    return None
                leaves = (*leaves[:i], *leaves[i], *leaves[i + 1 :])
        except (KeyError, TypeError):
            return None
        if tuple(map(type, leaves)) != self._leaf_types or self._get_static_options(leaves) != self._static_options:
            return None
        if len(group) != accesses.group_size:  # `check_group` must see a new key, even if the rule does not read it
            return None
        if accesses.absent_keys and not group.keys().isdisjoint(accesses.absent_keys):
            return None
        if accesses.all_keys is not None and group.keys() != accesses.all_keys:
            return None
        scalar_args = self._get_scalars(leaves)
        if self._needs_conversion:
            if any(isinstance(x, Tensor) and x.numel() != 1 for x in scalar_args):
                return None
            scalar_args = [_convert_scalar(x, accesses.differentiable) for x in scalar_args]
            if [getattr(x, "dtype", None) for x in scalar_args] != accesses.device_scalar_dtypes:
                return None
        for index, is_nonzero in accesses.nonzero_guards:
            if (scalar_args[index] != 0) is not is_nonzero:
                return None
        for code, outcome in accesses.branch_guards:
            if accesses.evaluate_guard(code, scalar_args) is not outcome:
                return None
        return scalar_args
