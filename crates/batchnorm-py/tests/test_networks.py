"""Whole networks of timm, torchvision and transformers."""

import copy

import batchnorm.torch as bn
import pytest
import timm
import torch
import torchvision
from support import FORMATS, assert_same_steps, randomized, step
from torch.testing import assert_close


@pytest.mark.full
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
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


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def pretrained(name):
    model = pytest.importorskip("transformers").AutoModel.from_pretrained(name)
    return Outputs(model)


class Outputs(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        # The same dropout on each call.
        torch.manual_seed(0)
        return self.model(x).last_hidden_state


def foldable(network):
    """The part that Dynamo captures whole. DETR runs inside a `try` statement."""
    model = getattr(network, "model", network)
    return model.backbone.model if hasattr(model, "backbone") else model


NETWORKS = {
    "resnet18": lambda: randomized(torchvision.models.resnet18(num_classes=4)),
    "mobilenet_v3": lambda: randomized(torchvision.models.mobilenet_v3_large(dropout=0)),
    "test_efficientnet": lambda: randomized(timm.create_model("test_efficientnet")),
    "microsoft/resnet-50": lambda: pretrained("microsoft/resnet-50"),
    "facebook/detr-resnet-50": lambda: pretrained("facebook/detr-resnet-50"),
}


@pytest.mark.parametrize(
    ("name", "layers", "fused", "adds"),
    [
        ("test_efficientnet", 13, 9, 0),
        slow("resnet18", 20, 17, 8),
        slow("mobilenet_v3", 46, 41, 10),
        slow("microsoft/resnet-50", 53, 49, 16),
        slow("facebook/detr-resnet-50", 53, 49, 16),
    ],
)
def test_they_give_the_stock_results_and_are_fused(name, layers, fused, adds):
    stock, x = NETWORKS[name]().double(), torch.randn(4, 3, 64, 64).double()
    ours = bn.convert(copy.deepcopy(stock), fuse=True)
    assert_same_steps(ours, stock, x, rtol=1e-6, atol=1e-6)
    rows = bn.summary(ours.train(), x.requires_grad_())
    assert {row.runs_on for row in rows} == {"native"}
    counts = len(rows), sum(bool(it.fused) for it in rows), sum("add" in it.fused for it in rows)
    assert counts == (layers, fused, adds), rows
    with torch.no_grad():
        assert_close(ours.eval()(x), stock.eval()(x), rtol=1e-6, atol=1e-6)
        folded = bn.fold(foldable(ours))
        assert_close(folded(x), foldable(stock)(x), rtol=1e-6, atol=1e-6)
        assert {row.runs_on for row in bn.summary(folded, x)} == {"nothing"}
