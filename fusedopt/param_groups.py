"""Parameter groups, and the public part of an optimizer that the lower layers may use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor
from torch.nn.parameter import is_lazy

from .tensors import layout

type Group = dict[str, Any]
type Groups = Sequence[Group]
type OptimizerState = defaultdict[Tensor, dict[str, Any]]

PARAM_KEYS = ("params", "param_names")
"""The keys of a group that are not hyperparameters."""


class RuleOptimizer(Protocol):
    """The documented interface of `fusedopt.Optimizer`.

    Functions take it as an argument and never store it: a reference cycle would delay freeing the state.
    """

    eager_state: ClassVar[bool]
    first_step_entry: ClassVar[str | None]
    backend: str
    defaults: Group
    param_groups: list[Group]

    @property
    def state(self) -> OptimizerState: ...

    def rule(self, p: Tensor, g: Tensor, state: Any, group: Mapping[str, Any]) -> Tensor: ...

    def check_group(self, group: Group) -> None: ...

    def convert_group(self, saved: Group) -> None: ...

    def step(self) -> Any: ...

    def zero_grad(self) -> None: ...


class GroupMember(NamedTuple):
    param: Tensor
    group: Group
    group_index: int
    index_in_group: int

    def format_name(self, groups: Groups) -> str:
        return format_param_name(groups, self.group_index, self.index_in_group)


def list_option_values(option: Any) -> Sequence[Any]:
    """Return the items of an option such as `betas`, or a list of the option itself."""
    return option if isinstance(option, tuple | list) else [option]


def list_params(groups: Groups) -> list[Tensor]:
    params: list[Tensor] = []
    for group in groups:
        params += group["params"]
    return params


def get_group_sizes(groups: Groups) -> list[int]:
    return [len(group["params"]) for group in groups]


def can_have_state(param: Tensor) -> bool:
    return not is_lazy(param) and param.dtype.to_real() in layout.FLOAT_DTYPES


def list_trainable_params(groups: Groups, first_group_index: int = 0) -> list[GroupMember]:
    return [
        GroupMember(param, groups[group_index], group_index, i)
        for group_index in range(first_group_index, len(groups))
        for i, param in enumerate(groups[group_index]["params"])
        if param.requires_grad and can_have_state(param)
    ]


def format_param_name(groups: Groups, group_index: int, index_in_group: int) -> str:
    """Return the phrase that identifies a parameter in messages."""
    names = groups[group_index].get("param_names", ())
    if len(names) == len(groups[group_index]["params"]):
        return f"parameter {names[index_in_group]!r}"
    return f"parameter {index_in_group} of group {group_index}"


def find_param_name(groups: Groups, param: Tensor) -> str:
    matches = (
        (group_index, i)
        for group_index, group in enumerate(groups)
        for i, other in enumerate(group["params"])
        if other is param
    )
    return format_param_name(groups, *next(matches))


class ParamGroupIndex:
    """Finds the group of a parameter in constant time. It rebuilds itself when the groups have changed."""

    def __init__(self) -> None:
        self._indices: dict[int, tuple[int, int]] = {}
        """`(group_index, index_in_group)` by `id(param)`."""

    def find_group(self, groups: Groups, param: Tensor) -> Group | None:
        group_index, i = self._indices.get(id(param), (len(groups), 0))
        if not (
            group_index < len(groups)
            and i < len(groups[group_index]["params"])
            and groups[group_index]["params"][i] is param
        ):
            self._indices = {
                id(other): (group_index, i)
                for group_index, group in enumerate(groups)
                for i, other in enumerate(group["params"])
            }
        return groups[self._indices[id(param)][0]] if id(param) in self._indices else None
