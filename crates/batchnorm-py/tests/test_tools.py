"""Other libraries' tools work on a converted model as on the stock one."""

import copy

import batchnorm.torch as bn
import pytest
import timm
import torch
from support import jit, randomized, unfused
from timm.layers import convert_sync_batchnorm, norm_act
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.fx.experimental import optimization
from torch.nn.utils import fusion
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.models.resnet import BasicBlock

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def x():
    return torch.randn(3, 4, 5, 6)


def frozen_by_timm(model, x):
    timm.utils.freeze(model)
    return model.train()


def quantized(model, x):
    prepared = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(), (x,))
    prepared(x)
    return quantize_fx.convert_to_reference_fx(prepared)


TOOLS = {
    "fuse_modules": lambda m, x: quantization.fuse_modules(m, [["0.conv1", "0.bn1"]]),
    "fuse_fx": lambda m, x: quantize_fx.fuse_fx(m),
    "prepare_fx": quantized,
    "fx folding": lambda m, x: optimization.fuse(m),
    "feature extraction": lambda m, x: create_feature_extractor(m, ["0.bn1", "0.add"]),
    "timm's freeze": frozen_by_timm,
    "PyTorch's sync": lambda m, x: nn.SyncBatchNorm.convert_sync_batchnorm(m),
    "timm's sync": lambda m, x: convert_sync_batchnorm(m),
    "averaging": lambda m, x: torch.optim.swa_utils.AveragedModel(m),
    "script": lambda m, x: jit("script")(m),
}


@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_gives_the_same_model(name, x):
    stock = randomized(nn.Sequential(BasicBlock(4, 4))).eval()
    ours = bn.convert(copy.deepcopy(stock), fuse=True)
    ours(x)
    ours, stock = (TOOLS[name](it, x) for it in (ours, stock))
    assert [type(it).__name__ for it in ours.modules()] == [
        type(it).__name__ for it in stock.modules()
    ]
    assert_close(ours(x), stock(x))


@pytest.mark.parametrize("make", [nn.BatchNorm2d, norm_act.BatchNormAct2d])
def test_timm_freezes_our_synchronised_layers(make, x):
    stock = randomized(nn.Sequential(make(4)))
    ours = bn.SyncBatchNorm.convert_sync_batchnorm(bn.convert(copy.deepcopy(stock), fuse=True))
    assert_close(frozen_by_timm(ours, x)(x), stock.eval()(x))
    assert_close(ours[0].running_mean, stock[0].running_mean)


REWRITERS = {
    **{name: TOOLS[name] for name in ("fuse_fx", "fx folding", "timm's freeze", "PyTorch's sync")},
    "our sync": lambda m, x: bn.SyncBatchNorm.convert_sync_batchnorm(m),
    "our freeze": lambda m, x: bn.freeze(m).train(),
    "fuse_conv_bn_eval": lambda m, x: copy.deepcopy(fusion.fuse_conv_bn_eval(*m)),
    "export": lambda m, x: torch.export.export(m, (x,)).module(),
}


@pytest.mark.parametrize("name", REWRITERS)
def test_a_layer_keeps_its_activation(name, x):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), bn.BatchNorm2d(4, activation="relu"))
    expected = randomized(model).eval()(x)
    assert not expected.all()
    rewritten = REWRITERS[name](model, x)
    assert_close(rewritten(x), expected)
    kinds = {type(it) for it in rewritten.modules()}
    assert (nn.BatchNorm2d in kinds) == (name == "our freeze")


def test_a_layer_with_an_activation_has_the_stock_state_and_attributes(x):
    stock = randomized(nn.Sequential(nn.BatchNorm2d(4)))
    ours = nn.Sequential(bn.BatchNorm2d(4, activation="relu"))
    ours.load_state_dict(stock.state_dict())
    assert list(ours.state_dict()) == list(stock.state_dict())
    for layer in (ours[0], stock[0]):
        layer.momentum, layer.bias = 0.5, nn.Parameter(-layer.weight)
    assert_close(ours(x), stock(x).relu())
    assert_close(ours.state_dict(), stock.state_dict())
    state = {name: 2 * it for name, it in stock.state_dict().items()}
    called = [torch.func.functional_call(it.eval(), state, x) for it in (ours, stock)]
    assert_close(called[0], called[1].relu())
    assert_close(ours.state_dict(), stock.state_dict())
    assert unfused(ours, x) == 0


def test_a_subclass_of_our_layer_can_have_an_activation(x):
    class Mine(bn.BatchNorm2d):
        def __init__(self, channels):
            super().__init__(channels, activation="relu")

    assert_close(Mine(4)(x), nn.BatchNorm2d(4)(x).relu())
