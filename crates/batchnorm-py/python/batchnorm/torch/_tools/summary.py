"""Shows what runs each batch norm of a model."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .. import _private
from .._graph.capture import Fused
from .._layers.activated import Activated
from .._layers.converted import is_batch_norm
from .._layers.modules import is_ours
from .._layers.sync import SyncBatchNorm
from .._operator import dispatch
from .._operator.call import Inputs, Options, context
from . import fold


class Row(NamedTuple):
    """One call of a layer."""

    layer: str
    fused: tuple[str, ...]
    runs_on: str
    remark: str


class Summary(list[Row]):
    """The rows, which print as a table."""

    def __repr__(self) -> str:
        cells = [("Layer", "Fused", "Runs on", "Remark")]
        cells += [(it.layer, " + ".join(it.fused) or "-", it.runs_on, it.remark) for it in self]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def summary(model: nn.Module, /, *args: Any, **kwargs: Any) -> Summary:
    """Calls the model, and lists each batch norm: what was fused, what ran it, and why not.

    The call is made in the present mode, with or without gradients. Afterwards the model's buffers
    and PyTorch's random numbers are as they were.
    """
    modules = dict(fold.named_modules(model))
    layers = {name: it for name, it in modules.items() if is_batch_norm(it)}
    tensors = ((getattr(it, key, None), name) for name, it in layers.items() for key in _OWN)
    owners = {id(tensor): name for tensor, name in tensors if tensor is not None}
    calls: dict[str, list[tuple[tuple[str, ...], str, str | None]]] = {it: [] for it in layers}

    def observe(inputs: Inputs, options: Options, is_native: bool, remark: str | None) -> None:
        name = owners.get(id(options.running_mean), owners.get(id(inputs[1]), "(no tensors)"))
        steps = "add" if inputs[3] is not None else None, options.activation
        if is_native:
            runs_on = context(options.backend).backend(inputs, options.without_update())
        else:
            steps, runs_on = (None, None), "nothing" if remark == fold.REMARK else "PyTorch"
        calls.setdefault(name, []).append((tuple(filter(None, steps)), runs_on, remark))

    buffers = [
        (module, key, it, it.clone())
        for module in modules.values()
        for key, it in module.named_buffers(recurse=False)
        if not is_lazy(it)
    ]
    gpus = {it.get_device() for it in model.parameters() if it.is_cuda}
    token = dispatch.observer.set(observe)
    try:
        with torch.random.fork_rng(gpus):
            model(*args, **kwargs)
    finally:
        dispatch.observer.reset(token)
        for module, key, buffer, before in buffers:
            buffer.data.copy_(before)
            setattr(module, key, buffer)

    rows = Summary()
    for name, seen in calls.items():
        for fused, runs_on, remark in seen or [((), *_unseen(layers[name]))]:
            if remark is None and not fused and name in layers:
                remark = _why_not_captured(modules, name)
            rows.append(Row(_label(modules, name), fused, runs_on, remark or ""))
    return rows


# The tensors by which a call is traced back to its layer.
_OWN = "running_mean", "weight"


def _unseen(layer: nn.Module) -> tuple[str, str]:
    if isinstance(layer, SyncBatchNorm) and layer.training and layer.peers() is not None:
        return "all ranks", "it is synchronised"
    if is_ours(layer):
        return "PyTorch", "it was not called, or its input is not a plain tensor"
    return "PyTorch", "it is not converted"


def _why_not_captured(modules: dict[str, nn.Module], name: str) -> str:
    while name:
        name = name.rpartition(".")[0]
        fused = getattr(modules[name], _private.COMPILED_CALL, None)
        if isinstance(fused, Fused) and fused.remark is not None:
            return f"{name or 'the model'} runs in Python: {fused.remark}"
    return "it is not inside a module that was converted with fuse=True"


def _label(modules: dict[str, nn.Module], name: str) -> str:
    parent = name.rpartition(".")[0]
    return (parent if isinstance(modules[parent], Activated) else name) or "the model"
