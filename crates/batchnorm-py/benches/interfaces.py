"""The Python column of `cargo xtask bench-interfaces`.

Each line of standard input names a pass, a variant, a shape and a number of calls. The answer is
their time in seconds. `batchnorm-candle/benches/interfaces` describes the cases.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import batchnorm.torch as bn
import torch

ACTIVATIONS: dict[str, Any] = {"AddRelu": "relu", "Silu": "silu"}
BATCHES = 8

# glibc's heap grows over the first calls on a new size, which take many times as long.
WARM_UP_CALLS = 8


def prepare(name: str, variant: str, shape: str) -> Callable[[], object]:
    batch, channels, *plane = sizes = [int(size) for size in shape.split(",")]
    form = torch.channels_last if variant == "ChannelsLast" else torch.contiguous_format
    values = torch.randn(sizes, dtype=torch.bfloat16 if variant == "Half" else torch.float32)
    # They are outputs of ours, so that they have huge pages as the other columns' inputs do.
    x, residual, dy = (
        bn.batch_norm(values.contiguous(memory_format=form), None, None, training=True)
        for _ in range(3)
    )
    kind = bn.SyncBatchNorm if variant == "Synchronized" else bn.BatchNorm2d
    layer = kind(channels, activation=ACTIVATIONS.get(variant)).train(name == "Training")
    leaves, extras = [x.requires_grad_(), *layer.parameters()], {}
    if variant == "AddRelu":
        extras["residual"] = residual.requires_grad_()
        leaves.append(residual)
    if variant == "Masked":
        extras["mask"] = torch.arange(x.numel() // channels).view(batch, *plane) % 5 < 4

    torch.set_grad_enabled(name != "Inference")
    if name == "Inference":
        return lambda: layer(x, **extras)
    if name == "Recalibration":
        return lambda: bn.recalibrate(layer, [x] * BATCHES)
    if name == "Autograd":
        return lambda: torch.autograd.grad(x.view_as(x), x, dy)
    return lambda: torch.autograd.grad(layer(x, **extras), leaves, dy)


@functools.lru_cache(maxsize=1)
def warm(*case: str) -> Callable[[], object]:
    call = prepare(*case)
    for _ in range(WARM_UP_CALLS):
        call()
    return call


def main() -> None:
    for line in sys.stdin:
        *case, count = line.split()
        call, start = warm(*case), time.perf_counter()
        for _ in range(int(count)):
            call()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
