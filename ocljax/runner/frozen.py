"""The frozen weights of a LoRA model. They are attached to the stream, so all runs share them."""

import dataclasses

import jax

from ocljax.config.choices import Choice
from ocljax.config.models import build_model, frozen_weights
from ocljax.config.traced import TracedConfig
from ocljax.core.model import Model
from ocljax.core.rows import PyTree
from ocljax.core.stream import Stream
from ocljax.protocols.protocol import Protocol
from ocljax.runner.layout import Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _WithFrozen(Stream):
    frozen: PyTree = None


def with_frozen(stream: Stream, frozen: PyTree | None) -> Stream:
    if frozen is None:
        return stream
    fields = {field.name: getattr(stream, field.name) for field in dataclasses.fields(Stream)}
    return _WithFrozen(**fields, frozen=frozen)


def with_frozen_placed(stream: Stream, model: Choice, layout: Layout) -> Stream:
    frozen = frozen_weights(model, stream.store.x)
    return with_frozen(stream, frozen and layout.put(frozen, per_run=False))


def frozen_in(stream: Stream) -> PyTree | None:
    return getattr(stream, "frozen", None)


def model_on(choice: Choice, stream: Stream) -> Model:
    return build_model(choice, stream.task.outputs, frozen_in(stream))


def protocol_on(config: TracedConfig, stream: Stream) -> Protocol:
    protocol = config.build(stream.task)
    if frozen_in(stream) is None:
        return protocol
    trainer = dataclasses.replace(protocol.trainer, model=model_on(config.model, stream))
    return dataclasses.replace(protocol, trainer=trainer)
