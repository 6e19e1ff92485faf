"""Times timm's pretrained networks, stock and converted, and prints the stock time over ours.

Each contender has a process of its own: on one heap, the huge pages that we ask for would go on to
serve the stock model too. The two take turns, and each figure is the median of the rounds' ratios.
"""

import argparse
import ctypes
import itertools
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import batchnorm.torch as bn
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

NETWORKS = "resnet50.a1_in1k", "mobilenetv2_100.ra_in1k", "mobilenetv3_large_100.ra_in1k"
LAYOUTS = {"channels_first": torch.contiguous_format, "channels_last": torch.channels_last}

Prepare = Callable[[nn.Module], Any]

# What each contender does to the model: stock, then ours.
WAYS: dict[str, tuple[Prepare, Prepare]] = {
    "fuse": (lambda it: it, lambda it: bn.convert(it, fuse=True)),
    "convert": (lambda it: it, bn.convert),
    "fold": (lambda it: it, bn.fold),
    "compile": (torch.compile, lambda it: torch.compile(bn.convert(it, fuse=True))),
    "backend": (torch.compile, lambda it: torch.compile(it, backend="batchnorm")),
    "fuse-over-compile": (torch.compile, lambda it: bn.convert(it, fuse=True)),
}

# A turn lasts at least this long, so that the clock and a stray interrupt vanish.
TURN_SECONDS = 0.1

# The other contender's OpenMP threads stop spinning within this time.
SETTLE_SECONDS = 0.015

# glibc's `mallopt` parameters.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class Row(NamedTuple):
    network: str
    way: str
    mode: str
    batch: int
    layout: str


class Worker:
    """What runs in a contender's process."""

    call: Callable[[], Tensor]
    options: argparse.Namespace

    @staticmethod
    def start(options: argparse.Namespace) -> None:
        Worker.options = options
        if not options.page_faults and sys.platform == "linux":
            for parameter, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
                ctypes.CDLL(None).mallopt(parameter, value)

    @staticmethod
    def prepare(row: Row, contender: int) -> list[float]:
        """Makes the call and warms it. Returns the first logits."""
        torch.manual_seed(0)
        torch.compiler.reset()
        device, trains = Worker.options.device, row.mode == "training"
        model = timm.create_model(row.network, pretrained=not Worker.options.fresh_weights)
        model = model.to(device, memory_format=LAYOUTS[row.layout]).train(trains)
        # The weights stay where they are, so that every round does the same work.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
        run = WAYS[row.way][contender](model)
        x = torch.randn(row.batch, 3, 224, 224).to(device, memory_format=LAYOUTS[row.layout])
        labels = torch.arange(row.batch, device=device)

        def call() -> Tensor:
            autocast = torch.autocast(device, torch.bfloat16, enabled=device == "cuda")
            with torch.set_grad_enabled(trains), autocast:
                logits = run(x)
            if trains:
                optimizer.zero_grad()
                functional.cross_entropy(logits, labels).backward()
                optimizer.step()
            return logits

        Worker.call = call
        logits = call()[0].tolist()
        call()
        if device == "cuda":
            # Choosing kernels takes memory that no later call does.
            torch.cuda.reset_peak_memory_stats()
        return logits

    @staticmethod
    def time(count: int) -> float:
        wait = torch.get_device_module(Worker.options.device).synchronize
        wait()
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        for _ in range(count):
            Worker.call()
        wait()
        return (time.perf_counter() - start) / count


def compare(workers: list[ProcessPoolExecutor], row: Row, rounds: int) -> dict[str, Any]:
    """Checks that the contenders agree, and alternates them."""
    prepared = [it.submit(Worker.prepare, row, index) for index, it in enumerate(workers)]
    expected, actual = (torch.tensor(it.result()) for it in prepared)
    # The bound leaves room for bf16 on a GPU.
    if not (actual - expected).norm() <= 0.2 * expected.norm():
        raise SystemExit(f"the results differ on {row}")
    count = math.ceil(TURN_SECONDS / workers[0].submit(Worker.time, 1).result())
    pairs = []
    for order in itertools.islice(itertools.cycle((workers, workers[::-1])), rounds):
        times = {it: it.submit(Worker.time, count).result() for it in order}
        pairs.append([times[it] for it in workers])
    low, ratio, high = statistics.quantiles((a / b for a, b in pairs), method="inclusive")
    peaks = [it.submit(torch.cuda.max_memory_allocated).result() / 1e9 for it in workers]
    stock_ms, ours_ms = (1e3 * statistics.median(it) for it in zip(*pairs, strict=True))
    print(
        "{:<31}{:<9} {:<10}{:<4}{:<16}".format(*row)
        + f"stock {stock_ms:8.2f} ms  ours {ours_ms:8.2f} ms  "
        + f"{ratio:.2f}x ({low:.2f} to {high:.2f})"
        + ("  peaks {:.2f} and {:.2f} GB".format(*peaks) if any(peaks) else ""),
        flush=True,
    )
    return row._asdict() | {"stock_ms": stock_ms, "ours_ms": ours_ms, "ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser("cargo xtask bench-torch models", description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS, help="timm's names")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["fuse"])
    parser.add_argument(
        "--modes", nargs="+", choices=("training", "inference"), default=["training"]
    )
    parser.add_argument("--batches", nargs="+", type=int, help="by default 16, or 256 on a GPU")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda uses bf16")
    parser.add_argument("--rounds", type=int, default=9, help="how often the two take turns")
    parser.add_argument("--fresh-weights", action="store_true", help="download nothing")
    parser.add_argument(
        "--page-faults", action="store_true", help="let glibc give freed memory back, as by default"
    )
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    batches = options.batches or [256 if options.device == "cuda" else 16]

    # Two spinning OpenMP threads that land on one core stall each other for milliseconds. Set any
    # earlier, this would pin the present process, and the workers would inherit its one core. So
    # do Inductor's compilers, which is all that it would change on a GPU.
    if options.device == "cpu":
        os.environ["OMP_PROC_BIND"] = "true"
    spawn = multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, spawn, Worker.start, (options,)) for _ in range(2)]
    threads = workers[0].submit(torch.get_num_threads).result()
    print(
        f"PyTorch {torch.__version__}, {threads} threads. In brackets, the middle half of rounds."
    )
    results = []
    axes = options.networks, options.ways, options.modes, batches, options.layouts
    for row in itertools.starmap(Row, itertools.product(*axes)):
        results.append(compare(workers, row, options.rounds))
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
