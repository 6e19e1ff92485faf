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


def on_a_gpu(test):
    skip = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
    return pytest.mark.cuda(skip(test))


SHAPE = 16, 32, 16, 16


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(32, 32, 1, bias=False), nn.BatchNorm2d(32)

    def forward(self, x):
        return functional.relu(self.bn(self.conv(x)).add_(x), inplace=True)


def pair(dtype=torch.float64):
    stock = randomized(nn.Sequential(Residual(), Residual())).to("cuda", dtype)
    x = torch.randn(SHAPE, device="cuda", dtype=dtype)
    return bn.convert(copy.deepcopy(stock), fuse=True), stock, x


@on_a_gpu
@pytest.mark.parametrize(
    ("activation", "dtype", "form", "masks"),
    [
        (name, (torch.float32, torch.bfloat16, torch.float16)[i % 3], FORMATS[i % 2], i == 3)
        for i, name in enumerate(ACTIVATIONS)
    ],
)
def test_the_function_matches_the_reference(activation, dtype, form, masks):
    x, residual, dy = (torch.randn(SHAPE).to("cuda", dtype, memory_format=form) for _ in range(3))
    weight, bias = torch.rand(2, SHAPE[1], device="cuda") / 4
    mask = torch.rand_like(x[:, 0]) < 0.7 if masks else None
    leaves = [it.requires_grad_() for it in (x, weight, bias, residual)]
    extras = {"activation": activation, "residual": residual, "mask": mask}
    with operators() as ran:
        ours = bn.batch_norm(x, None, None, weight, bias, True, **extras)
    assert not ran["batch_norm"]
    results = [
        (y, *torch.autograd.grad(y, leaves, dy.to(y.dtype)))
        for y in (ours, reference(x, weight, bias, **extras)[0])
    ]
    for actual, right in zip(*results, strict=True):
        bound = 1e-4 if dtype == torch.float32 else 2e-2
        assert (actual - right).norm() <= bound * right.norm()


@on_a_gpu
def test_a_converted_model_on_another_stream():
    ours, stock, x = pair()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for mode in (True, False):
            assert_close(step(ours.train(mode), x), step(stock.train(mode), x))
            assert {it[1:3] for it in bn.summary(ours, x)} == {(("add", "relu"), "cuda")}


@on_a_gpu
def test_autocast_and_no_wait_on_the_host():
    ours, stock, x = pair(torch.float32)
    with torch.autocast("cuda", torch.bfloat16):
        assert_close(ours(x.bfloat16()), stock(x.bfloat16()), rtol=0.05, atol=0.1)
        ours(x.bfloat16()).sum().backward()
        torch.cuda.set_sync_debug_mode("error")
        try:
            ours(x.bfloat16()).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@on_a_gpu
def test_a_cuda_graph():
    ours, stock, x = pair()
    graphed = torch.cuda.make_graphed_callables(ours, (x.clone().requires_grad_(),))
    graphed.load_state_dict(stock.state_dict())
    for _ in range(2):
        assert_close(step(graphed, x), step(stock, x))


@on_a_gpu
@pytest.mark.parametrize("backend", ["inductor", "batchnorm"])
def test_compile(backend):
    ours, stock, x = pair()
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    assert_close(step(ours, x, compiled), step(stock, x))
    with operators() as ran:
        compiled(x.requires_grad_())
    assert ran["batchnorm::forward"] == (2 if backend == "batchnorm" else 0)


@on_a_gpu
def test_peak_memory_is_stocks_and_the_relu_masks():
    peaks = []
    *models, x = pair(torch.float32)
    for model in models:
        model(x).sum().backward()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(x).sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[0] <= peaks[1] + 2 * x.numel() // 8


def synchronized_rank(rank, store):
    distributed.init_process_group("gloo", store, world_size=2, rank=rank)
    torch.manual_seed(0)
    ours, stock, x = pair()
    bn.SyncBatchNorm.convert_sync_batchnorm(ours, backend="cuda")
    nn.parallel.DistributedDataParallel(ours)(x.chunk(2)[rank]).sin().mean().backward()
    stock(x).sin().mean().backward()
    assert_close(ours.state_dict(), stock.state_dict())
    assert_close(*([it.grad for it in model.parameters()] for model in (ours, stock)))


@on_a_gpu
def test_two_synchronised_ranks_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(synchronized_rank, ((tmp_path / "store").as_uri(),), 2)
