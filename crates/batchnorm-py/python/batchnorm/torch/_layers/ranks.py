"""The exchanges of a synchronised call, through `torch.distributed`."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed

from batchnorm import Error, _native

from .._operator.autograd import BatchNorm
from .._operator.call import Inputs, Options


class Ranks:
    """A process group whose ranks have agreed on a channel count, for tensors on the CPU."""

    def __init__(self, process_group: Any, channels: int) -> None:
        # Nothing here keeps the process group alive once it has been destroyed.
        self.process_group = group = weakref.ref(process_group)
        self.channels = channels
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
                with contextlib.suppress(Exception):
                    self.group.abandon()
            raise

    def run(self, inputs: Inputs, options: Options) -> Tensor:
        """Runs this rank's shard of a call."""
        options = options._replace(group=self.group)
        return _Synchronized.apply(*inputs, options, self.expecting_exchange)


def run_on_device(inputs: Inputs, options: Options, process_group: Any) -> Tensor:
    """Runs this rank's shard, with statistics that never leave the device and no wait for it."""
    size = distributed.get_world_size(process_group)

    def all_gather(own: Tensor, everyone: Tensor) -> None:
        distributed.all_gather(list(everyone.chunk(size)), own, process_group)

    options = options._replace(group=_native.DeviceGroup(all_gather, size))
    return _Synchronized.apply(*inputs, options, contextlib.nullcontext)


class _Synchronized(torch.autograd.Function):
    """Takes the arguments of `BatchNorm`, then a context manager to run backward in."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *arguments_of_one, ctx.scope = arguments
        return BatchNorm.forward(ctx, *arguments_of_one)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.scope():
            return *BatchNorm.backward(ctx, dy), None
