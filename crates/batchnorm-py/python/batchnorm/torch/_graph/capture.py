"""Runs a module as one graph that Dynamo has captured, or else runs its Python.

A module is captured whole or not at all. One that is not runs as it always did, and its children
then try for themselves. So none of the user's functions is split at a graph break or gets an entry
in Dynamo's caches, and since compiling runs nothing, giving up is always safe.
"""

import dis
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy

from .. import _private
from .._layers.attach import Attachment, is_raw_copy, owner
from .._operator.call import log
from . import fold, fuse

# The most graphs that one module compiles. Training and evaluation, with and without gradients,
# each take one for the first shape, one for a batch of one, and one for all other shapes.
MAX_GRAPHS = 16

# Before each call, Dynamo checks that the module has not changed, at about 4 µs a submodule.
# In inference, fusing saves less than that on a large module with a small input.
LARGE_MODULES, SMALL_ELEMENTS = 64, 1 << 19

# The `try` statements in these folders guard no operator that a graph can hold.
_TRUSTED = Path(__file__).parents[1], Path(nn.__file__).parent, _private.DYNAMO_FOLDER

_MISS = object()
_numbers = itertools.count()
_compiling = threading.local()
_is_inside_small_call = ContextVar("is_inside_small_call", default=False)


def _frame(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Python runs this only when no graph fits.
    return module.forward(*args, **kwargs) if is_dynamo_compiling() else _MISS


class _Compiled(Exception):
    """A new graph is in the cache, and was about to run."""


class _Graphs:
    """The graphs of all modules that are built alike. Dynamo's guards tell them apart further."""

    def __init__(self, folds: bool) -> None:
        # Dynamo keeps graphs on a code object and in its globals, and shapes under its name.
        code = _frame.__code__.replace(co_name=f"captured_{next(_numbers)}")
        frame = types.FunctionType(code, dict(globals()))
        self.run = _private.run_only(frame)
        self._compile = torch.compile(frame, backend=_fold if folds else _fuse, fullgraph=True)

    def add(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Compiles a graph for this call. Returns why not, if that fails."""
        with _private.capture_settings():
            _compiling.now = True
            try:
                self._compile(module, args, kwargs)
            except _Compiled:
                return None
            except Exception as cause:
                return str(cause).strip().partition("\n")[0] or type(cause).__name__
            finally:
                _compiling.now = False
        return "Dynamo is turned off"


_shared: weakref.WeakValueDictionary[object, _Graphs] = weakref.WeakValueDictionary()


def _fuse(module: fx.GraphModule, _: object) -> Callable[..., Any]:
    # Dynamo would have traced backward too, in the state that the program had during forward.
    if any(_private.is_higher_order(node.target) for node in module.graph.nodes):
        raise NotImplementedError("it has a checkpoint or an autograd function of its own")
    # A graph has no handlers, so an operator's error would skip `except`, `finally` and `__exit__`.
    for code in filter(_has_handler, _private.traced_code()):
        raise NotImplementedError(f"{code.co_qualname} has a `try` or a `with` statement")
    if _private.has_traced_hidden_state():
        raise NotImplementedError("it uses Python's random numbers or a cached function")
    fuse.for_eager(module.graph)
    module.recompile()

    def run(*inputs: Any) -> Any:
        if getattr(_compiling, "now", False):
            raise _Compiled
        return module.forward(*inputs)

    return run


def _has_handler(code: types.CodeType) -> bool:
    if not code.co_exceptiontable or any(map(Path(code.co_filename).is_relative_to, _TRUSTED)):
        return False
    return any(it.opname == "PUSH_EXC_INFO" for it in dis.get_instructions(code))


def _fold(module: fx.GraphModule, example_inputs: object) -> Callable[..., Any]:
    fold.fold(module.graph)
    return _fuse(module, example_inputs)


class Fused(Attachment):
    """What calling a module runs, in the place that `Module.compile` also uses."""

    folds = False
    is_replicated = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        # Why the last call ran in Python, if it did.
        self.remark: str | None = None
        self._graphs: _Graphs | None = None
        self._compiled = 0
        self._is_large: bool | None = None
        self._failures: dict[tuple[bool, bool], str] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if not is_dynamo_compiling() and (copy := owner(module, sys._getframe(1))) is not module:
            return getattr(copy, _private.COMPILED_CALL)(*args, **kwargs)
        # Under the user's own `torch.compile`, the graph is theirs.
        if is_dynamo_compiling() or _private.dynamo_callback():
            return _private.uncompiled_call(module)(*args, **kwargs)
        if _is_inside_small_call.get():
            self.remark = None
            return _private.uncompiled_call(module)(*args, **kwargs)
        if self._is_small(module, (*args, *kwargs.values())):
            self.remark = "in inference, this input is too small for fusing to pay"
            token = _is_inside_small_call.set(True)
            try:
                return _private.uncompiled_call(module)(*args, **kwargs)
            finally:
                _is_inside_small_call.reset(token)
        self.remark = failure = None
        if (remark := _obstacle(module)) is None:
            graphs = self._graphs = self._graphs or _graphs_for(module, self.folds)
            if (result := graphs.run(module, args, kwargs)) is not _MISS:
                return result
            mode = module.training, torch.is_grad_enabled()
            if (remark := self._failures.get(mode) or _obstacle_inside(module)) is None:
                remark = failure = self._compile(graphs, module, args, kwargs)
            if remark is None and (result := graphs.run(module, args, kwargs)) is not _MISS:
                return result
        self.remark = remark
        result = _private.uncompiled_call(module)(*args, **kwargs)
        # Had that raised, the fault would have been in the call and not in the module.
        if failure is not None:
            self._failures[mode] = failure
            report = log.warning if self._compiled >= MAX_GRAPHS else log.info
            report("a %s is not fused as a whole: %s", type(module).__name__, failure)
        return result

    def _is_small(self, module: nn.Module, arguments: tuple[Any, ...]) -> bool:
        if self.folds or module.training or torch.is_grad_enabled() or _private.is_transformed():
            return False
        if self._is_large is None:
            self._is_large = is_large(module)
        sizes = (it.numel() for it in arguments if type(it) is torch.Tensor)
        return self._is_large and max(sizes, default=SMALL_ELEMENTS) < SMALL_ELEMENTS

    def _compile(self, graphs: _Graphs, module: nn.Module, args: Any, kwargs: Any) -> str | None:
        if self._compiled >= MAX_GRAPHS:
            return f"it has been compiled {MAX_GRAPHS} times, and no graph fits this call"
        failure = graphs.add(module, args, kwargs)
        self._compiled += failure is None
        return failure


_private.skip_code(Fused.__call__.__code__)
_private.skip_code(_private.uncompiled_call.__code__)


class Folded(Fused):
    """The same, with batch norms merged into the layers before them where that is possible."""

    folds = True


def is_large(module: nn.Module) -> bool:
    """Whether it has so many submodules that their overheads show on a small input."""
    return len(list(module.modules())) >= LARGE_MODULES


def _graphs_for(module: nn.Module, folds: bool) -> _Graphs:
    shapes = (None if is_lazy(it) else it.shape for it in module.parameters())
    key = folds, *map(type, module.modules()), *shapes
    return _shared.get(key) or _shared.setdefault(key, _Graphs(folds))


def _obstacle(module: nn.Module) -> str | None:
    """Why no graph may run now, if none may."""
    if _private.is_transformed() or _private.has_mode() or _private.is_fx_tracing():
        return "PyTorch is recording or transforming its operators"
    if _private.may_be_recomputed():
        return "it runs under a checkpoint, or other hooks on saved tensors"
    return "it has a hook" if _private.has_hooks(module) else None


def _obstacle_inside(module: nn.Module) -> str | None:
    """Why no graph may be compiled now, if none may."""
    for name, inner in module.named_modules():
        # A hook can do anything, and is soon removed.
        if _private.has_hooks(inner):
            return f"its {name} has a hook"
        if is_raw_copy(inner):
            return f"its {name} is a copy that has not been called yet"
    return None
