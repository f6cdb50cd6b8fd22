"""Analysis of the graph that a backward pass is about to execute."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..tensors import torch_internals
from .autograd_entry import BackwardCall

type Node = Any


class Leaf(NamedTuple):
    """How a parameter occurs in a graph."""

    tensor: Tensor
    """The parameter itself or, under FSDP2, its unsharded copy."""
    consumer: Node
    """A node that has executed by the time that the gradient is complete."""
    flat_buffers: tuple[Tensor, ...] = ()
    """`FSDPParam.flat_buffers`, under FSDP2."""


class BackwardGraph:
    def __init__(self, call: BackwardCall) -> None:
        self.nodes = call.get_root_nodes()
        """All nodes except those that accumulate into leaves."""
        self.leaves: dict[int, Leaf] = {}
        """The leaf of each parameter, by `id(param)`."""
        self.nodes_with_hidden_inputs: list[Node] = []
        """The nodes that may read a weight without a graph edge to its gradient.

        They have an input that needs no gradient, such as `weight.detach()`, or are custom functions. The gradient's
        stream does not wait for the stream of such a read.
        """
        nodes, visited, accumulate_grad = self.nodes, {None, *self.nodes}, torch_internals.AccumulateGrad
        for node in nodes:
            for child, _ in node.next_functions:
                if child not in visited:
                    visited.add(child)
                    if type(child) is accumulate_grad:
                        tensor = child.variable
                        self.leaves[id(tensor)] = Leaf(tensor, node)
                    else:
                        nodes.append(child)
                elif child is None:
                    self.nodes_with_hidden_inputs.append(node)
        node_types = set(map(type, nodes))
        if custom_types := {node_type for node_type in node_types if issubclass(node_type, BackwardCFunction)}:
            self.nodes_with_hidden_inputs += [node for node in nodes if type(node) in custom_types]
        # DeepSpeed, Megatron and others have their own checkpoint functions, with no common base class.
        self.is_reentrant = any("checkpoint" in node_type.__name__.lower() for node_type in node_types)
        """Whether a node runs a nested backward pass, whose graph does not exist yet."""
        if (fsdp_node_type := torch_internals.get_fsdp_node_type()) in node_types:
            self._add_fsdp_leaves([node for node in nodes if type(node) is fsdp_node_type])
        if call.inputs:
            self.leaves = {key: self.leaves[key] for key in self.leaves.keys() & map(id, call.inputs)}
        self._execution_indices: dict[Node, int] = {}

    def _add_fsdp_leaves(self, fsdp_nodes: Sequence[Node]) -> None:
        """Add a leaf for each FSDP2 parameter whose module was called exactly once.

        FSDP2 gathers and reduces parameters once per call of their module, so more calls make an early update unsafe.

        A sharded parameter that is a leaf itself also receives a gradient from outside its module. It keeps that
        leaf, and is updated after backward.
        """
        uses = [(param, node) for node in fsdp_nodes for param in torch_internals.get_fsdp_params(node)]
        call_counts = Counter(id(param.sharded) for param, _ in uses)
        for param, node in uses:
            if call_counts[id(param.sharded)] == 1 and id(param.unsharded) in self.leaves:
                self.leaves.setdefault(id(param.sharded), Leaf(param.unsharded, node, param.flat_buffers))

    def find_pending_recomputation(self, executed_nodes: Sequence[Node]) -> Node | None:
        """Return the node that must execute before the weights of `executed_nodes` may change, if there is one.

        A checkpointed region is recomputed when backward first unpacks a tensor that it saved. The gradient of a bias
        at the region's end is complete before that. So backward may be inside such a region if the next saved tensor
        has an unpack hook.
        """
        if not self._execution_indices:
            self.nodes.sort(key=torch_internals.get_sequence_number, reverse=True)
            self._execution_indices = dict(zip(self.nodes, range(len(self.nodes)), strict=True))
        for index in range(1 + max(map(self._execution_indices.__getitem__, executed_nodes)), len(self.nodes)):
            for saved in torch_internals.iterate_saved_tensors(self.nodes[index]):
                if saved.unpack_hook is not None:
                    return self.nodes[index]
                if saved.data.dim():  # a Python number is saved without a hook, even inside a region
                    return None
        return None
