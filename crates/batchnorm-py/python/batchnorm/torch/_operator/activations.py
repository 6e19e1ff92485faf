"""The activations that the kernels have, and PyTorch's spellings of them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from batchnorm import Error, _native

from .. import _private

DEFAULT_SLOPE = 0.01

NAMES = tuple(_native.ACTIVATIONS)

# Backward reads the derivative of these off the output, and for the others recomputes their input.
FROM_OUTPUT = tuple(name for name in NAMES if _native.ACTIVATIONS[name] == "output")
FROM_INPUT = tuple(name for name in NAMES if _native.ACTIVATIONS[name] == "input")


class Activation(NamedTuple):
    """What a call ends with."""

    name: str | None = None
    negative_slope: float = DEFAULT_SLOPE


IDENTITY = Activation()


def check(name: str | None) -> None:
    """Refuses an unknown name."""
    if name is not None and name not in NAMES:
        raise Error(f"activation must be None or one of {NAMES}, got {name!r}")


def apply(z: Tensor, name: str | None, negative_slope: float) -> Tensor:
    """The activation, by PyTorch's own operator."""
    if name == "leaky_relu":
        return functional.leaky_relu(z, negative_slope)
    if name == "gelu_tanh":
        return functional.gelu(z, approximate="tanh")
    return z if name is None else getattr(functional, name)(z)


# These take the arguments of PyTorch's functions, less the input. `None` means that we lack it.


def _plain(name: str | None, inplace: bool = False) -> Activation:
    return Activation(name)


def _leaky_relu(negative_slope: object = DEFAULT_SLOPE, inplace: bool = False) -> Activation | None:
    if isinstance(negative_slope, (int, float)) and 0 <= negative_slope < math.inf:
        return Activation("leaky_relu", negative_slope)
    return None


def _hardtanh(min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Activation | None:
    return Activation("relu6") if (min_val, max_val) == (0, 6) else None


def _gelu(approximate: str = "none") -> Activation:
    return Activation("gelu_tanh" if approximate == "tanh" else "gelu")


# By the name of PyTorch's function or method, less the underscore of one that works in place.
OF_FUNCTION: dict[str, Callable[..., Activation | None]] = {
    **{name: functools.partial(_plain, name) for name in NAMES if hasattr(functional, name)},
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
}

_PLAIN = {name: Activation(name) for name in NAMES}

# Each module's function, and the attributes that it passes to it.
_MODULES = {
    nn.GELU: ("gelu", "approximate"),
    nn.Hardswish: ("hardswish",),
    nn.LeakyReLU: ("leaky_relu", "negative_slope"),
    nn.Mish: ("mish",),
    nn.ReLU: ("relu",),
    nn.ReLU6: ("hardtanh", "min_val", "max_val"),
    nn.SiLU: ("silu",),
}


def of_module(module: nn.Module) -> Activation | None:
    """What the module computes, if we have it and nothing would notice that it is not called."""
    if _private.has_hooks(module) or "forward" in module.__dict__:
        return None
    if type(module) is nn.Identity:
        return IDENTITY
    spelling = _MODULES.get(type(module))
    if spelling is None:
        return None
    if len(spelling) == 1:
        return _PLAIN[spelling[0]]
    return OF_FUNCTION[spelling[0]](*[getattr(module, it) for it in spelling[1:]])
