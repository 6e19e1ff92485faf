"""Times `batchnorm.torch` beside PyTorch's own batch norm, as a Python program calls them."""

import argparse
import copy
import csv
import ctypes
import functools
import itertools
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import batchnorm.torch as bn
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

Call = Callable[[], object]
Row = dict[str, Any]

SUITE = Path(__file__).parents[3] / "benches" / "suite.tsv"
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
LAYOUTS = ("channels_first", "channels_last")
MODELS = ("resnet50", "mobilenet_v2")

# A timed batch of calls lasts at least this long, so that the clock and a stray interrupt vanish.
BATCH_SECONDS = 0.01

# Smaller rows measure Python and autograd more than the kernels.
LARGE_BYTES = 1_000_000

# glibc's `mallopt` parameters.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def timed(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def compare(stock: Call, ours: Call, rounds: int) -> Row:
    """Alternates two warm calls, and takes the median time of each."""
    counts = {call: math.ceil(BATCH_SECONDS / timed(call, 1)) for call in (stock, ours)}
    times = [[timed(call, count) for call, count in counts.items()] for _ in range(rounds)]
    stock_us, ours_us = (1e6 * statistics.median(column) for column in zip(*times, strict=True))
    return {"stock_us": stock_us, "ours_us": ours_us, "ratio": stock_us / ours_us}


def arrange(pool: Tensor, shape: list[int], layout: str) -> Tensor:
    flat = pool[: math.prod(shape)]
    if layout == "channels_first":
        return flat.view(shape)
    return flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def operator_calls(x: Tensor, residual: Tensor, dy: Tensor, epilogue: str) -> tuple[Call, Call]:
    """Forward plus backward, with the stock add and ReLU in place."""
    weight, bias, mean, variance = (torch.rand(x.shape[1]) + 0.5 for _ in range(4))
    adds, activates = epilogue == "add_relu", epilogue != "none"
    leaves = [it.requires_grad_() for it in (x, weight, bias, residual)[: 3 + adds]]
    arguments = x, mean, variance, weight, bias, True

    def stock() -> tuple[Tensor, ...]:
        y = functional.batch_norm(*arguments)
        y = y.add_(residual) if adds else y
        y = y.relu_() if activates else y
        return y, *torch.autograd.grad(y, leaves, dy)

    def ours() -> tuple[Tensor, ...]:
        y = bn.batch_norm(
            *arguments,
            activation="relu" if activates else None,
            residual=residual if adds else None,
        )
        return y, *torch.autograd.grad(y, leaves, dy)

    # The last sample's y and dx. The bound leaves room for stock's half-precision sums and gates.
    for expected, actual in zip(stock()[:2], ours()[:2], strict=True):
        error = (actual[-1].float() - expected[-1]).abs().mean() / expected[-1].float().abs().mean()
        if not error < 0.05:
            raise SystemExit(f"the results differ by {error:.1%} on shape {list(x.shape)}")
    return stock, ours


def operator(options: argparse.Namespace) -> Iterator[Row]:
    """Forward plus backward on each row of the suite."""
    text = options.suite.read_text(encoding="utf-8-sig").splitlines()
    table = (line.strip() for line in text if line.strip() and not line.startswith("#"))
    lines = [it for it in csv.DictReader(table, delimiter="\t") if options.only in it["group"]]
    shapes = [[int(size) for size in line["shape"].split(",")] for line in lines]
    random = torch.randn(3, max(map(math.prod, shapes), default=0))
    for name in options.dtypes:
        pools = [pool.to(DTYPES[name], copy=True) for pool in random]
        for (line, shape), layout in itertools.product(zip(lines, shapes, strict=True), LAYOUTS):
            if len(shape) == 2 and layout == "channels_first":
                continue
            x, residual, dy = (arrange(pool, shape, layout) for pool in pools)
            calls = operator_calls(x, residual, dy, line["epilogue"])
            row = {key: line[key] for key in ("group", "shape", "epilogue")}
            row |= {"layout": layout, "dtype": name, "bytes": x.nbytes}
            yield row | compare(*calls, options.rounds)


