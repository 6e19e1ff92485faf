"""The contenders that run in PyTorch. `src/harness/process.rs` describes the protocol."""

import json
import mmap
import os
import resource
import sys
import time
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

Json = dict[str, Any]
Call = Callable[[], object]

DTYPES = {"f32": torch.float32, "f64": torch.float64, "f16": torch.float16, "bf16": torch.bfloat16}
TENSORS = {"x", "residual", "y", "dy", "dx", "dresidual"}
EPSILON = 1e-5
MOMENTUM = 0.1
GRADIENTS = ("dx", "dscale", "dshift", "dresidual")
ALL_GRADIENTS = [True, True, True]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda z: z,
    "relu": torch.relu_,
    "add_relu": torch.relu_,
    "silu": nn.SiLU(),
    "hardswish": nn.Hardswish(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "mish": nn.Mish(),
}

# glibc cannot fit an aligned block into the hole that one of the same size has left, so the heap
# grows for the first few calls on a new size, and they take many times as long. A burst with more
# page faults than this is run again, though only so often in a turn.
STRAY_FAULTS = 32
RETRIES = 16 if "MALLOC_MMAP_MAX_" in os.environ else 0

batch_norm_backward = torch.ops.aten.native_batch_norm_backward.default
relu_backward = torch.ops.aten.threshold_backward.grad_input
compile_static = partial(torch.compile, dynamic=False, fullgraph=True)


