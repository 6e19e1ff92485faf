"""The modules behave as PyTorch's do."""

import copy
import inspect
import pickle

import batchnorm.torch as bn
import pytest
import torch
from support import assert_same_steps, operators, randomized, step
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

SHAPES = {
    "BatchNorm1d": (6, 4),
    "BatchNorm2d": (3, 4, 5, 2),
    "BatchNorm3d": (2, 4, 3, 2, 2),
    "SyncBatchNorm": (3, 4, 5),
}
OPTIONS = [
    {},
    {"momentum": None},
    {"affine": False},
    {"bias": False},
    {"track_running_stats": False},
    {"track_running_stats": False, "momentum": None},
    {"eps": 0.1, "momentum": 0.7},
]


def pair(name="BatchNorm2d", **options):
    ours, stock = getattr(bn, name)(4, **options), randomized(getattr(nn, name)(4, **options))
    ours.load_state_dict(stock.state_dict())
    return ours, stock


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(name, options):
    if "bias" in options and "bias" not in inspect.signature(nn.BatchNorm1d).parameters:
        pytest.skip(f"the layers of PyTorch {torch.__version__} always have a bias")
    ours, stock = pair(name, dtype=torch.float64, **options)
    assert repr(ours) == repr(stock)
    assert_same_steps(ours, stock, torch.randn(SHAPES[name], dtype=torch.float64))


@pytest.mark.parametrize("name", SHAPES)
def test_the_rank_is_checked(name):
    with pytest.raises(ValueError, match="got 1D input"):
        getattr(bn, name)(4)(torch.ones(4))


def test_tracking_can_be_turned_off_later():
    ours, stock = pair()
    ours.track_running_stats = stock.track_running_stats = False
    assert_same_steps(ours, stock, torch.randn(3, 4, 5, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_parameters(dtype):
    bound = 8 * torch.finfo(dtype).eps
    x = torch.randn(3, 4, 5, 2, dtype=dtype)
    assert_same_steps(*pair(dtype=dtype), x, rtol=bound, atol=bound)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_type_converts_the_counter_too(dtype):
    ours, stock = (layer.type(dtype) for layer in pair(momentum=None))
    assert_same_steps(ours, stock, torch.randn(3, 4, 5, 2, dtype=dtype))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 1),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus()),
    ],
    ids=["pruned", "parametrized"],
)
def test_a_computed_weight(change):
    layers = pair(dtype=torch.float64)
    for layer in layers:
        change(layer)
    assert_same_steps(*layers, torch.randn(3, 4, 5, 2, dtype=torch.float64))


def test_autocast():
    stock = randomized(nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4)))
    x, results = torch.randn(9, 3), []
    for model in (bn.convert(copy.deepcopy(stock)), stock):
        results.append(step(model, x, torch.autocast("cpu", dtype=torch.bfloat16)(model.forward)))
    assert results[0]["y"].dtype == torch.bfloat16
    assert_close(*results, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    (ours, stock), x = pair(), torch.randn(3, 4, 5, 2)
    with mode():
        with operators() as ran:
            y = ours(x)
        assert_close(y, stock(x))
    assert not ran["native_batch_norm"]
    assert (y.requires_grad, y.is_inference()) == (False, mode is torch.inference_mode)
    assert_close(ours.state_dict(), stock.state_dict())


def test_a_gradient_penalty():
    x, results = torch.randn(3, 4, 5, 2, dtype=torch.float64), []
    for layer in pair(dtype=torch.float64):

        def penalty(x, layer=layer):
            return torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)[0].square()

        results.append(step(layer, x, penalty))
    assert_close(*results)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_copies_keep_their_settings(duplicate):
    layer = randomized(bn.BatchNorm1d(4, activation="leaky_relu", negative_slope=0.2))
    stock = nn.BatchNorm1d(4)
    stock.load_state_dict(layer.state_dict())
    x = torch.randn(6, 4)
    assert_close(duplicate(layer)(x), nn.functional.leaky_relu(stock(x), 0.2))
    assert "activation='leaky_relu', negative_slope=0.2" in repr(layer)


@pytest.mark.parametrize("activation", ["relu", "relu6"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(activation, reentrant):
    layer = randomized(bn.BatchNorm2d(4, track_running_stats=False, activation=activation))
    x = torch.randn(4, 4, 8, 8)
    expected = copy.deepcopy(step(layer, x))
    assert_close(step(layer, x, lambda x: checkpoint(layer, x, use_reentrant=reentrant)), expected)


def test_a_counter_that_a_partial_load_left_on_meta():
    state, x = randomized(nn.BatchNorm1d(4)).state_dict(), torch.randn(5, 4)
    del state["num_batches_tracked"]
    results = []
    for convert in (bn.convert, lambda it: it):
        layer = convert(nn.BatchNorm1d(4, device="meta"))
        layer.load_state_dict(copy.deepcopy(state), strict=False, assign=True)
        assert layer.num_batches_tracked.is_meta
        results.append((layer(x), layer.running_var))
    assert_close(*results)


def test_a_refused_batch_is_not_counted():
    layer = bn.BatchNorm1d(4)
    with pytest.raises(ValueError, match="Expected more than 1 value per channel when training"):
        layer(torch.ones(1, 4))
    assert layer.num_batches_tracked == 0


def test_a_mask_leaves_padding_out_of_the_running_statistics():
    layer = bn.BatchNorm1d(1, momentum=1.0)
    x = torch.tensor([[[1, 2, 3, 4, 5, torch.nan, 0, 0, 0, 0]]])
    y = layer(x, mask=torch.arange(10)[None] < 5)
    assert (layer.running_mean.item(), layer.running_var.item()) == (3, 2.5)
    assert not y[..., 5:].any()


def test_in_a_forked_data_loader_worker():
    layer, batches = randomized(bn.BatchNorm2d(16)).eval(), torch.randn(2, 8, 16, 64, 64)
    collate = torch.no_grad()(layer)
    # Large enough to have started the threads, which a fork does not inherit.
    expected = [collate(batch) for batch in batches]
    loader = DataLoader(
        batches, None, collate_fn=collate, num_workers=1, multiprocessing_context="fork"
    )
    assert_close(list(loader), expected, rtol=0, atol=0)
