"""Capturing a model's graphs changes nothing else about the program."""

import contextlib
import copy
import functools
import gc
import logging
import random
import subprocess
import sys
import threading
import weakref
import zlib

import batchnorm.torch as bn
import numpy
import pytest
import torch
from batchnorm.torch._graph import capture
from support import Block, assert_positive, assert_same_steps, pair, residual, step, unfused
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def test_a_kept_output_is_the_tensor_that_the_layer_gave(x):
    def body(m, x):
        m.feature = m.bn(x)
        return m.feature.relu()

    blocks = pair(body)
    for block in blocks:
        block(x)
        block.bn.weight.detach().mul_(10)
    assert_close(*(block.feature for block in blocks))


def test_python_runs_once_for_each_call(x, capsys):
    def body(m, x):
        m.calls += 1
        print("called")
        return residual(m, x)

    ours, _ = pair(body)
    assert ours.calls == 0
    for _ in range(3):
        ours(x)
    assert (ours.calls, capsys.readouterr().out.count("called")) == (3, 3)


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand, lambda: torch.rand(())])
def test_random_numbers_are_those_of_the_stock_model(x, draw):
    results = []
    for block in pair(lambda m, x: residual(m, x) * draw()):
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(1)
        results.append([block(x), block(x), draw()])
    assert_close(*results)


@pytest.mark.parametrize(
    "make", [lambda: random.Random(1).random, lambda: functools.cache(lambda: torch.rand(()))]
)
def test_a_function_with_a_state_of_its_own(x, make):
    results = []
    for block in pair(lambda m, x: residual(m, x) * m.draw()):
        torch.manual_seed(1)
        block.draw = make()
        results.append([block(x), block(x), block.draw()])
    assert_close(*results)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, KeyError])
def test_an_exception_keeps_its_type_and_leaves_what_stock_leaves(x, kind):
    def body(m, x):
        y = m.bn(x)
        if m.flag:
            raise kind
        return m.act(y)

    blocks = pair(body)
    for block in blocks:
        block.flag = True
        with pytest.raises(kind):
            block(x)
        block.flag = False
    assert_same_steps(*blocks, x)
    assert unfused(blocks[0], x) == 0


def out_of_range(m, x):
    return m.act(m.bn(x) + x[torch.tensor([0, 1, 9])])


def not_positive_definite(m, x):
    return m.act(m.bn(x) + x * torch.linalg.cholesky(-torch.eye(2)).sum())


def caught(m, x):
    try:
        return out_of_range(m, x)
    except IndexError:
        raise KeyError from None


def under_autocast(m, x):
    with torch.autocast("cpu"):
        return out_of_range(m, x)


def asserted(m, x):
    assert_positive(x)
    return m.act(m.bn(x))


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (out_of_range, IndexError),
        (not_positive_definite, torch.linalg.LinAlgError),
        (caught, KeyError),
        (under_autocast, IndexError),
        (torch.no_grad()(out_of_range), IndexError),
        (asserted, AssertionError),
    ],
)
def test_an_error_that_depends_on_values_is_handled_as_in_python(x, body, kind):
    blocks = pair(body)
    for block in blocks:
        with pytest.raises(kind):
            block(x)
        assert torch.is_grad_enabled()
        assert not torch.is_autocast_enabled("cpu")
    assert_close(*(block.state_dict() for block in blocks))


def test_a_handler_around_no_operator_does_not_end_fusion(x):
    def body(m, x):
        try:
            act = m.missing
        except AttributeError:
            act = m.act
        return act(m.bn(x))

    assert unfused(pair(body)[0], x) == 0


def test_the_reason_names_the_handler(x):
    ours, _ = pair(guarded)
    assert bn.summary(ours, x)[0].remark.endswith("guarded has a `try` or a `with` statement")


def guarded(m, x):
    with torch.autocast("cpu"):
        return m.act(m.bn(x))


@functools.cache
def cached_factor():
    return 2


