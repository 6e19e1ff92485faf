from collections.abc import Callable, Sequence
from typing import Literal

from torch import Tensor

from batchnorm.torch._operator.call import Inputs, Options

# Each activation, and what backward reads to find its derivative.
ACTIVATIONS: dict[str, Literal["input", "output"]]

# Forward saves each channel's mean, its remainder, the variance and the inverse deviation.
SAVED_ARRAYS: int

class Opaque(RuntimeError): ...

class Context:
    def __init__(
        self, backend: str | None, current_stream: Callable[[int], int] | None
    ) -> None: ...
    def forward(self, inputs: Inputs, options: Options, spare: bool = False) -> Tensor: ...
    def forward_saving(
        self, inputs: Inputs, options: Options, with_workspace: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None, object]: ...
    def backward(
        self,
        dy: Tensor,
        inputs: Inputs,
        options: Options,
        kept: tuple[Tensor | None, Tensor | None, Tensor | None, object],
        wanted: Sequence[bool],
        spare: bool = False,
    ) -> list[Tensor | None]: ...
    def backend(self, inputs: Inputs, options: Options) -> str: ...
    def refusal_of_gpu(self, ordinal: int) -> str | None: ...

class Group:
    def __init__(
        self, all_gather: Callable[[bytearray, bytearray], None], ranks: int, channels: int
    ) -> None: ...
    def abandon(self) -> None: ...

class DeviceGroup:
    def __init__(self, all_gather: Callable[[Tensor, Tensor], None], ranks: int) -> None: ...

class Population:
    def __init__(self, channels: int) -> None: ...
    def add(self, context: Context, input: Tensor, mask: Tensor | None) -> None: ...
    def join(self, group: Group) -> None: ...
    def statistics(self) -> tuple[list[float], list[float], int] | None: ...
