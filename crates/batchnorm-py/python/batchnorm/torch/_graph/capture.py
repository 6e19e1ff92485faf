"""Runs a module as one graph that Dynamo has captured, or else runs its Python.

A module is captured whole or not at all. One that is not runs as it always did, and its children
then try for themselves. So none of the user's functions is split at a graph break or gets an entry
in Dynamo's caches, and since compiling runs nothing, giving up is always safe.
"""

import dis
import functools
import itertools
import logging
import sys
import threading
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy

from .. import _private
from .._layers.attach import Attachment, is_raw_copy, owner
from .._operator.call import log
from . import fuse

# The most graphs that one module compiles. Training and evaluation, with and without gradients,
# each take one for the first shape, one for a batch of one, and one for all other shapes.
MAX_GRAPHS = 16

# The `try` statements in these folders guard no operator that a graph can hold.
_TRUSTED = Path(__file__).parents[1], Path(nn.__file__).parent, _private.DYNAMO_FOLDER

_MISS = object()
_numbers = itertools.count()
_compiling = threading.local()


def _frame(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Python runs this only when no graph fits.
    return module.forward(*args, **kwargs) if is_dynamo_compiling() else _MISS


class _Compiled(Exception):
    """A new graph is in the cache, and was about to run."""


class Graphs:
    """The graphs of all modules that are built alike. Dynamo's guards tell them apart further."""

    def __init__(self, options: dict[str, Any] | None = None) -> None:
        # Dynamo keeps graphs on a code object and in its globals, and shapes under its name.
        code = _frame.__code__.replace(co_name=f"captured_{next(_numbers)}")
        frame = types.FunctionType(code, dict(globals()))
        self.run = functools.partial(_private.run_cached, frame)
        self._compile = torch.compile(frame, backend=_backend, fullgraph=True, options=options)
        # The garbage collector cannot see into that cache.
        weakref.finalize(self, _private.forget_graphs, code).atexit = False

    def add(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Compiles a graph for this call. Returns why not, if that fails."""
        with _private.capture_settings():
            _compiling.graphs = self
            try:
                self._compile(module, args, kwargs)
            except _Compiled:
                return None
            except Exception as error:
                cause = getattr(error, "inner_exception", error)
                return str(cause).strip().partition("\n")[0] or type(cause).__name__
            finally:
                _compiling.graphs = None
        return "Dynamo is turned off"

    def rewrite(self, module: fx.GraphModule, inputs: list[Any]) -> None:
        """Changes a new graph, which is about to be called with these inputs."""
        fuse.for_eager(module.graph)


_shared: weakref.WeakValueDictionary[object, Graphs] = weakref.WeakValueDictionary()


# Dynamo never lets go of a backend, so this one holds nothing.
def _backend(module: fx.GraphModule, inputs: list[Any], **_: object) -> Callable[..., Any]:
    # Dynamo would have traced backward too, in the state that the program had during forward.
    if any(_private.is_higher_order(node.target) for node in module.graph.nodes):
        raise NotImplementedError("it has a checkpoint or an autograd function of its own")
    # A graph has no handlers, so an operator's error would skip `except`, `finally` and `__exit__`.
    stacks = "".join({node.stack_trace or "" for node in module.graph.nodes})
    for code in dict.fromkeys(_private.traced_code()):
        if any(f'"{code.co_filename}", line {it},' in stacks for it in _handled_lines(code)):
            raise NotImplementedError(f"{code.co_qualname} has a `try` or a `with` statement")
    if _private.has_traced_hidden_state():
        raise NotImplementedError("it uses Python's random numbers or a cached function")
    _compiling.graphs.rewrite(module, inputs)
    module.recompile()

    def run(*inputs: Any) -> Any:
        if getattr(_compiling, "graphs", None):
            raise _Compiled
        return module.forward(*inputs)

    return run


def _handled_lines(code: types.CodeType) -> set[int | None]:
    """The lines that are inside a `try` or a `with` statement."""
    if not code.co_exceptiontable or any(map(Path(code.co_filename).is_relative_to, _TRUSTED)):
        return set()
    bytecode: Any = dis.Bytecode(code)
    handlers = {it.offset for it in bytecode if it.opname == "PUSH_EXC_INFO"}
    spans = [range(it.start, it.end) for it in bytecode.exception_entries if it.target in handlers]
    return {it.positions.lineno for it in bytecode if any(it.offset in span for span in spans)}


class Fused(Attachment):
    """What calling a module runs, in the place that `Module.compile` also uses."""

    is_replicated = False

    # How loudly to say that the module cannot be captured.
    level, action = logging.INFO, "fused as a whole"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        # Why the last call ran in Python, if it did.
        self.remark: str | None = None
        self.graphs: Graphs | None = None
        self._compiled = 0
        self._failures: dict[tuple[bool, bool], str] = {}
        # The submodule that last stood in the way. To search for it on each call would be slow.
        self._culprit: tuple[str, Callable[[], Any]] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if not is_dynamo_compiling() and (copy := owner(module, sys._getframe(1))) is not module:
            return getattr(copy, _private.COMPILED_CALL)(*args, **kwargs)
        # Under the user's own `torch.compile`, the graph is theirs.
        if is_dynamo_compiling() or _private.dynamo_callback():
            return self.in_python(module)(*args, **kwargs)
        self.remark = failure = None
        if (
            remark := _obstacle(module, args, kwargs) or (self._culprit and self._recheck())
        ) is None:
            graphs = self.graphs = self.graphs or self.new_graphs(module)
            if (result := graphs.run(module, args, kwargs)) is not _MISS:
                return result
            mode = module.training, torch.is_grad_enabled()
            if (remark := self._failures.get(mode)) is None:
                remark = failure = self._search(module)
            if remark is None:
                remark = failure = self._compile(graphs, module, args, kwargs)
            if remark is None and (result := graphs.run(module, args, kwargs)) is not _MISS:
                return result
        self.remark = remark
        result = self.in_python(module)(*args, **kwargs)
        # Had that raised, the fault would have been in the call and not in the module.
        if failure is not None:
            if self._culprit is None:
                self._failures[mode] = failure
            level = logging.WARNING if self._compiled >= MAX_GRAPHS else self.level
            log.log(level, "a %s is not %s: %s", type(module).__name__, self.action, failure)
        return result

    def new_graphs(self, module: nn.Module) -> Graphs:
        """Where the module's graphs are to be kept."""
        shapes = (None if is_lazy(it) else it.shape for it in module.parameters())
        key = *map(type, module.modules()), *shapes
        return _shared.get(key) or _shared.setdefault(key, Graphs())

    def in_python(self, module: nn.Module) -> Callable[..., Any]:
        """What runs a call that no graph does."""
        return _private.uncompiled_call(module)

    def _search(self, module: nn.Module) -> str | None:
        """Why no graph may be compiled now, if none may."""
        for name, inner in module.named_modules():
            if _keeps_out(inner):
                self._culprit = name, weakref.ref(inner)
                return self._recheck()
        return None

    def _recheck(self) -> str | None:
        name, inner = self._culprit or ("", lambda: None)
        if (found := inner()) is not None and (reason := _keeps_out(found)):
            return f"its {name} {reason}"
        self._culprit = None
        return None

    def _compile(self, graphs: Graphs, module: nn.Module, args: Any, kwargs: Any) -> str | None:
        if self._compiled >= MAX_GRAPHS:
            return f"it has been compiled {MAX_GRAPHS} times, and no graph fits this call"
        failure = graphs.add(module, args, kwargs)
        self._compiled += failure is None
        return failure


for _function in (Fused.__call__, Fused.in_python, _private.uncompiled_call):
    _private.skip_code(_function.__code__)


def _obstacle(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why no graph may run now, if none may."""
    if _private.is_transformed() or _private.has_mode() or _private.is_fx_tracing():
        return "PyTorch is recording or transforming its operators"
    if _private.may_be_recomputed():
        return "it runs under a checkpoint, or other hooks on saved tensors"
    for argument in (*args, *kwargs.values()):
        # Dynamo aborts the process when it compares one of these with a graph's input.
        if isinstance(argument, torch.Tensor) and argument.is_nested:
            return "it is given a nested tensor"
    return "it has a hook" if _private.has_hooks(module) else None


def _keeps_out(inner: nn.Module) -> str | None:
    """Why no graph may hold this submodule, if none may."""
    # A hook can do anything, and is soon removed.
    if _private.has_hooks(inner):
        return "has a hook"
    if is_raw_copy(inner):
        return "is a copy that has not been called yet"
    return "is folded" if isinstance(inner, _private.Converting) else None
