"""PyTorch's own samples for `nn.functional.batch_norm`."""

import contextlib

import pytest
import torch
from batchnorm.torch import batch_norm, enable
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db

OP = next(it for it in op_db if it.name == "nn.functional.batch_norm" and not it.variant_test_name)
ROUTES = {
    "function": (batch_norm, contextlib.nullcontext),
    "enable": (functional.batch_norm, enable),
}


def samples(dtype):
    found = list(OP.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(found) >= 10
    return found + [sample.noncontiguous() for sample in found]


def evaluate(function, sample, dtype):
    """The output, the running statistics and the gradients."""
    x, *args = (
        None if it is None else it.detach().to(dtype, copy=True).requires_grad_(it.requires_grad)
        for it in (sample.input, *sample.args)
    )
    y = function(x, *args, **sample.kwargs)
    leaves = [it for it in (x, *args[2:]) if it is not None]
    dy = torch.linspace(-1, 2, y.numel()).view(y.shape).to(sample.input.dtype).to(dtype)
    return y, args[:2], torch.autograd.grad(y, leaves, dy)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", sorted(OP.supported_dtypes("cpu"), key=str))
def test_values(route, dtype):
    function, scope = ROUTES[route]
    bound = max(8 * torch.finfo(dtype).eps, 1e-5 if dtype == torch.float32 else 1e-12)
    for sample in samples(dtype):
        # In half precision, stock rounds the statistics that it saves, so it runs in f64.
        expected = evaluate(functional.batch_norm, sample, torch.float64)
        with scope():
            assert_close(
                evaluate(function, sample, dtype),
                expected,
                rtol=bound,
                atol=bound,
                check_dtype=False,
            )


@pytest.mark.parametrize("route", ROUTES)
def test_gradcheck_and_gradgradcheck(route):
    function, scope = ROUTES[route]
    for sample in samples(torch.float64):

        def call(x, weight, bias, sample=sample):
            running = (None if it is None else it.clone() for it in sample.args[:2])
            return function(x, *running, weight, bias, **sample.kwargs)

        inputs = (sample.input, *sample.args[2:])
        with scope():
            assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
            assert gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)