NOISY = {
    "item": lambda m, x: m.bn(x) * x.sum().item(),
    "cache": lambda m, x: m.bn(x) * cached_factor(),
    "builtin": lambda m, x: m.bn(x) * zlib.crc32(b"1"),
    "bad shape": lambda m, x: m.bn(x).view(7, -1),
}


@pytest.mark.parametrize("name", NOISY)
def test_dynamo_says_nothing(name, x, recwarn, monkeypatch):
    shown = []
    monkeypatch.setattr(logging.StreamHandler, "emit", lambda _, it: shown.append(it))
    with contextlib.suppress(RuntimeError):
        pair(NOISY[name])[0](x)
    assert not [*(it for it in shown if it.levelno >= logging.WARNING), *recwarn]


@pytest.mark.filterwarnings("ignore")
def test_a_nested_tensor_after_a_plain_one(x):
    blocks = pair(lambda m, x: residual(m, x.to_padded_tensor(0) if x.is_nested else x))
    for input in (x, torch.nested.nested_tensor([x[0], x[1, :, 1:]])):
        assert_close(*(block(input) for block in blocks))


def test_a_bad_input_gets_the_stock_error_and_does_not_end_fusion(x):
    ours, _ = pair(lambda m, x: m.act(m.bn(x)))
    with pytest.raises(ValueError, match="Expected more than 1 value per channel"):
        ours(x[:1, :, :1])
    assert unfused(ours, x) == 0


def test_the_children_of_a_module_that_cannot_be_captured_are(x, caplog):
    ours, stock = pair(lambda m, x: m.other(x) if x.sum() < 1e9 else x, lambda it: it)
    stock.other = Block(residual).double()
    ours = bn.convert(copy.deepcopy(stock), fuse=True)
    with caplog.at_level(logging.INFO, "batchnorm"):
        assert_same_steps(ours, stock, x)
    assert "a Block is not fused as a whole" in caplog.text
    assert unfused(ours, x) == 0


HOOKS = {
    "bn": lambda m, hook: m.bn.register_forward_hook(hook),
    "act": lambda m, hook: m.act.register_forward_hook(hook),
    "backward": lambda m, hook: m.conv.register_full_backward_hook(
        lambda *it: hook(0, 0, it[2][0])
    ),
    "own": lambda m, hook: m.register_forward_hook(hook),
    "global": lambda m, hook: nn.modules.module.register_module_forward_hook(hook),
}


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("is_warm", [False, True])
def test_hooks_see_what_they_would_have(name, is_warm, x):
    results, blocks = [], pair(residual)
    for block in blocks:
        if is_warm:
            step(block, x)
        results.append(seen := [])
        with HOOKS[name](block, lambda *it, seen=seen: seen.append(it[2].clone())):
            step(block, x)
    assert results[1]
    assert_close(*results)
    assert unfused(blocks[0], x) == 0


def test_later_changes_to_the_block_take_effect(x):
    blocks = pair(lambda m, x: m.bn(x).tanh() if m.flag else m.act(m.bn(x)))
    changes = [
        lambda m: setattr(m, "act", nn.LeakyReLU()),
        lambda m: setattr(m.act, "negative_slope", 0.5),
        lambda m: setattr(m.act, "forward", torch.sin),
        lambda m: setattr(m.bn, "momentum", 0.5),
        lambda m: setattr(m.bn, "running_mean", torch.ones(4).double()),
        lambda m: setattr(m, "flag", True),
    ]
    for change in changes:
        for block in blocks:
            block(x)
            change(block)
        assert_close(*(step(block, x) for block in blocks))


def test_new_shapes_stay_fused():
    ours, stock = pair(residual)
    for size in range(1, 2 * capture.MAX_GRAPHS):
        x = torch.randn(size, 4, 40 - size).double()
        assert_close(ours(x), stock(x))
    assert unfused(ours, x) == 0


