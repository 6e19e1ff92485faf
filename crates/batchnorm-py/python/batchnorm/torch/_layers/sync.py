"""Batch norm over the shards of several processes."""

import functools
import importlib
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from batchnorm import Error

from .. import _private
from .._operator import autograd, cuda, extras, stock
from .._operator.activations import DEFAULT_SLOPE, Activation
from .._operator.call import Inputs, Options
from . import normalize, ranks
from .attach import detach
from .converted import Forward, report_left_alone
from .modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, Layer

Model = TypeVar("Model", bound=nn.Module)

# Kept apart from the layers, which must stay fit to copy and pickle.
_connected: weakref.WeakKeyDictionary[nn.Module, ranks.Ranks] = weakref.WeakKeyDictionary()


class SyncBatchNorm(Layer, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` that also takes CPU tensors, with the extras of `BatchNorm2d`.

    In training, it normalises by the statistics of all the ranks' shards, which may differ in size
    or be empty. The gradients of `weight` and `bias` are this rank's share, which is what
    `DistributedDataParallel` averages. On a GPU, PyTorch's operators synchronise it, unless every
    rank names `backend="cuda"`.
    """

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
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        backend: str | None = None,
        **stock: Any,
    ) -> None:
        settings = eps, momentum, affine, track_running_stats, process_group, device, dtype
        super().__init__(num_features, *settings, **stock)
        self._configure(Activation(activation, negative_slope), backend)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: Model, process_group: Any | None = None, *, backend: str | None = None
    ) -> Model:
        """Turns the module's batch norms into synchronised ones, in place, and returns it.

        The layers stay the same objects, in another class, and `revert` undoes it. Subclasses that
        we do not know are left alone, and logged.
        """
        for name, layer in module.named_modules():
            if not isinstance(layer, _private.BatchNormBase):
                continue
            if not isinstance(layer, SyncBatchNorm):
                if (synchronized := cls._class_for(layer)) is None:
                    report_left_alone(name, layer)
                    continue
                detach(layer, Forward)
                layer._unsynchronized, layer.__class__ = type(layer), synchronized
            layer.process_group = process_group
            layer.backend = backend or layer.backend
        return module

    @classmethod
    def _class_for(cls, layer: nn.Module) -> type | None:
        kind = type(layer)
        if kind in _PLAIN:
            return cls
        if kind.__module__ == "timm.layers.norm_act":
            return importlib.import_module(".sync_timm", __package__).SyncBatchNormAct
        return None

    def revert(self) -> None:
        """Gives back the class that `convert_sync_batchnorm` took, if it took one."""
        if (kind := self.__dict__.pop("_unsynchronized", None)) is not None:
            self.__class__ = kind
            if not isinstance(self, nn.SyncBatchNorm):
                del self.process_group

    def normalize(
        self, input: Tensor, residual: Tensor | None, mask: Tensor | None, activation: Activation
    ) -> Tensor:
        """Runs the layer, with an activation of the caller's."""
        if self.training and self.peers() is not None:
            return self._synchronize(input, residual, mask, activation)
        return normalize.plain(self, input, residual, mask, activation)

    def peers(self) -> Any | None:
        """The process group, unless this process is alone."""
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        group = self.process_group or distributed.group.WORLD
        return group if distributed.get_world_size(group) > 1 else None

    def connect(self) -> ranks.Ranks:
        """The peers, once they have agreed on the channel count."""
        # Pruning can leave `num_features` behind.
        tensor = self.weight if self.running_mean is None else self.running_mean
        channels = self.num_features if tensor is None else len(tensor)
        group, found = self.peers(), _connected.get(self)
        if found is None or found.process_group() is not group or found.channels != channels:
            found = _connected[self] = ranks.Ranks(group, channels)
        return found

    @torch.compiler.disable
    def _synchronize(
        self, input: Tensor, residual: Tensor | None, mask: Tensor | None, activation: Activation
    ) -> Tensor:
        if isinstance(input, Tensor) and not input.is_cpu:
            run = functools.partial(self._run_on_gpu, self.peers())
            return self._checked(run, input, residual, mask, activation)
        peers = self.connect()
        with peers.expecting_exchange():
            return self._checked(peers.run, input, residual, mask, activation)

    def _checked(
        self, run: Any, input: Tensor, residual: Tensor | None, mask: Any, activation: Activation
    ) -> Tensor:
        _private.check_rank(self, input)
        mask = None if mask is None else extras.full_mask(mask, input)
        fuses = residual is None or extras.is_like_input(residual, input)
        # Backward could not compute a changed output again without another exchange.
        if fuses and activation.name not in autograd.REDONE:
            return run(*normalize.describe(self, input, residual, mask, activation))
        y = run(*normalize.describe(self, input, None, mask, Activation()))
        return normalize.finish(y, residual, mask, activation)

    def _run_on_gpu(self, group: Any, inputs: Inputs, options: Options) -> Tensor:
        input, weight, bias, residual = inputs
        if options.backend is not None and cuda.refusal(input, options) is None:
            return ranks.run_on_device(inputs, options, group)
        if options.mask is not None:
            raise Error(f'on {input.device}, a mask is synchronised only with backend="cuda"')
        y = _private.stock_synchronized(
            *(input, weight, bias, options.running_mean, options.running_var, options.eps),
            *(stock.count_batch(options), group, distributed.get_world_size(group)),
        )
        return stock.finish(y, residual, options)


_PLAIN = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(BatchNorm1d, BatchNorm2d, BatchNorm3d),
)

_private.allow_in_cpu_ddp(SyncBatchNorm)
