"""Finds, one block at a time, the layers whose output only feeds an add or an activation."""

import copy
import logging
import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn

from . import _endings
from ._endings import IDENTITY
from ._layers import Layer
from ._pending import Enter, Site, leave

_log = logging.getLogger("batchnorm")

_ADDS = (operator.add, operator.iadd, torch.add)
_FRESH_OUTPUT = (nn.modules.conv._ConvNd, nn.Linear)
_SETTING = (bool, int, float, str, type(None))


def fuse(block: nn.Module, name: str) -> None:
    """Hooks into the block's `forward`, if that calls layers that can fuse."""
    hooks = block._forward_pre_hooks.values()
    if not _calls_layers(block) or any(isinstance(hook, Enter) for hook in hooks):
        return
    try:
        training, evaluating = (_sites(block, training=mode) for mode in (True, False))
    except Exception as cause:  # Tracing runs the model's own code, which can raise anything.
        _log.info("%s is not fused, because it cannot be traced: %s", name or "the model", cause)
        return
    if sites := tuple(site for site in training if site in evaluating):
        public = ((key, value) for key, value in vars(block).items() if not key.startswith("_"))
        settings = {k: v for k, v in public if k != "training" and isinstance(v, _SETTING)}
        block.register_forward_pre_hook(Enter(sites, settings))
        block.register_forward_hook(leave, prepend=True, always_call=True)


def _calls_layers(block: nn.Module) -> bool:
    return type(block).forward is not nn.Module.forward and _holds_layers(block)


def _holds_layers(module: nn.Module) -> bool:
    return any(
        isinstance(child, Layer)
        or (isinstance(child, nn.ModuleList | nn.ModuleDict) and _holds_layers(child))
        for child in module.children()
    )


def _autograd_state() -> object:
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(False)


class _Tracer(fx.Tracer):
    """Traces one `forward`, and none of those that it calls."""

    # Otherwise tracing would really run a `self.buffer.add_(1)`.
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__(autowrap_modules=())
        self.state = _autograd_state()

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        # Work cannot move into or out of `no_grad`, a checkpoint or an autograd function.
        node.meta["fixed"] = _autograd_state() != self.state
        return node


def _sites(block: nn.Module, *, training: bool) -> list[Site]:
    # Whatever `forward` stores on `self` goes to a copy, and the random stream is put back.
    double = copy.copy(block)
    containers = ((k, v) for k, v in vars(block).items() if isinstance(v, list | dict | set))
    vars(double).update({key: copy.copy(value) for key, value in containers}, training=training)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        graph = _Tracer().trace(double)
    calls = [node for node in graph.nodes if node.op == "call_module"]
    counts = Counter(node.target for node in calls)
    taken: set[fx.Node] = set()
    sites = (_follow(block, node, taken) for node in calls if counts[node.target] == 1)
    return [site for site in sites if site is not None]


def _follow(block: nn.Module, start: fx.Node, taken: set[fx.Node]) -> Site | None:
    """Follows a layer's output. `taken` has the adds that another layer does already."""
    layer = block.get_submodule(start.target)
    if not isinstance(layer, Layer) or layer._ending() != IDENTITY:
        return None
    if start.meta["fixed"] or len(start.args) != 1 or start.kwargs:
        return None
    node, site, overtaken = start, None, False
    through: list[str] = []
    while len(node.users) == 1:
        (user,) = node.users
        # What runs in between must not be able to change the layer's input or its residual.
        waits_safely = user is node.next or (site is None and _owns_input(block, start))
        if user.meta["fixed"] or not waits_safely:
            break
        overtaken = overtaken or user is not node.next
        if site is None and _is_add(user) and user not in taken:
            taken.add(user)
            site = Site(start.target, tuple(through), has_activation=False, is_overtaken=overtaken)
        elif (ending := _ending(block, user)) is None:
            break
        else:
            through += [user.target] if user.op == "call_module" else []
            if ending != IDENTITY:
                return Site(
                    start.target, tuple(through), has_activation=True, is_overtaken=overtaken
                )
        node = user
    return site


def _owns_input(block: nn.Module, layer: fx.Node) -> bool:
    (source,) = layer.args
    return (
        isinstance(source, fx.Node)
        and source.op == "call_module"
        and len(source.users) == 1
        and isinstance(block.get_submodule(source.target), _FRESH_OUTPUT)
    )


def _is_add(node: fx.Node) -> bool:
    return node.target in _ADDS and len(node.all_input_nodes) == 2 and not node.kwargs


def _ending(block: nn.Module, node: fx.Node) -> _endings.Ending | None:
    if node.op == "call_module":
        return _endings.of_module(block.get_submodule(node.target))
    function = getattr(Tensor, node.target, None) if node.op == "call_method" else node.target
    return _endings.of_function(function, node.args, node.kwargs)
