"""The function, and the choice of how a call runs."""

from typing import get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from batchnorm import Error
from batchnorm._native import Opaque

from . import _compiled, _stock
from ._autograd import BatchNorm
from ._call import (
    DEFAULT_SLOPE,
    PLAIN_TYPES,
    Activation,
    Inputs,
    Options,
    check_like_input,
    check_tensor,
    context,
    is_transformed,
)

_ACTIVATIONS = get_args(Activation)
_PER_CHANNEL = ("running_mean", "running_var", "weight", "bias")


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(...) + residual)`, in one operator.

    Args:
        activation: `"relu"`, `"relu6"`, `"leaky_relu"` or `"silu"`.
        negative_slope: that of `"leaky_relu"`; zero or more.
        residual: a tensor of the input's shape and type, added before the activation.
        mask: a `bool` tensor of the input's shape without the channel axis. Where it is false, no
            value counts, not even a NaN, and the output and the gradients are zero.
        backend: the one backend that may run the call, such as `"native"`.

    Raises:
        batchnorm.Error: an argument is wrong, or the backend refuses. Nothing has been changed.
    """
    if momentum is None and training and running_mean is not None:
        raise TypeError("momentum must be a number: only a layer keeps a cumulative average")
    options = Options(
        running_mean,
        running_var,
        None,
        training,
        momentum,
        eps,
        activation,
        negative_slope,
        mask,
        backend,
    )
    return run((input, weight, bias, residual), options)


def check_activation(activation: Activation | None) -> None:
    """Refuses an unknown name."""
    if activation is not None and activation not in _ACTIVATIONS:
        raise Error(f"activation must be None or one of {_ACTIVATIONS}, got {activation!r}")


def run(inputs: Inputs, options: Options) -> Tensor:
    """Runs a call in the extension where it can, and else in PyTorch's own operators."""
    input, weight, bias, residual = inputs
    mean, variance, _, _, momentum, _, activation, _, mask, backend, _ = options
    if activation is not None:
        check_activation(activation)
    if (residual is not None or mask is not None) and isinstance(input, Tensor):
        check_like_input(input, residual, mask)

    plain = PLAIN_TYPES
    if not (
        type(input) in plain
        and type(weight) in plain
        and type(bias) in plain
        and type(residual) in plain
        and type(mask) in plain
        and type(mean) in plain
        and type(variance) in plain
        and input is not None
        # PyTorch lets a momentum extrapolate, and has its own error for statistics with gradients.
        and (momentum is None or not (momentum < 0 or momentum > 1))
        and (mean is None or not mean.requires_grad)
        and (variance is None or not variance.requires_grad)
    ):
        check_tensor("input", input)
        for name, value in zip(_PER_CHANNEL, (mean, variance, weight, bias), strict=True):
            if value is not None:
                check_tensor(name, value)
        return _stock.forward(inputs, options)
    if not input.is_cpu:
        if backend is not None:
            raise Error(f"backend {backend!r} was named, but the input is on {input.device}")
        return _stock.forward(inputs, options)
    if is_compiling():
        portable = torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active()
        # A compiled graph cannot fall back once it runs.
        unusual = input.layout != torch.strided or not 2 <= input.dim() <= 5
        if portable or unusual or forward_ad._current_level >= 0:
            return _stock.forward(inputs, options)
        return _compiled.run(inputs, options)
    if is_transformed():
        return _stock.forward(inputs, options)

    try:
        if torch.is_grad_enabled() and (
            input.requires_grad
            or (weight is not None and weight.requires_grad)
            or (bias is not None and bias.requires_grad)
            or (residual is not None and residual.requires_grad)
        ):
            return BatchNorm.apply(input, weight, bias, residual, options)
        return context(backend).forward(inputs, options)
    except Opaque:
        if backend is not None:
            raise
    return _stock.forward(inputs, options)
