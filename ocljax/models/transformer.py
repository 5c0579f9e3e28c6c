"""A transformer's layers, over packed rows or for each row's first token alone."""

import math
from functools import partial
from typing import Any, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from ocljax.core.randomness import fold
from ocljax.core.settings import BelowOne, Size
from ocljax.models.lora import Adapted, merged_kernel
from ocljax.models.precision import widened

PRODUCTS = "matrix products"
"""The `checkpoint_name` of the activations that are expensive to recompute."""

normal = nn.initializers.normal(0.02)
Dense = partial(nn.Dense, kernel_init=normal)


def _known_as(*names: str, default: Any) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Sizes(BaseModel):
    """The layers' settings, under DistilBERT's names or BERT's. The defaults are DistilBERT's."""

    model_config = ConfigDict(frozen=True)

    model_type: str
    activation: Literal["gelu"] = _known_as("activation", "hidden_act", default="gelu")
    n_layers: Size = _known_as("n_layers", "num_hidden_layers", default=6)
    n_heads: Size = _known_as("n_heads", "num_attention_heads", default=12)
    dim: Size = _known_as("dim", "hidden_size", default=768)
    hidden_dim: Size = _known_as("hidden_dim", "intermediate_size", default=3072)
    dropout: BelowOne = _known_as("dropout", "hidden_dropout_prob", default=0.1)
    attention_dropout: BelowOne = _known_as(
        "attention_dropout", "attention_probs_dropout_prob", default=0.1
    )
    layer_norm_eps: PositiveFloat = 1e-12
    lora_rank: Size | None = None

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.dim % self.n_heads:
            raise ValueError("dim should be a multiple of n_heads")
        return self

    def without_dropout(self) -> Self:
        rates = (name for name in type(self).model_fields if name.endswith("dropout"))
        return self.model_copy(update=dict.fromkeys(rates, 0.0))


def dropout(
    x: jax.Array, rate: float, seed: jax.Array | None, lane: int = 0, first: jax.Array | None = None
) -> jax.Array:
    """Dropout from an integer hash, which is cheap enough to repeat in the backward pass.

    Args:
        seed: One seed for all of `x`, or one for each vector along its last axis.
        first: If `x` is one device's shard, each vector's start in the flattened whole array.
    """
    if seed is None or rate == 0:
        return x
    if first is None:
        index = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    else:
        index = first[..., None] + jnp.arange(x.shape[-1], dtype=jnp.uint32)
    noise = fold(fold(seed, lane)[..., None], index)
    return jnp.where(noise >= jnp.uint32(rate * 2**32), x / (1 - rate), 0)


class Layer(nn.Module):
    """BERT's post-norm layer, which normalises after each residual sum."""

    config: Sizes
    dtype: jnp.dtype

    def setup(self) -> None:
        self.attention = Attention(self.config, self.dtype)
        self.ffn = FeedForward(self.config, self.dtype)
        self.sa_layer_norm = nn.LayerNorm(self.config.layer_norm_eps, self.dtype)
        self.output_layer_norm = nn.LayerNorm(self.config.layer_norm_eps, self.dtype)

    def __call__(
        self,
        hidden: jax.Array,
        owner: jax.Array,
        seed: jax.Array | None,
        slots: jax.Array | None = None,
    ) -> jax.Array:
        """Every slot's new state. A token attends to the slots that have the same `owner`.

        Args:
            slots: The slot in its section that each token would have on a single device, so that it
                gets the same dropout. `seed` then has an entry for each token.
        """
        flat = hidden.reshape(-1, self.config.dim)
        attended = self.attention(flat, owner, seed, slots)
        if seed is not None and slots is not None:
            seed, slots = seed.ravel(), slots.ravel()
        return self._finish(flat, attended, seed, slots).reshape(hidden.shape)

    def first_token(
        self,
        hidden: jax.Array,
        real: jax.Array,
        seed: jax.Array | None,
        rows: jax.Array | None = None,
    ) -> jax.Array:
        """The new state of each row's first token, where each row is one text.

        Args:
            rows: If these are one device's texts, their rows in the whole batch.
        """
        attended = self.attention.first_token(hidden, real, seed, rows)
        return self._finish(hidden[:, 0], attended, seed, rows)

    def _finish(
        self, hidden: jax.Array, attended: jax.Array, seed: jax.Array | None, at: jax.Array | None
    ) -> jax.Array:
        first = None if at is None else at * self.config.dim
        if self.config.model_type != "distilbert":
            attended = dropout(attended, self.config.dropout, seed, 2, first)
        hidden = self.sa_layer_norm(hidden + attended)
        fed = dropout(self.ffn(hidden), self.config.dropout, seed, 1, first)
        return self.output_layer_norm(hidden + fed)


