"""Learning without forgetting (Li and Hoiem, 2017), on top of ER."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Method, Updated
from ocljax.core.model import Weights
from ocljax.core.rows import Array
from ocljax.core.settings import Epochs, Only, Positive, Share, Size, Strength, checked
from ocljax.methods.er import NEW_AND_REPLAY

_NEVER = jnp.iinfo("int32").max


class Teacher(NamedTuple):
    weights: Weights
    classes: jax.Array
    active: jax.Array
    renew_at: jax.Array


class LwFState(NamedTuple):
    teacher: Teacher
    seen: jax.Array


@checked
def lwf(
    epochs: Epochs = 10,
    alpha: Strength = 1.0,
    *,
    temperature: Positive = 2.0,
    warmup: Annotated[Share, Only("realtime")] = 0.05,
    teacher_every: Annotated[Size, Only("realtime")] = 1000,
) -> Method:
    """ER + α·KL(teacher ‖ student), where the teacher is an earlier copy of the model.

    >>> list(lwf(alpha=0.5).draws)
    ['new', 'replay']

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
        alpha: α, the weight of the teacher's term.
        temperature: Softens both models' probabilities.
        warmup: The share of the stream, from its start, that is trained on without a teacher.
        teacher_every: Updates between renewals of the teacher. Under OCL-PDS, each period renews.
    """

    def distance(taught: jax.Array, outputs: jax.Array, classes: jax.Array) -> jax.Array:
        def log_probabilities(logits: jax.Array) -> jax.Array:
            return jax.nn.log_softmax(jnp.where(classes, logits / temperature, -1e30))

        teacher, student = log_probabilities(taught), log_probabilities(outputs)
        return jnp.where(classes, jnp.exp(teacher) * (teacher - student), 0).sum(-1)

    def copy(state: TrainState, seen: jax.Array, active: bool, renew_at: Array) -> Teacher:
        return Teacher(state.weights, seen, jnp.bool(active), renew_at)

    def init(learner: Learner, state: TrainState) -> LwFState:
        seen = learner.initial_classes
        return LwFState(copy(state, seen, False, jnp.int32(0)), seen)

    def begin(learner: Learner, state: TrainState, extra: LwFState) -> LwFState:
        if learner.clock.in_real_time:
            return extra
        return extra._replace(teacher=copy(state, extra.seen, True, jnp.int32(_NEVER)))

    def update(
        learner: Learner, state: TrainState, extra: LwFState, batches: Batches, key: jax.Array
    ) -> Updated:
        clock, task = learner.clock, learner.task
        due = clock.past(warmup) & (clock.updates >= extra.teacher.renew_at)
        renew_at = clock.updates + jnp.minimum(teacher_every, _NEVER - clock.updates)
        teacher = optax.tree.where(due, copy(state, extra.seen, True, renew_at), extra.teacher)
        batch = batches["new"].join(batches["replay"])
        taught = learner.outputs(teacher.weights, batch)

        def distilled_loss(outputs: jax.Array) -> jax.Array:
            if task.is_regression:
                gap = task.loss(outputs, task.value(taught))
            else:
                gap = distance(taught, outputs, teacher.classes)
            return batch.mean(task.loss(outputs, batch.y) + teacher.active * alpha * gap)

        state, loss = learner.step(state, batch, key, loss=distilled_loss)
        return state, LwFState(teacher, extra.seen | task.classes_in(batch)), {"loss": loss}

    return Method(init=init, update=update, begin=begin, draws=NEW_AND_REPLAY, epochs=epochs)
