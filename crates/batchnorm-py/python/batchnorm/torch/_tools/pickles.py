"""Opens whole models that release 0.1.0 pickled, which name classes that have since moved."""

import functools
import pkgutil
import sys
import types
from typing import Any

from torch import nn

from .. import _private
from .._layers.attach import attach
from .._layers.converted import Forward
from .convert import convert


def _converted(name: str) -> type:
    """What stands for a subclass that `convert` made: it unpickles as the converted base."""
    kind = pkgutil.resolve_name(name)

    def make(_: type) -> nn.Module:
        layer = object.__new__(kind)
        attach(layer, "forward", Forward)
        return layer

    return type(kind.__name__, (), {"__new__": make})


class _FusingHook:
    """The hook that fused a block. When the block is first called, it is converted anew."""

    def __call__(self, block: nn.Module, args: object) -> None:
        _private.remove_forward_hooks(block, (self, _closing_hook))
        convert(block, fuse=True)


def _closing_hook(*_: object) -> None:
    """Its partner."""


_PACKAGE = __name__.rsplit(".", 2)[0]

# By their old modules. They are found when a pickle asks, so that timm need not be installed.
_NAMES: dict[str, dict[str, Any]] = {
    "_pending": {
        "Enter": lambda: _FusingHook,
        "Site": lambda: types.SimpleNamespace,
        "leave": lambda: _closing_hook,
    },
    "_sync": {
        name: functools.partial(pkgutil.resolve_name, f"{_PACKAGE}._layers.{home}:{name}")
        for name, home in (("SyncBatchNorm", "sync"), ("SyncBatchNormAct", "sync_timm"))
    },
    "_timm": {"BatchNormAct2d": lambda: _converted("timm.layers:BatchNormAct2d")},
    "_torchvision": {"FrozenBatchNorm2d": lambda: _converted("torchvision.ops:FrozenBatchNorm2d")},
}


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (find := _NAMES[self.__name__.rpartition(".")[2]].get(name)) is None:
            raise AttributeError(name)
        return find()


def register() -> None:
    """Lets `pickle` import the old modules."""
    sys.modules.update({f"{_PACKAGE}.{it}": _Moved(f"{_PACKAGE}.{it}") for it in _NAMES})
