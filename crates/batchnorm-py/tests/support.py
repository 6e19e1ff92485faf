"""The f64 reference, and ways to compare two models."""

import contextlib
import copy
from collections import Counter

import batchnorm.torch as bn
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

ACTIVATIONS = {
    None: lambda z: z,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "leaky_relu": functional.leaky_relu,
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "mish": functional.mish,
}
FORMATS = [torch.contiguous_format, torch.channels_last]


def reference(x, weight=None, bias=None, *, given=None, activation=None, residual=None, mask=None):
    """Batch norm from its definition, in f64. Returns y, the mean and the unbiased variance."""
    axes, shape = [0, *range(2, x.dim())], [1, -1] + [1] * (x.dim() - 2)
    valid = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.unsqueeze(1).expand_as(x)
    x, count = torch.where(valid, x.double(), 0), valid.sum(axes)
    mean = x.sum(axes) / count
    variance = torch.where(valid, x - mean.view(shape), 0).square().sum(axes) / count
    center, spread = (it.double().view(shape) for it in given or (mean, variance))
    z = (x - center) / (spread + 1e-5).sqrt()
    z = z if weight is None else z * weight.double().view(shape)
    z = z if bias is None else z + bias.double().view(shape)
    z = z if residual is None else z + torch.where(valid, residual.double(), 0)
    return torch.where(valid, ACTIVATIONS[activation](z), 0), mean, variance * count / (count - 1)


def jit(name):
    """A function of TorchScript. The test is skipped on a PyTorch that no longer has it."""
    if not hasattr(torch.jit, name):
        pytest.skip(f"PyTorch {torch.__version__} has no torch.jit.{name}")
    return getattr(torch.jit, name)


def randomized(model):
    """Moves every batch norm away from its initial values, under which many mistakes cancel."""
    with torch.no_grad():
        for layer in model.modules():
            if hasattr(layer, "running_var"):
                for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                    if tensor is not None:
                        tensor.uniform_(0.5, 1.5)
    return model


class Block(nn.Module):
    """Some layers, and a `body` that says what to do with them."""

    def __init__(self, body):
        super().__init__()
        self.body, self.flag, self.calls = body, False, 0
        self.conv, self.act = nn.Conv1d(4, 4, 1), nn.ReLU(inplace=True)
        self.bn, self.other = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def forward(self, x):
        return self.body(self, x)


def residual(m, x):
    shortcut = x.sin()
    y = m.bn(m.conv(x))
    y += shortcut
    return m.act(y)


def assert_positive(x):
    """A plain `assert`, which pytest would rewrite in a file of tests."""
    assert (x > 0).all(), "not positive"


def unaligned(tensor):
    """A copy at an odd address, as in a mapped safetensors file."""
    flat = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    return flat.view(tensor.shape).copy_(tensor)


def pair(body, convert=lambda it: bn.convert(it, fuse=True)):
    """A converted `Block` and a stock one, in f64."""
    stock = randomized(Block(body).double())
    return convert(copy.deepcopy(stock)), stock


def step(model, x, call=None):
    """Runs forward and backward. Returns the output, every gradient and every buffer."""
    x = x.detach().clone().requires_grad_()
    model.zero_grad()
    y = (model if call is None else call)(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    y.backward(dy.to(y))
    gradients = {name: it.grad for name, it in model.named_parameters()}
    return {"y": y.detach(), "dx": x.grad, **gradients, **dict(model.named_buffers())}


def assert_same_steps(ours, stock, x, **tolerances):
    """Two training steps and one in evaluation give the same on both models."""
    for mode in (True, True, False):
        assert_close(step(ours.train(mode), x), step(stock.train(mode), x), **tolerances)


@contextlib.contextmanager
def operators():
    """Counts the operators that run. Unlike a dispatch mode, the profiler changes none."""
    counts = Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    for event in profile.function_events:
        name, parent = (it and it.name.rstrip("_") for it in (event, event.cpu_parent))
        counts[name.removeprefix("aten::")] += name != parent


def unfused(model, x):
    """How many batch norms, activations and adds of tensors PyTorch runs in a warm call."""
    model(x)
    with operators() as ran:
        model(x)
    names = "native_batch_norm add relu hardtanh silu leaky_relu hardswish gelu mish"
    return sum(ran[name] for name in names.split())
