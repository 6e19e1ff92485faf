"""How a call is described to the extension, and whether the extension can take it."""

import functools
import os
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from batchnorm import Error, _native

Activation: TypeAlias = Literal["relu", "relu6", "leaky_relu", "silu"]

# The tensors that have gradients: the input, the weight, the bias and the residual.
Inputs: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

DEFAULT_SLOPE = 0.01

# Forward saves each channel's mean, its remainder, the variance and the inverse deviation.
SAVED_ARRAYS = 4

# The activations whose derivative backward reads off the output.
GATED = ("relu", "relu6", "leaky_relu")

# Subclasses can give operators any meaning, so they get PyTorch's own.
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


class Options(NamedTuple):
    """All of a call but its `Inputs`. With no momentum, the counter gives a cumulative average."""

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    training: bool
    momentum: float | None
    eps: float
    activation: Activation | None = None
    negative_slope: float = DEFAULT_SLOPE
    mask: Tensor | None = None
    backend: str | None = None
    group: _native.Group | None = None

    def without_update(self) -> "Options":
        """The options that give the same output again, and change nothing."""
        if not self.training:
            return self
        return self._replace(running_mean=None, running_var=None, num_batches_tracked=None)


context = functools.cache(_native.Context)

if hasattr(os, "register_at_fork"):
    # Another thread may have held a plan cache's lock at the fork.
    os.register_at_fork(after_in_child=context.cache_clear)


def is_transformed() -> bool:
    """Whether PyTorch is recording or rewriting operators, and so must be shown its own."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or (torch._C._is_torch_function_mode_enabled() and _has_function_mode())
    )


def _has_function_mode() -> bool:
    # The mode behind `torch.set_default_device` changes only the functions that make tensors.
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def check_like_input(input: Tensor, residual: Tensor | None, mask: Tensor | None) -> None:
    """Refuses a residual or a mask that PyTorch's operators would broadcast or convert."""
    if residual is not None:
        _check("residual", residual, (input.dtype, tuple(input.shape), input.device))
    if mask is not None:
        _check("mask", mask, (torch.bool, (*input.shape[:1], *input.shape[2:]), input.device))


def check_tensor(name: str, value: object) -> None:
    """Refuses what PyTorch's operators would not take as a tensor."""
    if not (isinstance(value, Tensor) or hasattr(value, "__torch_function__")):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def _check(name: str, tensor: Tensor, expected: tuple[object, ...]) -> None:
    check_tensor(name, tensor)
    actual = (tensor.dtype, tuple(tensor.shape), tensor.device)
    if actual != expected:
        form = "{} of shape {} on {}"
        raise Error(f"{name} must be {form.format(*expected)}, got {form.format(*actual)}")
