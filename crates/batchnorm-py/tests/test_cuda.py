"""CUDA tensors: on a GPU if there is one, and on the emulated one."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import batchnorm.torch as bn
import pytest
import torch
from batchnorm.torch._operator import cuda
from support import ACTIVATIONS, FORMATS, operators, randomized, reference, step
from torch import distributed, nn
from torch.nn import functional
from torch.testing import assert_close

# The emulator comes first, so that our backend finds it under the names of NVIDIA's libraries.
# PyTorch links to two of those, and gets the real ones' symbols from the global scope.
ON_THE_EMULATOR = """
import ctypes, glob, nvidia, sys
ctypes.CDLL(sys.argv[1]).install()
for name in ("libcudnn.so.9", "libnvrtc.so.??"):
    ctypes.CDLL(*glob.glob(f"{nvidia.__path__[0]}/*/lib/{name}"), ctypes.RTLD_GLOBAL)
import pytest
sys.exit(pytest.main(["--quiet", sys.argv[2]]))
"""


def test_on_the_emulator():
    if (library := os.environ.get("BATCHNORM_EMULATOR")) is None:
        pytest.skip("BATCHNORM_EMULATOR is not set, as `cargo xtask test` sets it on Linux")
    pytest.importorskip("nvidia.cudnn", reason="this PyTorch was not built for CUDA")
    tests = Path(__file__).with_name("emulated.py")
    subprocess.run([sys.executable, "-c", ON_THE_EMULATOR, library, tests], check=True)


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch was not built for CUDA")
@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA backend needs Linux")
def test_nvrtc_is_found_in_pytorchs_packages():
    cuda.load_nvrtc()
    assert "/libnvrtc-builtins.so" in Path("/proc/self/maps").read_text()


# The rehearsal of the GPU report names the CPU, to find slips in these tests themselves.
DEVICE = os.environ.get("BATCHNORM_TEST_DEVICE", "cuda")
BACKEND = "cuda" if DEVICE == "cuda" else "native"

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def on_a_gpu(test):
    return pytest.mark.cuda(needs_cuda(test) if DEVICE == "cuda" else test)


SHAPE = 16, 32, 16, 16


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(32, 32, 1, bias=False), nn.BatchNorm2d(32)

    def forward(self, x):
        return functional.relu(self.bn(self.conv(x)).add_(x), inplace=True)


def pair(dtype=torch.float64, depth=2):
    stock = randomized(nn.Sequential(*(Residual() for _ in range(depth)))).to(DEVICE, dtype)
    return bn.convert(copy.deepcopy(stock), fuse=True), stock, torch.randn(SHAPE).to(DEVICE, dtype)


@on_a_gpu
@pytest.mark.parametrize(
    ("activation", "dtype", "form", "masks"),
    [
        (name, (torch.float32, torch.bfloat16, torch.float16)[i % 3], FORMATS[i % 2], i == 3)
        for i, name in enumerate(ACTIVATIONS)
    ],
)
def test_the_function_matches_the_reference(activation, dtype, form, masks):
    # They are drawn on the CPU, so that no device has a value nearer to a kink than another has.
    x, residual, dy = (torch.randn(SHAPE).to(DEVICE, dtype, memory_format=form) for _ in range(3))
    # A half-precision output that rounds to 6 is on ReLU6's flat side, unlike the reference's.
    size = 0.25 if activation == "relu6" else 2
    weight, bias = (torch.randn(SHAPE[1]).mul(size).to(DEVICE) for _ in range(2))
    mask = (torch.rand(x[:, 0].shape) < 0.7).to(DEVICE) if masks else None
    leaves = [it.requires_grad_() for it in (x, weight, bias, residual)]
    extras = {"activation": activation, "residual": residual, "mask": mask}
    with operators() as ran:
        y = bn.batch_norm(x, None, None, weight, bias, True, **extras)
        ours = y, *torch.autograd.grad(y, leaves, dy)
    assert not ran["batch_norm"]
    y = reference(x, weight, bias, **extras)[0]
    for actual, right in zip(ours, (y, *torch.autograd.grad(y, leaves, dy.double())), strict=True):
        bound = 1e-4 if dtype == torch.float32 else 2e-2
        assert (actual.double() - right).norm() <= bound * right.double().norm()


@on_a_gpu
@pytest.mark.parametrize("keeps_relu_mask", [False, True])
def test_a_converted_model_on_another_stream(monkeypatch, keeps_relu_mask):
    monkeypatch.setattr(cuda, "KEEPS_RELU_MASK", keeps_relu_mask)
    (ours, stock, x), device = pair(), torch.get_device_module(DEVICE)
    stream = device.Stream()
    stream.wait_stream(device.current_stream())
    with device.stream(stream):
        for mode in (True, False):
            assert_close(step(ours.train(mode), x), step(stock.train(mode), x))
            assert {it[1:3] for it in bn.summary(ours, x)} == {(("add", "relu"), BACKEND)}
    device.synchronize()


@on_a_gpu
def test_autocast():
    ours, stock, x = pair(torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_close(ours(x.bfloat16()), stock(x.bfloat16()), rtol=0.05, atol=0.1)
        assert {it[1:3] for it in bn.summary(ours, x.bfloat16())} == {(("add", "relu"), BACKEND)}


@on_a_gpu
@needs_cuda
def test_no_wait_on_the_host():
    ours, _, x = pair()
    ours(x).square().sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours(x).square().sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@on_a_gpu
@needs_cuda
def test_a_cuda_graph():
    ours, stock, x = pair()
    graphed = torch.cuda.make_graphed_callables(ours, (x.clone().requires_grad_(),))
    graphed.load_state_dict(stock.state_dict())
    for _ in range(2):
        with operators() as ran:
            replayed = step(graphed, x)
        assert not ran["convolution"]
        assert_close(replayed, step(stock, x))


@on_a_gpu
@needs_cuda
def test_memory_is_stocks_but_for_one_gradient_of_a_residual():
    def measure(model):
        model(x).square().sum().backward()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss = model(x).square().sum()
        kept = torch.cuda.memory_allocated() - before
        loss.backward()
        return kept, torch.cuda.max_memory_allocated() - before

    *models, x = pair(depth=8)
    (kept, peak), (stocks_kept, stocks_peak) = map(measure, models)
    # It has room for per-channel arrays, and not for one ReLU mask.
    slack = x.nbytes // 32
    assert kept <= stocks_kept + slack
    assert peak <= stocks_peak + x.nbytes + slack


def synchronized_rank(rank, store):
    distributed.init_process_group("gloo", store, world_size=2, rank=rank)
    torch.manual_seed(0)
    ours, stock, x = pair()
    bn.SyncBatchNorm.convert_sync_batchnorm(ours, backend=BACKEND)
    # DDP averages the gradients only while it lives.
    parallel = nn.parallel.DistributedDataParallel(ours)
    parallel(x.chunk(2)[rank]).sin().mean().backward()
    stock(x).sin().mean().backward()
    assert_close(ours.state_dict(), stock.state_dict())
    assert_close(*([it.grad for it in model.parameters()] for model in (ours, stock)))
    distributed.destroy_process_group()


@on_a_gpu
def test_two_synchronised_ranks_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(synchronized_rank, ((tmp_path / "store").as_uri(),), 2)


@on_a_gpu
@pytest.mark.parametrize("backend", ["batchnorm", "inductor"])
def test_compile(backend):
    ours, stock, x = pair()
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    assert_close(step(ours, x, compiled), step(stock, x))
    with operators() as ran:
        compiled(x.requires_grad_())
    assert ran["batchnorm::forward"] == (2 if backend == "batchnorm" else 0)


@on_a_gpu
@needs_cuda
def test_a_green_context_with_too_few_multiprocessors_for_the_grid():
    x = torch.randn(64, 8, 128, 128, device=DEVICE)
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=x.get_device())
    green.set_context()
    try:
        y = bn.batch_norm(x + 1, None, None, training=True, backend=BACKEND) - 1
    finally:
        green.pop_context()
    assert_close(y + 1, reference(x)[0].float())
