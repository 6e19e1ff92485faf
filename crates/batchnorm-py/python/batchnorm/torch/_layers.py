"""The modules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from . import _endings
from ._call import DEFAULT_SLOPE, Activation, Inputs, Options
from ._endings import IDENTITY, Ending
from ._functional import check_activation, run
from ._pending import defer


class Layer(nn.Module):
    """What all our modules add to the class that they stand in for.

    `convert` changes the class of a live module, so every added attribute has a default here.
    """

    activation: Activation | None = None
    negative_slope: float = DEFAULT_SLOPE
    backend: str | None = None
    # Whether fusion must not move the layer past other work.
    _keeps_order = False

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Normalises, adds `residual` and activates. See `batch_norm` for it and for `mask`."""
        if isinstance(input, Proxy):
            # `torch.fx` keeps only PyTorch's own modules whole, unless they record themselves.
            extras = {k: v for k, v in (("residual", residual), ("mask", mask)) if v is not None}
            path = input.tracer.path_of_module(self)
            return input.tracer.create_proxy("call_module", path, (input,), extras)
        self._check_input_dim(input)
        ending = self._ending()
        if ending is None:
            return self._finish(self._normalize(input, residual, mask, IDENTITY), mask)
        alone = ending is IDENTITY and residual is None and mask is None
        if alone and (pending := defer(self, input)) is not None:
            return pending
        return self._normalize(input, residual, mask, ending)

    def _ending(self) -> Ending | None:
        """The layer's own activation, or `None` if `_finish` has to run it."""
        return IDENTITY if self.activation is None else Ending(self.activation, self.negative_slope)

    def _normalize(
        self, input: Tensor, residual: Tensor | None, mask: Tensor | None, ending: Ending
    ) -> Tensor:
        mean = variance = counter = None
        training, buffers, parameters = self.training, self._buffers, self._parameters
        if not training or self.track_running_stats:
            mean, variance = self._get(buffers, "running_mean"), self._get(buffers, "running_var")
            counter = self._get(buffers, "num_batches_tracked") if training else None
        momentum = 0.0 if self.momentum is None and counter is None else self.momentum
        training = training or (mean is None and variance is None)
        options = Options(
            mean, variance, counter, training, momentum, self.eps, *ending, mask, self.backend
        )
        inputs = input, self._get(parameters, "weight"), self._get(parameters, "bias"), residual
        if counter is None or counter.dtype is torch.int64:
            return self._run(inputs, options)
        # `Module.type` converts every buffer, the counter included.
        count = counter.long()
        y = self._run(inputs, options._replace(num_batches_tracked=count))
        counter.copy_(count)
        return y

    def _get(self, registry: dict[str, Any], name: str) -> Any:
        """`getattr`, at a fifth of the cost unless pruning or a parametrization has moved it."""
        return registry[name] if name in registry else getattr(self, name)

    def _run(self, inputs: Inputs, options: Options) -> Tensor:
        return run(inputs, options)

    def _configure(self, ending: Ending, backend: str | None) -> None:
        check_activation(ending.activation)
        self.activation, self.negative_slope = ending
        self.backend = backend

    def extra_repr(self) -> str:
        names = ("activation", "negative_slope", "backend")
        changed = (name for name in names if getattr(self, name) != getattr(Layer, name))
        return super().extra_repr() + "".join(f", {it}={getattr(self, it)!r}" for it in changed)


class WithAct(Layer):
    """A layer that ends with timm's `drop` and `act` modules."""

    def _ending(self) -> Ending | None:
        return _endings.of_module(self.act) if _endings.of_module(self.drop) is IDENTITY else None

    def _finish(self, y: Tensor, mask: Tensor | None) -> Tensor:
        y = self.act(self.drop(y))
        return y if mask is None else torch.where(mask.unsqueeze(1), y, 0)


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
        activation: Activation | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        backend: str | None = None,
        **stock: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **stock
        )
        self._configure(Ending(activation, negative_slope), backend)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with an `activation` and a `backend` as in `batch_norm`."""


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with an `activation` and a `backend` as in `batch_norm`."""


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with an `activation` and a `backend` as in `batch_norm`."""
