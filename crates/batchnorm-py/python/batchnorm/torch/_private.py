"""Every name that PyTorch does not promise to keep, behind a name of our own.

If a later PyTorch lacks one, importing this warns, and PyTorch's own operators run every call.
"""

import contextlib
import functools
import logging
import pkgutil
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional

missing: list[str] = []


def _absent(*_: object) -> None:
    """Stands in for a missing function."""


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name.replace(":", "."))
        return _absent


def _require(owner: object, label: str, *names: str) -> None:
    missing.extend(f"{label}.{name}" for name in names if not hasattr(owner, name))


# The base of PyTorch's batch norms, which instance norms do not share.
BatchNormBase: Any = nn.BatchNorm2d.__base__

# Attributes of a module that other files replace on an instance.
COMPILED_CALL, REPLICATE = "_compiled_call_impl", "_replicate_for_data_parallel"

# Dynamo traces Python of its own in the place of some built-in functions.
DYNAMO_FOLDER = Path(nn.__file__).parents[1] / "_dynamo"

_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"

# While Dynamo compiles for us. It must take what Python would do or give up, and never count.
_CAPTURE_SETTINGS = {
    "accumulated_recompile_limit": sys.maxsize,
    "recompile_limit": sys.maxsize,
    "rewrite_assert_with_torch_assert": False,
    "side_effect_replay_policy": "error",
    "skip_nnmodule_hook_guards": False,
    "specialize_float": True,
    "suppress_errors": False,
    "trace_numpy": False,
}

