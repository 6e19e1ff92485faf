"""Batch norm over the shards of several processes, through `torch.distributed`."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm

from batchnorm import Error, _native

from . import _stock
from ._autograd import BatchNorm
from ._call import DEFAULT_SLOPE, Activation, Inputs, Options, check_like_input
from ._convert import TIMM_LAYER, Model, full_name, report_left_alone
from ._endings import Ending
from ._functional import run
from ._layers import BatchNorm1d, BatchNorm2d, BatchNorm3d, Layer, WithAct


class Ranks:
    """A process group whose ranks have agreed on a layer's channel count."""

    def __init__(self, process_group: Any, channels: int) -> None:
        # Nothing here keeps the process group alive once it has been destroyed.
        self.process_group = group = weakref.ref(process_group)
        self._exchanges = exchanges = [0]
        size = distributed.get_world_size(process_group)

        def all_gather(own: bytearray, everyone: bytearray) -> None:
            exchanges[0] += 1
            sent, received = (torch.frombuffer(it, dtype=torch.uint8) for it in (own, everyone))
            if group() is None:
                raise Error("the process group has been destroyed")
            distributed.all_gather(list(received.chunk(size)), sent, group())

        self.group = _native.Group(all_gather, size, channels)

    @contextlib.contextmanager
    def expecting_exchange(self) -> Iterator[None]:
        """If the block fails before its exchange, tells the other ranks, who wait in theirs."""
        before = self._exchanges[0]
        try:
            yield
        except Exception:
            if self._exchanges[0] == before:
                with contextlib.suppress(Error):
                    self.group.abandon()
            raise


# Kept apart from the layers, which must stay fit to copy and pickle.
_connected: weakref.WeakKeyDictionary[nn.Module, Ranks] = weakref.WeakKeyDictionary()


class _Synchronized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *arguments_of_one, ctx.ranks = arguments
        return BatchNorm.forward(ctx, *arguments_of_one)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.ranks.expecting_exchange():
            return *BatchNorm.backward(ctx, dy), None


class SyncBatchNorm(Layer, _BatchNorm):
    """`torch.nn.SyncBatchNorm` for CPU tensors, with the extras of `BatchNorm2d`.

    In training, it normalises by the statistics of all the ranks' shards, which may differ in size
    or be empty. The gradients of `weight` and `bias` are this rank's share, which is what
    `DistributedDataParallel` averages. That refuses CPU models that hold PyTorch's class, so this
    is not a subclass of it.
    """

    # A hook on one rank alone would leave it unfused there, and pair up the wrong exchanges.
    _keeps_order = True

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any | None = None,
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
        self.process_group = process_group
        self._configure(Ending(activation, negative_slope), backend)

    @classmethod
    def convert_sync_batchnorm(cls, module: Model, process_group: Any | None = None) -> Model:
        """Turns the module's batch norms into synchronised ones, in place, and returns it.

        As in `convert`, the layers stay the same objects, and unknown subclasses are logged.
        """
        for name, layer in module.named_modules():
            kind = type(layer)
            if full_name(kind) == TIMM_LAYER or isinstance(layer, WithAct):
                layer.__class__ = SyncBatchNormAct
            elif kind in _PLAIN:
                layer.__class__ = cls
            elif isinstance(layer, _BatchNorm) and not isinstance(layer, SyncBatchNorm):
                report_left_alone(name, kind)
            if isinstance(layer, SyncBatchNorm):
                layer.process_group = process_group
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        """`_run` does this, where it can tell the other ranks."""

    def _peers(self) -> Any | None:
        """The process group, unless this process is alone."""
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        group = self.process_group or distributed.group.WORLD
        return group if distributed.get_world_size(group) > 1 else None

    def _ranks(self, group: Any) -> Ranks:
        ranks = _connected.get(self)
        if ranks is None or ranks.process_group() is not group:
            ranks = _connected[self] = Ranks(group, self.num_features)
        return ranks

    def _run(self, inputs: Inputs, options: Options) -> Tensor:
        group = self._peers() if self.training else None
        if group is None:
            nn.SyncBatchNorm._check_input_dim(self, inputs[0])
            return run(inputs, options)
        return self._synchronize(inputs, options, group)

    @torch._disable_dynamo
    def _synchronize(self, inputs: Inputs, options: Options, group: Any) -> Tensor:
        input, weight, bias, residual = inputs
        if isinstance(input, Tensor) and not input.is_cpu:
            if options.mask is not None:
                raise Error(f"a mask is synchronised on the CPU only, got {input.device}")
            y = nn.modules._functions.SyncBatchNorm.apply(
                *(input, weight, bias, options.running_mean, options.running_var, options.eps),
                *(_stock.count_batch(options), group, distributed.get_world_size(group)),
            )
            return _stock.finish(y, residual, options)
        ranks = self._ranks(group)
        with ranks.expecting_exchange():
            nn.SyncBatchNorm._check_input_dim(self, input)
            check_like_input(input, residual, options.mask)
            return _Synchronized.apply(*inputs, options._replace(group=ranks.group), ranks)


class SyncBatchNormAct(WithAct, SyncBatchNorm):
    """What timm's `BatchNormAct2d` becomes, so that it keeps its activation."""


_PLAIN = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(BatchNorm1d, BatchNorm2d, BatchNorm3d),
)
