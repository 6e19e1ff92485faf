"""`summary`, and `python -m batchnorm check`."""

import copy
import sys

import batchnorm.torch as bn
import pytest
import torch
from batchnorm import __main__
from batchnorm.torch._tools import check
from support import pair, residual
from torch.testing import assert_close


def test_the_table_and_that_it_changes_nothing(x):
    ours, _ = pair(lambda m, x: m.other(residual(m, x)).tanh() * torch.rand(()))
    before = copy.deepcopy((ours.state_dict(), torch.get_rng_state()))
    assert str(bn.summary(ours, x)).splitlines() == [
        "Layer  Fused       Runs on  Remark",
        "bn     add + relu  native",
        "other  -           native   its output goes into tanh",
    ]
    assert_close((ours.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)


def hooked(model):
    bn.convert(model, fuse=True).act.register_forward_hook(lambda *_: None)
    return model


def extrapolating(model):
    model.bn.momentum = 2.0
    return bn.convert(model)


@pytest.mark.parametrize(
    ("convert", "runs_on", "remark"),
    [
        (lambda it: it, "PyTorch", "not converted"),
        (bn.convert, "native", "fuse=True"),
        (hooked, "native", "the model runs in Python: its act has a hook"),
        (extrapolating, "PyTorch", "momentum"),
    ],
)
def test_it_says_why_not(x, convert, runs_on, remark):
    row = bn.summary(pair(residual, convert)[0], x)[0]
    assert (row.fused, row.runs_on) == ((), runs_on)
    assert remark in row.remark


@pytest.mark.parametrize("fault", [0, 0.05])
def test_check_finds_wrong_results(monkeypatch, capsys, fault):
    monkeypatch.setattr(sys, "argv", ["batchnorm", "check", "--device", "cpu", "--batch", "2"])
    monkeypatch.setattr(check, "_LAYERS", [(4, 5, it) for *_, it in check._LAYERS])
    monkeypatch.setattr(check, "batch_norm", lambda *a, **k: bn.batch_norm(*a, **k) * (1 + fault))
    assert __main__.main() == bool(fault)
    assert capsys.readouterr().out.count("WRONG,") == (12 if fault else 0)


def test_a_buffer_that_the_call_replaces_is_put_back(x):
    def body(m, x):
        m.other.running_mean = m.other.running_mean + 1
        return m.bn(x)

    ours, stock = pair(body)
    bn.summary(ours, x)
    assert_close(ours.state_dict(), stock.state_dict())
