"""Converting whatever a user's factory returns into a `Model`."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocljax.core.errors import InputError
from ocljax.core.model import Model
from ocljax.models.linen import from_linen


def as_model(obj: object) -> Model:
    """A `Model` as it is, or a Linen or NNX module adapted.

    An NNX instance already has its weights, so every seed starts from them. Use `from_nnx` for
    weights that follow the seed.
    """
    if isinstance(obj, Model):
        return obj
    if isinstance(obj, nn.Module):
        return from_linen(obj)
    from flax import nnx

    from ocljax.models.nnx import from_nnx

    if isinstance(obj, nnx.Module):
        graph, state = nnx.split(obj)
        return from_nnx(lambda rngs: nnx.merge(graph, jax.tree.map(jnp.copy, state)))
    given = f"the class {obj.__name__}" if isinstance(obj, type) else f"a {type(obj).__name__}"
    raise InputError(
        f"A model must be an ocljax.Model or an instance of a Linen or NNX module, not {given}."
    )
