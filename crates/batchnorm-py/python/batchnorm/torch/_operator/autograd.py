"""The extension as a node of eager autograd.

What a node saves must not change in place before backward. So where PyTorch's operators would not
have saved a tensor, this node saves a copy of it, or nothing, or can do without it.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from batchnorm import Unsupported
from batchnorm._native import Opaque

from .. import _private
from . import cuda, stock
from .activations import FROM_INPUT, FROM_OUTPUT
from .call import PLAIN_TYPES, Inputs, Options, context

# The activations whose backward does not read the bias. PyTorch's ReLU saves its output, as we do.
_LIKE_STOCK = None, "relu"

# PyTorch's ReLU6 and leaky ReLU save their input, so a model may go on to change their output in
# place. Backward then computes it again.
REDONE = tuple(name for name in FROM_OUTPUT if name not in _LIKE_STOCK)

# From this size, `dx` takes the place of a `dy` that nothing else holds, which is still in a cache.
_RECYCLED_BYTES = 1 << 18


def run(inputs: Inputs, options: Options, is_spare: bool) -> Tensor:
    """Runs a call in the extension, and records it if a gradient may be asked for."""
    input, weight, bias, residual = inputs
    if not torch.is_grad_enabled() or not (
        input.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    ):
        return context(options.backend).forward(inputs, options, is_spare)
    if bias is not None and options.activation not in _LIKE_STOCK:
        bias = bias.clone()
    return _record(input, weight, bias, residual, options)


def stands_in_for_stock(activation: str | None) -> bool:
    """Whether backward needs neither the residual nor, in a frozen layer, the input.

    PyTorch's operators save neither, so a program is free to change them.
    """
    return activation in _LIKE_STOCK


class BatchNorm(torch.autograd.Function):
    """Takes the four `Inputs`, then the `Options`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        input, weight, bias, residual, options = arguments
        activation = options.activation
        with_workspace = (
            activation in FROM_OUTPUT
            and (input.is_cpu or cuda.KEEPS_RELU_MASK)
            # A checkpoint would make the workspace again, but not the record that describes it.
            and not _private.may_be_recomputed()
        )
        y, statistics, workspace, ctx.record = context(options.backend).forward_saving(
            (input, weight, bias, residual), options, with_workspace
        )
        output, ctx.watches = y if activation in FROM_OUTPUT else None, None
        if activation in _LIKE_STOCK:
            bias = residual = None
        elif activation in REDONE:
            ctx.watches = [_Watch(it) for it in (y, residual) if it is not None]
            output, residual = y.data, None if residual is None else residual.data
        if not options.training:
            # A training call before backward would update them without autograd's knowledge.
            mean, variance = options.running_mean.clone(), options.running_var.clone()
            options = options._replace(running_mean=mean, running_var=variance)
            if activation in _LIKE_STOCK and not ctx.needs_input_grad[1]:
                # A frozen layer is a product with a constant, whose gradient has no need of these.
                input, weight = None, None if weight is None else weight.clone()
        ctx.options = options
        ctx.save_for_backward(
            input, weight, bias, residual, output, statistics, workspace, options.mask
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        is_plain = type(dy) in PLAIN_TYPES and not (
            torch.is_grad_enabled() or _private.needs_stock()
        )
        may_be_spare = is_plain and dy.is_cpu and dy.nbytes >= _RECYCLED_BYTES
        holders = _private.holders(dy, ctx) if may_be_spare else None
        input, weight, bias, residual, y, statistics, workspace, mask = ctx.saved_tensors
        options, wanted = ctx.options, ctx.needs_input_grad
        if mask is not options.mask:
            # A saved-tensor hook has kept a copy, so nothing has checked the original for changes.
            options = options._replace(mask=mask)
        native = context(options.backend)
        if ctx.watches is not None and ctx.watches[0].has_changed():
            if any(it.has_changed() for it in ctx.watches[1:]):
                raise RuntimeError(
                    "backward needs the output of batch_norm or its residual, but both have been "
                    "modified by an inplace operation"
                )
            y = native.forward((input, weight, bias, residual), options.without_update())
        if options.activation not in FROM_INPUT:
            bias = residual = None

        if options.group is None and not is_plain:
            return *stock.backward(dy, (input, weight, bias, residual), options, y, wanted), None
        # Where nothing follows the add, the residual's gradient is `dy` itself.
        passes_dy = wanted[3] and options.activation is None and options.mask is None
        try:
            dx, dweight, dbias, dresidual = native.backward(
                dy,
                (dy if input is None else input, weight, bias, residual),
                options,
                (y, statistics, workspace, ctx.record),
                (*wanted[:3], wanted[3] and not passes_dy),
                holders is not None and not passes_dy and holders == _holders_when_alone(),
            )
        except (Opaque, Unsupported) as cause:
            if options.group is not None:
                raise
            if isinstance(cause, Unsupported):
                cuda.give_way(cause, dy, options)
            return *stock.backward(dy, (input, weight, bias, residual), options, y, wanted), None
        return dx, dweight, dbias, dy if passes_dy else dresidual, None


_record = _private.recorder(BatchNorm)


@functools.cache
def _holders_when_alone() -> tuple[int, ...] | None:
    """What `holders` gives for a new gradient. That depends on Python's and PyTorch's versions."""
    found = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return -x

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            found.append(_private.holders(dy, ctx))
            return dy

    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        torch.autograd.grad(-Probe.apply(x), x)
    return found[0]


class _Watch:
    """Shares a tensor's version counter, but not its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._alias = tensor.detach()
        self._alias.data = tensor.new_empty(0)
        self._version = _private.version(self._alias)

    def has_changed(self) -> bool:
        return _private.version(self._alias) != self._version
