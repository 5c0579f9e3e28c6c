"""The ε-KL divergence between mixes of groups, and the fastest shift that stays under a bound."""

from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import Field

from ocljax.core.errors import InputError
from ocljax.core.settings import checked

Rho: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Epsilon: TypeAlias = Annotated[float, Field(gt=0, lt=1)]

RHO, EPSILON = 0.17, 0.02
_GRID = 100


@checked
def epsilon_kl(p: Any, q: Any, eps: Epsilon = EPSILON) -> float:
    """Div(P‖Q) = 1 − Σ P·r + Σ Q·ln r, with r = Q / max(P, ε), from old weights `p` to new `q`.

    It is asymmetric and bounded, and can dip slightly below zero. Counts serve as weights too.

    >>> round(epsilon_kl([1, 0], [0.9, 0.1]), 4)
    0.1661

    Args:
        p: Each group's old weight.
        q: Each group's new weight.
        eps: ε, a floor on the old weights in r.
    """
    old, new = _shares(p, "p"), _shares(q, "q")
    if old.shape != new.shape:
        raise InputError(f"p has {len(old)} groups and q has {len(new)}. Give both the same ones.")
    return _divergence(old, new, eps)


@checked
def shift_schedule(rho: Rho = RHO, eps: Epsilon = EPSILON) -> list[float]:
    """One group's weights as it gives way to another, in the largest 0.01 steps with Div < ρ.

    >>> shift_schedule()
    [1.0, 0.9, 0.69, 0.41, 0.15, 0.0]

    Args:
        rho: ρ, the bound on each step's divergence.
        eps: ε, as in `epsilon_kl`.
    """
    mixes = np.array([[share, _GRID - share] for share in range(_GRID + 1)]) / _GRID
    steps = [_GRID]
    while now := steps[-1]:
        allowed = [to for to in range(now) if _divergence(mixes[now], mixes[to], eps) < rho]
        if not allowed:
            raise InputError(
                f"With rho {rho} and eps {eps}, no step of 0.01 from the weight {now / _GRID} is "
                "small enough. Raise rho."
            )
        steps.append(allowed[0])
    return [step / _GRID for step in steps]


def _divergence(old: np.ndarray, new: np.ndarray, eps: float) -> float:
    ratio, present = new / np.maximum(old, eps), new > 0
    return float(1 - old @ ratio + new[present] @ np.log(ratio[present]))


def _shares(weights: Any, name: str) -> np.ndarray:
    try:
        values = np.asarray(weights, float)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if values.ndim != 1 or not np.isfinite(values).all() or (values < 0).any() or not values.any():
        raise InputError(f"{name} must list a weight for each group: none negative, not all zero.")
    return values / values.sum()
