"""Observes the calls that a user's rule makes during tracing, for inputs that no static analysis can find."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Container, Iterable, Iterator
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..tensors import torch_internals
from .proxy import Proxy, raise_unsupported

_IMPURE_MODULES = ("random", "_random", "secrets", "uuid", "time", "datetime", "os", "posix", "numpy.random")
_SEEDED_CONSTRUCTORS = ("Random", "RandomState", "default_rng")
_monitoring_lock = threading.RLock()


class TensorReadRecorder(TorchFunctionMode):
    """Records the real tensors that are passed to torch's functions, and rejects torch's random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = torch_internals.flatten_tree((args, kwargs))
        if any(isinstance(value, Proxy) for value in values):
            return function(*args, **(kwargs or {}))
        self.tensors |= {id(value): value for value in values if isinstance(value, Tensor)}
        with torch_internals.OperatorObserver(_reject_random_operator):
            return function(*args, **(kwargs or {}))


def _reject_random_operator(operator: Any) -> None:
    if torch.Tag.nondeterministic_seeded in operator.tags:
        _raise_impure_call(str(operator))


@contextlib.contextmanager
def reject_untraceable_calls(code_objects: Iterable[CodeType], stateful_ids: Container[int]) -> Iterator[None]:
    """Raise if this thread makes a call in `code_objects` whose result neither a proxy nor a guard can represent.

    `stateful_ids` has the `id` of each iterator and random generator that outlives a call of the rule.
    """
    monitoring, thread_id = sys.monitoring, threading.get_ident()

    def check_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
        if threading.get_ident() != thread_id:
            return
        if function is type and isinstance(first_argument, Proxy):
            raise_unsupported("type() of a tensor or a hyperparameter", "Use isinstance.")
        if function is globals or function is eval or _is_impure_call(function, first_argument, stateful_ids):
            _raise_impure_call(getattr(function, "__qualname__", function))

    with _monitoring_lock, contextlib.ExitStack() as cleanup:
        # Tool ids 3 and 4 are unreserved, so they are tried first.
        tool_id = next(candidate for candidate in (4, 3, 5, 2, 1, 0) if monitoring.get_tool(candidate) is None)
        monitoring.use_tool_id(tool_id, "fusedopt")
        cleanup.callback(monitoring.free_tool_id, tool_id)
        monitoring.register_callback(tool_id, monitoring.events.CALL, check_call)
        for code in code_objects:
            cleanup.callback(monitoring.set_local_events, tool_id, code, 0)
            monitoring.set_local_events(tool_id, code, monitoring.events.CALL)
        yield


def may_be_stateful(value: Any) -> bool:
    return isinstance(value, Iterator) or _is_in_impure_module(type(value))


def _raise_impure_call(name: str) -> NoReturn:
    raise_unsupported(
        f"{name}(), whose result would become a constant", "Call it outside the rule, and put the result in the group."
    )


def _is_impure_call(function: Any, first_argument: Any, stateful_ids: Container[int]) -> bool:
    """Return whether the result of calling `function` may differ between steps.

    A random generator that the rule creates from a seed is deterministic.
    """
    if function is next:
        return id(first_argument) in stateful_ids
    owner = getattr(function, "__self__", first_argument)
    if _is_in_impure_module(type(owner)) and not isinstance(function, type):
        return id(owner) in stateful_ids
    if _is_in_impure_module(function):
        return first_argument is sys.monitoring.MISSING or function.__name__ not in _SEEDED_CONSTRUCTORS
    return isinstance(owner, type) and _is_in_impure_module(owner)


def _is_in_impure_module(value: Any) -> bool:
    return f"{getattr(value, '__module__', '')}.".startswith(tuple(f"{name}." for name in _IMPURE_MODULES))
