"""Count a function's arithmetic from its trace.

XLA's own cost analysis counts a loop's body once, whatever its length, and differs by platform.
"""

import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from ocljax.core.errors import InputError
from ocljax.core.rows import Index

T = TypeVar("T")

_EVERY = re.compile(r"ocljax_every_(\d+)")
_MATRIX_PRODUCTS = re.compile("dot_general|conv_general_dilated")
_ELEMENTWISE = re.compile(
    "add|add_any|sub|mul|div|neg|abs|max|min|sign|square|pow|integer_pow|sqrt|rsqrt"
    "|exp|exp2|expm1|log|log1p|logistic|tanh|erf|erfc|erf_inv|sin|cos"
)
_REDUCTIONS = re.compile("reduce_(sum|max|min|prod|window.*)|cumsum|argmax|argmin")


def once_in(period: int) -> AbstractContextManager[None]:
    """Tell the FLOP count that a `lax.cond` inside runs its costliest branch once per `period`."""
    return jax.named_scope(f"ocljax_every_{period}")


def every(period: int, count: Index, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` when `count` is a multiple of `period`, and `otherwise` at other times.

    The measured cost of a method spreads this work over the period, whereas a plain `lax.cond` is
    charged for its costliest branch at every step.

    >>> [int(every(3, count, lambda: 1, 0)) for count in range(4)]
    [1, 0, 0, 1]

    Args:
        period: The steps between computations.
        count: The step, such as `learner.clock.updates`.
        compute: Gives a pytree.
        otherwise: A pytree of the same shapes.
    """
    if period == 1:
        return compute()
    with once_in(period):
        return jax.lax.cond(count % period == 0, compute, lambda: otherwise)


def count_flops(function: Callable[..., Any], *args: Any) -> float:
    """The floating-point operations that `function`'s results need. Nothing is run."""
    return _jaxpr_flops(jax.make_jaxpr(function)(*args).jaxpr)


def _jaxpr_flops(jaxpr: Any) -> float:
    """Sum the equations' FLOPs, walking backwards to skip those whose results are unused."""
    needed = {id(var) for var in jaxpr.outvars}
    total = 0.0
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in eqn.outvars):
            needed.update(id(var) for var in eqn.invars)
            total += _equation_flops(eqn)
    return total


def _equation_flops(eqn: JaxprEqn) -> float:
    name = eqn.primitive.name
    inner = [_jaxpr_flops(jaxpr) for jaxpr in jaxprs_in_params(eqn.params)]
    if name == "scan":
        return eqn.params["length"] * sum(inner)
    if name == "cond":
        periods = _EVERY.findall(str(eqn.source_info.name_stack))
        return max(inner) / int(periods[-1]) if periods else max(inner)
    if name == "while" and _MATRIX_PRODUCTS.search(str(eqn.params["body_jaxpr"])):
        raise InputError(
            "The cost of this method cannot be measured: it multiplies matrices in a while loop, "
            "whose length is unknown. Use lax.scan there, or set protocol.complexity to a number."
        )
    return sum(inner) if inner else _primitive_flops(eqn)


def _primitive_flops(eqn: JaxprEqn) -> float:
    name = eqn.primitive.name
    inputs: list[Any] = [var.aval for var in eqn.invars]
    output: Any = eqn.outvars[0].aval
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        terms = math.prod(inputs[0].shape[axis] for axis in contracted)
        return 2.0 * output.size * terms
    if name == "conv_general_dilated":
        kernel = inputs[1]
        terms = kernel.size // kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        # A strided convolution's gradient spreads its input out with zeros, which cost nothing.
        return 2.0 * output.size * terms / math.prod(eqn.params["lhs_dilation"])
    if name in ("cholesky", "lu"):
        return inputs[0].size * inputs[0].shape[-1] * (1 if name == "cholesky" else 2) / 3
    if name == "triangular_solve":
        return float(output.size * inputs[0].shape[-1])
    if not inputs or not jax.dtypes.issubdtype(inputs[0].dtype, jax.numpy.floating):
        return 0.0
    if _ELEMENTWISE.fullmatch(name):
        return float(output.size)
    return float(inputs[0].size) if _REDUCTIONS.fullmatch(name) else 0.0
