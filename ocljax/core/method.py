"""A method is an `init`/`update` pair, the draws that it needs, and a few optional hooks."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypeAlias, cast, get_args

import jax
import optax

from ocljax.core.draws import Draw, Epoch
from ocljax.core.errors import InputError, unknown
from ocljax.core.learner import Learner, TrainState
from ocljax.core.memory import Eviction, MemoryRule
from ocljax.core.model import Model, Weights
from ocljax.core.rows import Batch, Index, PyTree
from ocljax.core.task import Task

Batches: TypeAlias = Mapping[str, Batch]
Diagnostics: TypeAlias = dict[str, jax.Array]
Updated: TypeAlias = tuple[TrainState, PyTree, Diagnostics]
UpdatedWithOutputs: TypeAlias = tuple[TrainState, PyTree, Diagnostics, jax.Array]
Init: TypeAlias = Callable[[Learner, TrainState], PyTree]
Update: TypeAlias = Callable[[Learner, TrainState, PyTree, Batches, jax.Array], Updated]


class Drawn(dict[str, Batch]):
    """Batches by draw name. Looking up an undeclared name raises an explanatory error."""

    def __missing__(self, name: str) -> Batch:
        raise InputError(
            f"The draw '{name}' is not declared. Add it to the draws, as in draws={{..., '{name}': "
            f"ocljax.Sample('retention')}}, or use one of: {', '.join(self) or 'none'}."
        )


jax.tree_util.register_pytree_node(
    Drawn,
    lambda drawn: ([drawn[name] for name in sorted(drawn)], tuple(sorted(drawn))),
    lambda names, batches: Drawn(zip(names, batches, strict=True)),
)


@dataclass(frozen=True)
class GivesOutputs:
    """Decorates an update that also returns the training pass's outputs for its `Epoch` batch.

    The real-time protocol can reuse them as that batch's predictions, which saves a forward pass.
    A method that wraps or replaces the update loses this shortcut.
    """

    with_outputs: Callable[..., UpdatedWithOutputs]

    def __call__(self, *arguments: Any) -> Updated:
        return self.with_outputs(*arguments)[:3]


@dataclass(frozen=True)
class Labeller:
    """A phase at the start of each period that adds pseudo-labelled rows to the new pool.

    Attributes:
        trainer: Trains a scratch copy of the model, which is discarded after labelling.
        label: `(learner, weights, batch, key) -> (labels, keep)` for unlabelled rows.
    """

    trainer: "Method"
    label: Callable[[Learner, Weights, Batch, jax.Array], tuple[jax.Array, jax.Array]]

    def __post_init__(self) -> None:
        unused = [h for h in ("observe", "payload", "predict", "labeller") if vars(self.trainer)[h]]
        if unused := unused + ["memory"] * isinstance(self.trainer.memory, MemoryRule):
            raise InputError(
                f"A Labeller would never call its trainer's {unused[0]}. Give it a trainer "
                "without one, such as nbo()."
            )


def _no_extra(learner: Learner, state: TrainState) -> None:
    return None


def _trained_weights(state: TrainState, extra: PyTree) -> Weights:
    return state.serving


@dataclass(frozen=True, kw_only=True)
class Method:
    """An update rule. `extra` is its own state: any pytree that keeps its shapes and dtypes.

    Attributes:
        update: `(learner, state, extra, batches, key) -> (state, extra, diagnostics)`. The
            diagnostics are scalars by name, and one of them is `loss`.
        init: `(learner, state) -> extra`, from the initial model. It may use `learner.key`.
        draws: The batches that `update` receives, by name. Exactly one is an `Epoch`.
        epochs: Epochs per period, under OCL-PDS.
        steps: Updates per trained batch, in real time. It may be a fraction, or 0.
        begin: `(learner, state, extra) -> extra`, at the start of each period. In real time that
            is before the first update on a batch that reaches into the period.
        serve: `(state, extra) -> Weights`, the weights that predict. By default, `state.serving`.
        predict: `(learner, weights, extra, batch) -> outputs`, in place of the model's own. The
            weights are those that `serve` gives, and the learner has only the model and the task.
        observe: `(learner, state, extra, batch) -> extra`, on scored rows when their labels arrive,
            before they are trained on, and whether or not they are.
        memory: The eviction rule of a bounded memory.
        payload: `(learner, state, extra, batch) -> pytree`, rows first. It is stored with each row
            once that has been trained on, and comes back as `batch.payload` in later draws.
        row_ids: Whether batches have `ids`. With a payload they always have.
        labeller: Pseudo-labels each period's unlabelled rows, under OCL-PDS.
        real_time_only: Whether OCL-PDS refuses it.
    """

    update: Update
    init: Init = _no_extra
    draws: Mapping[str, Draw] = field(default_factory=lambda: {"new": Epoch()})
    epochs: Index = 1
    steps: Fraction = Fraction(1)
    begin: Callable[[Learner, TrainState, PyTree], PyTree] | None = None
    serve: Callable[[TrainState, PyTree], Weights] = _trained_weights
    observe: Callable[[Learner, TrainState, PyTree, Batch], PyTree] | None = None
    memory: Eviction | MemoryRule = "fifo"
    labeller: Labeller | None = None
    predict: Callable[[Learner, Weights, PyTree, Batch], jax.Array] | None = None
    payload: Callable[[Learner, TrainState, PyTree, Batch], PyTree] | None = None
    row_ids: bool = False
    real_time_only: bool = False

    def __post_init__(self) -> None:
        for name, draw in self.draws.items():
            if not isinstance(draw, Draw):
                raise InputError(f"The draw '{name}' is {draw!r}, not an Epoch or a Sample.")
        if not isinstance(self.memory, MemoryRule) and self.memory not in get_args(Eviction):
            raise unknown("memory", self.memory, get_args(Eviction))
        if sum(isinstance(draw, Epoch) for draw in self.draws.values()) != 1:
            raise InputError(
                "A method's draws must hold exactly one Epoch, which sets how long it trains; "
                f"got {dict(self.draws)}."
            )

    @property
    def serves_what_it_trains(self) -> bool:
        return self.serve is _trained_weights and not self.predict

    @property
    def has_row_ids(self) -> bool:
        return self.row_ids or self.payload is not None

    def served(self, state: TrainState, extra: PyTree) -> Weights:
        """Everything that prediction needs, packed as the `Weights` that `predictor` takes."""
        weights = self.serve(state, extra)
        if not self.predict:
            return weights
        own = optax.tree.unwrap_random_key_data(extra)
        return Weights(weights.params, {"model": weights.stats, "method": own})

    def predictor(self, model: Model, task: Task) -> Model:
        """The model to predict with: `model` itself, or the `predict` hook wrapped as a `Model`."""
        if not (predict := self.predict):
            return model

        def apply(served: Weights, x: PyTree, mask: jax.Array, key: None) -> tuple[jax.Array, None]:
            learner = Learner(model, task, optax.identity(), None)  # type: ignore[arg-type]
            y = jax.numpy.zeros(len(mask), "float32" if task.is_regression else "int32")
            batch, weights = (
                Batch(x, y, mask, mask & False),
                served._replace(stats=served.stats["model"]),
            )
            outputs = predict(learner, weights, served.stats["method"], batch)
            if (shape := getattr(outputs, "shape", None)) != (len(mask), task.outputs):
                raise InputError(
                    f"A method's predict must give {task.outputs} outputs for each of {len(mask)} "
                    f"rows, as a model does, but it gave the shape {shape}."
                )
            return outputs, None

        return Model(model.init, apply)  # type: ignore[arg-type]

    @property
    def pools(self) -> set[str]:
        """The pools that the method, its memory rule or its labeller reads, unions expanded."""
        for_memory = self.memory.draws if isinstance(self.memory, MemoryRule) else {}
        own = {part for draw in (*self.draws.values(), *for_memory.values()) for part in draw.parts}
        return own | (self.labeller.trainer.pools if self.labeller else set())

    @property
    def epoch_name(self) -> str:
        return next(name for name, draw in self.draws.items() if isinstance(draw, Epoch))

    @property
    def epoch(self) -> Epoch:
        return cast(Epoch, self.draws[self.epoch_name])

    @property
    def demand(self) -> str:
        """A string of all that decides which rows the method reads. Settings must be concrete."""
        memory = self.memory.draws if isinstance(self.memory, MemoryRule) else self.memory
        labeller = self.labeller and self.labeller.trainer.demand
        demand = str((self.draws, int(self.epochs), self.steps, memory, labeller))
        return f"{demand} {self.epoch.pace}" if self.epoch.pace else demand


def wrap(base: Method, **changes: Any) -> Method:
    """A method like `base`, whose `extra` is the pair `(base's extra, its own)`.

    Give at least `init` and `update`. The other hooks of `base` keep working, on `extra[0]`.

    >>> import ocljax
    >>> base = ocljax.nbo()
    >>> wrap(base, init=lambda *_: (None, 0), update=base.update, epochs=2).epochs
    2

    Args:
        base: The method to build on.
        changes: Fields of `Method`.
    """

    def on_first_half(hook: Callable[..., PyTree] | None) -> Callable[..., PyTree] | None:
        if hook is None:
            return None
        return lambda learner, state, extra, *rest: (
            hook(learner, state, extra[0], *rest),
            extra[1],
        )

    def of_first_half(hook: Callable[..., PyTree] | None) -> Callable[..., PyTree] | None:
        if hook is None:
            return None
        return lambda learner, state, extra, batch: hook(learner, state, extra[0], batch)

    inherited: dict[str, Any] = {
        "predict": of_first_half(base.predict),
        "payload": of_first_half(base.payload),
        "begin": on_first_half(base.begin),
        "observe": on_first_half(base.observe),
        "serve": lambda state, extra: base.serve(state, extra[0]),
    }
    return dataclasses.replace(base, **(inherited | changes))
