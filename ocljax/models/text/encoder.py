"""A text encoder of BERT's kind (Devlin et al., 2019), with a head."""

import math
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocljax.core.errors import InputError
from ocljax.core.model import Model
from ocljax.core.parallel import batch_devices, on_own_rows
from ocljax.core.randomness import fold, seed_of
from ocljax.core.rows import PyTree, lookup
from ocljax.core.settings import Size, checked
from ocljax.models import hub
from ocljax.models import transformer as layers
from ocljax.models.backbone import with_head
from ocljax.models.lora import adapters_only
from ocljax.models.precision import Precision, compute_dtype, products_in, widened
from ocljax.models.pretrained import load_backbone
from ocljax.models.text import packing
from ocljax.models.text.config import Config, Pooling, encoder_config
from ocljax.models.transformer import PRODUCTS, Dense, Layer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

# Every family's tensors are held under DistilBERT's names.
_RENAMED = {
    r"^(distilbert|bert|roberta)\.": "",
    r"^encoder\.": "transformer.",
    r"self\.(q|k|v)(uery|ey|alue)\.": r"\1_lin.",
    r"attention\.output\.dense": "attention.out_lin",
    r"attention\.output\.LayerNorm": "sa_layer_norm",
    r"intermediate\.dense": "ffn.lin1",
    r"output\.dense": "ffn.lin2",
    r"output\.LayerNorm": "output_layer_norm",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}
# A section with more slots than this is always recomputed in the backward pass. The limit is lower
# with adapters, since they are chosen to save memory.
_MOST_SLOTS_KEPT, _MOST_WITH_ADAPTERS = 8192, 2048


class Embeddings(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, ids: jax.Array, positions: jax.Array) -> jax.Array:
        config = self.config
        embed = partial(nn.Embed, features=config.dim, embedding_init=layers.normal)
        words = embed(config.vocab_size, name="word_embeddings")(ids)
        if config.type_vocab_size:
            words += embed(config.type_vocab_size, name="token_type_embeddings").embedding[0]
        positions = positions + config.first_position if config.first_position else positions
        places = embed(config.max_position_embeddings, name="position_embeddings")(positions)
        return nn.LayerNorm(config.layer_norm_eps, name="LayerNorm")(words + places)


class Encoder(nn.Module):
    """Token ids to a vector for each text: its last hidden states, pooled."""

    config: Config
    dtype: jnp.dtype
    pack: bool
    remat: bool

    def __call__(self, ids: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        _check_ids(ids, self.config)
        if self.config.padding:
            # A padding row holds zeros, which this model would read as a text of full length.
            ids = jnp.where(mask[:, None], ids, self.config.padding)
        seed = seed_of(self.make_rng("dropout")) if train else None
        # One row has nothing to share a bin with. Per-example gradients come this way under
        # vmap, where a cond would run both of its branches.
        pack = self.pack and len(ids) > 1 and not self.is_initializing()
        with products_in(self.dtype):
            if pack and batch_devices() > 1:
                return self._on_each_device(ids, seed, batch_devices())
            return self.encode(ids, seed, pack)

    def _on_each_device(self, ids: jax.Array, seed: jax.Array | None, devices: int) -> jax.Array:
        """Pack each device's texts separately. XLA cannot shard a packing, and would repeat it."""
        alone = self.clone(parent=None)

        def encode(shared: PyTree, texts: PyTree) -> Any:
            (params, seed), (ids, places) = shared, texts
            return alone.apply({"params": params}, ids, seed, True, places, method=Encoder.encode)

        def filled(array: jax.Array, fill: int = 0) -> jax.Array:
            widths = [(0, -len(array) % devices)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, widths, constant_values=fill)

        lengths = packing.lengths_of(ids, self.config.padding)
        places = None if seed is None else packing.places_of(lengths, ids.shape[1])
        texts = filled(ids, self.config.padding), jax.tree.map(filled, places)
        return on_own_rows(encode)((self.variables["params"], seed), texts)[: len(ids)]

    @nn.compact
    def encode(
        self,
        ids: jax.Array,
        seed: jax.Array | None,
        pack: bool,
        places: packing.Places | None = None,
    ) -> jax.Array:
        config, width = self.config, ids.shape[1]
        lengths = packing.lengths_of(ids, config.padding)
        layout = (packing.packed if pack else packing.padded)(lengths, width)

        tokens = jnp.asarray(ids)[jnp.maximum(layout.owner, 0), layout.position]
        hidden = Embeddings(config, name="embeddings")(tokens, layout.position)
        first = None if places is None else places.slots(layout) * config.dim
        hidden = layers.dropout(hidden, config.dropout, seed, -1, first).astype(self.dtype)
        full = [
            Layer(config, self.dtype, name=f"transformer.layer.{number}")
            for number in range(config.n_layers)
        ]
        last = full.pop() if config.pooling == "first" else None
        if self.is_initializing():
            for layer in full:
                layer(hidden, layout.owner, None)
        elif full:
            params = [layer.variables["params"] for layer in full]
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params)
            run = partial(self._run_layers, stacked, seed, places)
            if pack:
                hidden = packing.map_sections(run, hidden, layout)
            else:
                hidden = run(hidden, layout, layout.owner.size)
        if pack:
            hidden = lookup(hidden.reshape(-1, config.dim), layout.slot)
        real, rows = jnp.arange(width) < lengths[:, None], None if places is None else places.row
        if last:
            pooled = widened(last.first_token(hidden, real, seed, rows))
        elif config.pooling == "mean":
            pooled = widened(hidden).sum(1, where=real[..., None]) / lengths.clip(1)[:, None]
        else:
            pooled = widened(hidden).max(1, where=real[..., None], initial=-1e9)
            pooled = jnp.where(real[:, :1], pooled, 0)
        if config.normalised:
            pooled *= jax.lax.rsqrt(jnp.maximum((pooled**2).sum(1, keepdims=True), 1e-24))
        return pooled

    @nn.nowrap
    def _run_layers(
        self,
        stacked: PyTree,
        seed: jax.Array | None,
        places: packing.Places | None,
        hidden: jax.Array,
        layout: packing.Packing,
        section_slots: int,
    ) -> jax.Array:
        """Apply the layers in a scan, so that only one layer is compiled."""
        layer = Layer(self.config, self.dtype, parent=None)
        # Memory is reserved as if no slot were padding, so save only the activations that are
        # expensive to recompute.
        most = _MOST_WITH_ADAPTERS if self.config.lora_rank else _MOST_SLOTS_KEPT
        remat = self.remat or section_slots > most
        kept = jax.checkpoint_policies.save_only_these_names(*([] if remat else [PRODUCTS]))
        # A section's first text is in no other section, so its row seeds the section's dropout.
        leader, slots = layout.owner[0, 0], None
        if places is not None:
            leader = places.leader[layout.owner]
            slots = places.slots(layout) - places.section[layout.owner]

        @partial(jax.checkpoint, policy=kept, prevent_cse=False)
        def one_layer(hidden: jax.Array, numbered: tuple[jax.Array, PyTree]) -> tuple[PyTree, None]:
            number, params = numbered
            own = None if seed is None else fold(fold(fold(seed, -2), leader), number)
            return layer.apply({"params": params}, hidden, layout.owner, own, slots), None

        numbers = jnp.arange(len(jax.tree.leaves(stacked)[0]))
        return jax.lax.scan(one_layer, hidden, (numbers, stacked))[0]


