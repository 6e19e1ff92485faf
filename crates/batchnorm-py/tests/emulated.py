"""The route of CUDA tensors, on the emulated GPU. `test_cuda.py` runs this in a process of its own.

PyTorch has no GPU here, so CPU tensors that lie in the emulator's memory are made to say that they
are on a GPU. Our extension and our CUDA kernels run as they ship.
"""

import ctypes
import logging
import math

import batchnorm
import pytest
import torch
from batchnorm.torch import SyncBatchNorm, _private, batch_norm
from batchnorm.torch._layers import ranks
from batchnorm.torch._operator import call, cuda
from support import FORMATS, operators, reference
from torch.testing import assert_close


class Driver:
    """The emulator's `libcuda`, with a context and one stream."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent_v2", self.make("cuDevicePrimaryCtxRetain", 0))
        self.stream = self.make("cuStreamCreate", 1)

    def call(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0, name

    def make(self, name, *arguments):
        handle = ctypes.c_void_p()
        self.call(name, ctypes.byref(handle), *arguments)
        return handle


# The addresses of the emulator's allocations.
allocations = set()


def is_on_gpu(tensor):
    return tensor.untyped_storage().data_ptr() in allocations


def allocate(size, stride, dtype):
    length = max(1, math.prod(size)) * dtype.itemsize
    allocations.add(address := driver.make("cuMemAlloc_v2", ctypes.c_size_t(length)).value)
    flat = torch.frombuffer((ctypes.c_char * length).from_address(address), dtype=dtype)
    return torch.empty(0, dtype=dtype).set_(flat.untyped_storage(), 0, size, stride)


def new_empty_strided(tensor, size, stride, dtype=None):
    assert is_on_gpu(tensor)
    return allocate(size, stride, dtype or tensor.dtype)


def upload(tensor):
    return allocate(tensor.shape, tensor.stride(), tensor.dtype).copy_(tensor)


def download(tensors):
    return [it.detach().double() for it in tensors]


AS_IF_ON_A_GPU = {
    "clone": lambda it: upload(it) if is_on_gpu(it) else torch.clone(it),
    "get_device": lambda _: 0,
    "is_cpu": property(lambda it: not is_on_gpu(it)),
    "is_cuda": property(is_on_gpu),
    "new_empty_strided": new_empty_strided,
}


@pytest.fixture(autouse=True, scope="module")
def _emulator():
    global driver
    driver = Driver()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_private, "current_stream", lambda _: driver.stream.value)
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(cuda, "load_nvrtc", lambda: None)
        patch.setattr(cuda, "MIN_ELEMENTS", 100)
        for name, value in AS_IF_ON_A_GPU.items():
            patch.setattr(torch.Tensor, name, value)
        yield


def assert_right(run, form, dtype, *, training=True, activation=None, adds=False, masks=False):
    """`run` takes the arguments of `batch_norm`."""
    x, residual, dy = (torch.randn(3, 16, 4, 4).to(dtype, memory_format=form) for _ in range(3))
    weight, bias, mean, variance = torch.rand(4, 16) + 0.5
    mask = torch.rand(3, 4, 4) < 0.7 if masks else None
    own = [it.clone().requires_grad_() for it in (x, weight, bias, residual)[: 3 + adds]]
    leaves, running = (
        [upload(it.detach()).requires_grad_() for it in own],
        (upload(mean), upload(variance)),
    )
    with operators() as ran:
        extras = {"residual": leaves[3] if adds else None, "mask": upload(mask) if masks else None}
        y = run(leaves[0], *running, *leaves[1:3], training, activation=activation, **extras)
        actual = [y, *torch.autograd.grad(y, leaves, upload(dy)), *running]
    assert not ran["native_batch_norm"]
    assert y.is_contiguous(memory_format=form)

    given = None if training else (mean, variance)
    extras = {"activation": activation, "residual": own[3] if adds else None, "mask": mask}
    y, *batch = reference(*own[:3], given=given, **extras)
    blended = [0.9 * old + 0.1 * new for old, new in zip((mean, variance), batch, strict=True)]
    expected = [y, *torch.autograd.grad(y, own, dy.double()), *(given or blended)]
    for ours, right in zip(download(actual), download(expected), strict=True):
        bound = (2e-5 if dtype == torch.float32 else 2e-2) * right.abs().max().item()
        assert_close(ours, right, rtol=0, atol=bound)


@pytest.mark.parametrize("keeps_relu_mask", [False, True])
def test_training_with_an_add_and_a_relu(monkeypatch, keeps_relu_mask):
    monkeypatch.setattr(cuda, "KEEPS_RELU_MASK", keeps_relu_mask)
    assert_right(batch_norm, FORMATS[1], torch.bfloat16, activation="relu", adds=True)


def test_a_relu_keeps_no_more_than_stock_unless_asked_to(monkeypatch):
    def kept_bytes():
        x = upload(torch.randn(64, 4, 8, 8)).requires_grad_()
        y = batch_norm(x, None, None, training=True, activation="relu")
        kept = [it for it in y.grad_fn.saved_tensors if it is not None]
        return sum(it.nbytes for it in kept) - x.nbytes - y.nbytes

    statistics = 4 * 4 * 4
    assert kept_bytes() == statistics
    monkeypatch.setattr(cuda, "KEEPS_RELU_MASK", True)
    assert kept_bytes() == statistics + 64 * 4 * 8 * 8 // 4


def test_given_statistics():
    assert_right(batch_norm, FORMATS[0], torch.float32, training=False, activation="hardswish")


def test_a_mask():
    assert_right(batch_norm, FORMATS[0], torch.float32, masks=True)


def test_a_warm_call_can_be_captured_on_the_current_stream():
    x, mean, variance = map(upload, (torch.randn(3, 16, 4, 4), torch.zeros(16), torch.ones(16)))
    expected = download([batch_norm(x, mean.clone(), variance.clone(), training=True)])
    # The emulator refuses to allocate during a capture, which PyTorch's allocator takes care of.
    spares = [allocate([1 << 16], [1], torch.uint8) for _ in range(2)]

    def from_spares(self, size, stride, dtype=None):
        return spares.pop().view(dtype or self.dtype).as_strided(size, stride)

    driver.call("cuStreamBeginCapture_v2", driver.stream, 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty_strided", from_spares)
        y = batch_norm(x, mean, variance, training=True)
    graph = ctypes.c_void_p()
    driver.call("cuStreamEndCapture", driver.stream, ctypes.byref(graph))
    assert not mean.any()
    replay = driver.make("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
    driver.call("cuGraphLaunch", replay, driver.stream)
    assert_close(
        download([y, mean]), [*expected, 0.1 * download([x])[0].mean((0, 2, 3))], rtol=0, atol=1e-6
    )


def test_a_tiny_tensor_goes_to_stock():
    with operators() as ran:
        batch_norm(upload(torch.randn(3, 16)), None, None, training=True)
    assert ran["native_batch_norm"]


def test_a_refusal_goes_to_stock_and_is_logged_once(monkeypatch, caplog):
    x = upload(torch.randn(3, 16, 4, 4))
    with pytest.raises(batchnorm.Unsupported, match="native"):
        batch_norm(x, None, None, training=True, backend="native")
    monkeypatch.setenv("BATCHNORM_BACKEND", "native")
    call.context.cache_clear()
    with caplog.at_level(logging.WARNING, "batchnorm"):
        for _ in range(2):
            assert_close(batch_norm(x, None, None, training=True), reference(x)[0].float())
    call.context.cache_clear()
    assert len(caplog.messages) == 1


def test_two_synchronised_ranks_that_hold_the_same_shard(monkeypatch):
    def all_gather(everyone, own, group):
        for it in everyone:
            it.copy_(own)

    monkeypatch.setattr(ranks.distributed, "get_world_size", lambda _: 2)
    monkeypatch.setattr(ranks.distributed, "all_gather", all_gather)
    monkeypatch.setattr(SyncBatchNorm, "peers", lambda _: "both")

    def run(x, mean, variance, weight, bias, training, *, activation, residual, mask):
        layer = SyncBatchNorm(16, backend="cuda")
        layer._parameters.update(weight=weight, bias=bias)
        layer._buffers.update(
            running_mean=mean,
            running_var=upload(variance),
            num_batches_tracked=upload(layer.num_batches_tracked),
        )
        layer.activation, before = activation, variance.data.clone()
        y = layer(x, residual=residual)
        assert layer.num_batches_tracked == 1
        # Twice the values have a smaller correction for bias: 96/95 in place of 48/47.
        variance.data.copy_(0.9 * before + (layer.running_var - 0.9 * before) * 95 / 94)
        return y

    assert_right(run, FORMATS[0], torch.float32, activation="relu", adds=True)
