"""Population learning-rate search (Cai et al., 2021), on top of ER."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Method, Updated
from ocljax.core.model import Weights
from ocljax.core.parallel import mapped
from ocljax.core.rows import Batch, PyTree
from ocljax.core.settings import Size, checked
from ocljax.methods.er import NEW_AND_REPLAY

_FACTORS = (1.0, 2.0, 0.5)  # The middle rate comes first, so that it wins ties.


class Population(NamedTuple):
    members: TrainState  # Stacked along a leading axis.
    rates: jax.Array
    merits: jax.Array
    interval: jax.Array

    def leading(self, stacked: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[self.merits.argmax()], stacked)


def _around(state: TrainState, rate: jax.Array, interval: jax.Array) -> Population:
    members = jax.tree.map(lambda leaf: jnp.stack([leaf] * len(_FACTORS)), state)
    rates = rate * jnp.array(_FACTORS, jnp.float32)
    return Population(members, rates, jnp.zeros_like(rates), interval)


@checked
def polrs(intervals: Size = 18) -> Method:
    """Train three models at rates 2η, η and η/2, and predict with the best on recent rows.

    >>> list(polrs(intervals=10).draws)
    ['new', 'replay']

    Args:
        intervals: How many equal parts the stream is cut into. After each, all three models restart
            from the best one, and η becomes that model's rate.
    """

    def init(learner: Learner, state: TrainState) -> Population:
        return _around(state, jnp.float32(1), jnp.int32(0))

    def observe(
        learner: Learner, state: TrainState, population: Population, batch: Batch
    ) -> Population:
        def merit(member: TrainState) -> jax.Array:
            outputs = learner.outputs(member.serving, batch)
            if learner.task.is_regression:
                per_row = -learner.task.loss(outputs, batch.y)
            else:
                per_row = learner.task.predict(outputs) == batch.y
            # A member that has diverged never leads.
            per_row = jnp.where(jnp.isfinite(outputs).all(-1), per_row, -jnp.inf)
            return batch.weighted(per_row).sum()

        gained = mapped(merit, population.members)
        return population._replace(merits=population.merits + gained)

    def update(
        learner: Learner, state: TrainState, old: Population, batches: Batches, key: jax.Array
    ) -> Updated:
        clock = learner.clock
        interval = jnp.int32(clock.position * jnp.minimum(intervals, clock.length) // clock.length)

        def restart() -> Population:
            leader = learner.start(old.leading(old.members).serving)
            return _around(leader, old.leading(old.rates), interval)

        population = jax.lax.cond(interval > old.interval, restart, lambda: old)
        batch = batches["new"].join(batches["replay"])

        def train(member: TrainState, rate: jax.Array) -> tuple[TrainState, jax.Array]:
            return dataclasses.replace(learner, rate=learner.rate * rate).step(member, batch, key)

        members, losses = mapped(train, population.members, population.rates)
        state, loss, rate = population.leading((members, losses, population.rates))
        return state, population._replace(members=members), {"loss": loss, "rate_factor": rate}

    def serve(state: TrainState, population: Population) -> Weights:
        return population.leading(population.members).serving

    hooks: Any = {"init": init, "update": update, "serve": serve, "observe": observe}
    return Method(**hooks, draws=NEW_AND_REPLAY, real_time_only=True)
