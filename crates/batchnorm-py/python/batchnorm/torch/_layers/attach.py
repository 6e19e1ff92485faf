"""Replaces methods on one module, so that it keeps its class for the tools that look at that.

A function in an instance's `__dict__` is not bound when it is looked up, so each attachment holds
its module. A copy of that `__dict__` would call the original, so the ways to copy a module are
replaced too: they give the copy attachments of its own. Any other copy gets them when it is called.
"""

import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import _private


class Attachment:
    """A callable for one module, which is all that its constructor takes."""

    # Whether `DataParallel`'s replicas, which last for one call, get one too.
    is_replicated = True

    def __init__(self, module: nn.Module) -> None:
        # With no cycle, dropping a model frees its memory at once.
        self.module: Callable[[], Any] = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(),)


# The functions of attachments that are bound methods, and the kind that made each.
METHODS: dict[object, type[Attachment]] = {}


def kind_at(module: nn.Module, name: str) -> type[Attachment] | None:
    """The kind of the attachment at `name`, if there is one."""
    found = vars(module).get(name)
    if isinstance(found, types.MethodType):
        return METHODS.get(found.__func__)
    return type(found) if isinstance(found, Attachment) else None


def attach(module: nn.Module, name: str, kind: type[Attachment]) -> None:
    """Puts a new attachment at `name`."""
    _attach_all(module, {name: kind, "__reduce_ex__": _Reduce, _private.REPLICATE: _Replicate})


def detach(module: nn.Module, kind: type[Attachment]) -> None:
    """Removes the attachments of one kind."""
    attached = _attached(module)
    kept = {name for name, it in attached.items() if not issubclass(it, kind)}
    is_last = all(attached[name] in (_Reduce, _Replicate) for name in kept)
    for name in attached if is_last else attached.keys() - kept:
        del vars(module)[name]


def owner(module: Any, caller: types.FrameType) -> Any:
    """The module that an attachment of `module` was called for, from this frame."""
    called = _private.being_called(caller)
    if called is module or called is None or not is_raw_copy(called):
        return module
    return _attach_all(called, _attached(called))


def is_raw_copy(module: nn.Module) -> bool:
    """Whether it has the attachments of another module, whose `__dict__` it copied."""
    found = vars(module).get("__reduce_ex__")
    return isinstance(found, _Reduce) and found.module() is not module


for _function in (owner, is_raw_copy, _private.being_called):
    _private.skip_code(_function.__code__)


def _attached(module: nn.Module) -> dict[str, type[Attachment]]:
    return {name: kind for name in vars(module) if (kind := kind_at(module, name))}


def _attach_all(module: nn.Module, kinds: dict[str, type[Attachment]]) -> nn.Module:
    vars(module).update({name: kind(module) for name, kind in kinds.items()})
    return module


def _bare(module: nn.Module) -> nn.Module:
    """A shallow copy with no attachments."""
    bare = object.__new__(type(module))
    vars(bare).update(it for it in vars(module).items() if not kind_at(module, it[0]))
    return bare


def _rebuild(make: Callable[..., nn.Module], arguments: Any, kinds: Any) -> nn.Module:
    return _attach_all(make(*arguments), kinds)


class _Reduce(Attachment):
    """Serves `copy.copy`, `copy.deepcopy` and `pickle`."""

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        make, arguments, *rest = _bare(self.module()).__reduce_ex__(protocol)
        return _rebuild, (make, arguments, _attached(self.module())), *rest


class _Replicate(Attachment):
    """Serves `DataParallel`."""

    def __call__(self) -> nn.Module:
        kinds = {name: it for name, it in _attached(self.module()).items() if it.is_replicated}
        return _attach_all(getattr(_bare(self.module()), _private.REPLICATE)(), kinds)
