"""Which CUDA calls our kernels take."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

import torch
from torch import Tensor

from batchnorm import Error, Unsupported

from .call import Options, context, log

# Below this, PyTorch's kernels finish before a call from Python has been queued.
MIN_ELEMENTS = 1 << 16

# A ReLU mask spares backward from reading the output. But PyTorch keeps no such thing, and a batch
# is often as large as the GPU's memory allows.
KEEPS_RELU_MASK = os.environ.get("BATCHNORM_CUDA_RELU_MASK", "") not in ("", "0")


def refusal(input: Tensor, options: Options) -> str | None:
    """Why PyTorch's operators should run a call that is not on the CPU, if they should."""
    if not input.is_cuda:
        if options.backend is not None:
            raise Error(
                f"backend {options.backend!r} was named, but the input is on {input.device}"
            )
        return f"the input is on {input.device}"
    if options.backend is not None:
        load_nvrtc()
        return None
    if input.numel() < MIN_ELEMENTS and not stock_would_wait(options):
        return "the input is too small to gain on a GPU"
    return unavailable(input.get_device())


def stock_would_wait(options: Options) -> bool:
    """Whether PyTorch's operators need values on the host: to apply a mask, or read the counter."""
    return options.training and (options.mask is not None or options.momentum is None)


@functools.cache
def unavailable(gpu: int) -> str | None:
    """Why our kernels cannot run on this GPU, if they cannot."""
    if torch.version.cuda is None:
        return _report("this PyTorch was not built for CUDA")
    load_nvrtc()
    reason = context(None).refusal_of_gpu(gpu)
    return None if reason is None else _report(reason)


def give_way(refused: Unsupported, input: Tensor, options: Options) -> str:
    """The reason for PyTorch's operators to take a refused call, or else raises the refusal."""
    if input.is_cpu or options.backend is not None:
        raise refused
    return _report(str(refused))


@functools.cache
def _report(reason: str) -> str:
    log.warning("PyTorch's own operators run batch norm on the GPU: %s", reason)
    return reason


@functools.cache
def load_nvrtc() -> None:
    """Loads the NVRTC that PyTorch's wheel depends on. The backend uses what a process has loaded.

    Without such a wheel, the backend searches the system.
    """
    packages, major = importlib.util.find_spec("nvidia"), str(torch.version.cuda).split(".")[0]
    for folder in (packages and packages.submodule_search_locations) or ():
        for library in Path(folder).glob(f"*/lib/libnvrtc.so.{major}"):
            for file in (*library.parent.glob(f"libnvrtc-builtins.so.{major}.*"), library):
                ctypes.CDLL(str(file))
            return
