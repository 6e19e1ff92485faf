"""The synchronised form of timm's layer. It is imported only for a model that has one."""

from timm.layers import norm_act
from torch import Tensor

from . import normalize
from .sync import SyncBatchNorm


class SyncBatchNormAct(SyncBatchNorm, norm_act.SyncBatchNormAct):
    """It keeps its `drop` and `act`, and timm's tools know that from its second base."""

    def _run(self, input: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
        return normalize.with_act(SyncBatchNorm.normalize, self, input, residual, mask)
