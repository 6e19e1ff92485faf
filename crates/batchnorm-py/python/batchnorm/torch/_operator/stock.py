"""The same calls in PyTorch's own operators: for other devices, tracing and higher derivatives."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from . import activations
from .call import Inputs, Options


def forward(
    inputs: Inputs, options: Options, operator: Callable[..., Tensor] | None = None
) -> Tensor:
    """The output, with the running update. `operator` stands in for `functional.batch_norm`."""
    input, weight, bias, residual = inputs
    momentum = count_batch(options)
    # PyTorch's channels-last backward misreads a weight that has gaps.
    if isinstance(weight, Tensor) and not weight.is_contiguous():
        weight = weight.contiguous()

    def normalize(x: Tensor) -> Tensor:
        mean, variance = options.running_mean, options.running_var
        return (operator or functional.batch_norm)(
            x, mean, variance, weight, bias, options.training, momentum, options.eps
        )

    if options.mask is not None and options.training:
        rows = input.movedim(1, -1)
        valid = normalize(rows[options.mask])
        y = torch.zeros_like(rows).index_put((options.mask,), valid).movedim(-1, 1)
    else:
        y = normalize(masked(input, options))
    return finish(y, residual, options)


def finish(y: Tensor, residual: Tensor | None, options: Options) -> Tensor:
    """What follows the normalisation."""
    if residual is not None:
        y = y + masked(residual, options)
    return masked(activations.apply(y, options.activation, options.negative_slope), options)


def count_batch(options: Options) -> float:
    """Advances the counter as PyTorch's layer does, and returns the weight of this batch."""
    counter = options.num_batches_tracked
    if counter is not None:
        counter.add_(1)
        if options.momentum is None:
            return 1 / float(counter)
    # Without running statistics to update, it is never used.
    return 0.0 if options.momentum is None else options.momentum


def backward(
    dy: Tensor,
    saved: Sequence[Tensor | None],
    options: Options,
    y: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The wanted gradients, themselves differentiable if gradients are being recorded.

    `saved` has the `Inputs`, or `None` for those whose values no gradient depends on.
    """
    create_graph = torch.is_grad_enabled()
    options = options.without_update()
    input, weight, bias, residual = saved
    if input is None:
        input = torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device, requires_grad=True)
    if wanted[2] and bias is None:
        like = next(it for it in (weight, options.running_mean, input) if it is not None)
        bias = like.new_zeros(input.shape[1], requires_grad=True)
    if y is not None and options.activation in activations.FROM_OUTPUT:
        # A recomputed output could fall on the other side of a kink.
        dy = _through_activation(dy, y.detach(), options)
        options = options._replace(activation=None)
    with torch.enable_grad():
        # With aliases, the gradient of one input does not flow on into another that it came from.
        aliases = [None if it is None else it.view_as(it) for it in (input, weight, bias, residual)]
        input, weight, bias, residual = aliases
        output = forward((input, weight, bias, residual), options, _unchecked)
    asked = {i: alias for i, alias in enumerate(aliases) if wanted[i] and alias is not None}
    found = {}
    if asked:
        gradients = torch.autograd.grad(output, list(asked.values()), dy, create_graph=create_graph)
        found = dict(zip(asked, gradients, strict=True))
    if wanted[3] and residual is None:
        found[3] = masked(dy, options)
    return [found.get(index) for index in range(len(saved))]


def _unchecked(x: Tensor, mean: Tensor | None, variance: Tensor | None, *rest: object) -> Tensor:
    """`functional.batch_norm` without its checks, which refuse some calls that we have run."""
    weight, bias, *settings = rest
    return torch.batch_norm(x, weight, bias, mean, variance, *settings, False)


def masked(tensor: Tensor, options: Options) -> Tensor:
    """The tensor with zeros at the positions that do not count."""
    return tensor if options.mask is None else torch.where(options.mask.unsqueeze(1), tensor, 0)


def _through_activation(dy: Tensor, y: Tensor, options: Options) -> Tensor:
    if options.activation == "leaky_relu":
        return torch.where(y > 0, dy, dy * options.negative_slope)
    flat = (y <= 0) | (y >= 6) if options.activation == "relu6" else y <= 0
    return torch.where(flat, 0, dy)
