"""How a call is described to the extension."""

import functools
import logging
import os
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from batchnorm import _native

from .. import _private
from .activations import DEFAULT_SLOPE

log = logging.getLogger("batchnorm")

# The tensors that have gradients: the input, the weight, the bias and the residual.
Inputs: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

# Subclasses can give operators any meaning, so they get PyTorch's own.
PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}


class Options(NamedTuple):
    """All of a call but its `Inputs`. With no momentum, the counter gives a cumulative average."""

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    training: bool
    momentum: float | None
    eps: float
    activation: str | None = None
    negative_slope: float = DEFAULT_SLOPE
    mask: Tensor | None = None
    backend: str | None = None
    group: _native.Group | _native.DeviceGroup | None = None

    def without_update(self) -> "Options":
        """The options that give the same output again, and change nothing."""
        if not self.training:
            return self
        return self._replace(running_mean=None, running_var=None, num_batches_tracked=None)


@functools.cache
def context(backend: str | None) -> _native.Context:
    """The named backend alone, or else the default ones."""
    return _native.Context(backend, _private.current_stream)


if hasattr(os, "register_at_fork"):
    # Another thread may have held a plan cache's lock at the fork.
    os.register_at_fork(after_in_child=context.cache_clear)
