"""The barriers that `step_in_backward` puts on a parameter, so that a stale access raises instead of being lost.

- From its update until the block ends, any access to its `.grad` raises. A temporary subclass intercepts the attribute.
- From its update until backward ends, any read of its values raises. Its data is replaced by a placeholder whose
  storage rejects every access, so this holds for C++ code and for every alias that is created meanwhile.

Every change is recorded before it is made, and undoing it is idempotent, so the cleanup survives an interrupt.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..tensors import shards, torch_internals

READ_ERROR = (
    "backward read {} after step_in_backward had updated it. A hook, a custom Function or a checkpointed region uses "
    "it outside the graph. Remove that use; until then, this optimizer keeps all gradients to the end of the block."
)
GRAD_ERROR = (
    "the .grad of {} was accessed inside step_in_backward, after it had been applied and freed. To log, scale or "
    "all-reduce a gradient, use register_post_accumulate_grad_hook. To clip by the global norm, call backward() and "
    "then step(). The block needs no zero_grad()."
)
METADATA_ONLY_ARGUMENTS: dict[Any, int] = {
    **dict.fromkeys((torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like), 0),
    **dict.fromkeys((torch.rand_like, torch.randn_like), 0),
    **dict.fromkeys((Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor), 0),
    **dict.fromkeys((Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as), 1),
}
"""The index of the argument from which a function takes only a shape, a dtype or a device."""

_barriers: dict[int, ParamBarrier] = {}
"""The active barriers, by `id(param)`."""


class ParamBarrier:
    """The barriers of one parameter whose gradient is complete."""

    __slots__ = ("_original_class", "get_name", "hidden_data", "is_grad_exposed", "is_updated", "param")

    def __init__(self, param: Tensor, get_name: Callable[[], str]) -> None:
        self.param, self.get_name, self._original_class = param, get_name, type(param)
        self.hidden_data: list[tuple[Tensor, Tensor]] = []
        self.is_updated = False
        self.is_grad_exposed = False
        """Whether other code has had access to the complete gradient, and so may still be using it."""

    def watch_grad(self) -> None:
        _barriers[id(self.param)] = self
        self.param.__class__ = _make_grad_barrier_subclass(self._original_class)

    def hide_weight(self, aliases: Sequence[Tensor], get_placeholder: Callable[[Tensor], Tensor]) -> None:
        """Replace the data of `aliases`, the base tensors through which the weight can be read, with placeholders."""
        self.is_updated = True
        for alias in aliases:
            self.hidden_data.append((alias, alias.data))
            alias.data = get_placeholder(alias)
        self.watch_grad()
        make_subclass = _make_dtensor_barrier_subclass if shards.is_dtensor(self.param) else _make_data_barrier_subclass
        self.param.__class__ = make_subclass(type(self.param))

    def restore_weight(self) -> None:
        """Restore the weight's data. Keep the barrier on `.grad` only if the parameter has been updated."""
        if self.is_updated:
            self.watch_grad()
        else:
            self.remove()
        for alias, data in self.hidden_data:
            alias.data = data
        self.hidden_data = []

    def remove(self) -> None:
        self.param.__class__ = self._original_class
        _barriers.pop(id(self.param), None)


def make_placeholder(like: Tensor, param_name: str) -> Tensor:
    """Return a tensor with the shape, dtype and device of `like`, and one element of storage that raises on access."""
    placeholder = torch.empty((), dtype=like.dtype, device=like.device).expand(like.shape)
    torch_internals.forbid_data_access(placeholder, READ_ERROR.format(param_name))
    return placeholder


@functools.cache
def _make_grad_barrier_subclass(base: Any) -> type:
    def check_access(param: Tensor) -> Any:
        if barrier := _barriers.get(id(param)):
            if barrier.is_updated:
                raise RuntimeError(GRAD_ERROR.format(barrier.get_name()))
            barrier.is_grad_exposed = True
        return base.grad

    grad = property(
        lambda param: check_access(param).__get__(param),
        lambda param, value: check_access(param).__set__(param, value),
        lambda param: check_access(param).__delete__(param),
    )
    # `deepcopy` calls the class of its source, and the copy must not be an instance of the barrier subclass.
    return _make_subclass(base, grad=grad, _grad=grad, __new__=lambda _, *args, **kwargs: base(*args, **kwargs))


@functools.cache
def _make_data_barrier_subclass(base: Any) -> type:
    """Return a subclass of `base` that hides the placeholder's strides, and rejects an assignment to `.data`."""

    def delegate_to_data(method: Any) -> Any:
        return lambda param, *args, **kwargs: method(_barriers[id(param)].hidden_data[0][1], *args, **kwargs)

    methods = {name: delegate_to_data(getattr(Tensor, name)) for name in ("stride", "is_contiguous", "storage_offset")}
    return _make_subclass(base, data=property(base.data.__get__, _raise_read_error), **methods)


def _raise_read_error(param: object, *_: Any, **__: Any) -> None:
    raise RuntimeError(READ_ERROR.format(_barriers[id(param)].get_name()))


@functools.cache
def _make_dtensor_barrier_subclass(base: type) -> type:
    """Return a subclass of `base` that raises on any read of a DTensor's values.

    A placeholder alone would not raise on a rank whose shard is empty, and that rank would then block in a collective.
    """

    @torch_internals.disable_dynamo
    def intercept_call(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = Parameter.__torch_function__(function, types, args, kwargs or {})
        if any(isinstance(value, Tensor) for value in torch_internals.flatten_tree(result)):
            read_args = [value for k, value in enumerate(args) if k != METADATA_ONLY_ARGUMENTS.get(function)]
            for value in torch_internals.flatten_tree([read_args, kwargs]):
                if type(value) is cls:
                    _raise_read_error(value)
        return result

    methods = dict.fromkeys(("to_local", "redistribute", "full_tensor"), _raise_read_error)
    return _make_subclass(base, __torch_function__=classmethod(intercept_call), **methods)


def _make_subclass(base: type, **attributes: Any) -> type:
    return type(base.__name__, (base,), {"__slots__": (), **attributes})
