"""Recognises the modules and functions that a batch norm can take over from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as every_module

from ._call import DEFAULT_SLOPE, Activation


class Ending(NamedTuple):
    """The activation that a call ends with."""

    activation: Activation | None = None
    negative_slope: float = DEFAULT_SLOPE


IDENTITY = Ending()

_MODULES = {
    nn.Identity: IDENTITY,
    nn.ReLU: Ending("relu"),
    nn.ReLU6: Ending("relu6"),
    nn.SiLU: Ending("silu"),
}
_RELUS = (functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)


def is_observed(module: nn.Module) -> bool:
    """Whether a hook or a replaced `forward` would notice that the module's work has moved."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
        or "forward" in module.__dict__
    )


def of_module(module: nn.Module) -> Ending | None:
    """What the module computes, if that can be fused without anyone noticing."""
    kind = type(module)
    ending = _leaky(module.negative_slope) if kind is nn.LeakyReLU else _MODULES.get(kind)
    return None if ending is None or is_observed(module) else ending


def of_function(function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Ending | None:
    """The same for a call as `__torch_function__` sees it, which has its options by keyword."""
    if len(args) != 1:
        return None
    if function in _RELUS:
        return Ending("relu")
    if function is functional.silu:
        return Ending("silu")
    if function is functional.leaky_relu:
        return _leaky(kwargs["negative_slope"])
    clamps = function is functional.hardtanh and (kwargs["min_val"], kwargs["max_val"]) == (0, 6)
    return Ending("relu6") if clamps or function is functional.relu6 else None


def _leaky(slope: object) -> Ending | None:
    usable = isinstance(slope, int | float) and 0 <= slope < math.inf
    return Ending("leaky_relu", slope) if usable else None  # type: ignore[arg-type]
