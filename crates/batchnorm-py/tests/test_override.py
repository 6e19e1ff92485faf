"""`enable` and `disable`."""

import copy
import warnings

import batchnorm.torch as bn
import pytest
import torch
from support import randomized, reference, step
from torch import nn
from torch.testing import assert_close


def is_ours():
    """Only our kernels keep a channel's running statistics when its batch is not finite."""
    layer = nn.BatchNorm1d(1)
    layer(torch.tensor([[torch.inf], [0.0]]))
    return bool(layer.running_mean.isfinite())


def test_it_is_reversible_and_nests():
    assert not is_ours()
    with warnings.catch_warnings(action="error"):
        bn.enable()
    try:
        with bn.enable():
            assert is_ours()
        assert is_ours()
    finally:
        bn.disable()
    assert not is_ours()
    bn.disable()


def test_a_stock_layer_gains_our_accuracy_in_both_directions():
    x = (1e4 + 0.1 * torch.randn(8, 16, 28, 28)).to(memory_format=torch.channels_last)
    layer = nn.BatchNorm2d(16)
    expected = copy.deepcopy(step(layer, x, lambda x: reference(x, layer.weight)[0].float()))
    with bn.enable():
        actual = step(layer, x)
    for name in ("y", "dx", "weight"):
        assert_close(actual[name], expected[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("enabled", ["forward", "backward"])
def test_it_can_be_switched_between_the_passes(dtype, enabled):
    layer, x = randomized(nn.BatchNorm1d(4, dtype=dtype)), torch.randn(9, 4, dtype=dtype)
    expected = step(copy.deepcopy(layer), x)

    def call(x):
        with bn.enable() if enabled == "forward" else torch.enable_grad():
            y = layer(x)
        if enabled == "backward":
            bn.enable()
        return y

    try:
        bound = 16 * torch.finfo(dtype).eps
        assert_close(step(layer, x, call), expected, rtol=bound, atol=bound)
    finally:
        bn.disable()


def test_operators_built_on_batch_norm_still_work():
    layer, x = nn.InstanceNorm1d(4, affine=True, track_running_stats=True), torch.randn(3, 4, 5)

    def results():
        gradient = torch.func.grad(lambda x: nn.functional.instance_norm(x).sin().sum())
        legit = torch._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5)
        return step(copy.deepcopy(layer), x), torch.func.vmap(gradient)(x[:, None]), legit

    expected = results()
    with bn.enable():
        assert_close(results(), expected)
