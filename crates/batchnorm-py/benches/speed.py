"""Times `batchnorm.torch` beside PyTorch's own batch norm, as a Python program calls them.

Each contender has a process of its own. On one heap, the huge pages that we ask for would go on to
serve the stock operator too.
"""

import argparse
import csv
import ctypes
import functools
import itertools
import json
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import batchnorm.torch as bn
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

Row = dict[str, Any]
# It returns the tensors by which the contenders are compared.
Call = Callable[[], tuple[Tensor, ...]]
# Makes a contender's call for a row.
Maker = Callable[[str, Row], Call]

SUITE = Path(__file__).parents[3] / "benches" / "suite.tsv"
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
LAYOUTS = ("channels_first", "channels_last")
CONTENDERS = ("stock", "ours")
MODELS = ("resnet50", "mobilenet_v2")

# A timed batch of calls lasts at least this long, so that the clock and a stray interrupt vanish.
BATCH_SECONDS = 0.02

# The other contender's OpenMP threads stop spinning within this time.
SETTLE_SECONDS = 0.015

# Smaller rows measure Python and autograd more than the kernels.
LARGE_BYTES = 1_000_000

# glibc's `mallopt` parameters.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class Worker:
    """What runs in a contender's process."""

    call: Call

    @staticmethod
    def start(options: argparse.Namespace) -> None:
        if options.keep_memory:
            for parameter, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
                ctypes.CDLL(None).mallopt(parameter, value)

    @staticmethod
    def prepare(make: Maker, contender: str, row: Row) -> list[list[float]]:
        """Makes the call, and returns the start of its results' last sample."""
        torch.manual_seed(0)
        Worker.call = make(contender, row)
        return [it[-1].flatten()[:4096].tolist() for it in Worker.call()]

    @staticmethod
    def time(count: int) -> float:
        time.sleep(SETTLE_SECONDS)
        call, start = Worker.call, time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count


def compare(workers: list[ProcessPoolExecutor], make: Maker, row: Row, rounds: int) -> Row:
    """Checks that the contenders agree, alternates them, and takes the median time of each."""
    pairs = zip(workers, CONTENDERS, strict=True)
    results = [worker.submit(Worker.prepare, make, name, row).result() for worker, name in pairs]
    for expected, actual in (map(torch.tensor, it) for it in zip(*results, strict=True)):
        # The bound leaves room for stock's half-precision statistics and gates.
        if not (actual - expected).abs().sum() <= 0.05 * expected.abs().sum():
            raise SystemExit(f"the results differ on {row}")
    counts = {}
    for worker in workers:
        count = 1
        while count * (seconds := worker.submit(Worker.time, count).result()) < BATCH_SECONDS / 2:
            count = math.ceil(BATCH_SECONDS / seconds)
        counts[worker] = count
    times = [[it.submit(Worker.time, counts[it]).result() for it in workers] for _ in range(rounds)]
    stock_us, ours_us = (1e6 * statistics.median(column) for column in zip(*times, strict=True))
    return row | {"stock_us": stock_us, "ours_us": ours_us, "ratio": stock_us / ours_us}


def sizes(row: Row) -> list[int]:
    return [int(size) for size in row["shape"].split(",")]


@functools.lru_cache(maxsize=1)
def random_values(dtype: str, count: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(count, generator=generator).to(DTYPES[dtype]) for _ in range(3)]


def operator_call(pool_size: int, contender: str, row: Row) -> Call:
    """Forward plus backward, with the stock add and ReLU in place."""
    batch, channels, *plane = shape = sizes(row)
    x, residual, dy = (
        flat.view(shape)
        if row["layout"] == "channels_first"
        else flat.view(batch, *plane, channels).movedim(-1, 1)
        for flat in (pool[: math.prod(shape)] for pool in random_values(row["dtype"], pool_size))
    )
    weight, bias, mean, variance = (torch.rand(channels) + 0.5 for _ in range(4))
    adds, activates = row["epilogue"] == "add_relu", row["epilogue"] != "none"
    leaves = [it.requires_grad_() for it in (x, weight, bias, residual)[: 3 + adds]]
    arguments = x, mean, variance, weight, bias, True

    def stock() -> tuple[Tensor, ...]:
        y = functional.batch_norm(*arguments)
        y = y.add_(residual) if adds else y
        y = y.relu_() if activates else y
        return y, torch.autograd.grad(y, leaves, dy)[0]

    def ours() -> tuple[Tensor, ...]:
        y = bn.batch_norm(
            *arguments,
            activation="relu" if activates else None,
            residual=residual if adds else None,
        )
        return y, torch.autograd.grad(y, leaves, dy)[0]

    return ours if contender == "ours" else stock