are_functorch_transforms_active = _find("torch:_C._are_functorch_transforms_active")
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
dynamo_callback = _find("torch:_C._dynamo.eval_frame.get_eval_frame_callback")
forget_graphs = _find("torch:_C._dynamo.eval_frame.reset_code")
has_function_mode = _find("torch:_C._is_torch_function_mode_enabled")
is_fx_tracing = _find("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
is_jit_tracing = _find("torch:_C._is_tracing")
skip_code = _find("torch._dynamo.eval_frame:skip_code")
suggest_memory_format = _find("torch._prims_common:suggest_memory_format")
traced_code = _find("torch._guards:TracingContext.get_traced_code")
without_function_modes = _find("torch:_C.DisableTorchFunction")
_compile_lock = _find("torch._dynamo.convert_frame:compile_lock")
_current_node = _find("torch:_C._current_autograd_node")
_DeviceContext = _find("torch.utils._device:DeviceContext")
_dispatch_modes = _find("torch:_C._len_torch_dispatch_stack")
_dynamo_config = _find("torch._dynamo:config")
_forward_ad, _every_module = torch.autograd.forward_ad, nn.modules.module
_function_modes = _find("torch.overrides:_get_current_function_mode_stack")
_HigherOrderOperator = _find("torch._ops:HigherOrderOperator")
_current_translator = _find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
_Inductor = _find("torch:_TorchCompileInductorWrapper")
_saved_tensor_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks")
_set_frame_callback = _find("torch:_C._dynamo.eval_frame.set_eval_frame")
_storage_uses = _find("torch:_C._storage_Use_Count")
_stock_function = functional.batch_norm

_require(_dynamo_config, "torch._dynamo.config", *_CAPTURE_SETTINGS)
_require(_every_module, "torch.nn.modules.module", *(f"_global{it}" for it in _HOOKS))
_require(_forward_ad, "torch.autograd.forward_ad", "_current_level")
_require(nn.Module(), "torch.nn.Module", "_apply", "_call_impl", COMPILED_CALL, REPLICATE, *_HOOKS)
_require(torch.library.Library, "torch.library.Library", "_destroy")
_require(Tensor, "torch.Tensor", "_use_count", "_version")
_require(_find("torch.fx.experimental.sym_node:SymNode"), "SymNode", "hint")
_require(torch.UntypedStorage, "torch.UntypedStorage", "_cdata")
if torch.version.cuda is not None:
    _require(torch._C, "torch._C", "_cuda_getCurrentRawStream")

# In the oldest releases, Dynamo takes `is_exporting()` to be always true. They have this flag.
_HAS_FLAG = hasattr(torch.compiler, "_is_exporting_flag")

IS_COMPLETE = not missing
if missing:
    warnings.warn(
        f"batchnorm does not know PyTorch {torch.__version__}, which lacks {', '.join(missing)}. "
        "PyTorch's own operators will run instead of our kernels.",
        stacklevel=2,
    )


def is_transformed() -> bool:
    """Whether PyTorch is rewriting or recording this thread's operators, and must see its own."""
    return (
        not IS_COMPLETE
        or are_functorch_transforms_active()
        or _forward_ad._current_level >= 0
        or is_jit_tracing()
        or functional.batch_norm is not _stock_function
    )


def is_traced_for_a_transform() -> bool:
    """`is_transformed`, in code that Dynamo is tracing."""
    return (
        not IS_COMPLETE
        or (torch.compiler._is_exporting_flag if _HAS_FLAG else torch.compiler.is_exporting())
        or are_functorch_transforms_active()
        or _forward_ad._current_level >= 0
    )


def has_mode() -> bool:
    """Whether a dispatch or function mode watches this thread's operators."""
    # The mode behind `torch.set_default_device` changes only the functions that make tensors.
    return bool(_dispatch_modes()) or (
        has_function_mode() and any(type(it) is not _DeviceContext for it in _function_modes())
    )


def may_be_recomputed() -> bool:
    """Whether saved-tensor hooks are in force, as both times that a checkpoint runs its function.

    The two runs must save the same tensors, whatever hooks and modes surround only one of them.
    """
    return _saved_tensor_hooks(False) is not None


def needs_stock() -> bool:
    """Whether an eager call must be made of PyTorch's own operators."""
    return is_transformed() or (
        has_mode() and not (may_be_recomputed() and get_proxy_mode() is None)
    )


def has_own_hooks(module: nn.Module) -> bool:
    """Whether a hook is registered on the module."""
    return not IS_COMPLETE or bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs a hook: its own, or one for all modules."""
    return has_own_hooks(module) or bool(
        _every_module._global_forward_pre_hooks
        or _every_module._global_forward_hooks
        or _every_module._global_backward_pre_hooks
        or _every_module._global_backward_hooks
    )


def remove_forward_hooks(module: nn.Module, hooks: tuple[object, ...]) -> None:
    """Removes hooks whose handles have been lost."""
    for registry in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in registry.items() if hook in hooks]:
            del registry[key]
            module._forward_hooks_always_called.pop(key, None)


def uncompiled_call(module: nn.Module) -> Callable[..., Any]:
    """What calling the module runs when nothing is at `COMPILED_CALL`."""
    return module._call_impl


def statistics(layer: nn.Module) -> tuple[Any, Any]:
    """A layer's running mean and variance, at a tenth of the cost of `getattr`."""
    own = layer._buffers
    if "running_mean" in own and "running_var" in own:
        return own["running_mean"], own["running_var"]
    return layer.running_mean, layer.running_var


def parameters(layer: nn.Module) -> tuple[Any, Any]:
    """The same for its weight and bias. Pruning and frozen layers keep those elsewhere."""
    own = layer._parameters
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return buffer(layer, "weight"), buffer(layer, "bias")


def buffer(module: nn.Module, name: str) -> Any:
    """The same for one buffer."""
    return module._buffers[name] if name in module._buffers else getattr(module, name)


def child(module: nn.Module, name: str) -> Any:
    """The same for a submodule."""
    children = module._modules
    return children[name] if name in children else getattr(module, name)


def assign(module: nn.Module, name: str, value: object) -> None:
    """`setattr`, but a plain tensor may take a parameter's place, as in `functional_call`."""
    if name in module._parameters and isinstance(value, Tensor):
        module._parameters[name] = value
    else:
        setattr(module, name, value)


def check_rank(layer: nn.Module, input: Tensor) -> None:
    """Raises the error that the layer has for an input of the wrong rank."""
    layer._check_input_dim(input)


def version(tensor: Tensor) -> int:
    """How often autograd has seen the tensor change in place."""
    return 0 if tensor.is_inference() else tensor._version


def holders(gradient: Tensor, node: object) -> tuple[int, ...] | None:
    """The references, of each kind, to a gradient that the engine has just given to `node`.

    It is `None` if they cannot all be counted: under a debugger, or for borrowed memory.
    """
    if _current_node() is not node or sys.gettrace() or sys.getprofile():
        return None
    storage = gradient.untyped_storage()
    in_python = sys.getrefcount(gradient), sys.getrefcount(storage)
    in_cpp = gradient._use_count(), _storage_uses(storage._cdata)
    return in_python + in_cpp if storage.resizable() else None


def recorder(function: Any) -> Callable[..., Tensor]:
    """An autograd function's `apply`, without the steps that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply


def traced_size(tensor: Tensor) -> int:
    """Its elements in the call that is being traced. To ask adds no guard, so no recompilation."""
    size = tensor.numel()
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def destroy(library: torch.library.Library) -> None:
    """Takes back a library's kernels now, and not when it is collected."""
    library._destroy()


def stock_synchronized(*arguments: object) -> Tensor:
    """The operator behind `torch.nn.SyncBatchNorm`."""
    return nn.modules._functions.SyncBatchNorm.apply(*arguments)


def run_cached(function: Callable[..., Any], *arguments: object) -> Any:
    """Runs a graph that Dynamo has for this call, or else the function. It never compiles."""
    before = _set_frame_callback(False)
    try:
        return function(*arguments)
    finally:
        _set_frame_callback(before)


@contextlib.contextmanager
def capture_settings() -> Iterator[None]:
    """Our settings for Dynamo. No other thread compiles meanwhile, so none is affected.

    The user has not asked for Dynamo, so its warnings about their code are held back.
    """
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    loggers = [it for name, it in logging.root.manager.loggerDict.copy().items() if "torch" in name]
    with _compile_lock, _dynamo_config.patch(_CAPTURE_SETTINGS), contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"torch\.(_dynamo|_subclasses|fx)")
        for handler in {it for logger in loggers for it in getattr(logger, "handlers", ())}:
            handler.addFilter(is_shown)
            undo.callback(handler.removeFilter, is_shown)
        yield


