"""`convert(fuse=True)` fuses what it may, and never changes what a block computes."""

import pytest
import torch
from support import assert_same_steps, operators, pair, residual, unfused
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


class Guided(torch.autograd.Function):
    """A ReLU with another derivative."""

    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, dy):
        return dy


def statements(m, x):
    y = m.bn(x)
    y.add_(x)
    functional.relu(y, inplace=True)
    return y * y


def into_shortcut(m, x):
    alias = shortcut = x.sin()
    shortcut += m.bn(x)
    return m.act(shortcut) + alias


def into_the_other_layer(m, x):
    y = m.bn(m.conv(x))
    y += m.other(x)
    return m.act(y)


def view_of_the_output(m, x):
    y = m.bn(x)
    alias = y[:1]
    return m.act(y) * alias


def used_twice(m, x):
    y = m.bn(x)
    return y.relu() * y


def mode_changed_meanwhile(m, x):
    m.bn.eval()
    y = m.bn(x)
    m.bn.train()
    return m.act(y)


def looks_at_the_output(m, x):
    y = m.bn(x)
    return m.act(2 * y if isinstance(y, torch.Tensor) else y)


def statistics_read_meanwhile(m, x):
    return m.act(m.bn(x) + x * m.bn.running_mean[:, None].clone())


def residual_changed_meanwhile(m, x):
    y, shortcut = m.bn(x), x * 1
    functional.dropout(shortcut, 1.0, True, True)
    return m.act(y + shortcut)


def residual_changed_later(m, x):
    shortcut = x * 1
    y = functional.silu(m.bn(x) + shortcut)
    return y * shortcut.mul_(2)


def layer_without_gradients(m, x):
    with torch.no_grad():
        y = m.bn(x)
    return m.act(y + x)


def activation_without_gradients(m, x):
    y = m.bn(x)
    with torch.no_grad():
        y = y.relu()
    return y * x


def gradient_hook(m, x):
    y = m.bn(x)
    y.register_hook(lambda dy: 2 * dy)
    return y.relu()


# Each body, with the adds and activations that still run on their own.
BODIES = {
    "module": (lambda m, x: m.act(m.bn(x)), 0),
    "method": (lambda m, x: m.bn(x).relu_(), 0),
    "hardtanh": (lambda m, x: functional.hardtanh(m.bn(x), 0.0, 6.0).mul_(2), 0),
    "another hardtanh": (lambda m, x: functional.hardtanh(m.bn(x)), 1),
    "leaky": (lambda m, x: functional.leaky_relu(m.bn(x), 0.3, True), 0),
    "hardswish": (lambda m, x: functional.hardswish(m.bn(x), inplace=True), 0),
    "gelu": (lambda m, x: functional.gelu(m.bn(x)) * functional.mish(m.other(x)), 0),
    "gelu_tanh": (lambda m, x: functional.gelu(m.bn(x), approximate="tanh"), 0),
    "function": (lambda m, x: functional.batch_norm(x, None, None, training=True).relu(), 0),
    "residual": (residual, 0),
    "statements": (statements, 0),
    "add alone": (lambda m, x: torch.add(x, m.bn(x)).sin(), 0),
    "two layers": (into_the_other_layer, 0),
    "shared layer": (lambda m, x: m.act(m.bn(x) + m.bn(x.sin()).cos()), 2),
    "added to itself": (lambda m, x: m.act((y := m.bn(x)) + y), 2),
    "broadcast": (lambda m, x: m.act(m.bn(m.conv(x)) + x[:1]), 2),
    "constant": (lambda m, x: m.act(m.bn(x) + 1), 2),
    "scaled add": (lambda m, x: m.act(torch.add(m.bn(x), x, alpha=2)), 2),
    "negative slope": (lambda m, x: functional.leaky_relu(m.bn(x), -0.3), 1),
    "into shortcut": (into_shortcut, 3),
    "view of the output": (view_of_the_output, 1),
    "used twice": (used_twice, 1),
    "mode changed meanwhile": (mode_changed_meanwhile, 1),
    "looks at the output": (looks_at_the_output, 1),
    "statistics read meanwhile": (statistics_read_meanwhile, 2),
    "counter read meanwhile": (lambda m, x: m.act(m.bn(x) + x * m.bn.num_batches_tracked), 2),
    "residual changed meanwhile": (residual_changed_meanwhile, 2),
    "residual changed later": (residual_changed_later, 1),
    "output changed later": (lambda m, x: functional.relu6(m.bn(x) + x).mul_(2), 1),
    "layer without gradients": (layer_without_gradients, 2),
    "activation without gradients": (activation_without_gradients, 1),
    "gradient hook": (gradient_hook, 1),
    "custom function": (lambda m, x: Guided.apply(m.bn(x)), 1),
    "checkpoint": (lambda m, x: checkpoint(lambda x: m.bn(x).relu(), x, use_reentrant=False), 1),
    "control flow": (lambda m, x: m.act(m.bn(x)) if x.sum() < 1e9 else x, 1),
}


@pytest.mark.parametrize("name", BODIES)
def test_bodies(name, x):
    body, expected = BODIES[name]
    ours, stock = pair(body)
    assert_same_steps(ours, stock, x)
    assert unfused(ours.train(), x.requires_grad_()) == expected


def test_a_layer_does_not_move_past_a_change_to_its_input(x):
    def body(m, x):
        x = x.sin()
        return m.act(m.bn(x) + x[:].mul_(2))

    with torch.no_grad():
        assert_close(*(block(x) for block in pair(body)))


def kept_convolution(m, x):
    y = m.conv(x)
    return m.act(m.bn(y)) * y


@pytest.mark.parametrize(
    ("body", "allocations"),
    [
        (residual, 0),
        (lambda m, x: m.bn(torch.cat([x, x])), 0),
        (kept_convolution, 1),
        (lambda m, x: m.bn(y := m.conv(x)) + y, 1),
        (lambda m, x: m.bn(x.contiguous()), 1),
    ],
)
@torch.no_grad()
def test_inference_overwrites_only_what_nothing_else_reads(body, allocations, x):
    (ours, stock), before = (it.eval() for it in pair(body)), x.clone()
    assert_close(ours(x), stock(before))
    with operators() as ran:
        ours(x)
    assert (ran["new_empty_strided"], x.equal(before)) == (allocations, True)


def test_the_sum_keeps_its_layout():
    def body(m, x):
        normal = functional.batch_norm(x.contiguous(), None, None, training=True)
        return (x + normal).relu()

    x = torch.randn(2, 4, 3, 5).to(memory_format=torch.channels_last)
    assert_close(*(block(x) for block in pair(body)), check_stride=True)


def test_a_cumulative_average(x):
    blocks = pair(residual)
    for block in blocks:
        block.bn.momentum = None
    assert_same_steps(*blocks, x)
    assert unfused(blocks[0].train(), x) == 0


def test_second_derivatives(x):
    results = []
    for block in pair(residual):
        (dx,) = torch.autograd.grad(block(x.requires_grad_()).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(dx.square().sum(), (x, block.bn.bias)))
    assert_close(*results)
