"""Batch norm for PyTorch: the function, the layers, and ways to swap them in.

Each subpackage imports only those above it here.

    _private    the names that PyTorch does not promise to keep
    _operator   one call: our kernels, autograd, the compiler, or PyTorch's own operators
    _layers     our modules, and the `forward` that a converted layer is given
    _graph      fusing and folding, in graphs that TorchDynamo captures
    _tools      what acts on a whole model, or on the process
"""

from ._layers import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from ._operator.dispatch import batch_norm
from ._tools import pickles as _pickles
from ._tools.convert import convert, revert
from ._tools.fold import fold
from ._tools.freeze import freeze, unfreeze
from ._tools.override import disable, enable
from ._tools.recalibrate import recalibrate
from ._tools.summary import summary

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "disable",
    "enable",
    "fold",
    "freeze",
    "recalibrate",
    "revert",
    "summary",
    "unfreeze",
]

_pickles.register()
