"""`recalibrate`."""

import copy

import batchnorm
import batchnorm.torch as bn
import pytest
import torch
from support import FORMATS, randomized, reference
from torch import nn
from torch.testing import assert_close


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", FORMATS)
def test_each_layer_gets_the_statistics_of_all_that_it_saw(dtype, form):
    model = nn.Sequential(bn.BatchNorm2d(3, activation="relu"), nn.BatchNorm2d(3))
    model = randomized(model.to(torch.promote_types(dtype, torch.float32))).eval()
    batches = [(torch.randn(n, 3, 4, 5) + n).to(dtype, memory_format=form) for n in (1, 7, 0, 2)]
    first = copy.deepcopy(model[0]).train()
    hidden = [first(x) for x in batches]
    bn.recalibrate(model, ((x, "label") for x in batches))
    for layer, inputs in zip(model, (batches, hidden), strict=True):
        running = layer.running_mean.double(), layer.running_var.double()
        assert_close(running, reference(torch.cat(inputs))[1:], rtol=1e-5, atol=1e-6)
        assert layer.num_batches_tracked == 3
        assert layer.track_running_stats
        assert not layer.training


def test_a_layer_whose_channels_were_pruned():
    layer, x = nn.BatchNorm2d(6), torch.randn(3, 4, 5, 2)
    for name in ("weight", "bias", "running_mean", "running_var"):
        getattr(layer, name).data = getattr(layer, name).data[:4]
    twin = copy.deepcopy(layer)
    bn.recalibrate(bn.convert(layer), [x])
    torch.optim.swa_utils.update_bn([x], twin)
    assert_close(layer.state_dict(), twin.state_dict())


def test_masked_positions_are_left_out():
    layer, x, mask = bn.BatchNorm1d(3), torch.randn(2, 4, 3, 5), torch.rand(2, 4, 5) < 0.6
    x.masked_fill_(~mask.unsqueeze(2), torch.nan)
    bn.recalibrate(layer, range(2), step=lambda i: layer(x[i], mask=mask[i]))
    _, mean, variance = reference(x.flatten(0, 1), mask=mask.flatten(0, 1))
    assert_close((layer.running_mean, layer.running_var), (mean.float(), variance.float()))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batches"),
        ([torch.ones(4, 2), torch.ones(4, 3)], "must hold"),
        ([torch.tensor([[1, torch.nan], [2, 3]])], "cannot recalibrate 0: .*finite"),
        ([torch.tensor([[1, 6e4], [2, -6e4]])], "overflow"),
    ],
)
def test_a_failure_changes_nothing(batches, message):
    model = bn.convert(nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))).half()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(batchnorm.Error, match=message):
        bn.recalibrate(model, [x.half() for x in batches])
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].track_running_stats
    assert not model[0]._forward_pre_hooks