def test_a_module_that_keeps_changing_says_so_and_stays_right(x, caplog, monkeypatch):
    monkeypatch.setattr(capture, "MAX_GRAPHS", 2)
    blocks = pair(residual)
    for eps in (0.1, 0.2, 0.3, 0.4):
        for block in blocks:
            block.bn.eps = eps
        assert_close(*(block(x) for block in blocks))
    assert [it.levelname for it in caplog.records if "compiled 2 times" in it.message] == [
        "WARNING"
    ]


def test_many_models_share_their_graphs_and_leave_dynamos_settings_alone(x):
    settings, counts = torch._dynamo.config.get_config_copy(), torch._dynamo.utils.counters["stats"]
    blocks = [pair(residual)[0] for _ in range(20)]
    blocks[0](x)
    graphs = counts["unique_graphs"]
    assert not any(unfused(block, x) for block in blocks)
    assert counts["unique_graphs"] == graphs > 0
    assert torch._dynamo.config.get_config_copy() == settings


def test_a_dropped_model_is_freed(x):
    ours, _ = pair(residual)
    step(ours, x)
    gc.collect()
    weight, layer = weakref.ref(ours.conv.weight), weakref.ref(ours.bn)
    del ours
    assert weight() is None
    gc.collect()
    assert layer() is None


def test_other_threads_run_while_one_converts_and_compiles(x):
    (ours, stock), stop, outputs = pair(residual), threading.Event(), []
    expected = stock(x)

    def run(model):
        while not stop.is_set() or not outputs:
            try:
                outputs.append(torch.allclose(model(x), expected))
            except Exception as error:
                outputs.append(error)
            stop.wait(0.002)

    threads = [threading.Thread(target=run, args=(it,)) for it in (ours, stock)]
    for thread in threads:
        thread.start()
    try:
        assert unfused(pair(lambda m, x: m.bn(x).relu())[0], x) == 0
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert set(outputs) == {True}


def test_one_threads_mode_does_not_reach_another(x):
    ours, counts = pair(residual)[0], []
    ours(x)
    with torch.utils._python_dispatch.BaseTorchDispatchMode():
        thread = threading.Thread(target=lambda: counts.append(unfused(ours, x)))
        thread.start()
        thread.join()
    assert counts == [0]


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("layer", ["fused", "timm", "activated"])
def test_a_checkpoint_whose_passes_have_different_modes(x, watched, layer):
    from timm.layers import BatchNormAct2d

    model, x = {
        "fused": (pair(residual)[0], x),
        "timm": (bn.convert(BatchNormAct2d(4).double()), x[..., None]),
        "activated": (bn.BatchNorm1d(4, activation="relu").double(), x),
    }[layer]
    expected = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x)
    scopes = {watched: FlopCounterMode(display=False)}
    with scopes.get("forward", contextlib.nullcontext()):
        y = checkpoint(model, x * 1, use_reentrant=False)
    with scopes.get("backward", contextlib.nullcontext()):
        y.sin().sum().backward()
    assert_close(x.grad, *expected)


WITHOUT_A_NAME = """
import warnings, torch, torch._dynamo
del torch._C._autograd._top_saved_tensors_default_hooks
with warnings.catch_warnings(record=True) as caught:
    import batchnorm.torch as bn
assert "_top_saved_tensors_default_hooks" in str(caught[0].message)
model = torch.nn.Sequential(torch.nn.BatchNorm1d(1), bn.BatchNorm1d(1, activation="relu"))
with bn.enable(), torch.autograd.profiler.profile() as profile:
    bn.convert(model, fuse=True)(torch.randn(4, 1)).sum().backward()
assert sum(it.name == "aten::native_batch_norm" for it in profile.function_events) == 2
"""


@pytest.mark.full
def test_a_pytorch_that_lacks_a_private_name_runs_its_own_operators():
    subprocess.run([sys.executable, "-c", WITHOUT_A_NAME], check=True)
