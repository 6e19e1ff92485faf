"""A batch norm together with its activation."""

import sys
from typing import Any

from torch import Tensor, nn

from batchnorm import Error

from .. import _private
from .._operator import activations
from .._operator.activations import Activation
from .._operator.call import PLAIN_TYPES
from . import normalize
from .attach import attach
from .converted import Forward, kind_of, normalizer

# What is read and set on the child.
_OF_CHILD = {
    *("weight", "bias", "running_mean", "running_var", "num_batches_tracked"),
    *("num_features", "eps", "momentum", "affine", "track_running_stats"),
    *("backend", "process_group", "reset_parameters", "reset_running_stats"),
}


class Activated(nn.Module):
    """What a layer's constructor returns when it is given an `activation`.

    Tools that rewrite batch norms would drop an activation that the layer itself held. So the batch
    norm is the child `norm`, which they may replace. Its attributes can be read and set here, and
    the `state_dict` has no `norm.` in its keys.
    """

    def __init__(self, norm: nn.Module, activation: str, negative_slope: float) -> None:
        super().__init__()
        activations.check(activation)
        self.activation, self.negative_slope = activation, negative_slope
        self.add_module("norm", norm)
        self.register_state_dict_post_hook(_drop_child_name)
        self.register_load_state_dict_pre_hook(_add_child_name)

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Normalises, adds `residual` and activates. See `batch_norm` for it and for `mask`."""
        norm, activation = self.norm, Activation(self.activation, self.negative_slope)
        run = normalizer(norm)
        if run is not None and type(input) in PLAIN_TYPES and not _private.has_own_hooks(norm):
            return run(norm, input, residual, mask, activation)
        if mask is not None and run is None:
            raise Error(f"the layer has become a {type(norm).__name__}, which takes no mask")
        y = norm(input) if mask is None else norm(input, mask=mask)
        return normalize.finish(y, residual, mask, activation)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """Converts a batch norm that takes the child's place."""
        if module is not None and "forward" not in vars(module) and kind_of(module):
            attach(module, "forward", Forward)
        super().add_module(name, module)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_CHILD:
            return super().__getattr__(name)
        if name == "eps" and (fused := _private.being_fused(sys._getframe(1))) is not None:
            fused.register_forward_hook(_Activate(self.activation, self.negative_slope))
        return getattr(self.norm, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_CHILD or name == "training":
            _private.assign(self.norm, name, value)
        if name not in _OF_CHILD:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        slope = f", negative_slope={self.negative_slope}" if self.activation == "leaky_relu" else ""
        return f"activation={self.activation!r}{slope}"


class _Activate(Activation):
    """A forward hook that gives the activation to the layer that a batch norm is merged into."""

    def __call__(self, module: nn.Module, args: object, output: Tensor) -> Tensor:
        return activations.apply(output, *self)


def _drop_child_name(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key in [it for it in state if it.startswith(f"{prefix}norm.")]:
        state[prefix + key.removeprefix(f"{prefix}norm.")] = state.pop(key)


def _add_child_name(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key in [
        it for it in state if it.startswith(prefix) and not it.startswith(f"{prefix}norm.")
    ]:
        state[f"{prefix}norm.{key.removeprefix(prefix)}"] = state.pop(key)