class Head(nn.Module):
    config: Config
    outputs: int

    @property
    def has_dropout(self) -> bool:
        return self.config.seq_classif_dropout > 0

    @nn.compact
    def __call__(self, features: jax.Array, train: bool) -> jax.Array:
        if self.config.normalised:
            # Scale a unit vector up, since its entries are too small to learn from at the usual
            # rates.
            is_pooled = jnp.arange(features.shape[1]) < self.config.dim
            features = jnp.where(is_pooled, features * math.sqrt(self.config.dim), features)
        with products_in(features.dtype):
            x = nn.relu(Dense(self.config.dim, name="pre_classifier")(features))
            seed = seed_of(self.make_rng("dropout")) if train else None
            x = layers.dropout(x, self.config.seq_classif_dropout, seed)
            return Dense(self.outputs, name="classifier")(x)


def _check_ids(ids: PyTree, config: Config) -> None:
    if getattr(ids, "ndim", None) != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InputError(
            "This model reads text, as integer token ids shaped [rows, tokens], but it was given "
            f"{jax.tree.map(lambda leaf: f'{leaf.dtype}{list(leaf.shape)}', ids)}."
        )
    if ids.shape[1] > (positions := config.max_position_embeddings - config.first_position):
        raise InputError(
            f"The texts are {ids.shape[1]} tokens wide, but this model has only {positions} "
            "positions. Lower max_tokens."
        )


def text_model(
    config: Config,
    outputs: int,
    weights: str | None,
    revision: str,
    precision: Precision,
    remat: bool,
    pack: bool,
    lora: int | None,
) -> Model:
    """Build a text encoder with a head. If `weights` is None, it starts from random weights."""
    load = partial(load_backbone, weights, revision=revision, renamed=_RENAMED) if weights else None
    config = config.model_copy(update={"lora_rank": lora})
    encoder = Encoder(config, compute_dtype(precision), pack, remat)
    model = with_head(encoder, Head(config, outputs), load, mappable=not pack)
    return adapters_only(model) if lora else model


@checked
def transformer(
    outputs: Size,
    weights: str = MINILM,
    *,
    revision: str = hub.MAIN,
    pretrained: bool = True,
    pooling: Pooling = "auto",
    lora: Size | None = None,
    precision: Precision = "auto",
    remat: bool = False,
    pack: bool = True,
    dropout: bool = True,
) -> Model:
    """A BERT, RoBERTa, XLM-R or DistilBERT, or a sentence-transformers model of one of them.

    It reads token ids that are padded on the right, as `tokenize` gives them.

    >>> model = transformer(2, "FacebookAI/roberta-base")  # doctest: +SKIP

    Args:
        outputs: The number of classes, or 1 for a regression.
        weights: A hub name, a folder or a .safetensors file, with a config.json.
        revision: For a hub name, a branch, a tag or a commit.
        pretrained: False gives random weights, and needs only the config.json.
        pooling: How a text's tokens make one vector. Auto is what a sentence-transformers model
            says, with its normalising, and else the first token.
        lora: Train only the head, and adapters of this rank on the queries and values.
        precision: What to compute in. Auto is bfloat16 on accelerators and float32 on a CPU.
        remat: Save memory by computing each layer again in the backward pass.
        pack: Lay texts end to end, so that padding is not computed.
        dropout: Whether training uses the dropout rates of config.json.
    """
    config = encoder_config(weights, revision, pooling)
    config = config if dropout else config.without_dropout()
    source = weights if pretrained else None
    return text_model(config, outputs, source, revision, precision, remat, pack, lora)
