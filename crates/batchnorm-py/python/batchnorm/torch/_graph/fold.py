"""Merges each batch norm with given statistics into the convolution or linear layer before it."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from . import nodes
from .nodes import value

_LAYERS = {"linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}

# Where `groups` is among the arguments of a transposed convolution.
_GROUPS = 6


class Merges:
    """The merged weights of a model that only its own graphs can reach."""

    def __init__(self, model: nn.Module) -> None:
        self._own = {id(it) for it in (*model.parameters(), *model.buffers())}
        self._results: dict[object, tuple[Tensor, Tensor]] = {}
        self._merged: set[int] = set()

    def fold(self, module: fx.GraphModule, inputs: list[Any]) -> list[Tensor]:
        """Gives each such layer merged weights, and removes the batch norm.

        Returns the running means of those that it has removed.
        """
        graph, removed = module.graph, []
        nodes.drop_questions(graph)
        given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        exposed = {id(it) for node, it in given.items() if not all(map(_only_reads, node.users))}
        if exposed & self._merged:
            raise NotImplementedError("this call has other uses for weights that have been merged")
        self._own -= exposed
        for node in list(graph.nodes):
            if (found := _pair(node)) is None:
                continue
            layer, eps, groups, stored = found
            # A weight that the graph computes, as under weight norm, could differ on each call.
            if not all(it is None or id(given.get(it)) in self._own for it in stored):
                continue
            tensors: list[Any] = [given.get(it) for it in stored]
            if (key := (eps, groups, *map(id, tensors))) not in self._results:
                self._results[key] = _merge(eps, groups, *tensors)
                self._merged.update(id(it) for it in tensors if it is not None)
            names = f"{node.name}_weight", f"{node.name}_bias"
            vars(module).update(zip(names, self._results[key], strict=True))
            with graph.inserting_before(layer):
                merged = [graph.create_node("get_attr", it) for it in names]
            layer.args = layer.args[0], *merged, *layer.args[3:]
            node.replace_all_uses_with(layer)
            graph.erase_node(node)
            removed.append(tensors[4])
        return removed


def _only_reads(node: fx.Node) -> bool:
    call = nodes.as_batch_norm(node)
    return nodes.name(node) in _LAYERS if call is None else not call[1].training


def _pair(node: fx.Node) -> tuple[fx.Node, float, int | None, tuple[Any, ...]] | None:
    """The layer that this node can be merged into, and the arguments of `_merge`."""
    if (call := nodes.as_batch_norm(node)) is None:
        return None
    layer: Any
    (layer, scale, shift, residual), options = call
    if options.training or residual or options.mask or options.activation or options.backend:
        return None
    called = nodes.name(layer)
    if called not in _LAYERS or len(layer.args) < 3 or len(layer.users) > 1:
        return None
    # Otherwise axis 1 is not that of the layer's outputs.
    if value(layer.args[1]) is None or value(layer).dim() != value(layer.args[1]).dim():
        return None
    if value(layer).requires_grad != value(node).requires_grad:
        return None
    groups = None
    if "transpose" in called:
        groups = layer.args[_GROUPS] if layer.args[_GROUPS:] else layer.kwargs.get("groups", 1)
    stored = *layer.args[1:3], scale, shift, options.running_mean, options.running_var
    return layer, options.eps, groups, stored


@torch.inference_mode(False)
@torch.no_grad()
def _merge(eps: float, groups: int | None, *tensors: Any) -> tuple[Tensor, Tensor]:
    precise = torch.promote_types(tensors[0].dtype, torch.float32)
    widened: list[Any] = [None if it is None else it.to(precise) for it in tensors]
    weight, bias, scale, shift, mean, variance = widened
    y_scale = (variance + eps).rsqrt() * (1 if scale is None else scale)
    y_shift = ((0 if bias is None else bias) - mean) * y_scale + (0 if shift is None else shift)
    if groups is not None:
        # A transposed convolution's weight is [inputs, outputs of one group, ...].
        y_scale = y_scale.view(groups, -1).repeat_interleave(len(weight) // groups, dim=0)
    y_scale = y_scale.view(*y_scale.shape, *[1] * (weight.dim() - y_scale.dim()))
    merged = torch.empty_like(tensors[0]).copy_(weight * y_scale)
    return merged, y_shift.to(merged.dtype)
