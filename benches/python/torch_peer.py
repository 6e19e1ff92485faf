"""PyTorch as a contender of the benchmark. `src/worker.rs` describes the protocol."""

import json
import mmap
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch

Json = dict[str, Any]
Call = Callable[[], None]

DTYPES = {"f32": torch.float32, "f64": torch.float64, "f16": torch.float16, "bf16": torch.bfloat16}
TENSORS = {"x", "residual", "y", "dy", "dx", "dresidual"}
EPSILON = 1e-5
MOMENTUM = 0.1
ALL_GRADIENTS = [True, True, True]
ON_GPU = os.environ.get("BATCHNORM_PEER_DEVICE") == "cuda"

# glibc cannot fit an aligned block into the hole that one of the same size has left, so the heap
# grows for the first few calls on a new size, and they take many times as long. A batch with more
# page faults than this is run again, though only so often in a turn.
STRAY_FAULTS = 32
RETRIES = 16

batch_norm_backward = torch.ops.aten.native_batch_norm_backward.default
relu_backward = torch.ops.aten.threshold_backward.grad_input
compile_static = partial(torch.compile, dynamic=False, fullgraph=True)


def arrange(flat: torch.Tensor, row: Json) -> torch.Tensor:
    """Views a buffer in the row's shape and layout, in the form that PyTorch runs fastest."""
    batch, channels, *plane = row["shape"]
    # With one channel or no plane, both layouts are the same memory.
    if row["layout"] == "channels_first" or channels == 1 or not plane:
        return flat.view(row["shape"])
    # The channels-last kernels take only ranks 4 and 5.
    if len(plane) not in (2, 3):
        plane = [1, flat.numel() // (batch * channels)]
    return flat.view(batch, *plane, channels).movedim(-1, 1)


class Eager:
    """A layer as `native_batch_norm` and its backward, with the add and the ReLU in place."""

    def __init__(self, layer: Json, pools: dict[str, mmap.mmap]) -> None:
        row = layer["row"]
        self.relu = row["epilogue"] != "none"
        data = DTYPES[row["dtype"]]
        parameter = torch.promote_types(data, torch.float32)
        self.shared = {}
        for name, place in layer["buffers"].items():
            dtype = data if name in TENSORS else parameter
            flat = torch.frombuffer(
                pools[place["pool"]],
                dtype=dtype,
                offset=place["offset"],
                count=place["bytes"] // dtype.itemsize,
            )
            self.shared[name] = arrange(flat, row) if name in TENSORS else flat
        self.buffers = {name: it.cuda() if ON_GPU else it for name, it in self.shared.items()}
        self.saved = [torch.empty_like(self.buffers["scale"]) for _ in range(2)]
        # The outputs that PyTorch allocates. Each layer keeps its own, as every contender does.
        self.allocated: dict[str, torch.Tensor] = {}

    @staticmethod
    def accepts(row: Json) -> bool:
        plain = "variation" not in row and row["layout"].startswith("channels_")
        return plain and row["epilogue"] != "silu"

    def call(self, name: str) -> Call:
        """Binds a pass, so that timing it looks nothing up."""
        training = name in ("forward", "backward")
        prefix = "running_" if training else ""
        statistics = self.buffers[prefix + "mean"], self.buffers[prefix + "variance"]
        bind = self.backward if name.endswith("backward") else self.forward
        return bind(*statistics, training=training)

    def forward(self, mean: torch.Tensor, variance: torch.Tensor, *, training: bool) -> Call:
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

    def backward(self, mean: torch.Tensor, variance: torch.Tensor, *, training: bool) -> Call:
        x, y, dy, scale = (self.buffers[name] for name in ("x", "y", "dy", "scale"))
        relu, allocated = self.relu, self.allocated
        saved = self.saved if training else (None, None)
        # The gated gradient is the residual's. Without one, the buffer of dx is free to hold it.
        gated = self.buffers.get("dresidual", self.buffers["dx"]) if relu else dy

        def call() -> None:
            # Freed first, so that the same memory comes back.
            allocated.clear()
            if relu:
                relu_backward(dy, y, 0, grad_input=gated)
            allocated["dx"], allocated["dscale"], allocated["dshift"] = batch_norm_backward(
                gated, x, scale, mean, variance, *saved, training, EPSILON, ALL_GRADIENTS
            )

        return call

    def publish(self) -> None:
        for name, tensor in self.allocated.items():
            self.buffers[name].copy_(tensor)
        if ON_GPU:
            for name in self.buffers.keys() & {"y", "dx", "dresidual", "dscale", "dshift"}:
                self.shared[name].copy_(self.buffers[name])


class Compiled(Eager):
    """The same through `torch.compile`. On the CPU that is too slow for more than a few rows."""

    @staticmethod
    def accepts(row: Json) -> bool:
        few = (row["group"], row["epilogue"]) == ("resnet50", "none")
        return Eager.accepts(row) and (few or ON_GPU)

    def forward(self, mean: torch.Tensor, variance: torch.Tensor, *, training: bool) -> Call:
        inputs = *(self.buffers[name] for name in ("x", "scale", "shift")), mean, variance
        # Unlike `native_batch_norm`, this form declares that it updates the running statistics.
        operator = torch.ops.aten._native_batch_norm_legit.default
        residual, relu = self.buffers.get("residual"), self.relu

        @compile_static
        def compiled(residual: torch.Tensor | None, *inputs: torch.Tensor) -> list[torch.Tensor]:
            y, *saved = operator(*inputs, training, MOMENTUM, EPSILON)
            y = y if residual is None else y + residual
            return [y.relu() if relu else y, *saved]

        def call() -> None:
            self.allocated.pop("y", None)
            self.allocated["y"], *self.saved = compiled(residual, *inputs)

        return call

    def backward(self, mean: torch.Tensor, variance: torch.Tensor, *, training: bool) -> Call:
        inputs = *(self.buffers[name] for name in ("dy", "x", "scale")), mean, variance
        relu, adds = self.relu, "dresidual" in self.buffers
        names = ["dx", "dscale", "dshift"] + ["dresidual"] * adds

        @compile_static
        def compiled(y: torch.Tensor, dy: torch.Tensor, *rest: torch.Tensor) -> list[torch.Tensor]:
            gated = torch.where(y > 0, dy, 0) if relu else dy
            gradients = batch_norm_backward(gated, *rest, training, EPSILON, ALL_GRADIENTS)
            return [*gradients, gated] if adds else [*gradients]

        def call() -> None:
            for name in names:
                self.allocated.pop(name, None)
            gradients = compiled(self.allocated["y"], *inputs, *self.saved)
            self.allocated.update(zip(names, gradients, strict=True))

        return call


def prepare(job: Json, kind: type[Eager], pools: dict[str, mmap.mmap]) -> list[list[Call]]:
    """Runs a job on each copy of its buffers. Returns each copy's timed calls, if it can run."""
    if not all(kind.accepts(layer["row"]) for layer in job["layers"]):
        return []
    if kind is Compiled:
        torch.compiler.reset()
    return [run_once(job, kind, pools) for _ in range(job["copies"] if ON_GPU else 1)]


def run_once(job: Json, kind: type[Eager], pools: dict[str, mmap.mmap]) -> list[Call]:
    layers = [kind(layer, pools) for layer in job["layers"]]
    calls = [layers[step["layer"]].call(step["pass"]) for step in job["setup"] + job["steps"]]
    for call in calls:
        call()
    for layer in layers:
        layer.publish()
    return calls[len(job["setup"]) :]


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def host_seconds(batch: list[Call]) -> float:
    start = time.perf_counter()
    for call in batch:
        call()
    return time.perf_counter() - start


def gpu_seconds(batch: list[Call]) -> float:
    """Times all but the first call, which keeps the GPU busy while the second is queued."""
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    batch[0]()
    start.record()
    host_seconds(batch[1:])
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def sample(copies: Iterator[list[Call]], budget: Json) -> list[Json]:
    """Times batches by the rules of `Budget::sample` in `src/timing.rs`."""
    batches: list[Json] = []
    calls, spent, retries = 1, 0.0, RETRIES
    while spent < budget["seconds"] or (len(batches) < 2 and spent < budget["slow_call_seconds"]):
        batch = [call for steps in islice(copies, calls + ON_GPU) for call in steps]
        faults = page_faults()
        seconds = gpu_seconds(batch) if ON_GPU else host_seconds(batch)
        if retries and page_faults() - faults > STRAY_FAULTS:
            retries -= 1
            continue
        batches.append({"calls": calls, "seconds": seconds})
        spent += seconds
        calls *= 2 if seconds < budget["batch_seconds"] else 1
    return batches


def main() -> None:
    name, inputs, outputs = sys.argv[1:]
    kind = {"torch": Eager, "torch_compile": Compiled}[name]
    pools = {"inputs": mmap.mmap(int(inputs), 0), "outputs": mmap.mmap(int(outputs), 0)}
    processor = "cuda" if ON_GPU else torch.backends.cpu.get_cpu_capability()
    implementation = f"{torch.__version__} {processor}"
    copies: list[list[Call]] = []
    for line in sys.stdin:
        request = json.loads(line)
        if "prepare" in request:
            copies.clear()
            copies = prepare(request["prepare"], kind, pools)
            print(json.dumps(implementation if copies else None), flush=True)
        else:
            print(json.dumps(sample(cycle(copies), request["time"])), flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
