"""Wrong arguments raise, and change nothing."""

import itertools

import batchnorm
import pytest
import torch
from batchnorm.torch import BatchNorm1d, batch_norm


def arguments():
    names = ("running_mean", "running_var", "weight", "bias")
    return {"input": torch.randn(4, 3, 5), "training": True} | {it: torch.rand(3) for it in names}


def without_storage(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


REFUSED = {
    "weight must hold 3 values": lambda _: {"weight": torch.ones(4)},
    "running_var must hold 3 values": lambda _: {"running_var": torch.ones(0)},
    "bias must be f32 for f32 input, got f64": lambda _: {"bias": torch.ones(3).double()},
    "weight must be on the CPU or a CUDA GPU, got meta": lambda _: {
        "weight": torch.ones(3, device="meta")
    },
    "input cannot be torch.int64": lambda _: {"input": torch.ones(4, 3, dtype=torch.int64)},
    "input cannot be torch.complex64": lambda _: {"input": torch.ones(4, 3).cfloat()},
    "2 to 8 dimensions": lambda _: {"input": torch.ones(3)},
    "more than 1 value per channel": lambda _: {"input": torch.ones(1, 3, 1)},
    "more than one value": lambda _: {"mask": torch.arange(20).view(4, 5) == 7},
    "its storage holds 0": lambda _: {"input": without_storage(torch.ones(4, 3))},
    "must both be None": lambda _: {"running_var": None},
    "evaluation mode": lambda _: {"running_mean": None, "running_var": None, "training": False},
    "share memory with running_mean": lambda it: {"running_var": it["running_mean"]},
    "share memory with input": lambda it: {"running_mean": it["input"][0, :, 0]},
    "share memory with itself": lambda _: {"running_mean": torch.zeros(1).expand(3)},
    "epsilon must be": lambda _: {"eps": -1.0},
    "momentum must be": lambda _: {"momentum": float("nan")},
    "slope must be": lambda _: {"activation": "leaky_relu", "negative_slope": -1.0},
    "activation must be": lambda _: {"activation": "tanh"},
    r"residual must broadcast .*\(4, 3, 5\)": lambda _: {"residual": torch.ones(4, 3, 2)},
    r"mask must broadcast .*\(4, 5\)": lambda _: {"mask": torch.ones(5, 4, dtype=torch.bool)},
    "mask must hold bools or integers": lambda _: {"mask": torch.ones(4, 5)},
    "backend must be one of": lambda _: {"backend": "fastest"},
    "input is on meta": lambda it: {"backend": "native", "input": it["input"].to("meta")},
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_their_cause(message):
    call = arguments()
    call |= REFUSED[message](call)
    running = [call[name] for name in ("running_mean", "running_var") if call[name] is not None]
    before = [it.clone() for it in running]
    with pytest.raises(batchnorm.Error, match=message):
        batch_norm(**call)
    assert all(map(torch.equal, running, before))


TENSORS = ["input", "running_mean", "running_var", "weight", "bias", "residual", "mask"]


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("value", [[1.0, 2.0, 3.0], torch.ones(3).numpy()], ids=["list", "array"])
def test_what_is_not_a_tensor(name, value):
    with pytest.raises(TypeError, match=f"{name} must be a tensor"):
        batch_norm(**arguments() | {name: value})


@pytest.mark.parametrize("name", ["training", "momentum", "eps", "negative_slope", "backend"])
def test_an_option_of_the_wrong_type(name):
    with pytest.raises(TypeError):
        batch_norm(**arguments() | {name: [1.0]})


FAULTS = {
    "length": lambda tensor: tensor[:2],
    "type": lambda tensor: tensor.to(torch.int32),
    "precision": lambda tensor: tensor.double(),
    "device": lambda tensor: tensor.to("meta"),
}


# PyTorch's operators would convert these.
CONVERTED = {("residual", "type"), ("residual", "precision"), ("mask", "type")}


@pytest.mark.parametrize(
    ("name", "fault"), [it for it in itertools.product(TENSORS[1:], FAULTS) if it not in CONVERTED]
)
def test_each_tensor_is_checked_against_the_input(name, fault):
    extras = {"residual": torch.ones(4, 3, 5), "mask": torch.ones(4, 5, dtype=torch.bool)}
    for training, records in itertools.product((True, False), repeat=2):
        call = arguments() | extras | {"training": training}
        call["input"].requires_grad_(records)
        with pytest.raises(batchnorm.Error, match=f"^{name} "):
            batch_norm(**call | {name: FAULTS[fault](call[name])})


@pytest.mark.parametrize("updated", ["running_mean", "running_var"])
@pytest.mark.parametrize("other", ["input", "weight", "bias", "residual", "mask"])
def test_a_running_statistic_must_not_alias(updated, other):
    extras = {"residual": torch.ones(4, 3, 5), "mask": torch.ones(4, 5, dtype=torch.bool)}
    call = arguments() | extras
    call[updated] = call[other].flatten().view(torch.float32)[-3:]
    before = call[other].clone()
    with pytest.raises(batchnorm.Error, match=f"{updated} .* share memory with {other}"):
        batch_norm(**call)
    assert torch.equal(call[other], before)


def test_the_counter_must_not_alias():
    layer = BatchNorm1d(4)
    layer.num_batches_tracked = layer.running_var.view(torch.int64)[1]
    with pytest.raises(batchnorm.Error, match=r"num_batches_tracked .* with running_var"):
        layer(torch.randn(5, 4))


def test_statistics_that_need_gradients_get_the_stock_error():
    with pytest.raises(RuntimeError, match="not differentiable"):
        batch_norm(**arguments() | {"running_mean": torch.zeros(3, requires_grad=True)})


def test_a_lazy_copy_is_not_written_through():
    original = torch.ones(3)
    lazy = {name: torch._lazy_clone(original) for name in ("running_mean", "running_var")}
    batch_norm(**arguments() | lazy)
    assert torch.equal(original, torch.ones(3))
    assert not torch.equal(*lazy.values())


def test_backward_checks_what_has_changed_since_forward():
    call = arguments()
    call["weight"].requires_grad_()
    y = batch_norm(**call)
    without_storage(call["input"])
    with pytest.raises(batchnorm.Error, match="its storage holds 0"):
        y.sum().backward()
