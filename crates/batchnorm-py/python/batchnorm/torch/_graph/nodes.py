"""Reads the nodes of a graph that Dynamo has captured."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from .. import _private
from .._operator import compiled
from .._operator.call import Inputs, Options
from .._operator.dispatch import graph_node

_BATCH_NORM = inspect.signature(functional.batch_norm)
_IN_PLACE_OPERATORS = {it for it in dir(operator) if it[0] == "i" and hasattr(operator, it[1:])}


def value(node: object) -> Any:
    """The fake tensor that stands for a node's result, or `None` if that is no plain tensor."""
    found = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return found if isinstance(found, Tensor) and type(found).__name__ == "FakeTensor" else None


def name(node: fx.Node) -> str:
    """The name of the node's method or function, if that is PyTorch's or an operator of Python."""
    if node.op == "call_method":
        return node.target
    found = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    homes = torch, functional, operator
    return found if any(getattr(it, found, None) is node.target for it in homes) else ""


def is_in_place(node: fx.Node) -> bool:
    """Whether a node that has a `name` writes to an argument."""
    given = node.kwargs
    if inspect.isfunction(node.target):
        given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    called = name(node)
    return (
        called.endswith("_")
        or called in _IN_PLACE_OPERATORS
        or bool(given.get("inplace"))
        or given.get("out") is not None
    )


def as_batch_norm(node: fx.Node) -> tuple[Inputs, Options] | None:
    """The call that a node makes, with nodes for tensors, if it is a batch norm."""
    if node.op == "call_function" and node.target is graph_node:
        return compiled.unflatten(node.args)
    if node.op != "call_function" or node.target is not functional.batch_norm:
        return None
    bound = _BATCH_NORM.bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    input, mean, variance, weight, bias, training, momentum, eps = bound.arguments.values()
    tensors = input, mean, variance, weight, bias
    if any(it is not None and value(it) is None for it in tensors):
        return None
    if not all(isinstance(it, int | float) for it in (training, momentum, eps)):
        return None
    return (input, weight, bias, None), Options(mean, variance, None, training, momentum, eps)


def drop_questions(graph: fx.Graph) -> None:
    """Removes the nodes that Dynamo leaves of questions whose answers it has already used."""
    for node in reversed(list(graph.nodes)):
        is_question = node.target in (getattr, _private.are_functorch_transforms_active)
        if not node.users and (is_question or name(node) in ("size", "dim", "getitem")):
            graph.erase_node(node)


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    """The nodes that run after `first` and before `last`."""
    while (first := first.next) is not last:
        if first.op not in ("placeholder", "get_attr"):
            yield first


def can_move(node: fx.Node, to: fx.Node) -> bool:
    """Whether running `node` just before `to`, or `to` just after `node`, changes nothing.

    Each node between them must be one of PyTorch's functions that returns a tensor and writes to
    none. That leaves out whatever switches autograd or autocast. Nor may it share the running
    statistics, which batch norm and instance norm write to in spite of their names. Nor may it
    read integers, which could be the layer's counter, or indices that make it raise.
    """
    call = as_batch_norm(node)
    state = [it for it in (call[1][:3] if call else ()) if it is not None]
    for other in between(node, to):
        called = name(other)
        if not called or called[0] == "_" or value(other) is None or is_in_place(other):
            return False
        tensors = (value(it) for it in other.all_input_nodes)
        if any(it is not None and it.dtype in (torch.int32, torch.int64) for it in tensors):
            return False
        if any(shares_memory(it, own) for it in other.all_input_nodes for own in state):
            return False
    return True


def shares_memory(first: fx.Node, second: fx.Node) -> bool:
    """Whether two nodes were views of one storage when the graph was captured."""
    a, b = value(first), value(second)
    is_strided = all(it is not None and it.layout == torch.strided for it in (a, b))
    return is_strided and a.untyped_storage() is b.untyped_storage()