def arrange(flat: Tensor, row: Json) -> Tensor:
    """Views a buffer in the row's shape and layout, in the form that PyTorch runs fastest."""
    batch, channels, *plane = row["shape"]
    # With one channel or no plane, both layouts are the same memory.
    if row["layout"] == "channels_first" or channels == 1 or not plane:
        return flat.view(row["shape"])
    # The channels-last kernels take only ranks 4 and 5.
    if len(plane) not in (2, 3):
        plane = [1, flat.numel() // (batch * channels)]
    return flat.view(batch, *plane, channels).movedim(-1, 1)


class Contender:
    """The calls of one layer, on its buffers."""

    def __init__(self, row: Json, memory: dict[str, Tensor]) -> None:
        self.row, self.relu = row, row["epilogue"] != "none"
        self.buffers = {
            name: arrange(flat, row) if name in TENSORS else flat for name, flat in memory.items()
        }
        # The outputs that PyTorch allocates. Each layer keeps its own, as every contender does.
        self.allocated: dict[str, Tensor] = {}
        self.saved: list[Any] = [torch.empty_like(memory["scale"]) for _ in range(2)]

    @staticmethod
    def accepts(row: Json, device: str) -> bool:
        plain = "variation" not in row and row["layout"].startswith("channels_")
        return plain and row["epilogue"] in ("none", "relu", "add_relu")

    def bind(self, name: str) -> Call:
        """Binds a pass, so that timing it looks nothing up."""
        training = name in ("forward", "backward")
        prefix = "running_" if training else ""
        statistics = self.buffers[prefix + "mean"], self.buffers[prefix + "variance"]
        bind = self.backward if name.endswith("backward") else self.forward
        return bind(*statistics, training=training)

    def forward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        raise NotImplementedError

    def backward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        raise NotImplementedError

    def publish(self) -> None:
        for name, tensor in self.allocated.items():
            self.buffers[name].detach().copy_(tensor.detach())


class Native(Contender):
    """`native_batch_norm` and its backward, with the add and the ReLU in place."""

    def forward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        x, y, scale, shift = (self.buffers[name] for name in ("x", "y", "scale", "shift"))
        residual, relu, out = self.buffers.get("residual"), self.relu, (y, *self.saved)

        def call() -> None:
            torch.native_batch_norm(
                x, scale, shift, mean, variance, training, MOMENTUM, EPSILON, out=out
            )
            if residual is not None:
                y.add_(residual)
            if relu:
                y.relu_()

        return call

    def backward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        x, y, dy, scale = (self.buffers[name] for name in ("x", "y", "dy", "scale"))
        relu, allocated = self.relu, self.allocated
        saved = self.saved if training else (None, None)
        # The gradient behind the ReLU is the residual's. Without one, the buffer of dx holds it.
        masked = self.buffers.get("dresidual", self.buffers["dx"]) if relu else dy

        def call() -> None:
            # Freed first, so that the same memory comes back.
            allocated.clear()
            if relu:
                relu_backward(dy, y, 0, grad_input=masked)
            allocated["dx"], allocated["dscale"], allocated["dshift"] = batch_norm_backward(
                masked, x, scale, mean, variance, *saved, training, EPSILON, ALL_GRADIENTS
            )

        return call


class Eager(Contender):
    """The kernel that `nn.BatchNorm2d` picks, cuDNN's or PyTorch's, then the add and the ReLU."""

    def forward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        inputs = *(self.buffers[name] for name in ("x", "scale", "shift")), mean, variance
        residual, activate = self.buffers.get("residual"), ACTIVATIONS[self.row["epilogue"]]

        def call() -> None:
            y, *self.saved = torch._batch_norm_impl_index(
                *inputs, training, MOMENTUM, EPSILON, True
            )
            self.allocated["y"] = activate(y if residual is None else y.add_(residual))

        return call

    def backward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        x, dy, scale = (self.buffers[name] for name in ("x", "dy", "scale"))
        masked = self.buffers.get("dresidual", self.buffers["dx"]) if self.relu else dy
        operator = torch.ops.aten._batch_norm_impl_index_backward.default

        def call() -> None:
            *saved, reserve, kernel = self.saved
            if self.relu:
                relu_backward(dy, self.allocated["y"], 0, grad_input=masked)
            inputs = x, masked, scale, mean, variance, *saved
            gradients = operator(kernel, *inputs, training, EPSILON, ALL_GRADIENTS, reserve)
            self.allocated.update(zip(GRADIENTS, gradients, strict=False))

        return call


class Compiled(Contender):
    """The same through `torch.compile`. On the CPU that is too slow for more than a few rows."""

    @staticmethod
    def accepts(row: Json, device: str) -> bool:
        few = (row["group"], row["epilogue"]) == ("resnet50", "none")
        return Contender.accepts(row, device) and (few or device != "host")

    def forward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        inputs = *(self.buffers[name] for name in ("x", "scale", "shift")), mean, variance
        # Unlike `native_batch_norm`, this form declares that it updates the running statistics.
        operator = torch.ops.aten._native_batch_norm_legit.default
        residual, relu = self.buffers.get("residual"), self.relu

        @compile_static
        def compiled(residual: Tensor | None, *inputs: Tensor) -> list[Tensor]:
            y, *saved = operator(*inputs, training, MOMENTUM, EPSILON)
            y = y if residual is None else y + residual
            return [y.relu() if relu else y, *saved]

        def call() -> None:
            self.allocated.pop("y", None)
            self.allocated["y"], *self.saved = compiled(residual, *inputs)

        return call

    def backward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        inputs = *(self.buffers[name] for name in ("dy", "x", "scale")), mean, variance
        relu, adds = self.relu, "dresidual" in self.buffers
        names = GRADIENTS[: 3 + adds]

        @compile_static
        def compiled(y: Tensor, dy: Tensor, *rest: Tensor) -> list[Tensor]:
            masked = torch.where(y > 0, dy, 0) if relu else dy
            gradients = batch_norm_backward(masked, *rest, training, EPSILON, ALL_GRADIENTS)
            return [*gradients, masked] if adds else [*gradients]

        def call() -> None:
            for name in names:
                self.allocated.pop(name, None)
            gradients = compiled(self.allocated["y"], *inputs, *self.saved)
            self.allocated.update(zip(names, gradients, strict=True))

        return call


class CudnnGraph(Contender):
    """cuDNN's graph API, in the plan that its heuristics pick, with the add and the ReLU fused."""

    def __init__(self, row: Json, memory: dict[str, Tensor]) -> None:
        super().__init__(row, memory)
        x = self.buffers["x"]
        own = {"batch_mean": self.saved[0], "inverse": self.saved[1]}
        self.tensors = {
            name: it if name in TENSORS else it.view(1, -1, 1, 1)
            for name, it in (self.buffers | own).items()
        }
        # cuDNN takes these two from the host.
        for name, value in ("epsilon", EPSILON), ("momentum", MOMENTUM):
            self.tensors[name] = torch.full((1, 1, 1, 1), value)
        if self.relu:
            self.tensors |= {"zero": torch.zeros_like(x), "relu_mask": x > 0}

    @staticmethod
    def accepts(row: Json, device: str) -> bool:
        trains = row["pass"] in ("forward", "backward")
        is_nhwc = row["layout"] == "channels_last" and len(row["shape"]) == 4
        return Contender.accepts(row, device) and trains and is_nhwc

    def bind(self, name: str) -> Call:
        forms = tuple((key, it.shape, it.stride(), it.dtype) for key, it in self.tensors.items())
        graph, names = cudnn_graph(forms, name)
        pack = {tensor: self.tensors[key] for tensor, key in names.items()}
        workspace = self.tensors["x"].new_empty(graph.get_workspace_size() + 1, dtype=torch.uint8)
        return partial(graph.execute, pack, workspace, handle=cudnn_handle())


@cache
def cudnn_handle() -> Any:
    import cudnn

    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    return handle


@lru_cache(maxsize=2)
def cudnn_graph(forms: tuple[Any, ...], name: str) -> tuple[Any, dict[Any, str]]:
    """A pass for tensors with these names, shapes, strides and types, and the name of each."""
    import cudnn

    known, names, wide = {key: form for key, *form in forms}, {}, cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        intermediate_data_type=wide, compute_data_type=wide, handle=cudnn_handle()
    )

    def read(key: str) -> Any:
        shape, stride, dtype = known[key]
        by_value = key in ("epsilon", "momentum")
        tensor = graph.tensor(list(shape), list(stride), data_type=dtype, is_pass_by_value=by_value)
        names[tensor] = key
        return tensor

    def write(keys: list[str], tensors: list[Any]) -> None:
        for key, tensor in zip(keys, tensors, strict=True):
            names[tensor] = key
            tensor.set_output(True).set_data_type(known[key][2])

    if name == "forward":
        running = ["running_mean", "running_variance"]
        y, *statistics = graph.batchnorm(
            *map(read, ["x", "scale", "shift", *running, "epsilon", "momentum"])
        )
        write(["batch_mean", "inverse", *running], statistics)
        y = graph.add(y, read("residual")) if "residual" in known else y
        if "relu_mask" in known:
            y = graph.relu(y)
            write(["relu_mask"], [graph.cmp_gt(y, read("zero"))])
        write(["y"], [y])
    else:
        g = read("dy")
        if "relu_mask" in known:
            g = graph.scale(g, read("relu_mask")).set_data_type(known["dy"][2])
        if "dresidual" in known:
            write(["dresidual"], [g])
        gradients = graph.batchnorm_backward(g, *map(read, ["x", "scale", "batch_mean", "inverse"]))
        write(["dx", "dscale", "dshift"], gradients)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return graph, names


