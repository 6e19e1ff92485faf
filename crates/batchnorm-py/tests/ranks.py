"""What each of the three processes of `test_sync.py` does."""

import copy
import datetime
import itertools
import sys
import traceback
from pathlib import Path
from unittest import mock

import batchnorm
import batchnorm.torch as bn
import pytest
import torch
from batchnorm.torch._layers import ranks as exchanges
from support import FORMATS, randomized, reference, step
from torch import distributed, nn
from torch.testing import assert_close

RANKS = 3
BOUNDS = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def gathered(value):
    values = [None] * RANKS
    distributed.all_gather_object(values, value)
    return values


def refusal(call):
    try:
        call()
    except (batchnorm.Error, ValueError) as error:
        return str(error)
    raise AssertionError("it was not refused")


def shards_equal_the_joined_batch(rank):
    variants = [(None, False), ("relu", False), ("silu", True)]
    for dtype, form, (activation, masks) in itertools.product(BOUNDS, FORMATS, variants):
        param = torch.promote_types(dtype, torch.float32)
        layer = randomized(bn.SyncBatchNorm(5, momentum=1.0, dtype=param, activation=activation))
        x, residual, dy = (torch.randn(4, 5, 3, 6).to(dtype, memory_format=form) for _ in range(3))
        mask = torch.rand(4, 3, 6) < 0.7 if masks else None
        leaves = x.requires_grad_(), residual.requires_grad_(), layer.weight, layer.bias

        own = [slice(0, 1), slice(1, 4), slice(4, 4)][rank]
        y = layer(x[own], residual=residual[own], mask=mask[own] if masks else None)
        gradients = torch.autograd.grad(y, leaves, dy[own])
        running = layer.running_mean, layer.running_var
        assert_close(gathered(running), [running] * RANKS, rtol=0, atol=0)
        actual = [
            torch.cat(gathered(y.detach())),
            *(sum(gathered(it)) for it in gradients),
            *running,
        ]

        y, *batch = reference(x, *leaves[2:], activation=activation, residual=residual, mask=mask)
        expected = [y, *torch.autograd.grad(y, leaves, dy.double()), *batch]
        for ours, right in zip(actual, expected, strict=True):
            bound = BOUNDS[dtype] * right.abs().max().item()
            assert_close(ours.double(), right.double(), rtol=0, atol=bound)


def one_value_on_a_rank_is_enough(rank):
    layer = bn.SyncBatchNorm(1, momentum=None)
    layer(torch.tensor([[1.0], [2.0, 3.0, 4.0], []][rank]).view(-1, 1))
    assert_close(torch.cat([layer.running_mean, layer.running_var]), torch.tensor([2.5, 5 / 3]))
    assert layer.num_batches_tracked == 1


def distributed_data_parallel_equals_one_process(rank):
    layers = nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.BatchNorm1d(12)
    stock, x = randomized(nn.Sequential(*layers).double()), torch.randn(6, 2, 3).double()
    ours = bn.SyncBatchNorm.convert_sync_batchnorm(bn.convert(copy.deepcopy(stock), fuse=True))
    parallel = nn.parallel.DistributedDataParallel(ours)
    for model, batch in ((parallel, x.chunk(RANKS)[rank]), (stock, x)):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(batch).sin().mean().backward()
            optimizer.step()
    assert_close(ours.state_dict(), stock.state_dict())
    # Evaluation exchanges nothing, so one rank can do it alone.
    if rank == 0:
        assert_close(step(copy.deepcopy(ours).eval(), x), step(stock.eval(), x))


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.main, self.side = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def forward(self, x):
        return (self.main(self.linear(x)) + self.side(x)).relu()


def a_hook_on_one_rank_does_not_reorder_the_exchanges(rank):
    stock, x = TwoBranches(), torch.randn(6, 4)
    ours = bn.SyncBatchNorm.convert_sync_batchnorm(bn.convert(copy.deepcopy(stock), fuse=True))
    if rank == 0:
        ours.main.register_forward_hook(lambda *_: None)
    assert_close(ours(x.chunk(RANKS)[rank]), stock(x).chunk(RANKS)[rank])


