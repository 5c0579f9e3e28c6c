"""`Learner`: the model, loss and optimiser that a method uses to evaluate and train weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from ocljax.core.errors import InputError
from ocljax.core.model import Model, Weights
from ocljax.core.parallel import divided
from ocljax.core.rows import Batch, Index, PyTree, Scalar
from ocljax.core.task import Task


class TrainState(NamedTuple):
    """The weights being trained, with their optimiser state."""

    weights: Weights
    opt_state: optax.OptState

    @property
    def params(self) -> PyTree:
        return self.weights.params

    @property
    def serving(self) -> Weights:
        """The weights to predict with: under a schedule-free optimiser, the averaged ones."""
        weights = self.weights
        for free in schedule_free_states(self.opt_state):

            def averaged(y: jax.Array, z: Any, b1: jax.Array = free.b1) -> jax.Array:
                is_own = not isinstance(z, optax.MaskedNode)
                return (y + (y - z) * (1 - b1) / b1).astype(y.dtype) if is_own else y

            weights = weights._replace(params=jax.tree.map(averaged, weights.params, free.z))
        return weights


Trained = TypeVar("Trained", TrainState, tuple[TrainState, TrainState])


def schedule_free_states(opt_state: optax.OptState) -> list[Any]:
    def is_one(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    return list(filter(is_one, jax.tree.leaves(opt_state, is_one)))


@dataclass(frozen=True)
class Clock:
    """Where in the stream an update falls.

    Attributes:
        updates: The updates made before this one.
        position: The stream batch, or the period, being learned from, counted from 0.
        length: The number of stream batches, or periods, in the stream.
        in_real_time: Whether the positions are stream batches. It is a Python bool.
    """

    updates: Index = 0
    position: Index = 0
    length: Index = 1
    in_real_time: bool = False

    def past(self, share: Scalar) -> jax.Array:
        """Whether this share of the stream has gone by."""
        # The factor keeps float32 rounding from moving an exact boundary, such as 5% of 100.
        return jnp.asarray(self.position >= share * self.length * (1 - 1e-6))


def _without_a_stream(*arguments: Any) -> Any:
    raise InputError("This learner has no stream, so it has no example and no initial rows.")


@dataclass(frozen=True)
class Learner:
    """Evaluates and trains weights, so that a method need not know the model.

    Attributes:
        initial_classes: For each class, whether the initial model was trained on it.
        rate: Multiplies the optimiser's update. Learning-rate schedules act through it.
        example: `() -> Batch`: a batch of padding, for finding shapes or initialising a model.
        fold_initial: `(add, carry) -> carry`: calls `carry = add(carry, batch)` on the rows that
            the initial model was trained on, a batch at a time.
        key: In a method's `init`, a random key that follows from the run's seed.
    """

    model: Model
    task: Task
    optimizer: optax.GradientTransformation
    initial_classes: jax.Array
    clock: Clock = Clock()
    rate: Scalar = 1.0
    example: Callable[[], Batch] = _without_a_stream
    fold_initial: Callable[[Callable[[Any, Batch], Any], Any], Any] = _without_a_stream
    key: jax.Array | None = None

    def start(self, weights: Weights) -> TrainState:
        """A `TrainState` with these weights and a fresh optimiser state."""
        return TrainState(weights, self.optimizer.init(weights.params))

    def outputs(self, weights: Weights, batch: Batch) -> jax.Array:
        """The model's outputs in eval mode."""
        return self.model.apply(weights, divided(batch.x), batch.mask, None)[0]

    def features(self, weights: Weights, batch: Batch) -> jax.Array:
        """The model's penultimate features in eval mode, shaped `[rows, width]`."""
        return self.model.with_features(weights, divided(batch.x), batch.mask, None)[1]

    def losses(self, weights: Weights, batch: Batch) -> jax.Array:
        """Each row's loss in eval mode; zero for padding."""
        return jnp.where(batch.mask, self.task.loss(self.outputs(weights, batch), batch.y), 0)

    def eval_gradient(self, weights: Weights, batch: Batch) -> PyTree:
        """The gradient of the mean loss in eval mode."""

        def mean_loss(params: PyTree) -> jax.Array:
            return batch.mean(self.losses(weights._replace(params=params), batch))

        return jax.grad(mean_loss)(weights.params)

    def gradient(
        self,
        weights: Weights,
        batch: Batch,
        key: jax.Array,
        *,
        loss: Callable[..., jax.Array] | None = None,
        penalty: Callable[[PyTree], jax.Array] | None = None,
        features: bool = False,
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """The objective, its gradient and the new statistics, in training mode.

        Args:
            loss: `outputs -> scalar`, in place of the task's mean loss.
            penalty: `params -> scalar`, added to the loss.
            features: Whether `loss` takes the pass's penultimate features after its outputs.
        """
        objective = self._objective(weights, batch, key, loss, penalty, features)
        (value, (stats, _)), grads = jax.value_and_grad(objective, has_aux=True)(weights.params)
        return value, grads, stats

    def _objective(
        self,
        weights: Weights,
        batch: Batch,
        key: jax.Array,
        loss: Any,
        penalty: Any,
        features: bool,
    ) -> Callable[[PyTree], tuple[jax.Array, PyTree]]:
        of_outputs = loss or (lambda outputs: batch.mean(self.task.loss(outputs, batch.y)))

        def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
            own, x = Weights(params, weights.stats), divided(batch.x)
            if self.model.members and not features:
                (outputs, each), stats = self.model.members(own, x, key), weights.stats
                value = jax.vmap(of_outputs)(each).mean()
            else:
                apply: Any = self.model.with_features if features else self.model.apply
                outputs, *more, stats = apply(own, x, batch.mask, key)
                value = of_outputs(outputs, *more)
            return value + penalty(params) if penalty else value, (stats, outputs)

        return objective

    def apply(self, state: TrainState, grads: PyTree, stats: PyTree, **extra: Any) -> TrainState:
        """Take an optimiser step with `grads`, and store `stats` as the model's new statistics.

        Args:
            extra: For the optimisers that take them: the objective's `value`, and its `value_fn`.
        """
        update = optax.with_extra_args_support(self.optimizer).update
        try:
            updates, opt_state = update(grads, state.opt_state, state.params, grad=grads, **extra)
        except (TypeError, ValueError) as error:
            if "value_fn" in extra or "value" not in str(error):
                raise
            raise InputError(
                f"This optimiser needs more than the method gives to learner.apply ({error}). Pass "
                "value=loss there, or choose another optimiser or method."
            ) from None
        params = optax.apply_updates(state.params, optax.tree.scale(self.rate, updates))
        return TrainState(Weights(params, stats), opt_state)

    def step(
        self,
        state: Trained,
        batch: Batch,
        key: jax.Array,
        *,
        loss: Callable[..., jax.Array] | None = None,
        penalty: Callable[[PyTree], jax.Array] | None = None,
        features: bool = False,
    ) -> tuple[Trained, jax.Array]:
        """One optimiser step on `batch`: `gradient`, then `apply`. Also returns the objective.

        Args:
            state: A `TrainState`, or a pair whose second holds the method's own parameters. Both
                are then trained, and `loss` takes those parameters as its last argument.
        """
        if isinstance(state, TrainState):
            return self.step_with_outputs(state, batch, key, loss, penalty, features)[:2]
        model, own = state
        if not (loss and isinstance(own, TrainState)):
            raise InputError(
                "To train a method's own parameters, make own = learner.start(ocljax.Weights("
                "params, ())), and call learner.step((state, own), ...) with a loss that uses them."
            )

        def objective(params: PyTree, own_params: PyTree) -> tuple[jax.Array, PyTree]:
            def with_own(*outputs: jax.Array) -> jax.Array:
                return loss(*outputs, own_params)

            return self._objective(model.weights, batch, key, with_own, penalty, features)(params)

        both = jax.value_and_grad(objective, (0, 1), has_aux=True)
        (value, (stats, _)), (grads, own_grads) = both(model.params, own.params)
        stepped = self.apply(model, grads, stats, value=value)
        return (stepped, self.apply(own, own_grads, own.weights.stats, value=value)), value

    def step_with_outputs(
        self,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        loss: Callable[..., jax.Array] | None = None,
        penalty: Callable[[PyTree], jax.Array] | None = None,
        features: bool = False,
    ) -> tuple[TrainState, jax.Array, jax.Array]:
        """Like `step`, but also returns the model's outputs from the training pass."""
        objective = self._objective(state.weights, batch, key, loss, penalty, features)
        (value, (stats, outputs)), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        extra = {"value": value, "value_fn": lambda params: objective(params)[0]}
        return self.apply(state, grads, stats, **extra), value, outputs
