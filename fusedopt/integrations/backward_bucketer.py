"""The hooks that update parameters, one bucket at a time, during one backward pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..param_groups import RuleOptimizer
from ..runtime.bucket import Bucket
from ..runtime.plan import Plan
from ..tensors import shards, torch_internals
from .autograd_graph import BackwardGraph, Leaf, Node
from .barriers import READ_ERROR, ParamBarrier, make_placeholder
from .step_runner import StepRunner
from .weight_usage import has_other_grad_references, has_other_references


class _PendingBucket:
    """The complete gradients that have not been applied yet."""

    def __init__(self) -> None:
        self.indices_by_stream: dict[torch.Stream | None, list[int]] = defaultdict(list)
        self.consumers: list[Node] = []
        self.nbytes = 0


class BackwardBucketer:
    """The hooks of one backward pass. They may run concurrently, since autograd has one thread per device."""

    def __init__(
        self,
        optimizer: RuleOptimizer,
        runner: StepRunner,
        plan: Plan,
        params: list[Tensor],
        graph: BackwardGraph,
        bucket_bytes: float,
    ) -> None:
        self._optimizer, self._executor, self._history = optimizer, runner.executor, runner.backward_history
        self._plan, self._params, self._graph, self._bucket_bytes = plan, params, graph, bucket_bytes
        overlapping = self._history.overlap_cache.find_overlapping_params(params, optimizer.state)
        aliased_indices = plan.aliases.aliased_indices | overlapping
        self._leaves: dict[int, Leaf] = {
            i: leaf
            for i, param in enumerate(params)
            if (leaf := graph.leaves.get(id(param))) and i not in aliased_indices and _supports_barrier(param, leaf)
        }
        """The leaf of each parameter that may be updated during backward, by parameter index."""
        self._awaited_indices = {id(params[i]): i for i in self._leaves}
        """The index of each parameter in `_leaves` whose gradient is not complete yet, by `id(param)`."""
        self._exposed_indices: set[int] = set()
        """The indices of the parameters whose gradient other code can access before this class's hook runs."""
        self._accumulated_unsharded_ids: set[int] = set()
        """The `id` of each unsharded FSDP2 parameter whose local gradient is complete."""
        self._pending = _PendingBucket()
        self._retried_indices: set[int] = set()
        self._grads: list[Tensor | None] = [None] * len(params)
        self._last_fsdp_node: Node | None = None
        self._reader_streams: set[torch.Stream] = set()
        """The streams on which backward may have queued a read of a weight."""
        self._update_streams: set[torch.Stream] = set()
        self._hook_removers: list[Callable[[], Any]] = []
        self.barriers: dict[int, ParamBarrier] = {}
        self.updated_buckets: list[Bucket] = []

    def install_hooks(self) -> None:
        """Install the hooks for this pass only, so that they run after the user's hooks and are never copied."""
        on_grad_ready = self._on_grad_ready
        for i, leaf in self._leaves.items():
            if (param := self._params[i]).requires_grad:
                has_hooks = self._add_leaf_hook(param, on_grad_ready) > 1 or torch_internals.has_grad_hooks(param)
                if has_hooks or param.grad is not None:
                    self._exposed_indices.add(i)
                if leaf.tensor is not param:
                    self._add_leaf_hook(leaf.tensor, lambda tensor: self._accumulated_unsharded_ids.add(id(tensor)))
        if not all(param.is_cpu for param in self._params):
            for node in self._graph.nodes_with_hidden_inputs:
                self._hook_removers.append(node.register_prehook(self._record_reader_stream).remove)

    def _add_leaf_hook(self, tensor: Tensor, hook: Callable[[Tensor], None]) -> int:
        """Add `hook` as a post-accumulate hook, and return the number of such hooks on `tensor`."""
        hooks = torch_internals.get_post_accumulate_hooks(tensor)
        self._hook_removers.append(partial(hooks.pop, self, None))
        hooks[self] = hook
        return len(hooks)

    def finish_backward(self) -> None:
        """Remove the hooks, and make the weights readable on the current streams. This method is idempotent."""
        self.defer_remaining_params()  # after an error, another device's thread may still call a hook
        for remove_hook in self._hook_removers:
            remove_hook()
        for barrier in self.barriers.values():
            barrier.restore_weight()
        for stream in self._update_streams:
            torch.accelerator.current_stream(stream.device_index).wait_stream(stream)
        self._hook_removers, self._update_streams = [], set()

    def defer_remaining_params(self) -> None:
        with self._executor.lock:
            self._awaited_indices.clear()

    def is_read_error(self, error: BaseException) -> bool:
        """Return whether one of this pass's barriers has raised `error`."""
        return any(READ_ERROR.format(barrier.get_name()) in str(error) for barrier in self.barriers.values())

    def _record_reader_stream(self, _: object) -> None:
        self._reader_streams.add(torch.accelerator.current_stream())

    def _on_grad_ready(self, param: Tensor) -> None:
        with self._executor.lock:
            param_index, grad = self._awaited_indices.pop(id(param), None), param.grad
            if param_index is None or grad is None:
                return
            leaf = self._leaves[param_index]
            if leaf.tensor is not param:
                if id(leaf.tensor) not in self._accumulated_unsharded_ids:
                    return
                self._release_previous_fsdp_buffer(leaf.consumer)
                grad = torch_internals.get_local_tensor(grad)
                if grad.is_cpu and (copy_stream := _get_current_stream(leaf.tensor.device)):
                    copy_stream.synchronize()  # torch 2.11 calls the hook before an offloaded gradient has arrived
                # Unlike the gradient, the padded shard has the same size on all ranks. All ranks then form the same
                # buckets, so a barrier raises on all ranks or on none.
                nbytes = leaf.flat_buffers[0].nbytes
            else:
                nbytes = grad.nbytes if grad.layout is torch.strided else torch_internals.get_sparse_nbytes(grad)
            pending = self._pending
            pending.indices_by_stream[None if grad.is_cpu else _get_current_stream(grad.device)].append(param_index)
            pending.consumers.append(leaf.consumer)
            pending.nbytes += nbytes
            del grad  # `has_other_grad_references` would count this variable
            get_name = partial(self._plan.param_list.format_name, self._optimizer.param_groups, param_index)
            barrier = self.barriers[param_index] = ParamBarrier(param, get_name)
            barrier.is_grad_exposed = param_index in self._exposed_indices
            barrier.watch_grad()
            if pending.nbytes >= self._bucket_bytes:
                if node := self._graph.find_pending_recomputation(pending.consumers):
                    self._hook_removers.append(node.register_hook(self._flush_pending).remove)
                else:
                    self._flush_pending()

    def _release_previous_fsdp_buffer(self, fsdp_node: Node) -> None:
        if self._last_fsdp_node not in (None, fsdp_node):
            torch_internals.release_all_reduce_buffer(self._last_fsdp_node)
        self._last_fsdp_node = fsdp_node

    def _flush_pending(self, *_: object) -> None:
        with self._executor.lock:
            if not self._awaited_indices:  # backward is about to end, or the remaining parameters are deferred
                return
            pending, self._pending = self._pending, _PendingBucket()
            self._reader_streams.update(filter(None, pending.indices_by_stream))
            for stream, param_indices in pending.indices_by_stream.items():
                ready_indices = tuple(sorted([i for i in param_indices if self._take_grad(i, stream)]))
                if ready_indices and stream:
                    self._update_on_stream(ready_indices, stream)
                elif ready_indices:
                    self._update_params(ready_indices)

    def _take_grad(self, param_index: int, stream: torch.Stream | None) -> bool:
        """If nothing else can use the weight or the gradient any more, move the gradient to `self._grads`."""
        param, barrier = self._params[param_index], self.barriers[param_index]
        barrier.remove()
        if has_other_references(param, self._leaves[param_index]) or param.grad is None:
            return False
        if barrier.is_grad_exposed and has_other_grad_references(param):
            # The handle of an asynchronous collective may hold the reference. The engine and gloo also hold one for a
            # short time, so the parameter is retried once.
            if param_index not in self._retried_indices:
                self._retried_indices.add(param_index)
                self._pending.indices_by_stream[stream].append(param_index)
            return False
        self._grads[param_index] = param.grad
        return True

    def _update_on_stream(self, param_indices: tuple[int, ...], stream: torch.Stream) -> None:
        """Update on `stream`, where the gradients are complete. FSDP2 may have allocated them on another stream."""
        self._update_streams.add(stream)
        for reader_stream in self._reader_streams - {stream}:
            stream.wait_stream(reader_stream)
        for i in param_indices:
            for tensor in torch_internals.list_strided_parts(shards.to_local(self._grads[i])):
                tensor.record_stream(stream)
        with stream:
            self._update_params(param_indices)

    def _update_params(self, param_indices: tuple[int, ...]) -> None:
        optimizer, params, grads = self._optimizer, self._params, self._grads
        inputs = self._executor.make_step_inputs(optimizer, self._plan, optimizer.param_groups, params, grads)
        for bucket, launch_inputs, members in self._plan.prepare_partial_launches(inputs, param_indices):
            bucket.update_params(launch_inputs, members)
            self.updated_buckets.append(bucket)
        for i in param_indices:
            grads[i] = params[i].grad = None
            leaf = self._leaves[i]
            aliases = (
                [leaf.tensor] if leaf.tensor is params[i] else list(map(shards.to_local, (params[i], leaf.tensor)))
            )
            self.barriers[i].hide_weight(aliases, partial(self._get_placeholder, i))

    def _get_placeholder(self, param_index: int, like: Tensor) -> Tensor:
        placeholders = self._history.placeholders.setdefault(self._plan, {})
        key = param_index, like.shape, like.dtype, like.device
        if (placeholder := placeholders.get(key)) is None:
            placeholder = placeholders[key] = make_placeholder(like, self.barriers[param_index].get_name())
        return placeholder


def _supports_barrier(param: Tensor, leaf: Leaf) -> bool:
    """Return whether `param` belongs to FSDP2, or is a `Parameter` with default dispatch.

    Outside FSDP2, a DTensor's gradient may need a collective, and the ranks' buckets may differ.
    """
    cls = type(param)
    return leaf.tensor is not param or (issubclass(cls, Parameter) and torch_internals.has_default_dispatch(cls))


def _get_current_stream(device: torch.device) -> torch.Stream | None:
    accelerator = torch.accelerator.current_accelerator()
    return torch.accelerator.current_stream(device.index) if accelerator and accelerator.type == device.type else None
