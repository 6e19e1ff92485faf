"""`batch_norm` against the f64 reference and against PyTorch's conventions."""

import itertools
import threading

import pytest
import torch
from batchnorm.torch import batch_norm
from support import ACTIVATIONS, FORMATS, operators, reference
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_epilogue_matches_the_reference(dtype, form, activation):
    shape, param = (3, 19, 6, 8), torch.promote_types(dtype, torch.float32)
    for training, adds, masks in itertools.product((True, False), repeat=3):
        x, residual, dy = (torch.randn(shape).to(dtype, memory_format=form) for _ in range(3))
        weight, bias, mean, variance = (torch.rand(19, dtype=param) * 3 + 0.5 for _ in range(4))
        mask = torch.rand(3, 6, 8) < 0.7 if masks else None
        if masks:
            for tensor in (x, residual, dy):
                tensor.masked_fill_(~mask.unsqueeze(1), torch.nan)
        leaves = [it.requires_grad_() for it in (x, weight, bias, residual)[: 3 + adds]]
        extras = {"activation": activation, "residual": residual if adds else None, "mask": mask}
        running = mean.clone(), variance.clone()

        with operators() as ran:
            y = batch_norm(x, *running, weight, bias, training, **extras)
            if activation == "relu6" and dtype != param:
                # As in PyTorch, what rounds to 6 counts as clamped, unlike in the reference.
                dy.masked_fill_(y == 6, 0)
            actual = [y, *torch.autograd.grad(y, leaves, dy), *running]
        assert not ran["native_batch_norm"]
        assert y.is_contiguous(memory_format=form)
        assert actual[1].is_contiguous(memory_format=form)

        given = None if training else (mean, variance)
        y, *batch = reference(x, weight, bias, given=given, **extras)
        blended = [0.9 * old + 0.1 * new for old, new in zip((mean, variance), batch, strict=True)]
        expected = [y, *torch.autograd.grad(y, leaves, dy.double()), *(given or blended)]
        for ours, right in zip(actual, expected, strict=True):
            bound = TOLERANCES[dtype] * right.abs().max().item()
            assert_close(ours.double(), right.double(), rtol=0, atol=bound)


