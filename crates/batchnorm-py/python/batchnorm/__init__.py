"""Fast, fused and accurate batch normalization. `batchnorm.torch` is the drop-in for PyTorch."""

__all__ = ["Error"]


class Error(ValueError, RuntimeError):
    """A call was refused, or failed. PyTorch raises either base class for the same mistakes."""
