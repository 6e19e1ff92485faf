"""`convert` and `revert`, on single layers."""

import copy
import inspect
import pickle

import batchnorm.torch as bn
import pytest
import torch
from support import (
    assert_same_steps,
    jit,
    pair,
    randomized,
    reference,
    residual,
    unaligned,
    unfused,
)
from timm.layers import BatchNormAct2d
from timm.layers.norm_act import FrozenBatchNormAct2d
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d


def test_objects_classes_and_state_are_kept_and_unknown_layers_are_logged(caplog):
    class Custom(nn.BatchNorm1d):
        def forward(self, x):
            return x

    class Renamed(nn.BatchNorm1d):
        pass

    shared = nn.BatchNorm1d(4).eval()
    model = nn.Sequential(
        shared, nn.Sequential(shared, Custom(4)), Renamed(4), nn.LazyBatchNorm1d()
    )
    model[3](torch.randn(3, 4))
    before, kinds = model.state_dict(keep_vars=True), list(map(type, model.modules()))
    assert bn.convert(bn.convert(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    assert list(map(type, model.modules())) == kinds
    assert not shared.training
    assert {message.split()[0] for message in caplog.messages} == {"1.1"}
    assert unfused(model, torch.randn(3, 4)) == 0


def test_a_lazy_layer():
    model = bn.convert(nn.Sequential(nn.LazyBatchNorm1d(), nn.ReLU()), fuse=True)
    model(torch.randn(3, 4))
    assert unfused(model, torch.randn(3, 4)) == 0


def test_a_converted_layer_looks_and_is_called_like_the_stock_one():
    stock, x = randomized(nn.BatchNorm1d(4)), torch.randn(3, 4, 5)
    ours, mask = bn.convert(copy.deepcopy(stock)), torch.rand(3, 5) < 0.7
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    assert_close(ours(input=x), stock(input=x))
    right = reference(x, stock.weight, stock.bias, residual=x, mask=mask)[0]
    assert_close(ours(x, residual=x, mask=mask), right.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_at_any_address(dtype):
    stock, x = randomized(nn.BatchNorm1d(4)).to(dtype), torch.randn(3, 4, 5).to(dtype)
    ours, twin = (bn.convert(copy.deepcopy(stock)) for _ in range(2))
    ours.load_state_dict({k: unaligned(v) for k, v in stock.state_dict().items()}, assign=True)
    assert_same_steps(ours, twin, x, rtol=0, atol=0)
    results = []
    for input in (x.clone(), unaligned(x)):
        y = ours.train()(input.requires_grad_())
        results.append((y, torch.autograd.grad(y, input, unaligned(x.cos()))))
    assert_close(*results, rtol=0, atol=0)
    assert unfused(ours, x) == 0


def replicate(model):
    """What `DataParallel` does."""
    replica = model._replicate_for_data_parallel()
    replica._modules = {name: replicate(it) for name, it in model.named_children()}
    for name, parameter in model.named_parameters(recurse=False):
        setattr(replica, name, parameter * 1)
    return replica


def shallow(model):
    twin = copy.copy(model)
    twin._modules = {name: shallow(it) for name, it in model.named_children()}
    return twin


def by_dict(model):
    """What libraries for meta-learning do."""
    twin = model.__new__(type(model))
    twin.__dict__ = model.__dict__.copy()
    twin._modules = {name: by_dict(it) for name, it in model.named_children()}
    return twin


COPIES = {
    "by dict": by_dict,
    "deep": copy.deepcopy,
    "pickle": lambda it: pickle.loads(pickle.dumps(it)),
    "shallow": shallow,
    "replica": replicate,
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_runs_itself_and_not_the_original(name):
    (ours, stock), x = pair(residual), torch.randn(3, 4, 5).double()
    ours(x), stock(x)
    ours.eval()(x)
    ours.train()
    twin = COPIES[name](ours).eval()
    assert_close(twin(x), stock.eval()(x))
    assert ours.bn.training
    twin(x)
    assert unfused(twin, x) == (2 if name == "replica" else 0)


def test_a_copy_of_a_parametrized_layer_runs_itself():
    layer, x = bn.convert(nn.BatchNorm1d(4)), torch.randn(3, 4)
    parametrize.register_parametrization(layer, "weight", nn.Softplus())
    twin = copy.deepcopy(layer)
    assert unfused(twin, x) == 0
    assert (layer.num_batches_tracked, twin.num_batches_tracked) == (0, 2)


def test_a_forward_that_is_replaced_on_the_class_is_run(monkeypatch):
    layer, x = bn.convert(nn.BatchNorm1d(4)), torch.randn(3, 4)
    monkeypatch.setattr(nn.BatchNorm1d, "forward", lambda self, x: x)
    assert layer(x) is x


def test_a_scripted_part_is_left_alone():
    model = nn.Sequential(jit("script")(nn.BatchNorm1d(4)), nn.BatchNorm1d(4))
    # The scripted layer runs a batch norm, and an add for its counter.
    assert unfused(bn.convert(model, fuse=True), torch.randn(3, 4)) == 2


def test_revert_leaves_nothing_behind():
    layers = nn.BatchNorm1d(4), BatchNormAct2d(4), FrozenBatchNorm2d(4), nn.SyncBatchNorm(4)
    model = nn.Sequential(*layers, bn.BatchNorm2d(4), bn.BatchNorm2d(4, activation="relu"))

    def describe():
        return [(type(it), set(vars(it))) for it in model.modules()]

    before = describe()
    bn.SyncBatchNorm.convert_sync_batchnorm(bn.convert(model, fuse=True))
    model = bn.revert(copy.deepcopy(model))
    assert describe() == before


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, 0),
        ({"act_layer": nn.ReLU6}, 0),
        ({"act_layer": "silu"}, 0),
        ({"act_layer": nn.LeakyReLU, "act_kwargs": {"negative_slope": 0.3}}, 0),
        ({"apply_act": False}, 0),
        ({"act_layer": "hard_swish"}, 0),
        ({"act_layer": "mish"}, 0),
        ({"act_layer": nn.GELU}, 0),
        ({"act_layer": nn.Hardtanh}, 1),
        ({"drop_layer": nn.Tanh}, 1),
    ],
    ids=str,
)
def test_timm_layers(options, left):
    stock, x = randomized(BatchNormAct2d(4, **options)), 3 * torch.randn(3, 4, 5, 6)
    if "drop_layer" in options:
        stock.act.inplace = False
    ours = pickle.loads(pickle.dumps(bn.convert(copy.deepcopy(stock))))
    assert isinstance(ours, BatchNormAct2d)
    assert_same_steps(ours, stock, x, rtol=1e-4, atol=1e-4)
    assert unfused(ours, x) == left


def detr_layer(channels):
    return pytest.importorskip("transformers.models.detr.modeling_detr").DetrFrozenBatchNorm2d(
        channels
    )


@pytest.mark.parametrize("make", [FrozenBatchNorm2d, FrozenBatchNormAct2d, detr_layer])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (4, 5, 6)])
def test_frozen_layers(make, dtype, shape):
    stock, x = randomized(make(4)), torch.randn(shape, dtype=dtype)
    ours = bn.convert(copy.deepcopy(stock))
    assert_same_steps(ours, stock, x, rtol=1e-5, atol=1e-5)
    assert unfused(ours, x) == 0


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("act", [nn.ReLU, nn.SiLU, nn.ReLU6])
def test_a_frozen_layers_input_and_buffers_can_change_before_backward(fuse, act):
    stock, gradients = nn.Sequential(randomized(FrozenBatchNormAct2d(4, act_layer=act))), []
    x = torch.randn(3, 4, 5, 6, requires_grad=True)
    for model in (bn.convert(copy.deepcopy(stock), fuse=fuse), stock):
        y = model(input := x * 1)
        for tensor in (input, *model.buffers()):
            tensor.mul_(2)
        gradients.append(torch.autograd.grad(y.sum(), x))
    assert_close(*gradients)
