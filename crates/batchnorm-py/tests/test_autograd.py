"""What autograd and PyTorch's modes expect of an operator."""

import copy
import functools

import batchnorm.torch as bn
import pytest
import torch
from batchnorm.torch._operator import autograd
from support import operators, randomized, reference
from torch import nn
from torch.autograd import grad, graph
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close


@pytest.fixture
def layers():
    stock = randomized(nn.BatchNorm1d(4))
    return bn.convert(copy.deepcopy(stock)), stock


@pytest.fixture
def x():
    return torch.randn(3, 4, 5, requires_grad=True)


GRADIENTS = {
    "expanded": lambda shape: torch.randn(3, 1, 5).expand(shape),
    "overlapping": lambda shape: torch.randn(12).as_strided(shape, (1, 1, 1)),
    "negated": lambda shape: torch._neg_view(torch.randn(shape)),
    "zeros without storage": torch._efficientzerotensor,
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_any_tensor_can_be_the_gradient(layers, x, name):
    dy = GRADIENTS[name](x.shape)
    assert_close(*(grad(layer(x), [x, *layer.parameters()], dy) for layer in layers))


@pytest.mark.parametrize("name", ["input", "weight", "mask", "output"])
def test_changing_what_backward_reads_is_an_error(x, name):
    layer, input, mask = bn.BatchNorm1d(4, activation="relu"), x * 1, torch.rand(3, 5) < 0.8
    y = layer(input, mask=mask)
    {"input": input, "weight": layer.weight, "mask": mask, "output": y}[name].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_autograd_learns_that_the_counter_has_changed(layers, x):
    for layer in layers:
        scaled = x * layer.num_batches_tracked
        layer(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            scaled.sum().backward()


def test_backward_reads_what_a_saved_tensor_hook_gives_back(x):
    layer, mask, dy = bn.BatchNorm1d(4), torch.rand(3, 5) < 0.6, torch.randn_like(x)
    expected = grad(layer(x, mask=mask), x, dy)
    with graph.saved_tensors_hooks(lambda it: it.detach().clone(), lambda it: it):
        y = layer(x, mask=mask)
    mask.fill_(True)
    assert_close(grad(y, x, dy), expected)


def kept_by(keep):
    """A use of `y` whose gradient `keep` takes hold of. It returns what reads that again."""

    def use(y, readers):
        y.register_hook(lambda dy: readers.append(keep(dy)))
        return y.sin().sum()

    return use


def in_numpy(y, readers):
    array = torch.randn(y.shape).numpy()
    y.register_hook(lambda _: torch.from_numpy(array))
    readers.append(lambda: array)
    return y.sum()


def seen_afterwards(y, readers):
    y.grad_fn.register_hook(lambda _, given: readers.append(lambda: given))
    return y.sin().sum()


def retained(y, readers):
    y.retain_grad()
    readers.append(lambda: y.grad)
    return y.sin().sum()


def shared_with(other):
    def use(y, readers):
        readers.append(lambda: other.grad)
        other.grad = None
        return (y + other).sin().sum()

    return use


HOLDERS = {
    "tensor": kept_by(lambda dy: lambda: dy),
    "alias": kept_by(lambda dy: dy.detach().clone),
    "view": kept_by(lambda dy: dy[1].clone),
    "storage": kept_by(lambda dy: functools.partial(torch.tensor([]).new, dy.untyped_storage())),
    "array": kept_by(lambda dy: dy.numpy().copy),
    "borrowed": in_numpy,
    "node's hook": seen_afterwards,
    "retained": retained,
    "add": shared_with(torch.zeros(3, 4, 5, requires_grad=True)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_gradient_that_something_else_holds_is_not_overwritten(layers, x, name, monkeypatch):
    monkeypatch.setattr(autograd, "_RECYCLED_BYTES", 0)
    results = []
    for layer in layers:
        torch.manual_seed(0)
        x.grad, readers = None, []
        HOLDERS[name](layer(x), readers).backward()
        results.append([x.grad, *(it() for it in readers)])
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("training", [True, False])
def test_dx_takes_the_place_of_a_gradient_that_nothing_else_holds(activation, training):
    x, shortcut = (torch.randn(4, 16, 32, 32, requires_grad=True) for _ in range(2))
    layer, addresses = randomized(bn.BatchNorm2d(16, activation=activation)).train(training), []
    y = layer(x, residual=shortcut)
    dy = y.detach().cos()
    expected = grad(y, (x, shortcut), dy, retain_graph=True)
    assert_close(dy, y.cos())
    y.register_hook(lambda dy: addresses.append(dy.data_ptr()))
    actual = grad(y.sin().sum(), (x, shortcut))
    assert_close(actual, expected)
    # With no activation, the residual's gradient is `dy` itself.
    assert actual[activation is None].data_ptr() == addresses[0]


def test_a_call_that_stock_refuses_has_second_derivatives():
    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    ours = bn.batch_norm(x, None, None, training=True, eps=0)
    right = (x - x.mean(0)) / x.std(0, correction=0)
    first = [grad(y.sin().sum(), x, create_graph=True)[0] for y in (ours, right)]
    assert_close(*(grad(dx.square().sum(), x) for dx in first))


def test_a_function_mode_sees_the_stock_function(layers, x):
    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen = []
    with Recorder():
        layers[0](x)
    assert nn.functional.batch_norm in seen


def test_a_default_device_keeps_our_kernels(x):
    with torch.device("meta"), operators() as ran:
        y = bn.batch_norm(x, None, None, training=True)
    assert not ran["native_batch_norm"]
    assert_close(y, reference(x)[0].float())
