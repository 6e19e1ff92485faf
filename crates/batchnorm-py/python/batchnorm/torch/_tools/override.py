"""Stands in for the CPU kernels of PyTorch's own batch-norm operators."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchnorm._native import SAVED_ARRAYS, Opaque

from .. import _private
from .._operator.call import Options, context

_library: torch.library.Library | None = None

# PyTorch hands backward only a mean and an inverse deviation, both rounded. This finds the rest of
# what forward saved, by the mean's storage.
_saved: weakref.WeakKeyDictionary[object, Tensor] = weakref.WeakKeyDictionary()


def enable() -> contextlib.AbstractContextManager[object]:
    """Routes every CPU batch norm in this process to us, in every thread, until `disable`.

    It reaches what `convert` cannot, but no compiled model, and fuses nothing. In a `with`
    statement, the end of the block restores what was before.
    """
    global _library
    scope = contextlib.ExitStack()
    if _library is None and _private.IS_COMPLETE:
        context(None)
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, ours in _KERNELS.items():
                stock = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, functools.partial(_kernel, ours, stock), "CPU", with_keyset=True)
        _library = library
        scope.callback(disable)
    return scope


def disable() -> None:
    """Gives PyTorch its own kernels back."""
    global _library
    library, _library = _library, None
    if library is not None:
        _private.destroy(library)


def _kernel(ours: Callable[..., Any], stock: Any, keys: object, *arguments: Any) -> Any:
    try:
        result = ours(*arguments)
    except Opaque:
        result = None
    return stock.call_boxed(keys, *arguments) if result is None else result


def _forward(*arguments: Any) -> tuple[Tensor, ...] | None:
    input, weight, bias, mean, variance, training, momentum, eps = arguments
    one_value = training and input.dim() > 1 and input.numel() == input.shape[1]
    if one_value or momentum < 0 or momentum > 1:
        return None
    options = Options(mean, variance, None, training, momentum, eps)
    statistics: Any
    inputs = input, weight, bias, None
    y, statistics, _, _ = context(None).forward_saving(inputs, options, False)
    dtype = next(it for it in (weight, bias, mean, input) if it is not None).dtype
    if not training:
        return y, input.new_empty(0, dtype=dtype), input.new_empty(0, dtype=dtype)
    batch_mean, _, _, inverse_deviation = statistics.view(SAVED_ARRAYS, input.shape[1])
    batch_mean = batch_mean.to(dtype, copy=True)
    _saved[batch_mean.untyped_storage()] = statistics
    return y, batch_mean, inverse_deviation.to(dtype, copy=True)


def _forward_without_statistics(*arguments: Any) -> tuple[Tensor, ...] | None:
    return _forward(*arguments[:3], None, None, *arguments[3:])


def _backward(*arguments: Any) -> tuple[Tensor | None, ...] | None:
    dy, input, weight, mean, variance, batch_mean, _, training, eps, wanted = arguments
    statistics = None
    if training:
        statistics = None if batch_mean is None else _saved.get(batch_mean.untyped_storage())
        if statistics is None:
            return None
    dx, *per_channel, _ = context(None).backward(
        dy,
        (input, weight, None, None),
        Options(mean, variance, None, training, 0.0, eps),
        (None, statistics, None, None),
        (*wanted, False),
    )
    dtype = next(it for it in (weight, mean, input) if it is not None).dtype
    return dx, *(None if it is None else it.to(dtype) for it in per_channel)


_KERNELS: dict[str, Callable[..., Any]] = {
    "native_batch_norm": _forward,
    "_native_batch_norm_legit": _forward,
    "_native_batch_norm_legit.no_stats": _forward_without_statistics,
    "native_batch_norm_backward": _backward,
}
