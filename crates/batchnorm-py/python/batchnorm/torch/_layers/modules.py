"""Our own layers."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from .._operator import activations
from .._operator.activations import DEFAULT_SLOPE, Activation
from . import normalize
from .activated import Activated
from .attach import kind_at
from .converted import Forward


class Layer(nn.Module):
    """What our layers add to the class of PyTorch that each derives from."""

    # Only a user's subclass has an activation here. Our own classes return an `Activated`.
    activation: str | None = None
    negative_slope: float = DEFAULT_SLOPE
    backend: str | None = None

    # The class of an `Activated`'s child.
    _child: type[nn.Module]

    normalize = normalize.plain

    def __new__(
        cls,
        *args: Any,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        backend: str | None = None,
        **kwargs: Any,
    ) -> Any:
        if activation is None or not cls.__module__.startswith(f"{__package__}."):
            return super().__new__(cls)
        norm = getattr(cls, "_child", cls)(*args, **kwargs)
        norm.backend = backend
        return Activated(norm, activation, negative_slope)

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Normalises, adds `residual` and activates. See `batch_norm` for it and for `mask`."""
        if isinstance(input, fx.Proxy):
            # `torch.fx` keeps only PyTorch's own modules whole, unless they record themselves.
            extras = {k: v for k, v in (("residual", residual), ("mask", mask)) if v is not None}
            path = input.tracer.path_of_module(self)
            return input.tracer.create_proxy("call_module", path, (input,), extras)
        return self._run(input, residual, mask)

    def _run(self, input: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
        activation = Activation(self.activation, self.negative_slope)
        return self.normalize(input, residual, mask, activation)

    def _configure(self, activation: Activation, backend: str | None) -> None:
        activations.check(activation.name)
        self.activation, self.negative_slope = activation
        self.backend = backend

    def extra_repr(self) -> str:
        names = ("activation", "negative_slope", "backend")
        changed = (name for name in names if getattr(self, name) != getattr(Layer, name))
        return super().extra_repr() + "".join(f", {it}={getattr(self, it)!r}" for it in changed)


def is_ours(layer: nn.Module) -> bool:
    """Whether the layer is one of our classes, or has been converted."""
    return isinstance(layer, Layer) or kind_at(layer, "forward") is Forward


class _BatchNorm(Layer):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        backend: str | None = None,
        **stock: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **stock
        )
        self._configure(Activation(activation, negative_slope), backend)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with an `activation` and a `backend` as in `batch_norm`."""

    _child = nn.BatchNorm1d


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with an `activation` and a `backend` as in `batch_norm`."""

    _child = nn.BatchNorm2d


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with an `activation` and a `backend` as in `batch_norm`."""

    _child = nn.BatchNorm3d