def operator(options: argparse.Namespace) -> Iterator[tuple[Maker, Row]]:
    """Forward plus backward on each row of the suite."""
    text = options.suite.read_text(encoding="utf-8-sig").splitlines()
    table = (line.strip() for line in text if line.strip() and not line.startswith("#"))
    lines = [it for it in csv.DictReader(table, delimiter="\t") if options.only in it["group"]]
    make = functools.partial(operator_call, max((math.prod(sizes(it)) for it in lines), default=0))
    for dtype, line, layout in itertools.product(options.dtypes, lines, LAYOUTS):
        if len(sizes(line)) > 2 or layout == "channels_last":
            row: Row = {key: line[key] for key in ("group", "shape", "epilogue")}
            size = math.prod(sizes(line)) * DTYPES[dtype].itemsize
            yield make, row | {"layout": layout, "dtype": dtype, "bytes": size}


def layer_call(contender: str, row: Row) -> Call:
    x, dy = torch.randn(sizes(row), requires_grad=True), torch.randn(sizes(row))
    layer = (bn if contender == "ours" else nn).BatchNorm1d(x.shape[1])
    layer.train(row["pass"] != "inference")
    torch.set_grad_enabled(layer.training)
    if row["pass"] == "forward+backward":
        return lambda: torch.autograd.grad(layer(x), (x, layer.weight, layer.bias), dy)[:1]
    return lambda: (layer(x),)


def overhead(options: argparse.Namespace) -> Iterator[tuple[Maker, Row]]:
    """Layers on inputs so small that the call is all there is to time."""
    passes = "inference", "forward", "forward+backward"
    for shape, name in itertools.product(("4,4", "16,64"), passes):
        yield layer_call, {"shape": shape, "pass": name}


def training_step(contender: str, row: Row) -> Call:
    form = torch.channels_last if row["layout"] == "channels_last" else torch.contiguous_format
    model = torchvision.models.get_model(row["model"]).to(memory_format=form)
    model = bn.convert(model, fuse=True) if contender == "ours" else model
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    x = torch.randn(row["batch"], 3, 224, 224).to(memory_format=form)
    labels = torch.arange(len(x))

    def step() -> tuple[Tensor, ...]:
        optimizer.zero_grad()
        logits = model(x)
        functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        return (logits,)

    return step


def models(options: argparse.Namespace) -> Iterator[tuple[Maker, Row]]:
    """Whole SGD steps of torchvision's networks in f32, stock and after `convert(fuse=True)`."""
    for name, layout in itertools.product((it for it in MODELS if options.only in it), LAYOUTS):
        yield training_step, {"model": name, "layout": layout, "batch": options.batch}


def summarize(rows: list[Row]) -> None:
    groups = {"all rows": rows}
    for key in ("dtype", "layout", "epilogue"):
        groups |= {it[key]: [row for row in rows if row[key] == it[key]] for it in rows}
    for name, members in groups.items():
        print(f"{name}: {statistics.geometric_mean(row['ratio'] for row in members):.2f}x")
    if large := [row for row in rows if row["bytes"] > LARGE_BYTES]:
        print("slowest row over 1 MB:", describe(min(large, key=lambda row: row["ratio"])))


def describe(row: Row) -> str:
    labels = "".join(f"{value:<17}" for value in row.values() if isinstance(value, str))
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
    parser.add_argument("--rounds", type=int, default=5, help="how often the two alternate")
    parser.add_argument(
        "--keep-memory",
        action="store_true",
        help="make glibc keep freed memory, so that page faults are not timed",
    )
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()

    # Two spinning OpenMP threads that land on one core stall each other for milliseconds. Set any
    # earlier, this would pin the present process, and the workers would inherit its one core.
    os.environ["OMP_PROC_BIND"] = "true"
    spawn = multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, spawn, Worker.start, (options,)) for _ in CONTENDERS]
    threads = workers[0].submit(torch.get_num_threads).result()
    print(f"PyTorch {torch.__version__}, {threads} threads")
    rows = []
    for make, row in parts[options.part](options):
        rows.append(compare(workers, make, row, options.rounds))
        print(describe(rows[-1]), flush=True)
    if not rows:
        parser.error(f"nothing matches --only {options.only!r}")
    if options.part == "operator":
        summarize(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
