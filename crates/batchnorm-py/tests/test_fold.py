"""`fold`."""

import copy
import gc
import pickle
import weakref

import batchnorm.torch as bn
import pytest
import torch
from batchnorm.torch._graph import fold
from support import Block, pair, randomized, residual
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
    ours = bn.fold(stock)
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
    "weight used otherwise": (lambda m, x: m.bn(m.conv(x)) * m.conv.weight.sum(), [False, False]),
}


@pytest.mark.parametrize("name", BODIES)
def test_bodies(name, x):
    body, expected = BODIES[name]
    ours, stock = pair(body, bn.fold)
    assert_close(ours(x), stock.eval()(x))
    assert merged(ours, x) == expected


class Chosen(Block):
    def forward(self, x, body):
        return body(self, x)


def halves_its_weight(m, x):
    m.conv.weight.data.mul_(0.5)
    return residual(m, x)


def halves_it_in_python(m, x):
    m.calls += 1
    return halves_its_weight(m, x)


def learns(m, x):
    return nn.functional.batch_norm(x, m.bn.running_mean, m.bn.running_var, training=True)


def changes_a_setting(m, x):
    m.bn.eps *= 100
    return x


@pytest.mark.parametrize(
    "other",
    [
        lambda m, x: m.conv(x),
        lambda m, x: m.other(m.conv(x)),
        halves_its_weight,
        halves_it_in_python,
        learns,
        changes_a_setting,
    ],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_calls_that_take_another_path(other, is_first, x):
    stock = randomized(Chosen(None).double()).eval()
    ours = bn.fold(stock)
    for body in [other, residual, other, residual][not is_first :]:
        assert_close(ours(x, body), stock(x, body))


def test_a_model_that_cannot_be_captured_says_so_once(x, caplog):
    ours, stock = pair(halves_it_in_python, bn.fold)
    for _ in range(2):
        assert_close(ours(x), stock.eval()(x))
    assert caplog.text.count("a Block is not folded") == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_write_reaches_the_copy_but_a_load(x, mode):
    with mode():
        stock = pair(residual)[1].eval()
        ours, before = bn.fold(stock), stock(x)
        assert_close(ours(x), before)
        for tensor in (*stock.state_dict().values(), *ours.state_dict().values()):
            tensor.data.mul_(2)
        assert_close(ours(x), before)
        assert (list(ours.parameters()), list(ours.buffers()), list(ours.children())) == ([],) * 3
        nn.Sequential(ours).load_state_dict(nn.Sequential(stock).state_dict())
        assert_close(ours(x), stock(x))
        assert merged(ours, x)[0]
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"conv.weight".*Unexpected.*"extra"'):
        ours.load_state_dict({"extra": x})


def test_copies_conversions_and_new_shapes(x):
    ours, stock = pair(residual, bn.fold)
    ours(x), stock.eval()
    for twin in (pickle.loads(pickle.dumps(ours)), bn.fold(ours), ours):
        assert_close(twin(x[:1]), stock(x[:1]))
        assert merged(twin, x)[0]
    assert_close(ours.float()(x.float()), stock.float()(x.float()))


@pytest.mark.parametrize("convert", [lambda it: it, lambda it: bn.convert(it, fuse=True)])
def test_it_can_be_a_fixed_part_of_a_model_that_trains(x, convert):
    ours, stock = pair(residual, bn.fold)
    head = nn.BatchNorm1d(4).double()
    models = (
        convert(nn.Sequential(ours, copy.deepcopy(head)).train()),
        nn.Sequential(stock.eval(), head),
    )
    assert_close(*(torch.autograd.grad(it(x.requires_grad_()).sin().sum(), x) for it in models))
    assert merged(models[0], x) == [True, False, False]


@pytest.mark.parametrize(
    "tool",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
    ids=["export", "compile"],
)
def test_tracers_see_the_model(x, tool):
    ours, stock = pair(residual, bn.fold)
    ours(x)
    assert_close(tool(ours, x)(x), stock.eval()(x))


def test_a_dropped_copy_is_freed(x, monkeypatch):
    weights, merge = [], fold._merge
    monkeypatch.setattr(
        fold, "_merge", lambda *it: weights.append((*it[2:], *merge(*it))) or weights[0][-2:]
    )
    ours, _ = pair(residual, bn.fold)
    ours(x)
    watches = [weakref.ref(it) for it in weights.pop()]
    del ours
    gc.collect()
    assert [it() for it in watches] == [None] * 8
