"""Takes a residual and a mask as PyTorch's operators would: they broadcast and convert."""

import torch
from torch import Tensor

from batchnorm import Error


def check_tensor(name: str, value: object) -> None:
    """Refuses what PyTorch's operators would not take as a tensor."""
    if not (isinstance(value, Tensor) or hasattr(value, "__torch_function__")):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def full_mask(mask: Tensor, input: Tensor) -> Tensor:
    """The mask as `bool`, in the shape of the input without its channel axis."""
    check_tensor("mask", mask)
    _check_device("mask", mask, input)
    if mask.is_floating_point() or mask.is_complex():
        # Attention masks of this kind hold zero where a position counts.
        raise Error(f"mask must hold bools or integers, got {mask.dtype}")
    given, shape = mask.shape, (*input.shape[:1], *input.shape[2:])
    if mask.dim() == input.dim() > 1 and mask.shape[1] == 1:
        mask = mask.squeeze(1)
    if mask.dim() > len(shape) or not all(it in (1, to) for it, to in _aligned(mask, shape)):
        raise Error(f"mask must broadcast to {shape}, got {tuple(given)}")
    mask = mask.to(torch.bool)
    return mask if mask.shape == shape else mask.expand(shape)


def is_like_input(residual: Tensor, input: Tensor) -> bool:
    """Whether the kernels can add it. Refuses one that PyTorch's operators could not add either."""
    check_tensor("residual", residual)
    if residual.dim() == 0:
        return False
    _check_device("residual", residual, input)
    if residual.shape == input.shape:
        return residual.dtype == input.dtype
    if not all(it == to or it == 1 or to == 1 for it, to in _aligned(residual, input.shape)):
        expected, actual = tuple(input.shape), tuple(residual.shape)
        raise Error(f"residual must broadcast with {expected}, got {actual}")
    return False


def _aligned(tensor: Tensor, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    return list(zip(reversed(tensor.shape), reversed(shape), strict=False))


def _check_device(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise Error(f"{name} must be on {input.device}, as the input is, got {tensor.device}")
