"""A layer's state as a call, for each way in which layers keep it."""

from typing import Any

import torch
from torch import Tensor

from .. import _private
from .._operator import activations, autograd, stock
from .._operator.activations import IDENTITY, Activation
from .._operator.call import Inputs, Options
from .._operator.dispatch import run
from .._operator.extras import full_mask

# The epsilon of transformers' frozen layers, which their `forward` spells out.
FROZEN_EPSILON = 1e-5


def describe(
    layer: Any, input: Tensor, residual: Tensor | None, mask: Tensor | None, activation: Activation
) -> tuple[Inputs, Options]:
    """The call that one of PyTorch's layers makes."""
    training, momentum = layer.training, layer.momentum
    mean = variance = counter = None
    if not training or layer.track_running_stats:
        mean, variance = _private.statistics(layer)
        counter = _private.buffer(layer, "num_batches_tracked") if training else None
    options = Options(
        mean,
        variance,
        counter,
        training or (mean is None and variance is None),
        0.0 if momentum is None and counter is None else momentum,
        layer.eps,
        activation.name,
        activation.negative_slope,
        mask,
        layer.__dict__.get("backend"),
    )
    if counter is not None and not (
        counter.dtype is torch.int64 and mean is not None and counter.device == mean.device
    ):
        # `Module.type` converts the counter too, and a partial load can leave it on `meta`.
        options = options._replace(num_batches_tracked=None, momentum=stock.count_batch(options))
    weight, bias = _private.parameters(layer)
    return (input, weight, bias, residual), options


def plain(
    layer: Any, input: Tensor, residual: Tensor | None, mask: Tensor | None, activation: Activation
) -> Tensor:
    """Runs one of PyTorch's layers."""
    _private.check_rank(layer, input)
    inputs, options = describe(layer, input, residual, mask, activation)
    return run(inputs, options)


def frozen(
    layer: Any, input: Tensor, residual: Tensor | None, mask: Tensor | None, activation: Activation
) -> Tensor:
    """Runs a layer that keeps all four tensors as buffers, and has no training mode."""
    tensors = [*_private.statistics(layer), *_private.parameters(layer)]
    # The original is elementwise arithmetic, so it promotes types and broadcasts.
    if any(it.dtype != input.dtype for it in tensors):
        dtype = input.dtype
        for it in tensors:
            dtype = torch.promote_types(dtype, it.dtype)
        input, tensors = input.to(dtype), [it.to(dtype) for it in tensors]
    mean, variance, weight, bias = tensors
    if input.dim() != 4 or input.shape[1] != weight.shape[0]:
        input = torch.broadcast_tensors(input, weight.view(1, -1, 1, 1))[0]
    eps, (name, slope) = layer.__dict__.get("eps", FROZEN_EPSILON), activation
    options = Options(mean, variance, None, False, 0.0, eps, None, slope, mask)
    if torch.is_grad_enabled() and not autograd.stands_in_for_stock(name):
        return finish(run((input, weight, bias, residual), options), None, mask, activation)
    return run((input, weight, bias, residual), options._replace(activation=name))


def with_act(
    normalize: Any, layer: Any, input: Tensor, residual: Tensor | None, mask: Tensor | None
) -> Tensor:
    """Runs a layer that ends with timm's `drop` and `act` modules."""
    # Hooks on those may come and go between the two runs of a checkpoint.
    if torch.compiler.is_dynamo_compiling() or not _private.may_be_recomputed():
        activation = activations.of_module(_private.child(layer, "act"))
        if (
            activation is not None
            and activations.of_module(_private.child(layer, "drop")) == IDENTITY
        ):
            return normalize(layer, input, residual, mask, activation)
    y = layer.act(layer.drop(normalize(layer, input, residual, mask, IDENTITY)))
    return finish(y, None, mask, IDENTITY)


def finish(
    y: Tensor, residual: Tensor | None, mask: Tensor | None, activation: Activation
) -> Tensor:
    """What follows a normalisation that has run on its own."""
    mask = None if mask is None else full_mask(mask, y)
    return stock.finish(y, residual, Options(None, None, None, False, 0.0, 0.0, *activation, mask))
