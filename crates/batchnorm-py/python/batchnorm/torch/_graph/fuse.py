"""Joins each batch norm of a captured graph with the add and the activation that follow it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from .. import _private
from .._operator import activations, autograd, cuda, dispatch
from .._operator.activations import Activation
from .._operator.call import Inputs, Options
from . import nodes
from .nodes import value

# What makes a tensor of its own, and does not save it for backward.
_FRESH = "batch_norm", "conv1d", "conv2d", "conv3d", "linear", "cat"


def for_eager(graph: fx.Graph) -> None:
    """Gives every batch norm to `run`, which still chooses what runs it."""
    for chain, remark in _chains(graph, lambda *_: True):
        is_spare = _is_spare(chain.inputs[0])
        chain.replace(dispatch.run, (chain.inputs, chain.options, remark, is_spare))


def backend(
    module: fx.GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **_: object,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="batchnorm")`: fuses, and hands the rest to Inductor."""
    if not _private.is_traced_for_a_transform():
        for chain, _remark in _chains(module.graph, _beats_inductor):
            chain.replace(dispatch.graph_node, (*chain.inputs, *chain.options[:-1]))
        module.recompile()
    return _private.inductor(mode, options)(module, example_inputs)


def _beats_inductor(input: Tensor, options: Options) -> bool:
    # With given statistics, Inductor folds the layer into its neighbours.
    is_ours = options.training and 0 <= (options.momentum or 0) <= 1
    return is_ours and (input.is_cpu or cuda.refusal(input, options) is None)


def _chains(
    graph: fx.Graph, takes: Callable[[Tensor, Options], bool]
) -> Iterator[tuple["_Chain", str | None]]:
    """Each batch norm with all that it can take over, and why it can take no more."""
    nodes.drop_questions(graph)
    # Backwards, so that of two layers that are added the later takes the add.
    for node in reversed(list(graph.nodes)):
        if (call := nodes.as_batch_norm(node)) is None:
            continue
        input = value(call[0][0])
        if input is None or not dispatch.fits_a_graph(input) or not takes(input, call[1]):
            continue
        chain = _Chain(node, *call)
        chain.take_counter()
        yield chain, chain.take_add() or chain.take_activation()


def _is_spare(node: Any) -> bool:
    """Whether the node's one user may overwrite its result."""
    is_fresh = nodes.name(node) in _FRESH and not nodes.is_in_place(node)
    return (is_fresh or node.target is dispatch.graph_node) and len(node.users) == 1


class _Chain:
    """A batch norm, and the nodes that it has taken over so far."""

    def __init__(self, node: fx.Node, inputs: Inputs, options: Options) -> None:
        self.norm = self.last = node
        self.taken = [node]
        self.inputs, self.options = inputs, options

    def take_counter(self) -> None:
        """Takes the `num_batches_tracked.add_(1)` that PyTorch's layer runs just before."""
        node = nodes.previous(self.norm)
        if self.options.running_mean is None or self.options.num_batches_tracked is not None:
            return
        if nodes.name(node) != "add_" or node.args[1:] != (1,) or node.kwargs or node.users:
            return
        counter, input = value(node.args[0]), value(self.inputs[0])
        if counter is None or node.args[0].op not in ("placeholder", "get_attr"):
            return
        is_counter = (counter.dtype, counter.dim(), counter.device) == (
            torch.int64,
            0,
            input.device,
        )
        if is_counter and self.options.training:
            self.options = self.options._replace(num_batches_tracked=node.args[0])
            self.taken.insert(0, node)

    def take_add(self) -> str | None:
        """Takes an add that follows. Returns why not, if there is one that must stay."""
        node = self._only_user()
        if node is None or nodes.name(node) not in ("add", "add_", "iadd") or self._has_ended():
            return None
        if len(node.args) != 2 or node.kwargs or self.inputs[3] is not None:
            return "the add that follows is scaled, or is a second one"
        residual = node.args[node.args[0] is self.last]
        if residual is self.last or not all(map(self._is_like_output, (residual, node))):
            return "the add that follows has another shape, type or layout"
        if nodes.is_in_place(node) and residual is node.args[0] and not _is_spare(residual):
            return "the add that follows writes to a tensor that others may read"
        if nodes.previous(node) is not self.last:
            return "other operators run between it and the add"
        self.inputs = (*self.inputs[:3], residual)
        self._take(node)
        # The residual may be a placeholder that comes after the layer.
        self.norm = node
        return None

    def take_activation(self) -> str | None:
        """Takes an activation that follows. Returns why not, unless the call has one."""
        if self._has_ended():
            return None
        if (node := self._only_user()) is None:
            return "its output has several uses"
        if node.op == "output":
            return "its output leaves the module"
        if (activation := _activation(node, self.last)) is None:
            follower = (
                "another batch norm"
                if node.target is dispatch.run
                else nodes.name(node) or "a call"
            )
            return f"its output goes into {follower}"
        weight, residual = value(self.inputs[1]), self.inputs[3]
        is_frozen = not self.options.training and (weight is None or not weight.requires_grad)
        saves_more = residual is not None or is_frozen
        needs_gradient = value(node).requires_grad
        if needs_gradient and saves_more and not autograd.stands_in_for_stock(activation.name):
            return f"with {activation.name}, backward would need a tensor that may be changed"
        if nodes.previous(node) is not self.last or not self._is_like_output(node):
            return "other operators run between it and the activation"
        name, slope = activation
        self.options = self.options._replace(activation=name, negative_slope=slope)
        self._take(node)
        return None

    def replace(self, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> None:
        """Puts one call in the place of all that was taken."""
        graph = self.norm.graph
        with graph.inserting_before(self.norm):
            fused = graph.call_function(function, arguments)
        fused.meta.update(self.last.meta)
        self.last.replace_all_uses_with(fused)
        for node in reversed(self.taken):
            graph.erase_node(node)

    def _has_ended(self) -> bool:
        return self.options.activation is not None or self.options.mask is not None

    def _only_user(self) -> fx.Node | None:
        """The one node that reads the output. Those after a change in place read its result."""
        users = self.last.users
        first: Any = min(users, default=None)
        if len(users) > 1 and nodes.name(first) and nodes.is_in_place(first):
            is_known = nodes.name(first) in ("add_", "iadd") or _activation(first, self.last)
            if is_known and first.args[0] is self.last:
                self.last.replace_all_uses_with(first, lambda user: user is not first)
        return first if len(users) == 1 else None

    def _is_like_output(self, node: object) -> bool:
        own, other = value(self.last), value(node)
        return other is not None and all(
            look(own) == look(other)
            for look in (_type_and_device, Tensor.size, _private.suggest_memory_format)
        )

    def _take(self, node: fx.Node) -> None:
        self.taken.append(node)
        self.last = node


def _type_and_device(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.layout, tensor.dim()


def _activation(node: fx.Node, input: fx.Node) -> Activation | None:
    """What the node computes, if it is one of our activations, of `input` and constants."""
    read = activations.OF_FUNCTION.get(nodes.name(node).removesuffix("_"))
    if read is None or node.args[:1] != (input,) or node.all_input_nodes != [input]:
        return None
    return None if "out" in node.kwargs else read(*node.args[1:], **node.kwargs)
