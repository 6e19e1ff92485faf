"""Replaces moving averages with the exact statistics of a data set."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from batchnorm import Error
from batchnorm._native import Population

from .. import _private
from .._layers.sync import SyncBatchNorm
from .._operator.call import context
from .._operator.extras import full_mask


def recalibrate(
    model: nn.Module, batches: Iterable[Any], *, step: Callable[[Any], object] | None = None
) -> None:
    """Sets each batch norm's running mean and variance to those of all that it sees in `batches`.

    Every value weighs the same, whatever the size of its batch. Meanwhile the layers normalise as
    in training, no gradients are recorded, and other modules keep their mode. The layers can be
    ours or PyTorch's; a `SyncBatchNorm` gets the statistics of all its ranks. A layer that is never
    called keeps its own, and after an exception all do.

    Args:
        model: any module. Inputs on a GPU are copied to the CPU to be measured.
        batches: the model's inputs, or lists or tuples that start with them.
        step: runs the model on one of `batches`, if calling it with the input is not enough.
    """
    layers = {
        layer: name or "the model"
        for name, layer in model.named_modules()
        if isinstance(layer, _private.BatchNormBase) and layer.running_mean is not None
    }
    seen = {layer: Population(len(layer.running_mean)) for layer in layers}

    def observe(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        input = args[0] if args else kwargs["input" if "input" in kwargs else "x"]
        mask = kwargs.get("mask")
        mask = None if mask is None else full_mask(mask, input).cpu()
        seen[layer].add(context(None), input.cpu(), mask)

    count = 0
    with contextlib.ExitStack() as undo, torch.no_grad():
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(observe, with_kwargs=True))
            for flag, value in (("training", True), ("track_running_stats", False)):
                undo.callback(setattr, layer, flag, getattr(layer, flag))
                setattr(layer, flag, value)
        for batch in batches:
            count += 1
            if step is not None:
                step(batch)
            else:
                model(batch[0] if isinstance(batch, list | tuple) else batch)
    if count == 0:
        raise Error("there are no batches to recalibrate on")

    for layer in layers:
        if isinstance(layer, SyncBatchNorm) and layer.peers() is not None:
            seen[layer].join(layer.connect().group)
    updates = [it for layer, name in layers.items() for it in _updates(layer, name, seen[layer])]
    for buffer, value in updates:
        buffer.copy_(value)


def _updates(layer: Any, name: str, population: Population) -> list[tuple[Tensor, Tensor]]:
    """Each of the layer's buffers with its new value."""
    try:
        statistics = population.statistics()
    except Error as cause:
        raise Error(f"cannot recalibrate {name}: {cause}") from None
    if statistics is None:
        return []
    buffers = layer.running_mean, layer.running_var, layer.num_batches_tracked
    pairs = zip(buffers, statistics, strict=True)
    updates = [(it, it.new_tensor(value)) for it, value in pairs if it is not None]
    if not all(value.isfinite().all() for _, value in updates):
        raise Error(f"cannot recalibrate {name}: its statistics overflow {buffers[0].dtype}")
    return updates
