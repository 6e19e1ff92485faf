"""The extension as a node of eager autograd."""

from typing import Any

import torch
from torch import Tensor

from batchnorm._native import Opaque

from . import _stock
from ._call import GATED, PLAIN_TYPES, Inputs, Options, context, is_transformed


class BatchNorm(torch.autograd.Function):
    """Takes the four `Inputs`, then the `Options`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        input, weight, bias, residual, options = arguments
        y, statistics, attachment, ctx.tag = context(options.backend).forward_saving(
            (input, weight, bias, residual), options
        )
        if not options.training:
            # A training call before backward would update them without autograd's knowledge.
            mean, variance = options.running_mean.clone(), options.running_var.clone()
            options = options._replace(running_mean=mean, running_var=variance)
        ctx.options, ctx.watch = options, None
        if options.group is not None:
            ctx.joined, statistics = statistics, None

        # What is saved must not be changed in place, so save no more than PyTorch's operators do.
        output = y if options.activation in GATED else None
        if options.activation != "silu":
            if output is not None and options.activation != "relu" and _can_redo(residual, options):
                output, ctx.watch = y.data, _watch(y)
            else:
                bias = residual = None
        ctx.save_for_backward(
            input, weight, bias, residual, output, statistics, attachment, options.mask
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, residual, y, statistics, attachment, mask = ctx.saved_tensors
        inputs, options, wanted = (input, weight, bias, residual), ctx.options, ctx.needs_input_grad
        if mask is not options.mask:
            # A saved-tensor hook has kept a copy, so nothing has checked the original for changes.
            options = options._replace(mask=mask)
        native = context(options.backend)
        if ctx.watch is not None and ctx.watch[0]._version != ctx.watch[1]:
            y = native.forward(inputs, options.without_update())

        if options.group is not None:
            statistics = ctx.joined
        elif torch.is_grad_enabled() or type(dy) not in PLAIN_TYPES or is_transformed():
            return _differentiable(dy, inputs, options, y, wanted)
        # Where nothing follows the add, the residual's gradient is `dy` itself.
        passes_dy = wanted[3] and options.activation is None and options.mask is None
        try:
            dx, dweight, dbias, dresidual = native.backward(
                dy,
                inputs,
                options,
                (y, statistics, attachment, ctx.tag),
                (*wanted[:3], wanted[3] and not passes_dy),
            )
        except Opaque:
            if options.group is not None:
                raise
            return _differentiable(dy, inputs, options, y, wanted)
        return dx, dweight, dbias, dy if passes_dy else dresidual, None


def _differentiable(
    dy: Tensor, inputs: Inputs, options: Options, y: Tensor | None, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    input, weight, bias, residual = inputs
    if wanted[2] and bias is None:
        # It was not saved, because no gradient depends on its value.
        like = next(it for it in (weight, options.running_mean, input) if it is not None)
        bias = like.new_zeros(input.shape[1], requires_grad=True)
    return *_stock.backward(dy, (input, weight, bias, residual), options, y, wanted), None


def _can_redo(residual: Tensor | None, options: Options) -> bool:
    return residual is None and options.group is None


def _watch(y: Tensor) -> tuple[Tensor, int]:
    """A tensor that shares the version counter of `y` but not its memory, and the version now.

    PyTorch's ReLU6 and leaky ReLU save their input, so a model may go on to change their output in
    place. Backward then computes it again.
    """
    watch = y.detach()
    watch.data = y.new_empty(0)
    return watch, watch._version
