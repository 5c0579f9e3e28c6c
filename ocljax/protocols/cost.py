"""A method's training cost, measured from its traced update."""

import dataclasses
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ocljax.core.debugging import tracing
from ocljax.core.flops import count_flops
from ocljax.core.learner import Clock, TrainState
from ocljax.core.memory import MemoryRule, Offer
from ocljax.core.method import Method
from ocljax.core.model import Model, Weights
from ocljax.core.rows import PyTree
from ocljax.core.settings import Size, checked
from ocljax.core.stream import Stream
from ocljax.methods.er import er
from ocljax.protocols.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class Cost:
    """The floating-point operations of training on one batch.

    Prediction is not counted, except for the extra work of a method's own `predict` hook.
    """

    flops: float
    er_flops: float

    @property
    def ratio(self) -> float:
        return self.flops / self.er_flops

    @property
    def complexity(self) -> Fraction:
        """`ratio` rounded to the nearest twelfth, so that a ratio of 1.002 skips no batches."""
        return Fraction(max(round(12 * self.ratio), 1), 12)


@checked
def measure_cost(
    model: Model,
    method: Method,
    optimizer: optax.GradientTransformation,
    stream: Stream,
    /,
    *,
    batch_size: Size = 10,
) -> Cost:
    """Count what `method` and ER each spend on a batch of `stream`. Nothing is compiled or run.

    >>> import numpy as np, ocljax, optax
    >>> x = np.random.default_rng(0).normal(size=(200, 3))
    >>> stream = ocljax.make_stream(x, x[:, 0] > 0, period=np.arange(200) // 50, classes=2)
    >>> measure_cost(ocljax.mlp(2), ocljax.er(steps=2), optax.sgd(0.1), stream).complexity
    Fraction(2, 1)

    Args:
        model: Such as `mlp(outputs)`.
        method: Such as `er()`.
        optimizer: Any Optax transformation.
        stream: From `make_stream`.
        batch_size: The new rows in a step.
    """
    return Cost(*(flops_per_batch(model, m, optimizer, stream, batch_size) for m in (method, er())))


@tracing()
def flops_per_batch(
    model: Model,
    method: Method,
    optimizer: optax.GradientTransformation,
    stream: Stream,
    batch_size: int,
) -> float:
    # Ignore the dense shortcut for per-example gradients, so that no model gets a cost advantage.
    model, rule = dataclasses.replace(model, dense=None), method.memory
    trainer = Trainer(model, method, optimizer, batch_size, None, ("loss",))
    key = jax.eval_shape(jax.random.key, 0)
    count = jax.ShapeDtypeStruct((), jnp.int32)
    learning = jax.eval_shape(
        lambda key, stream: trainer.init(stream, trainer.model.init(key, stream.example())),
        *(key, stream),
    )

    def update(stream: Stream, train: TrainState, extra: PyTree, n: int, key: jax.Array) -> PyTree:
        learner = dataclasses.replace(trainer.learner(stream), clock=Clock(n, n, in_real_time=True))
        batches = trainer.blank_batches(stream, train, extra, method.draws)
        return method.update(learner, train, extra, batches, key)

    def remember(stream: Stream, train: TrainState, extra: PyTree, n: Any, key: Any) -> PyTree:
        learner, room = trainer.learner(stream), trainer.batch_size
        payload = method.payload and method.payload(learner, train, extra, learner.example())
        if not isinstance(rule, MemoryRule):
            return payload
        batches = trainer.blank_batches(stream, train, extra, rule.draws)
        offer = Offer(learner, train.weights, learner.example(), batches, n, room, key)
        return payload, rule.place(rule.init(room), offer)

    def predicting(model: Model, weights: Weights) -> float:
        batch = jax.eval_shape(lambda stream: trainer.learner(stream).example(), stream)
        return count_flops(lambda w, b: model.apply(w, b.x, b.mask, None), weights, batch)

    def observe(stream: Stream, train: TrainState, extra: PyTree, n: Any, key: Any) -> PyTree:
        learner = dataclasses.replace(trainer.learner(stream), clock=Clock(n, n, in_real_time=True))
        return method.observe and method.observe(learner, train, extra, learner.example())

    per_update, per_batch, observing = (
        count_flops(work, stream, learning.train, learning.extra, count, key)
        for work in (update, remember, observe)
    )
    flops = float(method.steps) * per_update + min(float(method.steps), 1) * per_batch + observing
    if method.predict:
        own = predicting(trainer.predictor(stream.task), jax.eval_shape(trainer.serve, learning))
        flops += max(own - predicting(trainer.model, learning.train.weights), 0)
    return flops
