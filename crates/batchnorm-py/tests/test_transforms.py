"""Converted models under PyTorch's transforms, compiler and exporters."""

import copy

import batchnorm.torch as bn
import pytest
import torch
import torch._dynamo.testing
from batchnorm.torch._operator import dispatch
from support import ACTIVATIONS, FORMATS, jit, operators, randomized, step
from timm.layers import BatchNormAct2d
from torch import func, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torchvision.models.resnet import BasicBlock
from torchvision.ops import FrozenBatchNorm2d


@pytest.fixture
def models(monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_COMPILED_ELEMENTS", 0)
    torch.compiler.reset()
    layers = BasicBlock(4, 4), BatchNormAct2d(4, act_layer=nn.SiLU), FrozenBatchNorm2d(4)
    stock = randomized(nn.Sequential(*layers).double())
    return bn.convert(copy.deepcopy(stock), fuse=True), stock


@pytest.fixture
def x():
    return torch.randn(3, 4, 5, 6, dtype=torch.float64)


TRANSFORMS = {
    "grad": lambda model, x: func.grad(lambda x: model(x).sin().sum())(x),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),)),
    "vmap": lambda model, x: func.vmap(model)(torch.stack([x, x.cos()])),
    "jacrev": lambda model, x: func.jacrev(lambda x: model(x).sin().sum((0, 2, 3)))(x),
    "functionalize": lambda model, x: func.functionalize(model)(x),
    "per-sample gradients": lambda model, x: func.vmap(
        func.grad(lambda weights, x: func.functional_call(model, weights, x[None]).sin().sum()),
        in_dims=(None, 0),
    )(dict(model.named_parameters()), x),
    "make_fx": lambda model, x: make_fx(model)(x)(x.cos()),
    "script": lambda model, x: jit("script")(model)(x),
    "trace": lambda model, x: jit("trace")(model, x)(x.cos()),
    "fx": lambda model, x: fx.symbolic_trace(model)(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("statistics", ["running", "batch"])
@pytest.mark.filterwarnings("ignore")
def test_transforms(models, x, name, statistics):
    for model in models:
        func.replace_all_batch_norm_modules_(model) if statistics == "batch" else model.eval()
    assert_close(*(TRANSFORMS[name](model, x) for model in models))


COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)]


@pytest.mark.parametrize("backend", [*COMPILERS, pytest.param("batchnorm", marks=pytest.mark.full)])
@pytest.mark.parametrize("form", FORMATS)
def test_compile_has_our_kernels_in_training_alone(models, x, backend, form):
    ours, stock = models
    compiled, x = torch.compile(ours, fullgraph=True, backend=backend), x.to(memory_format=form)
    # The second batch size makes it compile for any.
    for training, batch in ((True, x), (True, x[1:]), (False, x)):
        expected = step(stock.train(training), batch)
        assert_close(step(ours.train(training), batch, compiled), expected)
    for training, count in ((True, 3 if backend == "batchnorm" else 1), (False, 0)):
        with operators() as ran:
            step(ours.train(training), x, compiled)
        assert (ran["batchnorm::forward"], ran["batchnorm::backward"]) == (count, count)


@pytest.mark.parametrize(("first", "count"), [(2, 0), (64, 1)])
def test_compile_leaves_a_small_layer_to_inductor_and_does_not_recompile_for_size(first, count):
    torch.compiler.reset()
    stock = nn.Sequential(BatchNormAct2d(4))
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    ours = bn.convert(copy.deepcopy(stock))
    compiled = torch.compile(ours, backend=counter, dynamic=True)
    frames = set()
    for batch in (first, 3, 65):
        x = torch.randn(batch, 4, 32, 32)
        with operators() as ran:
            actual = step(ours, x, compiled)
        assert_close(actual, step(stock, x), rtol=1e-3, atol=1e-3)
        frames.add(counter.frame_count)
    assert (ran["batchnorm::forward"], len(frames)) == (count, 1)


@pytest.mark.parametrize("is_converted", [False, True])
def test_our_backend_fuses_and_then_calls_inductor(models, x, monkeypatch, is_converted):
    graphs, stock = [], models[1]
    model = models[0] if is_converted else copy.deepcopy(stock)

    def inductor(module, example_inputs):
        graphs.append(module.code)
        return torch._dynamo.lookup_backend("aot_eager")(module, example_inputs)

    monkeypatch.setattr(bn._private, "inductor", lambda *_: inductor)
    compiled = torch.compile(model, backend="batchnorm", fullgraph=True)
    for mode in (True, False):
        assert_close(step(model.train(mode), x, compiled), step(stock.train(mode), x))
    assert ["functional.relu" in it for it in graphs] == [False, True]
    assert [it.count("functional.batch_norm(") for it in graphs] == [is_converted, 3 + is_converted]


def test_many_converted_models_compile_as_often_as_stock_ones(x):
    counts = []
    for convert in (lambda it: bn.convert(it, fuse=True), lambda it: it):
        torch.compiler.reset()
        counter = torch._dynamo.testing.CompileCounter()
        for _ in range(10):
            block = convert(BasicBlock(4, 4).double())
            block.compile(backend=counter)
            block(x)
            torch.compile(convert(BasicBlock(4, 4).double()), backend=counter)(x)
        counts.append(counter.frame_count)
    assert counts == [1, 1]


@pytest.mark.parametrize("backend", COMPILERS)
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_compile_with_a_residual_and_a_mask(backend, activation):
    torch.compiler.reset()
    layer = randomized(bn.BatchNorm1d(4, activation=activation))
    twin, x, mask = copy.deepcopy(layer), torch.randn(3, 4, 5), torch.rand(3, 5) < 0.7
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    assert_close(
        step(layer, x, lambda x: compiled(x, residual=x.sin(), mask=mask)),
        step(twin, x, lambda x: twin(x, residual=x.sin(), mask=mask)),
    )


def test_compile_with_a_cumulative_average():
    torch.compiler.reset()
    ours, stock = bn.BatchNorm1d(4, momentum=None), nn.BatchNorm1d(4, momentum=None)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for x in torch.randn(3, 6, 4):
        assert_close(step(ours, x, compiled), step(stock, x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_stock_operators(models, x, strict):
    ours, stock = (model.eval() for model in models)
    program = torch.export.export(ours, (x,), strict=strict)
    assert not any(str(node.target).startswith("batchnorm") for node in program.graph.nodes)
    assert_close(program.module()(x.cos()), stock(x.cos()))


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_onnx(models, x, tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    ours, stock = (model.float().eval() for model in models)
    ours.extend(bn.BatchNorm2d(4, activation=name).eval() for name in ACTIVATIONS)
    path, x = str(tmp_path / "model.onnx"), x.float()
    torch.onnx.export(ours, (x.cos(),), path, input_names=["x"], dynamo=dynamo)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    expected = stock(x)
    for activation in ACTIVATIONS.values():
        expected = activation(nn.BatchNorm2d(4).eval()(expected))
    assert_close(torch.from_numpy(y), expected, rtol=1e-4, atol=1e-4)