@pytest.mark.parametrize("activation", [None, "relu", "relu6", "leaky_relu", "silu", "gelu_tanh"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("extra", ["none", "residual", "mask and residual"])
def test_first_and_second_derivatives(activation, training, extra):
    x, residual = (torch.randn(2, 2, 3, dtype=torch.float64) for _ in range(2))
    weight, bias, mean, variance = (torch.rand(2, dtype=torch.float64) + 0.5 for _ in range(4))
    mask = torch.tensor([[True, True, False], [True, False, True]]) if "mask" in extra else None

    def call(x, weight, bias, residual=None):
        extras = {"activation": activation, "residual": residual, "mask": mask}
        return batch_norm(x, mean.clone(), variance.clone(), weight, bias, training, **extras)

    leaves = [it.requires_grad_() for it in (x, weight, bias, residual)[: 3 + (extra != "none")]]
    assert gradcheck(call, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(call, leaves, fast_mode=True)
    # `gradgradcheck` only compares the differentiable gradient with itself.
    dy = torch.randn_like(x)
    plain = torch.autograd.grad(call(*leaves), leaves, dy)
    assert_close(torch.autograd.grad(call(*leaves), leaves, dy, create_graph=True), plain)


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_input_can_be_its_own_residual(create_graph):
    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    y = batch_norm(x, None, None, training=True, activation="silu", residual=x)
    expected = torch.autograd.grad(reference(x, activation="silu", residual=x)[0].sum(), x)
    assert_close(torch.autograd.grad(y.sum(), x, create_graph=create_graph), expected)


VIEWS = {
    "batch slice": lambda x: x[1:],
    "channel step": lambda x: x[:, ::2],
    "plane slice": lambda x: x[..., 1:-1, ::2],
    "transposed": lambda x: x.transpose(2, 3),
    "broadcast": lambda x: x[:1].expand_as(x),
    "one channel": lambda x: x[:, :1],
    "one pixel": lambda x: x[..., :1, :1],
    "sequence": lambda x: x[:, :, 0],
    "volume": lambda x: x.unflatten(3, (2, 3)),
    "negated": torch._neg_view,
    "rank 9": lambda x: x[..., None, None, None, None, None],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("form", FORMATS)
def test_views_give_the_stock_values_and_strides(view, form):
    x = VIEWS[view](torch.randn(4, 6, 5, 6).to(memory_format=form)).requires_grad_()
    results = []
    # We get the columns of a matrix, interleaved with those that are updated. PyTorch gets rows,
    # because its channels-last backward misreads a strided weight.
    rows = torch.linspace(1, 2, 4 * x.shape[1]).view(4, -1)
    columns = torch.empty(x.shape[1], 4).T.copy_(rows)
    for function, table in ((batch_norm, columns), (functional.batch_norm, rows)):
        y = function(x, *table, training=True)
        results.append((y, table, torch.autograd.grad(y.sin().sum(), x)))
    assert_close(*results, rtol=1e-4, atol=1e-4)
    for form in (*FORMATS, torch.channels_last_3d):
        assert len({y.is_contiguous(memory_format=form) for y, *_ in results}) == 1 or not x.numel()


def test_a_mean_far_from_zero_keeps_its_accuracy():
    x = (1e4 + 0.1 * torch.randn(32, 16, 28, 28)).to(memory_format=torch.channels_last)
    y, dy = batch_norm(x.requires_grad_(), None, None, training=True), torch.randn_like(x)
    right = reference(x)[0]
    assert_close(y, right.float(), rtol=1e-5, atol=1e-5)
    expected = torch.autograd.grad(right, x, dy.double())
    assert_close(torch.autograd.grad(y, x, dy), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("activation", [None, "relu6", "leaky_relu", "silu"])
@pytest.mark.parametrize("training", [True, False])
def test_the_output_can_be_changed_in_place_where_stock_allows(activation, training):
    x, running = torch.randn(7, 3, requires_grad=True), (torch.zeros(3), torch.ones(3))
    ours = batch_norm(x, *running, training=training, activation=activation)
    stock = ACTIVATIONS[activation](functional.batch_norm(x, *running, training=training))
    assert_close(*(torch.autograd.grad(y.sub_(1).sin().sum(), x) for y in (ours, stock)))


@pytest.mark.parametrize("activation", ["relu6", "leaky_relu"])
@pytest.mark.parametrize("changed", ["output", "residual"])
def test_the_output_or_the_residual_can_be_changed(activation, changed):
    x, gradients = 3 * torch.randn(7, 3, requires_grad=True), []
    for is_ours in (True, False):
        residual, options = x.sin(), {"running_mean": None, "running_var": None, "training": True}
        if is_ours:
            y = batch_norm(x, activation=activation, residual=residual, **options)
        else:
            y = ACTIVATIONS[activation](functional.batch_norm(x, **options) + residual)
        (y if changed == "output" else residual).mul_(-2)
        gradients.append(torch.autograd.grad(y.sin().sum(), x))
    assert_close(*gradients)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_backward_uses_the_bias_of_its_forward_call_and_refuses_another_weight(activation):
    x, weight, bias = (torch.randn(it, requires_grad=True) for it in ((7, 3), 3, 3))
    y = batch_norm(x, None, None, weight, bias, True, activation=activation).sin().sum()
    expected = torch.autograd.grad(y, (x, weight, bias), retain_graph=True)
    bias.detach().add_(1)
    assert_close(torch.autograd.grad(y, (x, weight, bias), retain_graph=True), expected)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_slightly_negative_running_variance_runs_as_in_pytorch():
    x, running = torch.ones(2, 1, requires_grad=True), (torch.zeros(1), torch.tensor([-6e-6]))
    y = batch_norm(x, *running)
    assert_close((y, *torch.autograd.grad(y.sum(), x)), (torch.full_like(x, 500),) * 2)


MASKS = {
    "integers": lambda mask: mask.long() * 3,
    "with a channel axis": lambda mask: mask[:, None],
    "one for all samples": lambda mask: mask[0],
}


@pytest.mark.parametrize("form", MASKS)
def test_masks_convert_and_broadcast(form):
    x, mask = torch.randn(4, 3, 5), (torch.arange(5) < 3).repeat(4, 1)
    y = batch_norm(x, None, None, training=True, mask=MASKS[form](mask))
    assert_close(y, reference(x, mask=mask)[0].float())


@pytest.mark.parametrize("shape", [(4, 3, 5), (3, 1), (), (2, 4, 3, 5)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_residuals_promote_and_broadcast(shape, dtype):
    x = torch.randn(4, 3, 5, dtype=torch.bfloat16, requires_grad=True)
    residual = torch.randn(shape, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        ours = batch_norm(x, None, None, training=True, activation="silu", residual=residual)
        stock = functional.silu(functional.batch_norm(x, None, None, training=True) + residual)
    results = [(y, *torch.autograd.grad(y.sum(), (x, residual))) for y in (ours, stock)]
    assert_close(*results, rtol=0.05, atol=0.05)


def test_frozen_gradients_use_the_statistics_of_their_forward_call():
    x, running = torch.randn(7, 3, requires_grad=True), (torch.zeros(3), torch.full((3,), 4.0))
    y = batch_norm(x, *running, eps=0)
    batch_norm(x, *running, training=True, momentum=1)
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 0.5))


def test_any_thread_count_and_concurrent_callers_give_the_same_bits():
    x, before, results = torch.randn(65537, 3), torch.get_num_threads(), []

    def call():
        results.append(batch_norm(x, None, None, training=True))

    try:
        for count in (1, 3, 2):
            torch.set_num_threads(count)
            call()
    finally:
        torch.set_num_threads(before)
    threads = [threading.Thread(target=call) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 7
    assert all(torch.equal(y, results[0]) for y in results)


def test_the_gil_is_released_while_the_kernel_runs():
    x, running, stop = torch.zeros(1 << 22, 1), (torch.zeros(1), torch.ones(1)), threading.Event()
    ends = x.numpy()[:: len(x) - 1]

    def write():
        # Both ends change in one step, so a kernel that held the GIL would always find them equal.
        while not stop.is_set():
            ends[:] = (ends[0, 0] + 1) % 1e6

    writer = threading.Thread(target=write)
    writer.start()
    try:
        outputs = (batch_norm(x, *running, eps=0) for _ in range(200))
        assert any(y[0] != y[-1] for y in outputs)
    finally:
        stop.set()
        writer.join()


def test_other_devices_and_subclasses_get_the_stock_operator():
    x = torch.empty(4, 3, 5, device="meta")
    assert batch_norm(x, None, None, training=True, activation="relu", residual=x).is_meta

    class Marked(torch.Tensor):
        pass

    x = torch.randn(4, 3)
    y = batch_norm(x.as_subclass(Marked), None, None, training=True)
    assert type(y) is Marked
    assert_close(y.as_subclass(torch.Tensor), reference(x)[0].float())
    running = torch.zeros(3), torch.ones(3)
    x = torch.randn(2, 3, 4, 4)
    assert_close(batch_norm(x.to_mkldnn(), *running, *running).to_dense(), torch.ones_like(x))


@pytest.mark.parametrize("backend", ["native", "onednn"])
def test_a_named_backend(backend):
    x, extras = torch.randn(4, 16, 5, 6, requires_grad=True), {"activation": "relu"}
    try:
        y = batch_norm(x, None, None, training=True, backend=backend, **extras)
    except ValueError as error:
        if "not compiled in" not in str(error):
            raise
        pytest.skip(str(error))
    results = [
        (it, torch.autograd.grad(it.sin().sum(), x)) for it in (y, reference(x, **extras)[0])
    ]
    assert_close(*results, rtol=1e-4, atol=1e-4, check_dtype=False)
    if backend == "onednn":
        with pytest.raises(ValueError, match="onednn has no f64"):
            batch_norm(x.double(), None, None, training=True, backend=backend)
