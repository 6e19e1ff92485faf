"""Fusion at run time.

A block keeps its own `forward`. While it runs, a layer that `_fuse` has chosen returns a `Pending`
in place of a tensor. That collects the add and the activation which follow, and then runs all three
as one operator. Any other use runs the layer as it is.
"""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from batchnorm import Error

from . import _endings
from ._call import is_transformed
from ._endings import IDENTITY, Ending

_IN_PLACE = (torch.relu_, Tensor.relu_)


@dataclass(frozen=True)
class Site:
    """A layer whose output goes nowhere but into an add, an activation, or both in turn."""

    layer: str
    # The activation and identity modules that the output passes through.
    through: tuple[str, ...]
    has_activation: bool
    # Whether the block does other work before the output is used.
    is_overtaken: bool


@dataclass
class _Turn:
    """One layer's part in one run of its block."""

    site: Site
    layer: Any
    input: Tensor | None = None
    records_gradients: bool = False
    has_run: bool = False

    def run(self, residual: Tensor | None, ending: Ending) -> Tensor:
        if torch.is_grad_enabled() != self.records_gradients:
            raise Error(
                f"the output of {self.site.layer} has reached code that convert(fuse=True) did not "
                "see, in another gradient mode: convert this model without fuse"
            )
        layer = self.layer
        if self.has_run:
            # An output that is used twice still counts as one batch.
            layer = copy.copy(layer)
            layer.track_running_stats = False
        self.has_run = True
        return layer._normalize(self.input, residual, None, ending)


class _Running(threading.local):
    def __init__(self) -> None:
        self.turns: dict[nn.Module, _Turn] = {}
        self.blocks: dict[nn.Module, list[_Turn]] = {}


_running = _Running()


@dataclass(frozen=True)
class Enter:
    """A block's forward pre-hook. It lets the layers at `sites` wait, if the block is as it was."""

    sites: tuple[Site, ...]
    settings: Mapping[str, object]

    def __call__(self, block: nn.Module, _args: object) -> None:
        if is_compiling() or is_transformed() or not self.settings.items() <= vars(block).items():
            return
        turns = _running.blocks[block] = []
        for site in self.sites:
            layer = _find(block, site.layer)
            if layer is None or _endings.is_observed(layer):
                continue
            modules = (_find(block, name) for name in site.through)
            if all(it is not None and _endings.of_module(it) is not None for it in modules):
                turns.append(_Turn(site, layer))
                _running.turns[layer] = turns[-1]


def leave(block: nn.Module, _args: object, output: Any) -> Any:
    """A block's forward hook, which also runs after an exception. No `Pending` gets past it."""
    if is_compiling():
        return None
    turns = _running.blocks.pop(block, [])
    for turn in turns:
        _running.turns.pop(turn.layer, None)
    if output is None or all(turn.input is None for turn in turns):
        return None
    if type(output) is not Tensor:
        output = _settled(output)
    for turn in turns:
        if turn.input is not None and not turn.has_run:
            turn.run(None, IDENTITY)
    return output


def _find(block: nn.Module, name: str) -> nn.Module | None:
    module: Any = block
    for part in name.split("."):
        if (module := module._modules.get(part)) is None:
            break
    return module


def defer(layer: nn.Module, input: Tensor) -> "Pending | None":
    """The stand-in for a layer's output, if its block has let it wait."""
    turn = None if is_compiling() else _running.turns.pop(layer, None)
    if turn is None or type(input) is not Tensor or not input.is_cpu:
        return None
    if turn.site.is_overtaken and layer._keeps_order:
        return None
    turn.input, turn.records_gradients = input, torch.is_grad_enabled()
    return Pending(turn)


class Pending:
    """Stands for `layer(input) + residual`."""

    __slots__ = ("_residual", "_turn", "_value")

    def __init__(self, turn: _Turn, residual: Tensor | None = None) -> None:
        self._turn, self._residual = turn, residual
        self._value: Tensor | None = None

    def _settle(self) -> Tensor:
        if self._value is None:
            self._value = self._turn.run(self._residual, IDENTITY)
        return self._value

    def _takes(self, other: Any) -> bool:
        x: Any = self._turn.input
        return (
            self._value is None
            and self._residual is None
            and type(other) is Tensor
            and (other.dtype, other.shape, other.device) == (x.dtype, x.shape, x.device)
        )

    def __add__(self, other: Any) -> Any:
        other = _settled(other) if isinstance(other, Pending) else other
        if not self._takes(other):
            return self._settle() + other
        total = Pending(self._turn, other)
        return total if self._turn.site.has_activation else total._settle()

    __radd__ = __add__

    def __iadd__(self, other: Any) -> Any:
        other = _settled(other) if isinstance(other, Pending) else other
        if not self._takes(other):
            return self._settle().add_(other)
        self._residual = other
        return self if self._turn.site.has_activation else self._settle()

    def relu(self) -> Tensor:
        return torch.relu(self)

    def relu_(self) -> Tensor:
        return torch.relu_(self)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.add, Tensor.add) and len(args) == 2 and not kwargs:
            return args[0] + args[1] if isinstance(args[0], cls) else args[1] + args[0]
        ending = _endings.of_function(function, args, kwargs)
        if ending is None or not isinstance(args[0], cls) or args[0]._value is not None:
            return function(*_settled(args), **_settled(kwargs))
        y = args[0]._turn.run(args[0]._residual, ending)
        if kwargs.get("inplace") or function in _IN_PLACE:
            args[0]._value = y
        return y

    def __getattr__(self, name: str) -> Any:
        return getattr(self._settle(), name)


def _settled(tree: Any) -> Any:
    return tree_map_only(Pending, Pending._settle, tree)


def _delegate(name: str) -> None:
    def method(self: Pending, *args: Any) -> Any:
        return getattr(self._settle(), name)(*_settled(args))

    setattr(Pending, name, method)


# Python looks operators up on the class, where `__getattr__` does not reach.
for _name in ("sub", "mul", "truediv", "pow", "matmul"):
    for _form in ("", "r", "i"):
        _delegate(f"__{_form}{_name}__")
for _name in ("neg", "abs", "getitem", "setitem", "len", "lt", "le", "eq", "ne", "ge", "gt"):
    _delegate(f"__{_name}__")