def a_subgroup_leaves_the_others_out(rank):
    group = distributed.new_group([0, 2])
    if rank != 1:
        layer = bn.SyncBatchNorm(1, momentum=1.0, process_group=group)
        layer(torch.full((2, 1), float(rank**2)))
        assert layer.running_mean == 2


def recalibration_joins_the_ranks(rank):
    layer, data = bn.SyncBatchNorm(3), torch.randn(2, RANKS, 4, 3)
    bn.recalibrate(layer, data[:, rank])
    _, mean, variance = reference(data.view(-1, 3))
    assert_close((layer.running_mean, layer.running_var), (mean.float(), variance.float()))


def another_channel_count_is_an_error_on_every_rank(rank):
    layer = bn.SyncBatchNorm(4 + (rank == 1))
    assert "channels" in refusal(lambda: layer(torch.randn(3, layer.num_features)))
    assert_close(layer.state_dict(), bn.SyncBatchNorm(layer.num_features).state_dict())


def one_ranks_bad_input_is_an_error_on_every_rank(rank):
    layer, good = bn.SyncBatchNorm(4), torch.randn(3, 4)
    for bad in (torch.randn(3, 5), torch.randn(4), good.double()):
        message = refusal(lambda bad=bad: layer(bad if rank == 1 else good))
        assert ("rank 1" in message) == (rank != 1), message
        assert_close(layer.state_dict(), bn.SyncBatchNorm(4).state_dict())
    layer(good)
    assert layer.num_batches_tracked == 1


def an_interrupt_keeps_its_type(rank):
    layer, x = bn.SyncBatchNorm(4), torch.randn(3, 4)
    y = layer(x)
    with mock.patch.object(distributed, "all_gather", side_effect=KeyboardInterrupt):
        for call in (lambda: layer(x), y.sum().backward, lambda: bn.SyncBatchNorm(4)(x)):
            with pytest.raises(KeyboardInterrupt):
                call()
    assert layer.num_batches_tracked == 1


def the_exchange_of_a_gpu_gives_the_same(rank):
    def on_device(peers, inputs, options):
        return exchanges.run_on_device(inputs, options, peers.process_group())

    with mock.patch.object(exchanges.Ranks, "run", on_device):
        shards_equal_the_joined_batch(rank)


def a_lost_rank_is_an_error(rank):
    layer = bn.SyncBatchNorm(4)
    layer(torch.randn(3, 4))
    before = copy.deepcopy(layer.state_dict())
    if rank != 2:
        with pytest.raises(RuntimeError) as raised:
            layer(torch.randn(3, 4))
        assert not isinstance(raised.value, batchnorm.Error)
        assert_close(layer.state_dict(), before, rtol=0, atol=0)


CHECKS = [
    shards_equal_the_joined_batch,
    one_value_on_a_rank_is_enough,
    distributed_data_parallel_equals_one_process,
    a_hook_on_one_rank_does_not_reorder_the_exchanges,
    a_subgroup_leaves_the_others_out,
    recalibration_joins_the_ranks,
    another_channel_count_is_an_error_on_every_rank,
    one_ranks_bad_input_is_an_error_on_every_rank,
    an_interrupt_keeps_its_type,
    the_exchange_of_a_gpu_gives_the_same,
    # The last, because a rank takes part by exiting.
    a_lost_rank_is_an_error,
]


def main(rank, folder):
    torch.set_num_threads(1)
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(minutes=15)
    distributed.init_process_group("gloo", store, timeout, RANKS, rank)
    for check in CHECKS:
        torch.manual_seed(0)
        try:
            check(rank)
        except Exception:
            (folder / f"{check.__name__}.{rank}").write_text(traceback.format_exc())
            raise
        (folder / f"{check.__name__}.{rank}").write_text("passed")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
