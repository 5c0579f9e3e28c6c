"""An ensemble of one method at several learning rates, weighted by recent online loss."""

import dataclasses
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import Field

from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Drawn, Method, Updated
from ocljax.core.model import Weights
from ocljax.core.parallel import mapped
from ocljax.core.rows import Batch, PyTree
from ocljax.core.settings import Strength, checked
from ocljax.core.trees import all_finite

Rates = Annotated[
    tuple[Annotated[float, Field(ge=0, allow_inf_nan=False)], ...], Field(min_length=1)
]

_KEPT_A_BATCH, _KEPT_A_PERIOD = 0.99, 0.7


class Members(NamedTuple):
    """The ensemble's members, stacked along a leading axis. `losses` are discounted sums."""

    states: TrainState
    extras: PyTree
    losses: jax.Array
    are_sound: jax.Array


@checked
def mixture(
    base: Method, rates: Rates = (0.1, 0.3, 1.0, 3.0, 10.0), sharpness: Strength = 10.0
) -> Method:
    """Train `base` at several rates, and weigh each copy's outputs by its recent online loss.

    >>> import ocljax
    >>> list(mixture(ocljax.er(), rates=(0.3, 1, 3)).draws)
    ['new', 'replay']

    Args:
        base: The method that each member follows, on the same rows.
        rates: Each member's multiple of the optimiser's rate.
        sharpness: η in the weights exp(−η·(loss / least loss − 1)). At 0 they are equal.
    """

    def weights_of(members: Members) -> jax.Array:
        least = members.losses.min(where=members.are_sound, initial=jnp.finfo("float32").max)
        excess = (members.losses - least) / jnp.maximum(least, 1e-9)
        return jax.nn.softmax(-sharpness * excess, where=members.are_sound)

    def outputs_of(learner: Learner, members: Members, batch: Batch) -> jax.Array:
        def outputs(state: TrainState, extra: PyTree) -> jax.Array:
            model = base.predictor(learner.model, learner.task)
            return model.apply(base.served(state, extra), batch.x, batch.mask, None)[0]

        return mapped(outputs, members.states, members.extras)

    def init(learner: Learner, state: TrainState) -> Members:
        member = state, base.init(learner, state), 0.0, True
        return Members(*jax.tree.map(lambda x: jnp.stack([x] * len(rates)), member))

    def observe(learner: Learner, state: TrainState, members: Members, batch: Batch) -> Members:
        outputs = outputs_of(learner, members, batch)
        # Use absolute errors and Brier scores, so that one outlier cannot dominate the weights.
        if learner.task.is_regression:
            errors = abs(learner.task.value(outputs) - batch.y)
        else:
            truth = batch.y[:, None] == jnp.arange(learner.task.outputs)
            errors = ((jax.nn.softmax(outputs) - truth) ** 2).sum(-1)
        kept = _KEPT_A_BATCH if learner.clock.in_real_time else 1
        losses = kept * members.losses + batch.weighted(errors).sum(-1)
        are_sound, extras = members.are_sound & jnp.isfinite(losses), members.extras
        if own := base.observe:
            extras = mapped(
                lambda one, extra: own(learner, one, extra, batch), members.states, extras
            )
        return Members(members.states, extras, jnp.where(are_sound, losses, 0), are_sound)

    def begin(learner: Learner, state: TrainState, members: Members) -> Members:
        states, extras, losses, are_sound = members
        if not learner.clock.in_real_time:
            # A period starts with a fresh optimiser.
            states = mapped(lambda state: learner.start(state.serving), states)
            losses *= _KEPT_A_PERIOD
        if own := base.begin:
            extras = mapped(lambda *each: own(learner, *each), states, extras)
        return Members(states, extras, losses, are_sound)

    def update(
        learner: Learner, state: TrainState, members: Members, batches: Batches, key: jax.Array
    ) -> Updated:
        def train(number: jax.Array, rate: jax.Array, state: TrainState, extra: PyTree) -> Any:
            own = Drawn({name: _with_own_payload(rows, number) for name, rows in batches.items()})
            scaled = dataclasses.replace(learner, rate=learner.rate * rate)
            state, extra, seen = base.update(scaled, state, extra, own, key)
            return state, extra, seen, jnp.isfinite(seen["loss"]) & all_finite(state.params)

        each = jnp.arange(len(rates)), jnp.float32(rates), members.states, members.extras
        states, extras, seen, are_finite = mapped(train, *each)
        members = Members(states, extras, members.losses, members.are_sound & are_finite)
        # Return the best member's state, so that the run diverges only once every member has.
        weights = weights_of(members)
        state, seen = jax.tree.map(lambda x: x[weights.argmax()], (states, seen))
        return state, members, seen | {f"weight_{r:g}": weights[n] for n, r in enumerate(rates)}

    def predict(learner: Learner, weights: Weights, members: Members, batch: Batch) -> jax.Array:
        outputs = outputs_of(learner, members, batch)
        are_sound = members.are_sound & jnp.isfinite(outputs.max(-1)).all(-1, where=batch.mask)
        shares = weights_of(members._replace(are_sound=are_sound))[:, None, None]
        outputs = jnp.where(are_sound[:, None, None], outputs, 0)
        if learner.task.is_regression:
            return (shares * outputs).sum(0) / shares.sum()
        return jax.nn.logsumexp(jax.nn.log_softmax(outputs), 0, shares / shares.sum())

    def payload(learner: Learner, state: TrainState, members: Members, batch: Batch) -> PyTree:
        own: Any = base.payload
        each = mapped(lambda *member: own(learner, *member, batch), members.states, members.extras)
        return jax.tree.map(lambda x: x.swapaxes(0, 1), each)

    hooks: Any = {"init": init, "observe": observe, "begin": begin, "update": update}
    hooks |= {"predict": predict, "payload": base.payload and payload}
    return dataclasses.replace(base, **hooks, serve=lambda state, members: state.serving)


def _with_own_payload(batch: Batch, number: jax.Array) -> Batch:
    return dataclasses.replace(batch, payload=jax.tree.map(lambda x: x[:, number], batch.payload))
