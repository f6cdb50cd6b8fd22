"""Interception of `backward()` before it enters the autograd engine.

No hook receives the whole graph. A `TorchFunctionMode` does, but it would miss a nested backward pass, and it would
change which kernels a forward pass uses. So torch's entry point is wrapped.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tensors import torch_internals
from ..tensors.torch_internals import ENGINE_ENTRY_POINT


class BackwardCall(NamedTuple):
    """The positional arguments of the entry point."""

    outputs: Sequence[Any]
    output_grads: Sequence[Tensor | None]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]
    """The tensors that receive gradients. Empty means all leaves."""

    def get_root_nodes(self) -> list[Any]:
        nodes = (output.grad_fn if isinstance(output, Tensor) else output.node for output in self.outputs)
        return [node for node in dict.fromkeys(nodes) if node is not None]


type Interceptor = Callable[[BackwardCall, Callable[[], Any]], Any]
"""A function that is called instead of the engine. Its second argument runs the backward pass."""

_lock = threading.RLock()


class EntryPointWrapper:
    """Routes every `backward()` through `interceptor`, from `install` until `uninstall`."""

    def __init__(self, interceptor: Interceptor) -> None:
        self._interceptor: Interceptor | None = interceptor

    @torch_internals.disable_dynamo
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        run_backward = functools.partial(self._wrapped, *arguments, **keywords)
        if (interceptor := self._interceptor) and keywords.get("accumulate_grad"):  # False for `autograd.grad`
            return interceptor(BackwardCall(*arguments[: len(BackwardCall._fields)]), run_backward)
        return run_backward()

    def install(self) -> None:
        with _lock:
            self._wrapped: Callable[..., Any] = getattr(torch.autograd, ENGINE_ENTRY_POINT)
            setattr(torch.autograd, ENGINE_ENTRY_POINT, self)

    def uninstall(self) -> None:
        """Restore the entry point only if it is still this wrapper. This method is idempotent.

        If other code has wrapped it meanwhile, that code's wrapper stays installed, and this one only forwards calls.
        """
        with _lock:
            self._interceptor = None
            entry_point = getattr(torch.autograd, ENGINE_ENTRY_POINT)
            while isinstance(entry_point, EntryPointWrapper) and entry_point._interceptor is None:
                entry_point = entry_point._wrapped
            setattr(torch.autograd, ENGINE_ENTRY_POINT, entry_point)
