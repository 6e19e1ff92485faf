"""Merges each batch norm with given statistics into the convolution or linear layer before it."""

import operator
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .. import _private
from .._operator import dispatch
from .._operator.call import Options
from . import nodes
from .nodes import value

REMARK = "merged into the layer before it"

_LAYERS = {"linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}

# Where `groups` is among the arguments of a transposed convolution.
_GROUPS = 6

# About how many of a layer's weights each call compares. To read all would cost what folding saves.
_SAMPLES = 256


class _Merge(NamedTuple):
    """A merged weight and bias, and what they were made from."""

    state: object
    values: list[Tensor]
    result: tuple[Tensor, Tensor]
    watches: object


# By the identities of a running mean and a layer's weight.
_merges: dict[tuple[int, int], _Merge] = {}


def fold(graph: fx.Graph) -> None:
    """Gives each such layer merged weights, and removes the batch norm."""
    nodes.drop_questions(graph)
    for node in list(graph.nodes):
        if (call := nodes.as_batch_norm(node)) is None:
            continue
        (layer, scale, shift, residual), options = call
        if options.training or residual or options.mask or options.activation or options.backend:
            continue
        called = nodes.name(layer)
        if called not in _LAYERS or len(layer.args) < 3 or len(layer.users) > 1:
            continue
        tensors = (*layer.args[1:3], scale, shift, options.running_mean, options.running_var)
        # A weight that the graph computes, as under weight norm, could differ on each call.
        if not all(it is None or _is_stored(it) for it in tensors) or value(node).requires_grad:
            continue
        # On a GPU, each look for changed values would wait for the device.
        if not value(node).is_cpu:
            continue
        # Otherwise axis 1 is not that of the layer's outputs.
        if value(layer).dim() != value(tensors[0]).dim() or not nodes.can_move(layer, node):
            continue
        groups = None
        if "transpose" in called:
            groups = layer.args[_GROUPS] if layer.args[_GROUPS:] else layer.kwargs.get("groups", 1)
        with graph.inserting_before(node):
            merged = graph.call_function(_merged, (options.eps, groups, *tensors))
            weights = [graph.call_function(operator.getitem, (merged, it)) for it in (0, 1)]
        layer.args = layer.args[0], *weights, *layer.args[3:]
        node.prepend(layer)
        node.replace_all_uses_with(layer)
        graph.erase_node(node)


def forget(layer: Any) -> None:
    """Has a batch norm merged anew on its next call."""
    for key in list(_merges):
        if key[0] == id(layer.running_mean):
            _merges.pop(key, None)


def _is_stored(node: fx.Node) -> bool:
    return value(node) is not None and node.op in ("placeholder", "get_attr")


def _merged(eps: float, groups: int | None, *tensors: Any) -> tuple[Tensor, Tensor]:
    """The merged weight and bias, which are kept until one of the `tensors` changes."""
    weight, _, scale, shift, mean, variance = tensors
    if (observe := dispatch.observer.get()) is not None:
        options = Options(mean, variance, None, False, 0.0, eps)
        observe((weight, scale, shift, None), options, False, REMARK)
    present = [it for it in tensors if it is not None]
    marks = [(it.data_ptr(), _private.version(it)) for it in present]
    state = eps, groups, marks, weight.shape, weight.stride()
    # No version counts writes by training or fused optimizers, to `.data`, or in inference mode.
    values = [_sample(weight), *present[1:]]
    found = _merges.get(key := (id(mean), id(weight)))
    if found is None or found.state != state or not all(map(torch.equal, found.values, values)):
        # While a storage lives, no other can have its address. Once one is freed, so is the merge.
        storages = (it.untyped_storage() for it in present)
        watches = [weakref.ref(it, lambda _: _merges.pop(key, None)) for it in storages]
        copies = [it.clone() for it in values]
        found = _merges[key] = _Merge(state, copies, _merge(eps, groups, *tensors), watches)
    return found.result


def _sample(weight: Tensor) -> Tensor:
    """Evenly spaced values. The step is no multiple of 2 or 3, so it meets all of a kernel."""
    last = sum((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
    step = max(last, 0) // (6 * _SAMPLES) * 6 + 1
    return weight.as_strided((min(last // step + 1, weight.numel()),), (step,))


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
