"""The stand-in for torchvision's layer. It is imported only for a model that has one."""

import torch
from torch import Tensor
from torchvision.ops import misc

from ._call import Options
from ._endings import Ending
from ._functional import run
from ._layers import Layer


class FrozenBatchNorm2d(Layer, misc.FrozenBatchNorm2d):
    """torchvision's `FrozenBatchNorm2d`."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() not in (3, 4):
            raise ValueError(f"expected 3D or 4D input (got {input.dim()}D input)")

    def _normalize(
        self, input: Tensor, residual: Tensor | None, mask: Tensor | None, ending: Ending
    ) -> Tensor:
        # The original is elementwise arithmetic, so it broadcasts and promotes types.
        dtype = torch.promote_types(input.dtype, self.weight.dtype)
        weight, bias, mean, variance = (
            it.to(dtype) for it in (self.weight, self.bias, self.running_mean, self.running_var)
        )
        if input.dim() != 4 or input.shape[1] != weight.shape[0]:
            input = torch.broadcast_tensors(input, weight.view(1, -1, 1, 1))[0]
        residual = None if residual is None else residual.to(dtype).expand_as(input)
        options = Options(mean, variance, None, False, 0.0, self.eps, *ending, mask, self.backend)
        return run((input.to(dtype), weight, bias, residual), options)