class Floor(Contender):
    """An elementwise operator that moves as many bytes."""

    def forward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        x, y, residual = (self.buffers.get(name) for name in ("x", "y", "residual"))
        if residual is None:
            return partial(torch.neg, x, out=y)
        return partial(torch.add, x, residual, out=y)

    def backward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        x, dy, dx = (self.buffers[name] for name in ("x", "dy", "dx"))
        if "dresidual" not in self.buffers:
            return partial(torch.add, x, dy, out=dx)
        both = torch.stack([x, dy])
        return partial(torch.neg, both, out=torch.empty_like(both))


class Stock(Contender):
    """PyTorch's layer as a program calls it, with its allocation and its autograd."""

    @staticmethod
    def accepts(row: Json, device: str) -> bool:
        return row.get("variation", "mask") == "mask"

    def forward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        x, residual = self.buffers["x"], self.buffers.get("residual")
        layer, call = self.layer(f"BatchNorm{max(1, x.dim() - 2)}d", x, residual)
        parameters = {"weight": self.buffers["scale"], "bias": self.buffers["shift"]}
        statistics = {"running_mean": mean, "running_var": variance}
        layer.train(training).load_state_dict(parameters | statistics)
        leaves = x, *layer.parameters(), residual
        self.saved = [it.requires_grad_() for it in leaves if it is not None]
        torch.set_grad_enabled("dy" in self.buffers)

        def timed() -> None:
            self.allocated.clear()
            self.allocated["y"] = call()

        return timed

    def layer(self, name: str, x: Tensor, residual: Tensor | None) -> tuple[Any, Callable[[], Any]]:
        layer, activate = getattr(nn, name)(x.shape[1]), ACTIVATIONS[self.row["epilogue"]]
        return layer, lambda: activate(layer(x) if residual is None else layer(x).add_(residual))

    def backward(self, mean: Tensor, variance: Tensor, *, training: bool) -> Call:
        def call() -> None:
            gradients = torch.autograd.grad(self.allocated["y"], self.saved, self.buffers["dy"])
            self.allocated.update(zip(GRADIENTS, gradients, strict=False))

        return call


class Ours(Stock):
    """Our layer in its place."""

    def layer(self, name: str, x: Tensor, residual: Tensor | None) -> tuple[Any, Callable[[], Any]]:
        import batchnorm.torch

        activation = self.row["epilogue"].removeprefix("add_") if self.relu else None
        layer = getattr(batchnorm.torch, name)(x.shape[1], activation=activation)
        mask = self.buffers["mask"].view(x[:, 0].shape) if "mask" in self.buffers else None
        return layer, partial(layer, x, residual=residual, mask=mask)


