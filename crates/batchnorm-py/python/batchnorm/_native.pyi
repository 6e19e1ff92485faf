from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from batchnorm.torch._call import Inputs, Options

# A tensor, or after a synchronised call an opaque object.
_Statistics: TypeAlias = Tensor | object | None

class Opaque(RuntimeError): ...

class Context:
    def __init__(self, backend: str | None) -> None: ...
    def forward(self, inputs: Inputs, options: Options) -> Tensor: ...
    def forward_saving(
        self, inputs: Inputs, options: Options
    ) -> tuple[Tensor, _Statistics, Tensor | None, int]: ...
    def backward(
        self,
        dy: Tensor,
        inputs: Inputs,
        options: Options,
        kept: tuple[Tensor | None, _Statistics, Tensor | None, int],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]: ...

class Group:
    def __init__(
        self, all_gather: Callable[[bytearray, bytearray], None], ranks: int, channels: int
    ) -> None: ...
    def abandon(self) -> None: ...

class Population:
    def __init__(self, channels: int) -> None: ...
    def add(self, context: Context, input: Tensor, mask: Tensor | None) -> None: ...
    def join(self, group: Group) -> None: ...
    def statistics(self) -> tuple[list[float], list[float], int] | None: ...
