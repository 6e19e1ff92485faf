"""Makes a copy of a model for inference, with its batch norms merged into weights.

PyTorch does not track every write to a tensor, and to look for changes would cost what merging
saves. So nothing outside can reach the copy's modules or tensors, and merged weights are used only
by graphs of the whole copy. They are dropped whenever its own Python runs.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from .. import _private
from .._graph.capture import Fused, Graphs
from .._graph.fold import Merges
from .._layers.attach import attach
from .._operator import dispatch
from .._operator.call import Options
from .convert import convert

REMARK = "merged into the layer before it"


def fold(model: nn.Module) -> nn.Module:
    """Returns a copy for inference, with each batch norm merged into the layer before it.

    The model is not changed, and later changes to it do not reach the copy. The copy is called as
    the model is, and stays in evaluation mode. It can be moved with `to`, pickled, and saved and
    loaded by the model's `state_dict`, but shows no submodules or parameters.

    Its first calls take seconds, while TorchDynamo captures it. If it cannot be captured whole, it
    runs as with `convert(fuse=True)`, and the `batchnorm` logger warns.
    """
    return copy.deepcopy(model) if isinstance(model, Folded) else Folded(model)


class Folded(_private.Converting):
    """What `fold` returns."""

    _copy: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        with torch.inference_mode(False):
            own = copy.deepcopy(model).requires_grad_(False)
        # Otherwise it keeps its modes, such as that of a dropout that is meant to stay on.
        if own.training:
            own.eval()
        # In this way it does not become a submodule.
        object.__setattr__(self, "_copy", convert(own, fuse=True))
        self.training = False
        self._start_over()
        self.register_state_dict_post_hook(_save)
        self.register_load_state_dict_pre_hook(_load)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the copy."""
        return self._copy(*args, **kwargs)

    def train(self, mode: bool = True) -> "Folded":
        """Changes nothing, so that it can be a fixed part of a model that trains."""
        return self

    def convert_tensors(self, convert: Callable[[nn.Module], object]) -> None:
        self._start_over()
        convert(self._copy)

    def extra_repr(self) -> str:
        return type(self._copy).__name__

    def _start_over(self) -> None:
        if _private.IS_COMPLETE:
            attach(self._copy, _private.COMPILED_CALL, _Folding)


def named_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`Module.named_modules`, with the copy in the place of each folded model. Only read them."""
    for name, module in model.named_modules(prefix=prefix):
        yield from (
            named_modules(module._copy, name) if isinstance(module, Folded) else [(name, module)]
        )


def _save(folded: Folded, state: dict[str, Any], prefix: str, *_: object) -> None:
    state.update(copy.deepcopy(folded._copy.state_dict(prefix=prefix)))


def _load(folded: Folded, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    *_, missing, unexpected, _ = rest
    own = {it.removeprefix(prefix): state.pop(it) for it in list(state) if it.startswith(prefix)}
    folded._start_over()
    for keys, found in zip(
        (missing, unexpected), folded._copy.load_state_dict(own, False), strict=True
    ):
        keys.extend(prefix + it for it in found)


class _Folding(Fused):
    level, action = logging.WARNING, "folded"

    def new_graphs(self, module: nn.Module) -> Graphs:
        return _FoldedGraphs(module)

    def in_python(self, module: nn.Module) -> Callable[..., Any]:
        if self.graphs is not None:
            self.graphs = None
        return super().in_python(module)


class _FoldedGraphs(Graphs):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(_private.without_guards_on("module"))
        self._merges = Merges(model)

    def rewrite(self, module: fx.GraphModule, inputs: list[Any]) -> None:
        means = self._merges.fold(module, inputs)
        super().rewrite(module, inputs)
        vars(module)["merged_means"] = means
        graph = module.graph
        with graph.inserting_before(next(it for it in graph.nodes if it.op != "placeholder")):
            graph.call_function(_report, (graph.create_node("get_attr", "merged_means"),))


def _report(means: list[Tensor]) -> None:
    if (observe := dispatch.observer.get()) is not None:
        for mean in means:
            observe((mean, None, None, None), Options(mean, None, None, False, 0, 0), False, REMARK)
