"""Reads the nodes of a graph that Dynamo has captured."""

import inspect
import operator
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


def previous(node: fx.Node) -> fx.Node:
    """The node that runs just before."""
    node = node.prev
    while node.op in ("placeholder", "get_attr"):
        node = node.prev
    return node