def without_guards_on(name: str) -> dict[str, Any]:
    """Options of `torch.compile` that trust an argument, and all that a deep copy of it copies."""

    def is_kept(guard: Any) -> bool:
        is_shared = "__closure__" in guard.name or "__globals__" in guard.name
        return is_shared or guard.name.partition(".")[0] != name

    return {"guard_filter_fn": lambda guards: list(map(is_kept, guards))}


class Converting(nn.Module):
    """A module that is told of `to`, `half` and their like, for tensors that it does not list."""

    def convert_tensors(self, convert: Callable[[nn.Module], object]) -> None:
        """`convert` does the same to any module."""
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.convert_tensors(lambda module: module._apply(*args, **kwargs))
        return self


def is_higher_order(target: object) -> bool:
    """Whether a node runs a graph of its own, traced from a checkpoint or an autograd function."""
    return isinstance(target, _HigherOrderOperator)


def has_traced_hidden_state() -> bool:
    """Whether the graph being compiled draws Python's random numbers, or looks past a cache."""
    output = _current_translator().output
    return bool(output.random_calls) or any(".__wrapped__" in it.name for it in output.guards)


def inductor(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """The backend that `torch.compile` uses by default."""
    return _Inductor(mode, options, None)


def allow_in_cpu_ddp(kind: type) -> None:
    """Exempts a subclass of PyTorch's `SyncBatchNorm` from DDP's refusal of it on the CPU."""
    parallel, name = nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"
    if (check := getattr(parallel, name, None)) is None:
        return

    @functools.wraps(check)
    def check_others(self: object, module: nn.Module) -> None:
        others = [it for it in module.modules() if not isinstance(it, kind)]
        check(self, types.SimpleNamespace(modules=lambda: others))

    setattr(parallel, name, check_others)


def being_called(frame: types.FrameType) -> nn.Module | None:
    """The module whose call this frame is part of, if the frame is `Module`'s own."""
    return frame.f_locals.get("self") if frame.f_globals is _every_module.__dict__ else None


def being_fused(frame: types.FrameType) -> nn.Module | None:
    """What `fuse_conv_bn_eval` or `fuse_linear_bn_eval` will return, if the frame is theirs.

    They read a layer's numbers and never call it, so they give it no other way to take part.
    """
    if frame.f_globals is not vars(nn.utils.fusion):
        return None
    return frame.f_locals["fused_conv" if "conv" in frame.f_code.co_name else "fused_linear"]
