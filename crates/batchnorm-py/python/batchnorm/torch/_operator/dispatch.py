"""The function, and the choice of what runs a call."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from batchnorm import Unsupported
from batchnorm._native import Opaque

from .. import _private
from . import activations, autograd, compiled, cuda, extras, stock
from .activations import DEFAULT_SLOPE
from .call import PLAIN_TYPES, Inputs, Options

_TENSORS = "input", "weight", "bias", "running_mean", "running_var"

# On fewer values, Inductor's own CPU kernels finish before two calls from Python have started.
MIN_COMPILED_ELEMENTS = 1 << 18

# It is told of each eager call: the call, whether our kernels ran it, and a remark.
observer: ContextVar[Callable[[Inputs, Options, bool, str | None], None] | None] = ContextVar(
    "observer", default=None
)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(...) + residual)`, in one operator.

    Args:
        activation: `"relu"`, `"relu6"`, `"leaky_relu"`, `"silu"`, `"hardswish"`, `"gelu"`,
            `"gelu_tanh"` or `"mish"`.
        negative_slope: that of `"leaky_relu"`; zero or more.
        residual: a tensor that is added before the activation.
        mask: bools or integers that broadcast to the input's shape without the channel axis. Where
            it is zero, no value counts, not even a NaN, and the output and the gradients are zero.
        backend: the one backend that may run the call, such as `"native"`.

    Raises:
        batchnorm.Error: an argument is wrong, or the backend refuses. Nothing has been changed.
    """
    if momentum is None and training and running_mean is not None:
        raise TypeError("momentum must be a number: only a layer keeps a cumulative average")
    activations.check(activation)
    options = Options(
        running_mean,
        running_var,
        None,
        training,
        momentum,
        eps,
        activation,
        negative_slope,
        mask,
        backend,
    )
    return run((input, weight, bias, residual), options)


def run(
    inputs: Inputs, options: Options, remark: str | None = None, is_spare: bool = False
) -> Tensor:
    """Runs a call in the extension where it can, and else in PyTorch's own operators.

    The observer is given the `remark`. An input that `is_spare` may be overwritten.
    """
    input, weight, bias, residual = inputs
    if (residual is not None or options.mask is not None) and isinstance(input, Tensor):
        if options.mask is not None:
            options = options._replace(mask=extras.full_mask(options.mask, input))
        if residual is not None and not extras.is_like_input(residual, input):
            alone = options._replace(activation=None)
            y = run((input, weight, bias, None), alone, "the residual has another shape or type")
            return stock.finish(y, residual, options)

    refusal = _refusal(inputs, options)
    if is_dynamo_compiling():
        if refusal is None and _beats_inductor(input, options):
            return graph_node(*inputs, *options[:-1])
        return stock.forward(inputs, options)

    if refusal is None and not input.is_cpu:
        refusal = cuda.refusal(input, options)
    if refusal is None and _private.needs_stock():
        refusal = "PyTorch is recording or transforming its operators"
    if refusal is None:
        try:
            if not _private.has_function_mode():
                y = autograd.run(inputs, options, is_spare)
            else:
                # Each of the extension's questions to a tensor would go through the mode.
                with _private.without_function_modes():
                    y = autograd.run(inputs, options, is_spare)
        except Unsupported as cause:
            refusal = cuda.give_way(cause, input, options)
        except Opaque as cause:
            if options.backend is not None:
                raise
            refusal = str(cause)
    if refusal is not None:
        y = stock.forward(inputs, options)
    if (observe := observer.get()) is not None:
        observe(inputs, options, refusal is None, refusal or remark)
    return y


def _refusal(inputs: Inputs, options: Options) -> str | None:
    """Why only PyTorch's operators can take these arguments, if that is so."""
    input, weight, bias, residual = inputs
    mean, variance, _, _, momentum, _, _, _, mask, _, _ = options
    plain = PLAIN_TYPES
    if not (
        type(input) in plain
        and type(weight) in plain
        and type(bias) in plain
        and type(residual) in plain
        and type(mask) in plain
        and type(mean) in plain
        and type(variance) in plain
        and input is not None
    ):
        for name, value in zip(_TENSORS, (input, weight, bias, mean, variance), strict=True):
            if value is not None or name == "input":
                extras.check_tensor(name, value)
        return "an argument is of a subclass of Tensor"
    if momentum is not None and (momentum < 0 or momentum > 1):
        return "the momentum is not between 0 and 1"
    if (mean is not None and mean.requires_grad) or (
        variance is not None and variance.requires_grad
    ):
        return "the running statistics need gradients"
    return None


def fits_a_graph(input: Tensor) -> bool:
    """Whether the extension is sure to read it. A compiled graph cannot fall back once it runs."""
    is_usual = input.layout == torch.strided and 2 <= input.dim() <= 5
    return is_usual and input.device.type in ("cpu", "cuda")


def _beats_inductor(input: Tensor, options: Options) -> bool:
    """Whether `torch.compile` is better off with our operator than with PyTorch's.

    With given statistics Inductor folds a layer into its neighbours. In training it merges a layer
    with the activation that follows, so ours must have one too, and on a GPU that only ties.
    """
    if _private.is_traced_for_a_transform() or not fits_a_graph(input):
        return False
    if _is_bound_to_us(options):
        return True
    return options.training and options.activation is not None and input.device.type == "cpu"


@torch.compiler.allow_in_graph
def graph_node(*arguments: Any) -> Tensor:
    """A call as one node of a graph that Dynamo captures: the `Inputs`, then the `Options`."""
    inputs, options = compiled.unflatten(arguments)
    if not inputs[0].is_cpu:
        is_ours = cuda.refusal(inputs[0], options) is None
    else:
        is_large = _private.traced_size(inputs[0]) >= MIN_COMPILED_ELEMENTS
        is_ours = is_large or _is_bound_to_us(options)
    return (compiled.run if is_ours else stock.forward)(inputs, options)


def _is_bound_to_us(options: Options) -> bool:
    return options.backend is not None or cuda.stock_would_wait(options)
