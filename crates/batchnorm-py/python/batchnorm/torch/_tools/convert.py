"""Changes how an existing model runs, and changes it back."""

from typing import TypeVar

from torch import nn

from .. import _private
from .._graph import fold as folding
from .._graph.capture import Folded, Fused, is_large
from .._layers.activated import Activated
from .._layers.attach import attach, detach
from .._layers.converted import (
    Forward,
    ForwardInLargeModel,
    is_batch_norm,
    kind_of,
    report_left_alone,
)
from .._layers.modules import Layer, is_ours
from .._layers.sync import SyncBatchNorm

Model = TypeVar("Model", bound=nn.Module)

# How many levels above a batch norm its add may be. Modules further up are not captured, which
# spares the time to compile, say, the transformer behind a convolutional backbone.
_REACH = 3


def convert(model: Model, *, fuse: bool = False) -> Model:
    """Has our kernels run the model's batch norms, and returns the model.

    Each layer stays the same object of the same class, so its parameters, hooks and `state_dict`
    do not change. A batch norm with a `forward` that we do not know is left alone, and logged as a
    warning by the `batchnorm` logger.

    Args:
        model: any module, or a single layer.
        fuse: also fuse each layer with the add and the activation that follow it. The first calls
            then take seconds, while TorchDynamo captures the model's graphs.
    """
    forward = ForwardInLargeModel if is_large(model) else Forward
    for name, module in model.named_modules():
        if "forward" not in vars(module) and kind_of(module):
            attach(module, "forward", forward)
        elif is_batch_norm(module) and not is_ours(module):
            report_left_alone(name, module)
    if fuse:
        _capture(model, Fused)
    return model


def fold(model: Model) -> Model:
    """Converts the model with `fuse=True`, merges batch norms into weights, and returns it.

    A batch norm in evaluation mode is merged into the convolution or linear layer before it, in
    calls on the CPU that record no gradients. The merged weights are kept beside the model's own,
    which do not change, and are made again when those do. Call this again after changing only a
    small part of a convolution's or linear layer's weight through `.data` or in inference mode.
    """
    _capture(convert(model), Folded)
    for layer in filter(is_batch_norm, model.modules()):
        folding.forget(layer)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, `fold` and our `convert_sync_batchnorm` in place, and returns the model."""
    own = {it.norm for it in model.modules() if isinstance(it, Activated)}
    for module in model.modules():
        for kind in (Forward, Fused):
            detach(module, kind)
        if isinstance(module, SyncBatchNorm):
            module.revert()
        if module in own and kind_of(module):
            attach(module, "forward", Forward)
        elif is_batch_norm(module) and not isinstance(module, Layer):
            vars(module).pop("backend", None)
    return model


def _capture(module: nn.Module, kind: type[Fused]) -> int:
    """Returns how many levels down the nearest batch norm is, or more than `_REACH`."""
    if is_batch_norm(module) or isinstance(module, Activated):
        return 0
    depth = 1 + min((_capture(it, kind) for it in module.children()), default=_REACH)
    present = getattr(module, _private.COMPILED_CALL, None)
    is_free = present is None or (isinstance(present, Fused) and not isinstance(present, kind))
    if depth <= _REACH and is_free and _private.IS_COMPLETE:
        attach(module, _private.COMPILED_CALL, kind)
    return depth
