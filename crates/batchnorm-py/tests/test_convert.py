"""`convert`, on single layers and on real networks."""

import copy
import pickle

import batchnorm.torch as bn
import pytest
import timm
import torch
import torchvision
from support import FORMATS, assert_same_steps, operators, randomized, step
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d


def test_objects_and_state_are_kept_and_subclasses_are_logged(caplog):
    class Custom(nn.BatchNorm1d):
        pass

    shared = nn.BatchNorm1d(4).eval()
    model = nn.Sequential(shared, nn.Sequential(shared, Custom(4)), nn.BatchNorm3d(2))
    before = model.state_dict(keep_vars=True)
    assert bn.convert(bn.convert(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    assert [type(it) for it in (*model[1], model[2])] == [bn.BatchNorm1d, Custom, bn.BatchNorm3d]
    assert not shared.training
    assert {message.split()[0] for message in caplog.messages} == {"1.1"}


@pytest.mark.parametrize(
    ("options", "unfused"),
    [
        ({}, 0),
        ({"act_layer": nn.ReLU6}, 0),
        ({"act_layer": "silu"}, 0),
        ({"act_layer": nn.LeakyReLU, "act_kwargs": {"negative_slope": 0.3}}, 0),
        ({"apply_act": False}, 0),
        ({"act_layer": nn.Hardswish}, 1),
        ({"drop_layer": nn.Tanh}, 1),
    ],
    ids=str,
)
def test_timm_layers(options, unfused):
    stock, x = randomized(BatchNormAct2d(4, **options)), 3 * torch.randn(3, 4, 5, 6)
    if "drop_layer" in options:
        stock.act.inplace = False
    ours = pickle.loads(pickle.dumps(bn.convert(copy.deepcopy(stock))))
    assert isinstance(ours, BatchNormAct2d)
    assert_same_steps(ours, stock, x, rtol=1e-4, atol=1e-4)
    with operators() as ran:
        ours(x)
    assert sum(ran[it] for it in ("relu", "hardtanh", "silu", "leaky_relu", "hardswish")) == unfused
    assert not ran["native_batch_norm"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (4, 5, 6)])
def test_frozen_layers(dtype, shape):
    stock = randomized(FrozenBatchNorm2d(4))
    ours = bn.convert(copy.deepcopy(stock))
    assert type(ours) is not FrozenBatchNorm2d
    assert_same_steps(ours, stock, torch.randn(shape, dtype=dtype), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", pytest.param("resnet50.a1_in1k", marks=pytest.mark.full)]
)
def test_pretrained_resnets_give_the_stock_logits_and_gradients(name):
    stock, x = timm.create_model(name, pretrained=True), torch.randn(4, 3, 64, 64)
    # In f32, a rounding can flip a ReLU and so move a gradient by far more than a rounding.
    modes = (False, True)
    precise = copy.deepcopy(stock).double()
    expected = [copy.deepcopy(step(precise.train(mode), x.double())) for mode in modes]
    for fuse, form in zip((False, True), FORMATS, strict=True):
        ours = bn.convert(copy.deepcopy(stock), fuse=fuse).to(memory_format=form)
        x = x.to(memory_format=form)
        for mode, right in zip(modes, expected, strict=True):
            logits = copy.deepcopy(ours).train(mode)(x)
            assert_close(logits, right["y"].float(), rtol=1e-4, atol=1e-3)
            actual = step(copy.deepcopy(ours).double().train(mode), x.double())
            assert_close(actual, right, rtol=1e-7, atol=1e-7)


NETWORKS = {
    "torchvision resnet18": lambda: torchvision.models.resnet18(num_classes=4),
    "torchvision mobilenet_v2": lambda: torchvision.models.mobilenet_v2(width_mult=0.25, dropout=0),
    "timm test_resnet": lambda: timm.create_model("test_resnet", zero_init_last=False),
    "timm test_efficientnet": lambda: timm.create_model("test_efficientnet"),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_whole_networks_fuse_every_relu(name):
    stock, x = randomized(NETWORKS[name]().double()), torch.randn(4, 3, 64, 64).double()
    ours = bn.convert(copy.deepcopy(stock), fuse=True)
    assert_same_steps(ours, stock, x, rtol=1e-6, atol=1e-6)
    with operators() as ran:
        ours(x)
    assert ran["relu"] == ran["hardtanh"] == ran["native_batch_norm"] == 0