def shared(layer: Json, arena: mmap.mmap) -> dict[str, Tensor]:
    """A layer's buffers in the arena, each flat."""
    data = DTYPES[layer["row"]["dtype"]]
    types = dict.fromkeys(TENSORS, data) | {"mask": torch.bool}
    return {
        name: torch.frombuffer(
            memoryview(arena)[place["start"] : place["end"]],
            dtype=types.get(name, torch.promote_types(data, torch.float32)),
        )
        for name, place in layer["places"].items()
    }


class OnHost:
    """A job in the arena, timed by the host's clock."""

    def __init__(self, job: Json, layers: list[Contender]) -> None:
        self.layers = layers
        self.setup, self.timed = (
            [layers[layer].bind(name) for layer, name in job[part]] for part in ("setup", "timed")
        )

    def once(self) -> None:
        for call in self.setup + self.timed:
            call()
        for layer in self.layers:
            layer.publish()

    def time(self, bursts: int, calls: int) -> list[float]:
        burst, retries, times = self.timed * calls, RETRIES, list[float]()
        while len(times) < bursts:
            faults, start = page_faults(), time.perf_counter()
            for call in burst:
                call()
            seconds = time.perf_counter() - start
            if retries and page_faults() - faults > STRAY_FAULTS:
                retries -= 1
            else:
                times.append(seconds)
        return times


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class OnGpu(OnHost):
    """A row on a GPU, as `Replica` describes it, timed as replays of a CUDA graph."""

    def __init__(self, job: Json, kind: type[Contender], arena: mmap.mmap, device: str) -> None:
        replica, self.host = job["on_gpu"], shared(job["layers"][0], arena)
        self.repeats, count = replica["repeats"], replica["copies"]
        few = {name: flat.to(device) for name, flat in self.host.items()}
        self.copies = [
            {
                name: flat.repeat(self.repeats if name in TENSORS else 1)
                for name, flat in few.items()
            }
            for _ in range(count)
        ]
        # The poison: nothing has been written.
        for name in self.host.keys() & {"y", *GRADIENTS}:
            self.copies[0][name].fill_(torch.nan)
        calls = {
            part: [(copy, name) for copy in range(count) for _, name in job[part]]
            for part in ("setup", "timed")
        }
        super().__init__(calls, [kind(replica["layer"]["row"], it) for it in self.copies])
        self.graph = torch.cuda.CUDAGraph() if device == "cuda" else None

    def once(self) -> None:
        super().once()
        for name in self.host.keys() & {"y", *GRADIENTS}:
            repeats = self.copies[0][name].view(self.repeats if name in TENSORS else 1, -1)
            if (repeats == repeats[0]).all():
                self.host[name].copy_(repeats[0])
        if self.graph:
            # Unlike `torch.cuda.graph`, this does not stop to collect garbage.
            self.graph.capture_begin()
            for call in self.timed:
                call()
            self.graph.capture_end()

    def time(self, bursts: int, calls: int) -> list[float]:
        if not self.graph:
            return super().time(bursts, calls)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(bursts + 1)]
        # An untimed replay keeps the GPU busy while the first timed one is queued.
        for index, event in enumerate(events):
            for _ in range(calls if index else 1):
                self.graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


def serve(kind: type[Contender], device: str, arena: mmap.mmap) -> None:
    processor = "cuda" if device == "cuda" else torch.backends.cpu.get_cpu_capability()
    ready: Any = None
    for line in sys.stdin:
        match json.loads(line):
            case {"prepare": job}:
                ready, rows = None, [layer["row"] for layer in job["layers"]]
                torch.cuda.empty_cache()
                if kind is Compiled:
                    torch.compiler.reset()
                if all(kind.accepts(row, device) for row in rows):
                    layers = (kind(it["row"], shared(it, arena)) for it in job["layers"])
                    on_gpu = device != "host"
                    ready = OnGpu(job, kind, arena, device) if on_gpu else OnHost(job, [*layers])
                answer: object = int(ready is not None)
            case {"once": _}:
                ready.once()
                answer = f"PyTorch {torch.__version__} {processor}"
            case request:
                answer = ready.time(**request["time"][1])
        print(json.dumps(answer), flush=True)


def main() -> None:
    name, lineup, arena = sys.argv[1:]
    # PyTorch cannot use the emulator, so there the host's memory stands in for the GPU's.
    kind, device = globals()[name], {"cuda": "cuda", "emulator": "cpu"}.get(lineup, "host")
    if device == "cuda":
        # The default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
    with torch.inference_mode(not issubclass(kind, Stock)):
        serve(kind, device, mmap.mmap(int(arena), 0))


if __name__ == "__main__":
    main()
