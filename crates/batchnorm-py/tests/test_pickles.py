"""Whole models that release 0.1.0 pickled open, and run.

With that release installed, running this file writes the fixture.
"""

import copy
from pathlib import Path

import batchnorm.torch as bn
import torch
from support import assert_same_steps, randomized, unfused
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing import assert_close
from torchvision.models.resnet import BasicBlock
from torchvision.ops import FrozenBatchNorm2d

FIXTURE = Path(__file__).with_name("fixtures") / "model-0.1.0.pt"


def stock_model():
    synchronized = nn.Sequential(nn.BatchNorm2d(2), BatchNormAct2d(2))
    layers = BasicBlock(2, 2), BatchNormAct2d(2), FrozenBatchNorm2d(2), synchronized
    return nn.Sequential(*layers, nn.BatchNorm2d(2), nn.SiLU()).double()


def test_it_has_its_state_and_is_still_fused():
    (ours, state), stock = torch.load(FIXTURE, weights_only=False), stock_model()
    stock.load_state_dict(state)
    assert_close(ours.state_dict(), state, rtol=0, atol=0)
    x = torch.randn(3, 2, 4, 4).double()
    assert_same_steps(ours, stock, x)
    assert all(isinstance(layer, bn.SyncBatchNorm) for layer in ours[3])
    assert unfused(copy.deepcopy(ours), x) == 0


if __name__ == "__main__":
    stock = randomized(stock_model())
    model = copy.deepcopy(stock)
    del model[4:]
    model.append(bn.BatchNorm2d(2, activation="silu").double()).load_state_dict(stock.state_dict())
    bn.SyncBatchNorm.convert_sync_batchnorm(bn.convert(model, fuse=True)[3])
    torch.save((model, stock.state_dict()), FIXTURE)
