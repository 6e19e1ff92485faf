"""Checks our kernels on this machine, and times them beside PyTorch's."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from batchnorm import Error

from .._operator import cuda
from .._operator.dispatch import batch_norm

# Three of ResNet-50's layers: channels, the side of the plane, and what follows.
_LAYERS = (64, 56, "relu"), (512, 28, "add, relu"), (2048, 7, "nothing")
_LAYOUTS = {"channels-first": torch.contiguous_format, "channels-last": torch.channels_last}

# The largest error in any result, as a share of that result's largest value.
_BOUNDS = {torch.float32: 1e-4, torch.bfloat16: 1e-2}

_ROUNDS, _CALLS = 5, 4


def check(name: str | None, batch: int | None) -> bool:
    """Prints a line for each case, and a verdict. Returns whether all results were right."""
    device = _device(name)
    is_gpu = device.type == "cuda"
    batch = (128 if is_gpu else 8) if batch is None else batch
    if batch < 1:
        raise Error(f"the batch must hold at least one sample, got {batch}")
    title = torch.cuda.get_device_name(device) if is_gpu else "the CPU"
    print(f"Forward and backward on {title}, with PyTorch {torch.__version__}")
    if is_gpu and (reason := cuda.unavailable(device.index)) is not None:
        print(f"Our kernels cannot run, so PyTorch's will: {reason}")
        return False

    are_right, speeds = True, []
    for (channels, side, epilogue), layout, dtype in itertools.product(_LAYERS, _LAYOUTS, _BOUNDS):
        shape = batch, channels, side, side
        case = _Case(shape, _LAYOUTS[layout], dtype, device, epilogue)
        error = case.error()
        is_right = error <= _BOUNDS[dtype]
        are_right &= is_right
        speeds.append(case.speed())
        print(
            f"{shape!s:<20}{layout:<16}{str(dtype).removeprefix('torch.'):<10}{epilogue:<11}"
            f"{'right' if is_right else 'WRONG'}, error {error:.0e}  {speeds[-1]:5.2f}x",
            flush=True,
        )
    verdict = "All results are right" if are_right else "Some results are WRONG"
    print(
        f"{verdict}. Our kernels run at {statistics.geometric_mean(speeds):.2f}x PyTorch's speed."
    )
    return are_right


def _device(name: str | None) -> torch.device:
    if name is None and not torch.cuda.is_available():
        print("PyTorch sees no GPU.")
        name = "cpu"
    device = torch.device(name or "cuda")
    if device.type not in ("cpu", "cuda"):
        raise Error(f"our kernels run on cpu and cuda, got {device}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise Error("PyTorch sees no GPU")
    return torch.empty(0, device=device).device


class _Case:
    def __init__(
        self,
        shape: tuple[int, ...],
        layout: torch.memory_format,
        dtype: torch.dtype,
        device: torch.device,
        epilogue: str,
    ) -> None:
        random = functools.partial(torch.randn, device=device)
        x, residual, self.dy = (random(shape).to(dtype, memory_format=layout) for _ in range(3))
        # Trained networks have scales like these.
        leaves = [x + 1, 4 * random(shape[1]), random(shape[1]), residual]
        self.leaves = [it.requires_grad_() for it in leaves[: 4 if "add" in epilogue else 3]]
        self.has_relu, self.device = "relu" in epilogue, device

    def ours(self) -> list[Tensor]:
        x, weight, bias, *residual = self.leaves
        running = torch.zeros_like(weight), torch.ones_like(weight)
        y = batch_norm(
            *(x, *running, weight, bias, True),
            activation="relu" if self.has_relu else None,
            residual=residual[0] if residual else None,
            # A named backend never gives way to PyTorch.
            backend="cuda" if x.is_cuda else "native",
        )
        return [y, *running, *torch.autograd.grad(y, self.leaves, self.dy)]

    def stock(self, leaves: Sequence[Tensor], relu: Callable[[Tensor], Tensor]) -> list[Tensor]:
        x, weight, bias, *residual = leaves
        running = torch.zeros_like(weight), torch.ones_like(weight)
        y = functional.batch_norm(x, *running, weight, bias, True)
        y = y.add_(*residual) if residual else y
        y = relu(y) if self.has_relu else y
        return [y, *running, *torch.autograd.grad(y, leaves, self.dy.to(y.dtype))]

    def error(self) -> float:
        """Against PyTorch in f64, whose ReLU takes our side of the kink for the gradients."""
        actual = self.ours()
        precise = [it.detach().double().requires_grad_() for it in self.leaves]
        expected = self.stock(precise, lambda z: z * (actual[0] > 0))
        expected[0] = self.stock(precise, torch.relu)[0]
        pairs = zip(actual, expected, strict=True)
        return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max().item()

    def speed(self) -> float:
        """PyTorch's time over ours: the median of rounds that alternate the two."""
        stock = functools.partial(self.stock, self.leaves, torch.relu_)
        stock()
        return statistics.median(self._time(stock) / self._time(self.ours) for _ in range(_ROUNDS))

    def _time(self, call: Callable[[], object]) -> float:
        wait = torch.get_device_module(self.device).synchronize
        wait(self.device)
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        wait(self.device)
        return time.perf_counter() - start
