"""`SyncBatchNorm` in three real processes, on gloo over the loopback interface."""

import copy
import os
import subprocess
import sys

import batchnorm.torch as bn
import pytest
import ranks
import torch
from support import assert_same_steps, randomized
from timm.layers import BatchNormAct2d
from torch import nn


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen([sys.executable, ranks.__file__, str(rank), folder], env=environment)
        for rank in range(ranks.RANKS)
    ]
    for process in processes:
        process.wait()
    return {path.name: path.read_text() for path in folder.glob("*.[0-9]")}


@pytest.mark.parametrize("name", [check.__name__ for check in ranks.CHECKS])
def test_on_three_ranks(verdicts, name):
    found = [verdicts.get(f"{name}.{rank}", "not reached") for rank in range(ranks.RANKS)]
    assert found == ["passed"] * ranks.RANKS, "\n".join(found)


def test_conversion_keeps_timms_activation():
    stock = randomized(nn.Sequential(BatchNormAct2d(4), nn.SyncBatchNorm(4)).double())
    ours = bn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(stock))
    for kind in (bn.SyncBatchNorm, nn.SyncBatchNorm):
        assert all(isinstance(layer, kind) for layer in ours)
    assert_same_steps(ours, stock, torch.randn(3, 4, 5, 6).double())
