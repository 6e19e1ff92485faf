"""`convert(fuse=True)` fuses what it may, and never changes what a block computes."""

import copy
import logging
import pickle

import batchnorm.torch as bn
import pytest
import torch
from support import assert_same_steps, operators, randomized, step
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.flag, self.seen = body, False, []
        self.conv, self.act = nn.Conv1d(4, 4, 1), nn.ReLU(inplace=True)
        self.bn, self.other = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def forward(self, x):
        return self.body(self, x)


class Guided(torch.autograd.Function):
    """A ReLU with another derivative."""

    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, dy):
        return dy


def residual(m, x):
    y = m.bn(m.conv(x))
    y += x.sin()
    return m.act(y)


def into_shortcut(m, x):
    alias = shortcut = x.sin()
    shortcut += m.bn(x)
    return m.act(shortcut) + alias


def input_changed_meanwhile(m, x):
    x = x.sin()
    y = m.bn(x)
    x.mul_(2)
    return m.act(y)


def used_twice(m, x):
    y = m.bn(x)
    return y.relu() * y


def differs_when_traced(m, x):
    y = m.bn(x)
    if isinstance(x, torch.Tensor):
        return y.relu() + (2 * y - y[:1]).tanh() / y.size(1) + torch.cat([y])
    return m.act(y)


def escapes(m, x):
    y = m.bn(x)
    return y if isinstance(x, torch.Tensor) else m.act(y)


def without_gradients(m, x):
    with torch.no_grad():
        y = m.bn(x)
    return m.act(y) * x


# Each body, with the adds and activations that still run on their own.
BODIES = {
    "module": (lambda m, x: m.act(m.bn(x)), 0),
    "method": (lambda m, x: m.bn(x).relu(), 0),
    "torch.relu": (lambda m, x: torch.relu(m.bn(x)), 0),
    "relu6": (lambda m, x: functional.relu6(m.bn(x)), 0),
    "silu": (lambda m, x: functional.silu(x + m.bn(x)), 0),
    "leaky": (lambda m, x: functional.leaky_relu(torch.add(m.bn(x), x), 0.3), 0),
    "residual": (residual, 0),
    "add alone": (lambda m, x: (m.bn(x) + x).sin(), 0),
    "two layers": (lambda m, x: m.act(m.bn(m.conv(x)) + m.other(x)), 0),
    "broadcast": (lambda m, x: m.act(m.bn(m.conv(x)) + x[:1]), 2),
    "scaled add": (lambda m, x: m.act(torch.add(m.bn(x), x, alpha=2)), 2),
    "negative slope": (lambda m, x: functional.leaky_relu(m.bn(x), -0.3), 1),
    "shared layer": (lambda m, x: m.act(m.bn(m.act(m.bn(x)))), 2),
    "into shortcut": (into_shortcut, 3),
    "used twice": (used_twice, 1),
    "differs when traced": (differs_when_traced, 2),
    "escapes": (escapes, 0),
    "no_grad": (without_gradients, 1),
    "custom function": (lambda m, x: Guided.apply(m.bn(x)), 1),
    "checkpoint": (lambda m, x: checkpoint(lambda x: m.bn(x).relu(), x, use_reentrant=False), 1),
    "control flow": (lambda m, x: m.act(m.bn(x)) if x.sum() < 1e9 else x, 1),
}


def pair(body):
    stock = randomized(Block(body).double())
    return bn.convert(copy.deepcopy(stock), fuse=True), stock


def unfused(block, x):
    with operators() as ran:
        block(x)
    return sum(ran[name] for name in ("add", "relu", "hardtanh", "silu", "leaky_relu"))


@pytest.fixture
def x():
    return torch.randn(3, 4, 5, dtype=torch.float64)


@pytest.mark.parametrize("name", BODIES)
def test_bodies(name, x):
    body, expected = BODIES[name]
    ours, stock = pair(body)
    assert_same_steps(ours, stock, x)
    assert unfused(ours, x) == expected


def test_a_layer_does_not_wait_while_its_input_could_change(x):
    with torch.no_grad():
        assert_close(*(block(x) for block in pair(input_changed_meanwhile)))


def test_what_cannot_be_traced_is_logged(caplog):
    with caplog.at_level(logging.INFO, "batchnorm"):
        pair(BODIES["control flow"][0])
    assert "cannot be traced" in caplog.text


@pytest.mark.parametrize("name", ["bn", "act"])
def test_hooks_see_what_they_would_have_even_if_added_later(name, x):
    seen, blocks = [], pair(residual)
    for block in blocks:
        hook = getattr(block, name).register_forward_hook(lambda *it: seen.append(it[2].clone()))
        block(x)
        hook.remove()
    assert_close(*seen)
    assert unfused(blocks[0], x) == 0


def test_later_changes_to_the_block_take_effect(x):
    blocks = pair(lambda m, x: Guided.apply(m.bn(x)) if m.flag else m.act(m.bn(x)))
    for name, value in (("act", nn.SiLU()), ("act", nn.GELU()), ("flag", True)):
        for block in blocks:
            setattr(block, name, value)
        assert_same_steps(*blocks, x)


def test_an_unseen_autograd_function_is_an_error_and_not_a_lost_gradient(x):
    ours, _ = pair(lambda m, x: (Guided.apply if torch.is_tensor(x) else m.act)(m.bn(x)))
    with pytest.raises(RuntimeError, match="did not see"):
        ours(x)


def test_tracing_leaves_no_trace():
    def body(m, x):
        m.seen.append(x)
        m.last = x
        m.steps.add_(1)
        return m.act(m.bn(x)) * torch.rand(1)

    block = Block(body)
    block.register_buffer("steps", torch.zeros(()))
    names, random_state = set(vars(block)), torch.get_rng_state()
    bn.convert(block, fuse=True)
    assert (block.seen, block.steps, set(vars(block))) == ([], 0, names)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_layer_on_its_own_returns_a_tensor_even_after_an_exception(x):
    ours, _ = pair(residual)
    with pytest.raises(RuntimeError):
        ours(x[:, :2])
    assert type(ours.bn(x)) is torch.Tensor


def test_copies_stay_fused_and_apart(x):
    ours, stock = pair(residual)
    twin = pickle.loads(pickle.dumps(bn.convert(ours, fuse=True)))
    assert_close(step(twin, x), step(stock, x))
    assert (unfused(twin, x), ours.bn.num_batches_tracked) == (0, 0)
