"""`fold`."""

import copy

import batchnorm.torch as bn
import pytest
import torch
from support import assert_same_steps, pair, randomized, residual
from timm.layers import BatchNormAct2d, StdConv2d
from torch import nn
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d


def merged(model, x):
    return [row.runs_on == "nothing" for row in bn.summary(model, x)]


# The layers, the input's shape, and whether they can be merged.
PAIRS = {
    "grouped": (lambda: (nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6)), 4, True),
    "transposed": (lambda: (nn.ConvTranspose1d(4, 6, 3, groups=2), nn.BatchNorm1d(6)), 3, True),
    "no affine": (lambda: (nn.Conv3d(4, 6, 1), nn.BatchNorm3d(6, affine=False)), 5, True),
    "reflected": (
        lambda: (nn.Conv1d(4, 6, 3, 1, 1, padding_mode="reflect"), nn.BatchNorm1d(6)),
        3,
        True,
    ),
    "linear": (lambda: (nn.Linear(4, 6), nn.BatchNorm1d(6)), 2, True),
    "timm": (lambda: (nn.Conv2d(4, 6, 1), BatchNormAct2d(6)), 4, True),
    "frozen": (lambda: (nn.Conv2d(4, 6, 1), FrozenBatchNorm2d(6)), 4, True),
    "activated": (lambda: (nn.Conv2d(4, 6, 1), bn.BatchNorm2d(6, activation="mish")), 4, True),
    "linear on a sequence": (lambda: (nn.Linear(4, 4), nn.BatchNorm1d(4)), 3, False),
    "no batch axis": (lambda: (nn.Conv2d(4, 4, 1), nn.BatchNorm1d(4)), 3, False),
    "computed weight": (lambda: (StdConv2d(4, 6, 3), nn.BatchNorm2d(6)), 4, False),
}


@pytest.mark.parametrize("name", PAIRS)
@torch.no_grad()
def test_layers(name):
    make, rank, merges = PAIRS[name]
    stock, x = randomized(nn.Sequential(*make())).double().eval(), torch.randn([4] * rank).double()
    ours = bn.fold(copy.deepcopy(stock))
    assert_close(ours(x), stock(x))
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert merged(ours, x)[0] == merges


BODIES = {
    "residual": (residual, [True, False]),
    "output used twice": (lambda m, x: m.bn(y := m.conv(x)) * y, [False, False]),
    "shared convolution": (
        lambda m, x: m.bn(m.conv(x)) * m.other(m.conv(x)) * m.conv(x),
        [True] * 2,
    ),
    "shared layer": (lambda m, x: m.bn(m.bn(m.conv(x))), [True, False, False]),
    "another branch": (lambda m, x: m.conv(x) if m.flag else m.bn(m.conv(x)), [True, False]),
}


@pytest.mark.parametrize("name", BODIES)
@torch.no_grad()
def test_bodies(name, x):
    body, expected = BODIES[name]
    blocks = [it.eval() for it in pair(body, bn.fold)]
    for flag in (False, True, False):
        for block in blocks:
            block.flag = flag
        assert_close(*(block(x) for block in blocks))
    assert merged(blocks[0], x) == expected


def fused_optimizer(m, x):
    m.conv.weight.grad = torch.ones_like(m.conv.weight)
    torch.optim.Adam([m.conv.weight], 0.1, fused=True).step()


CHANGES = {
    "load": lambda m, x: m.load_state_dict({k: 2 * v for k, v in m.state_dict().items()}),
    "new tensor": lambda m, x: setattr(m.bn, "running_var", m.bn.running_var + 1),
    "new data": lambda m, x: [setattr(m.conv.weight, "data", m.conv.weight * 2) for _ in range(2)],
    "statistics": lambda m, x: (m.train()(x), m.eval()),
    "statistics of one call": lambda m, x: nn.functional.batch_norm(
        x, m.bn.running_mean, m.bn.running_var, training=True
    ),
    "weight's data": lambda m, x: m.conv.weight.data.mul_(2),
    "shift's data": lambda m, x: m.bn.bias.data[3].add_(1),
    "transposed": lambda m, x: setattr(m.conv.weight, "data", m.conv.weight.data.transpose(0, 1)),
    "fused optimizer": fused_optimizer,
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_merge_follows_the_weights(name, x):
    blocks = pair(residual, bn.fold)
    for block in blocks:
        block.eval()(x)
        CHANGES[name](block, x)
    assert_close(*(block(x) for block in blocks))
    assert merged(blocks[0], x)[0]


@torch.inference_mode()
def test_a_large_weight_that_has_no_version():
    stock, x = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)), torch.randn(1, 32, 3, 3)
    ours = bn.fold(copy.deepcopy(stock.eval()))
    for model in (ours, stock):
        model(x)
        model[0].weight[7] = 0
    assert_close(ours(x), stock(x))
    for model in (ours, stock):
        model[0].weight[0, 0, 0, 1] = 1
    assert_close(bn.fold(ours)(x), stock(x))
    assert merged(ours, x) == [True]


def test_a_folded_model_still_trains(x):
    blocks = pair(residual, bn.fold)
    with torch.inference_mode():
        assert_close(*(block.eval()(x) for block in blocks))
    assert_same_steps(*blocks, x)
