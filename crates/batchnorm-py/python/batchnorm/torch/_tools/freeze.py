"""Keeps batch norms in evaluation mode."""

from typing import Any, TypeVar

from torch import nn

from .._layers.attach import Attachment, attach, detach, kind_at
from .._layers.converted import is_batch_norm

Model = TypeVar("Model", bound=nn.Module)

# A frozen layer's attribute with the names of the parameters whose gradients `freeze` stopped.
_STOPPED = "_stopped_by_freeze"


def freeze(model: Model, *, parameters: bool = True) -> Model:
    """Keeps the model's batch norms in evaluation mode, even through `model.train()`.

    Their running statistics then normalise and do not move. The model need not be converted.

    Args:
        model: any module, or a single layer. It is changed in place, and returned.
        parameters: also stop the gradients of each layer's `weight` and `bias`.
    """
    for layer in filter(is_batch_norm, model.modules()):
        attach(layer, "train", _Frozen)
        layer.train(False)
        for name, parameter in layer.named_parameters(recurse=False):
            if parameters and parameter.requires_grad:
                parameter.requires_grad_(False)
                vars(layer)[_STOPPED] = (*vars(layer).get(_STOPPED, ()), name)
    return model


def unfreeze(model: Model) -> Model:
    """Lets the layers that `freeze` froze learn again, in the mode that the model is in."""
    for layer in model.modules():
        if kind_at(layer, "train") is _Frozen:
            detach(layer, _Frozen)
            for name in vars(layer).pop(_STOPPED, ()):
                getattr(layer, name).requires_grad_(True)
            layer.train(model.training)
    return model


class _Frozen(Attachment):
    """A layer's `train`. Its children, such as a dropout, still follow the model."""

    def __call__(self, mode: bool = True) -> Any:
        layer = self.module()
        type(layer).train(layer, mode)
        layer.training = False
        return layer
