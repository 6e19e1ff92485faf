"""The extension as a pair of operators that `torch.compile` keeps in its graphs."""

from typing import Any

import torch
from torch import Tensor

from batchnorm._native import SAVED_ARRAYS

from .. import _private
from .activations import FROM_INPUT, FROM_OUTPUT
from .call import Inputs, Options, context

# An operator takes no records, so these are the `Inputs` and then the `Options`, without the group.
_ARGUMENTS = (
    "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mean, Tensor? variance, "
    "Tensor? counter, bool training, float? momentum, float eps, str? activation, float slope, "
    "Tensor? mask, str? backend"
)
_INPUTS = 4


def run(inputs: Inputs, options: Options) -> Tensor:
    """Traces a call. The operator is pure, so the running update is copied back here."""
    input, weight, bias, residual = inputs
    layout = _format(input)
    if input.dim() == 4 and input.is_cpu:
        # Inductor runs convolutions channels-last there, and gives an operator the layout that it
        # was traced with. So it removes these copies, where it would otherwise add some.
        input = input.contiguous(memory_format=torch.channels_last)
        if residual is not None:
            residual = residual.contiguous(memory_format=torch.channels_last)
    y, _, *updated = _forward(input, weight, bias, residual, *options[:-1])
    with torch.no_grad():
        for name, value in zip(_updated(options), updated, strict=True):
            getattr(options, name).copy_(value)
    return y.contiguous(memory_format=layout)


def unflatten(arguments: tuple[Any, ...]) -> tuple[Inputs, Options]:
    """A call from the arguments of an operator, or of a node of a graph."""
    return arguments[:_INPUTS], Options(*arguments[_INPUTS:])


def _updated(options: Options) -> list[str]:
    names = ("running_mean", "running_var", "num_batches_tracked") if options.training else ()
    return [name for name in names if getattr(options, name) is not None]


def _copies_to_update(options: Options) -> dict[str, Any]:
    dense = torch.contiguous_format
    return {name: getattr(options, name).clone(memory_format=dense) for name in _updated(options)}


def _format(input: Tensor) -> torch.memory_format:
    """The real and the fake outputs must agree on their strides, so both take them from here."""
    return _private.suggest_memory_format(input)


def _parameters(input: Tensor, count: int) -> Tensor:
    return input.new_empty(count, dtype=torch.promote_types(input.dtype, torch.float32))


@torch.library.custom_op(
    "batchnorm::forward", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]"
)
def _forward(*arguments: Any) -> list[Tensor]:
    inputs, options = unflatten(arguments)
    updated = _copies_to_update(options)
    options = options._replace(**updated)
    y, statistics, _, _ = context(options.backend).forward_saving(inputs, options, False)
    statistics = _parameters(y, 0) if statistics is None else statistics
    return [y.contiguous(memory_format=_format(inputs[0])), statistics, *updated.values()]


@_forward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    (input, *_), options = unflatten(arguments)
    statistics = _parameters(input, SAVED_ARRAYS * input.shape[1] if options.training else 0)
    y = torch.empty_like(input, memory_format=_format(input))
    return [y, statistics, *_copies_to_update(options).values()]


@torch.library.custom_op(
    "batchnorm::backward",
    mutates_args=(),
    schema=f"(Tensor dy, Tensor? y, Tensor statistics, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
)
def _backward(
    dy: Tensor, y: Tensor | None, statistics: Tensor, wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    inputs, options = unflatten(arguments)
    kept = y, statistics, None, None
    found = context(options.backend).backward(dy, inputs, options, kept, wanted)
    form = _format(inputs[0])
    present = (gradient for gradient in found if gradient is not None)
    return [it.contiguous(memory_format=form) if it.dim() > 1 else it for it in present]


@_backward.register_fake
def _(dy: Tensor, y: object, statistics: Tensor, wanted: list[bool], *rest: Any) -> list[Tensor]:
    input = rest[0]
    dx, dresidual = (torch.empty_like(input, memory_format=_format(input)) for _ in range(2))
    dweight, dbias = (_parameters(input, input.shape[1]) for _ in range(2))
    return [it for it, asked in zip((dx, dweight, dbias, dresidual), wanted, strict=True) if asked]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    (input, weight, bias, residual), options = unflatten(inputs)
    options = options.without_update()
    if options.activation not in FROM_INPUT:
        bias = residual = None
    y = output[0] if options.activation in FROM_OUTPUT else None
    given = options.running_mean, options.running_var
    ctx.save_for_backward(y, output[1], *given, options.mask, input, weight, bias, residual)
    ctx.options = options
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    y, statistics, mean, variance, mask, *inputs = ctx.saved_tensors
    options = ctx.options._replace(running_mean=mean, running_var=variance, mask=mask)[:-1]
    wanted = [bool(asked) for asked in ctx.needs_input_grad[:_INPUTS]]
    dy = gradients[0].contiguous(memory_format=_format(inputs[0]))
    found = iter(_backward(dy, y, statistics, wanted, *inputs, *options))
    return *(next(found) if asked else None for asked in wanted), *(None for _ in options)


_forward.register_autograd(_differentiate, setup_context=_save)
