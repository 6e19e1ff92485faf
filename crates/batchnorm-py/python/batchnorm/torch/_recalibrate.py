"""Replaces moving averages with the exact statistics of a data set."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from batchnorm import Error
from batchnorm._native import Population

from ._call import check_like_input, context
from ._sync import SyncBatchNorm


def recalibrate(
    model: nn.Module, batches: Iterable[Any], *, step: Callable[[Any], object] | None = None
) -> None:
    """Sets each batch norm's running mean and variance to those of all that it sees in `batches`.

    Every value weighs the same, whatever the size of its batch. Meanwhile the layers normalise as
    in training, no gradients are recorded, and other modules keep their mode. The layers can be
    ours or PyTorch's; a `SyncBatchNorm` gets the statistics of all its ranks. A layer that is never
    called keeps its own, and after an exception all do.

    Args:
        model: a module on the CPU.
        batches: the model's inputs, or lists or tuples that start with them.
        step: runs the model on one of `batches`, if calling it with the input is not enough.
    """
    layers = {
        layer: name or "the model"
        for name, layer in model.named_modules()
        if isinstance(layer, _BatchNorm) and layer.running_mean is not None
    }
    seen = {layer: Population(layer.num_features) for layer in layers}

    def observe(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        input, mask = args[0] if args else kwargs["input"], kwargs.get("mask")
        check_like_input(input, None, mask)
        seen[layer].add(context(getattr(layer, "backend", None)), input, mask)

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
        if isinstance(layer, SyncBatchNorm) and (group := layer._peers()) is not None:
            seen[layer].join(layer._ranks(group).group)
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
