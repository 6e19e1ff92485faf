"""Changes how an existing model runs, and changes it back."""

from typing import TypeVar

from torch import nn

from .. import _private
from .._graph.capture import Fused
from .._layers.activated import Activated
from .._layers.attach import attach, detach
from .._layers.converted import Forward, is_batch_norm, kind_of, report_left_alone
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
    for name, module in model.named_modules():
        if "forward" not in vars(module) and kind_of(module):
            attach(module, "forward", Forward)
        elif is_batch_norm(module) and not is_ours(module):
            report_left_alone(name, module)
    if fuse:
        _capture(model)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert` and our `convert_sync_batchnorm` in place, and returns the model."""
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


def _capture(module: nn.Module) -> int:
    """Returns how many levels down the nearest batch norm is, or more than `_REACH`."""
    if is_batch_norm(module) or isinstance(module, Activated):
        return 0
    depth = 1 + min((_capture(it) for it in module.children()), default=_REACH)
    is_free = getattr(module, _private.COMPILED_CALL, None) is None
    if depth <= _REACH and is_free and _private.IS_COMPLETE:
        attach(module, _private.COMPILED_CALL, Fused)
    return depth
