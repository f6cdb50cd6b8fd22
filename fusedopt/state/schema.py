"""The state that a traced rule declares."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.nn import Parameter

from ..param_groups import Group, RuleOptimizer
from ..tensors import layout, shards
from .formats import MASTER_BITS_FORMAT, MASTER_BITS_KEY, STEP_FORMAT, STEP_KEY, StateFormat

ROUNDING_KEYS = {STEP_KEY, MASTER_BITS_KEY}
"""The entries that a 16-bit parameter may have even under a stateless rule."""


class StateSpec(NamedTuple):
    """The declaration of one entry."""

    key: str
    format: StateFormat
    compute_initial_value: Callable[[Sequence[Any]], Any] | None
    """A function of the group's scalar arguments. If it is None, the entry starts as a copy of the parameter."""
    per_row: bool = False
    is_divisor: bool = False
    """Whether the rule divides by the entry. If so, quantization must not round a small value to zero."""

    def get_template(self, param: Tensor) -> Tensor:
        """Return a tensor with the entry's shape, layout, device and sharding."""
        if type(param) not in (Tensor, Parameter) and layout.is_base_strided_tensor(param):
            param = param.detach().as_subclass(Tensor)  # state of a user's class would not load with weights_only
        if not self.per_row:
            return param
        shard, trailing_shape = shards.to_local(param), (1,) * (param.dim() - 1)
        local_template = shard.new_empty(shard.shape[:1] + trailing_shape)
        return shards.distribute_like(local_template, param, param.shape[:1] + trailing_shape)

    def get_templates(self, cohort: Sequence[Tensor]) -> Sequence[Tensor]:
        return cohort if self.get_template(cohort[0]) is cohort[0] else list(map(self.get_template, cohort))

    def get_nbytes(self, shard: Tensor) -> int:
        return self.format.get_nbytes(shard.shape[:1].numel() if self.per_row else layout.get_real_numel(shard))


STEP_SPEC = StateSpec(STEP_KEY, STEP_FORMAT, lambda _: 0.0)
MASTER_BITS_SPEC = StateSpec(MASTER_BITS_KEY, MASTER_BITS_FORMAT, lambda _: 0.0)


@dataclass(frozen=True)
class StateSchema:
    specs: tuple[StateSpec, ...]
    """The entries that occupy buffers, in buffer order."""
    has_step_counter: bool
    reads_step: bool
    """Whether the rule's result depends on the number of steps, and not only on whether this step is the first."""
    first_step_entry: str | None
    """The key of the entry whose creation resets the step counter."""
    differentiable: bool
    is_rowwise: bool
    read_scalar_args: Callable[[Group], Sequence[Any] | None]
    """Returns a group's scalar arguments, or None if that group selects another trace."""

    def compute_initial_values(self, group: Group) -> tuple[Any, ...] | None:
        """Return the initial values that `group` gives the entries, or None if the schema does not apply to it."""
        if (scalar_args := self.read_scalar_args(group)) is None:
            return None
        return tuple([spec.compute_initial_value(scalar_args) for spec in self.specs if spec.compute_initial_value])

    @property
    def buffer_keys(self) -> tuple[str, ...]:
        """The key in `optimizer.state[param]` of each state buffer."""
        return tuple(key for spec in self.specs for key in spec.format.get_keys(spec.key))

    @functools.cached_property
    def shadowing_keys(self) -> tuple[str, ...]:
        """The keys of entries stored under other keys, as 8-bit entries are. Assigning to one replaces the entry."""
        return tuple(spec.key for spec in self.specs if spec.key not in spec.format.get_keys(spec.key))


class SchemaProvider(Protocol):
    """Traces an optimizer's rule on behalf of code that runs between steps."""

    def get_schema(
        self, optimizer: RuleOptimizer, param: Tensor, group: Group, name: str
    ) -> tuple[StateSchema, Sequence[Any]]:
        """Return the schema for a dense gradient of the parameter's dtype, and the group's scalar arguments."""

    def get_required_keys(self, optimizer: RuleOptimizer, group: Group) -> list[str]:
        """Return the state keys that the rule declares when each boolean in `group` is False and each number is 0."""
