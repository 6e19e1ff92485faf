"""Fast, fused and accurate batch normalization. `batchnorm.torch` is the drop-in for PyTorch."""

__all__ = ["Error", "Unsupported"]


class Error(ValueError, RuntimeError):
    """A call was refused, or failed. PyTorch raises either base class for the same mistakes."""


class Unsupported(Error):
    """The call is valid, but no backend that may run it can."""
