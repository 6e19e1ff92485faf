"""Batch norm for PyTorch on the CPU: the function, the layers, and ways to swap them in."""

from ._convert import convert
from ._functional import batch_norm
from ._layers import BatchNorm1d, BatchNorm2d, BatchNorm3d
from ._override import disable, enable
from ._recalibrate import recalibrate
from ._sync import SyncBatchNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "disable",
    "enable",
    "recalibrate",
]