def overhead(options: argparse.Namespace) -> Iterator[Row]:
    """Layers on inputs so small that the call is all there is to time."""

    def train(layer: nn.Module, x: Tensor) -> object:
        return torch.autograd.grad(layer(x), (x, layer.weight, layer.bias), x)

    passes = {"inference": nn.Module.__call__, "forward": nn.Module.__call__, "training": train}
    for shape, (name, call) in itertools.product(((2, 4), (16, 64)), passes.items()):
        x, stock = torch.randn(shape, requires_grad=True), nn.BatchNorm1d(shape[1])
        layers = stock.train(name != "inference"), bn.convert(copy.deepcopy(stock))
        calls = [functools.partial(call, layer, x) for layer in layers]
        with torch.set_grad_enabled(name != "inference"):
            for warming in calls:
                timed(warming, 100)
            times = compare(calls[0], calls[1], 5 * options.rounds)
        yield {"shape": ",".join(map(str, shape)), "pass": name} | times


def training_step(model: nn.Module, x: Tensor) -> Call:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    labels = torch.arange(len(x))

    def step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def models(options: argparse.Namespace) -> Iterator[Row]:
    """Whole SGD steps of torchvision's networks in f32, stock and after `convert(fuse=True)`."""
    for name, layout in itertools.product((it for it in MODELS if options.only in it), LAYOUTS):
        form = torch.channels_last if layout == "channels_last" else torch.contiguous_format
        stock = torchvision.models.get_model(name).to(memory_format=form)
        ours = bn.convert(copy.deepcopy(stock), fuse=True)
        x = torch.randn(options.batch, 3, 224, 224).to(memory_format=form)
        times = compare(training_step(stock, x), training_step(ours, x), options.rounds)
        yield {"model": name, "layout": layout, "batch": options.batch} | times


def summarize(rows: list[Row]) -> None:
    groups = {"all rows": rows}
    for key in ("dtype", "layout", "epilogue"):
        groups |= {it[key]: [row for row in rows if row[key] == it[key]] for it in rows}
    for name, members in groups.items():
        print(f"{name}: {statistics.geometric_mean(row['ratio'] for row in members):.2f}x")
    if large := [row for row in rows if row["bytes"] > LARGE_BYTES]:
        print("slowest row over 1 MB:", describe(min(large, key=lambda row: row["ratio"])))


def describe(row: Row) -> str:
    labels = " ".join(f"{value:<14}" for value in row.values() if isinstance(value, str))
    return labels + "stock {stock_us:11.1f} us  ours {ours_us:11.1f} us  {ratio:6.2f}x".format(
        **row
    )


def main() -> None:
    parts = {part.__name__: part for part in (operator, overhead, models)}
    parser = argparse.ArgumentParser("cargo xtask bench-torch", description=__doc__)
    parser.add_argument(
        "part", choices=parts, help=" ".join(f"{k}: {v.__doc__}" for k, v in parts.items())
    )
    parser.add_argument("--suite", type=Path, default=SUITE, help="the operator's shapes")
    parser.add_argument("--only", default="", help="a part of a group's or a model's name")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--batch", type=int, default=16, help="the models' batch size")
    parser.add_argument("--rounds", type=int, default=3, help="how often the two alternate")
    parser.add_argument(
        "--keep-memory",
        action="store_true",
        help="make glibc keep freed memory, so that page faults are not timed",
    )
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    if options.keep_memory:
        for parameter, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(parameter, value)

    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    rows = []
    for row in parts[options.part](options):
        print(describe(row), flush=True)
        rows.append(row)
    if not rows:
        parser.error(f"nothing matches --only {options.only!r}")
    if options.part == "operator":
        summarize(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
