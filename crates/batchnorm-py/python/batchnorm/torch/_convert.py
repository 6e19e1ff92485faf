"""Swaps the layers of an existing model."""

import importlib
import logging
from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from . import _fuse
from ._layers import Layer

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("batchnorm")

TIMM_LAYER = "timm.layers.norm_act.BatchNormAct2d"

# By name, so that neither timm nor torchvision has to be installed. Each class has a stand-in of
# the same name in this module of ours.
_STAND_INS = {
    "torch.nn.modules.batchnorm.BatchNorm1d": "._layers",
    "torch.nn.modules.batchnorm.BatchNorm2d": "._layers",
    "torch.nn.modules.batchnorm.BatchNorm3d": "._layers",
    TIMM_LAYER: "._timm",
    "torchvision.ops.misc.FrozenBatchNorm2d": "._torchvision",
}


def convert(model: Model, *, fuse: bool = False) -> Model:
    """Turns the model's batch norms into ours, in place, and returns it.

    Each layer stays the same object, so its parameters, hooks and `state_dict` do not change. This
    covers PyTorch's three layers, timm's `BatchNormAct2d` and torchvision's `FrozenBatchNorm2d`.
    Other subclasses are left alone, and logged as warnings by the `batchnorm` logger.

    Args:
        model: any module, or a single layer.
        fuse: also fuse each layer with the add and the activation that follow it in its parent's
            `forward`. What has hooks or cannot be traced runs unfused.
    """
    for name, module in model.named_modules():
        kind = type(module)
        if (home := _STAND_INS.get(full_name(kind))) is not None:
            module.__class__ = getattr(importlib.import_module(home, __package__), kind.__name__)
        elif not isinstance(module, Layer) and (
            isinstance(module, _BatchNorm) or any(full_name(it) in _STAND_INS for it in kind.mro())
        ):
            report_left_alone(name, kind)
    if fuse:
        for name, module in model.named_modules():
            _fuse.fuse(module, name)
    return model


def full_name(kind: type) -> str:
    """The name that a class is imported by."""
    return f"{kind.__module__}.{kind.__qualname__}"


def report_left_alone(name: str, kind: type) -> None:
    """Logs a batch norm that a conversion does not know."""
    _log.warning("%s is left as it is: it is a %s", name or "the model", full_name(kind))