class FeedForward(nn.Module):
    config: Sizes
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = _product(Dense(self.config.hidden_dim, dtype=self.dtype, name="lin1")(x))
        # jax.nn.gelu goes through erfc, which costs several times as much on a CPU.
        wide = widened(x)
        x = (wide * (1 + jax.lax.erf(wide / math.sqrt(2))) / 2).astype(x.dtype)
        return _product(Dense(self.config.dim, dtype=self.dtype, name="lin2")(x))


class Attention(nn.Module):
    config: Sizes
    dtype: jnp.dtype

    def setup(self) -> None:
        dense = partial(Dense, self.config.dim, dtype=self.dtype)
        adapted: Any = dense
        if rank := self.config.lora_rank:
            adapted = partial(
                Adapted, self.config.dim, dtype=self.dtype, kernel_init=normal, rank=rank
            )
        self.q_lin, self.k_lin, self.v_lin, self.out_lin = adapted(), dense(), adapted(), dense()

    def __call__(
        self, flat: jax.Array, owner: jax.Array, seed: jax.Array | None, slots: jax.Array | None
    ) -> jax.Array:
        q, k, v = (
            _product(project(flat)).reshape(*owner.shape, self.config.n_heads, -1)
            for project in (self.q_lin, self.k_lin, self.v_lin)
        )
        same_text = owner[:, None, :, None] == owner[:, None, None, :]
        first = None
        if seed is not None and slots is not None:
            width, seed = owner.shape[1], seed[:, None]
            query = slots[:, None] % width
            # A text's keys have moved by as many slots as its queries have.
            moved = query - jnp.arange(width, dtype=jnp.uint32)
            first = (self._heads(slots[:, None] // width, axes=1) * width + query) * width + moved
        shares = self._shares(jnp.einsum("bqhd,bkhd->bhqk", q, k), same_text, seed, first)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(flat.shape)
        return _product(self.out_lin(_product(mixed)))

    def first_token(
        self, hidden: jax.Array, real: jax.Array, seed: jax.Array | None, at: jax.Array | None
    ) -> jax.Array:
        """Attention for each text's first token only.

        With a single query, no keys or values need be computed: q·(Kh) = (Kᵀq)·h, and so for V.
        """
        rows, heads = len(hidden), self.config.n_heads
        (k, k_bias), (v, v_bias) = map(self._by_head, (self.k_lin, self.v_lin))
        q = self.q_lin(hidden[:, 0]).reshape(rows, heads, -1)
        scores = jnp.einsum("bhe,bke->bhk", jnp.einsum("bhd,ehd->bhe", q, k), hidden)
        first = None if at is None else self._heads(at[:, None], axes=0) * real.shape[1]
        scores += (q * k_bias).sum(-1, keepdims=True)
        shares = self._shares(scores, real[:, None], seed, first)
        mixed = jnp.einsum("bhe,ehd->bhd", jnp.einsum("bhk,bke->bhe", shares, hidden), v)
        return self.out_lin((mixed + shares.sum(-1, keepdims=True) * v_bias).reshape(rows, -1))

    def _by_head(self, dense: nn.Module) -> tuple[jax.Array, jax.Array]:
        dim, heads = self.config.dim, self.config.n_heads
        if self.is_initializing():
            dense(jnp.zeros((1, dim)))
        params = dense.variables["params"]
        kernel, bias = (x.astype(self.dtype) for x in (merged_kernel(params), params["bias"]))
        return kernel.reshape(dim, heads, -1), bias.reshape(heads, -1)

    def _heads(self, rows: jax.Array, axes: int) -> jax.Array:
        """The flat index of each (row, head), with `axes` axes after the axis of heads."""
        heads = jnp.arange(self.config.n_heads, dtype=jnp.uint32)
        return rows * len(heads) + heads.reshape(-1, *[1] * axes)

    def _shares(
        self, scores: jax.Array, allowed: jax.Array, seed: jax.Array | None, first: jax.Array | None
    ) -> jax.Array:
        scores = widened(scores) / math.sqrt(self.config.dim // self.config.n_heads)
        # Finite, so that a row of nothing but padding gives no NaN.
        shares = jax.nn.softmax(jnp.where(allowed, scores, -1e30))
        return dropout(shares, self.config.attention_dropout, seed, 0, first).astype(self.dtype)


def _product(x: jax.Array) -> jax.Array:
    return checkpoint_name(x, PRODUCTS)
