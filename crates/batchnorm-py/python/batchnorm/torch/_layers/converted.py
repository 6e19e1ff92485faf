"""The `forward` that `convert` gives to a layer of another library."""

import functools
import inspect
import re
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _private
from .._operator import dispatch
from .._operator.activations import IDENTITY
from .._operator.call import PLAIN_TYPES, log
from . import normalize
from .attach import METHODS, Attachment, owner


class Kind(NamedTuple):
    """What a known `forward` computes."""

    normalize: Callable[..., Tensor]
    # Whether it ends with timm's `drop` and `act` modules.
    has_act: bool = False


# By the name of `forward`, so that these libraries need not be installed, and so that a subclass
# counts unless it has a `forward` of its own.
_KINDS = {
    r"torch\.nn\.modules\.batchnorm\._BatchNorm": Kind(normalize.plain),
    r"timm\.layers\.norm_act\.BatchNormAct2d": Kind(normalize.plain, has_act=True),
    r"timm\.layers\.norm_act\.FrozenBatchNormAct2d": Kind(normalize.frozen, has_act=True),
    r"torchvision\.ops\.misc\.FrozenBatchNorm2d": Kind(normalize.frozen),
}
# Each model of the DETR family has a copy of one class.
_TRANSFORMERS = r"transformers\.models\.[\w.]+FrozenBatchNorm2d"


def kind_of(module: nn.Module) -> Kind | None:
    """What the module's class computes, if it is a batch norm that we know."""
    # A TorchScript class raises when it is asked for this.
    forward: Any = inspect.getattr_static(type(module), "forward")
    if (code := getattr(forward, "__code__", None)) is None:
        return None
    # A decorator would copy `__qualname__`, but not these.
    name = f"{forward.__globals__.get('__name__')}.{code.co_qualname}".removesuffix(".forward")
    if re.fullmatch(_TRANSFORMERS, name) and normalize.FROZEN_EPSILON in code.co_consts:
        return Kind(normalize.frozen)
    return next((kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, name)), None)


def is_batch_norm(module: nn.Module) -> bool:
    """Whether the module is a batch norm, of a kind that we know or not."""
    return isinstance(module, _private.BatchNormBase) or (
        "BatchNorm" in type(module).__name__ and hasattr(module, "running_var")
    )


def report_left_alone(name: str, layer: nn.Module) -> None:
    """Logs a batch norm that a conversion does not know."""
    kind = f"{type(layer).__module__}.{type(layer).__qualname__}"
    log.warning(
        "%s is left as it is: it is a %s with a forward of its own", name or "the model", kind
    )


class Forward(Attachment):
    """Makes a real bound method, which keeps its layer alive as the class's own does.

    Dynamo guards other callables by identity, and would compile again for each copy of a block.
    """

    def __new__(cls, layer: nn.Module) -> Any:
        # A copy may be of a layer whose class has changed since.
        return types.MethodType(_replacement(type(layer).forward, kind_of(layer)), layer)


@functools.cache
def _replacement(original: Any, kind: Kind | None) -> Any:
    call, known = _forward, original if kind else None
    run, has_act = kind or (normalize.plain, False)

    def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        return call(layer, known, run, has_act, args, kwargs)

    # TorchScript compiles the source of the function that this one wraps, in this one's globals.
    names = getattr(original, "__globals__", {})
    function: Any = types.FunctionType(forward.__code__, names, closure=forward.__closure__)
    functools.update_wrapper(function, original)
    function.fusable = None if has_act else known, run
    _private.skip_code(function.__code__)
    METHODS[function] = Forward
    return function


def normalizer(layer: Any) -> Callable[..., Tensor] | None:
    """What runs this layer with an activation of the caller's, if it is ours or converted."""
    if "forward" not in layer.__dict__:
        return getattr(type(layer), "normalize", None)
    if not (isinstance(layer.forward, types.MethodType) and hasattr(layer.forward, "fusable")):
        return None
    known, run = layer.forward.fusable
    return run if known is type(layer).forward else None


def _forward(
    layer: nn.Module,
    known: Any,
    run: Callable[..., Tensor],
    has_act: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor:
    if not is_dynamo_compiling():
        layer = owner(layer, sys._getframe(2))
    forward = type(layer).forward
    residual, mask = (
        (kwargs.pop("residual", None), kwargs.pop("mask", None)) if kwargs else (None, None)
    )
    if residual is not None or mask is not None:
        if forward is not known:
            raise TypeError(f"a {type(layer).__name__} takes no residual and no mask")
        args = *args, *kwargs.values()
    elif forward is not known or kwargs or len(args) != 1 or _steps_aside(layer, args[0], run):
        return forward(layer, *args, **kwargs)
    (input,) = args
    if has_act:
        return normalize.with_act(run, layer, input, residual, mask)
    return run(layer, input, residual, mask, IDENTITY)


def _steps_aside(layer: Any, input: Any, run: object) -> bool:
    """Whether a tracer or a transform should see the layer's own code."""
    if type(input) not in PLAIN_TYPES or input is None:
        return True
    if is_dynamo_compiling():
        if _private.is_traced_for_a_transform():
            return True
        # Where ours would end in the same operators, it would only leave more guards to check.
        is_small = input.is_cpu and statically_known_true(
            input.numel() < dispatch.MIN_COMPILED_ELEMENTS
        )
        is_usual = run is normalize.plain and layer.__dict__.get("backend") is None
        return is_usual and (not layer.training or (is_small and layer.momentum is not None))
    # After a graph break, Dynamo would compile our frames, once for each shape in the model.
    if _private.dynamo_callback():
        return True
    # The others' own code calls `functional.batch_norm`, as ours will if PyTorch must see it.
    return run is normalize.frozen and _private.needs_stock()


for _function in (_forward, _steps_aside):
    _private.skip_code(_function.__code__)
