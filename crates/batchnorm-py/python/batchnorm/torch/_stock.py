"""The same calls in PyTorch's own operators: for other devices, tracing and higher derivatives."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ._call import GATED, Inputs, Options


def forward(
    inputs: Inputs, options: Options, operator: Callable[..., Tensor] | None = None
) -> Tensor:
    """The output, with the running update. `operator` stands in for `functional.batch_norm`."""
    input, weight, bias, residual = inputs
    momentum = count_batch(options)
    # PyTorch's channels-last backward misreads a weight that has gaps.
    weight = None if weight is None else weight.contiguous()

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
        y = normalize(_unpadded(input, options))
    return finish(y, residual, options)


def finish(y: Tensor, residual: Tensor | None, options: Options) -> Tensor:
    """What follows the normalisation."""
    if residual is not None:
        y = y + _unpadded(residual, options)
    return _unpadded(_activate(y, options), options)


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
    dy: Tensor, inputs: Inputs, options: Options, y: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The wanted gradients, themselves differentiable if gradients are being recorded."""
    create_graph = torch.is_grad_enabled()
    options = options.without_update()
    if y is not None and options.activation in GATED:
        # A recomputed output could fall on the other side of a kink.
        dy, options = _gate(dy, y.detach(), options), options._replace(activation=None)
    with torch.enable_grad():
        # With aliases, the gradient of one input does not flow on into another that it came from.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        input, weight, bias, residual = aliases
        output = forward((input, weight, bias, residual), options, _unchecked)
    asked = {i: alias for i, alias in enumerate(aliases) if wanted[i] and alias is not None}
    found = {}
    if asked:
        gradients = torch.autograd.grad(output, list(asked.values()), dy, create_graph=create_graph)
        found = dict(zip(asked, gradients, strict=True))
    if wanted[3] and residual is None:
        found[3] = _unpadded(dy, options)
    return [found.get(index) for index in range(len(inputs))]


def _unchecked(x: Tensor, mean: Tensor | None, variance: Tensor | None, *rest: object) -> Tensor:
    """`functional.batch_norm` without its checks, which refuse some calls that we have run."""
    weight, bias, *settings = rest
    return torch.batch_norm(x, weight, bias, mean, variance, *settings, False)


def _unpadded(tensor: Tensor, options: Options) -> Tensor:
    return tensor if options.mask is None else torch.where(options.mask.unsqueeze(1), tensor, 0)


def _activate(z: Tensor, options: Options) -> Tensor:
    if options.activation == "leaky_relu":
        return functional.leaky_relu(z, options.negative_slope)
    return z if options.activation is None else getattr(functional, options.activation)(z)


def _gate(dy: Tensor, y: Tensor, options: Options) -> Tensor:
    if options.activation == "leaky_relu":
        return torch.where(y > 0, dy, dy * options.negative_slope)
    flat = (y <= 0) | (y >= 6) if options.activation == "relu6" else y <= 0
    return torch.where(flat, 0, dy)
