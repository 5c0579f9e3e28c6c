"""The baselines that are plain empirical risk minimisation, and differ only in their rows."""

import functools
from fractions import Fraction

import jax

from ocljax.core.draws import Draw, Epoch, Sample
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, GivesOutputs, Method, Updated, UpdatedWithOutputs
from ocljax.core.rows import Batch
from ocljax.core.settings import Epochs, Ratio, Size, checked


def _update(
    learner: Learner, state: TrainState, extra: None, batches: Batches, key: jax.Array
) -> Updated:
    batch = functools.reduce(Batch.join, batches.values())
    state, loss = learner.step(state, batch, key)
    return state, extra, {"loss": loss}


def fbo() -> Method:
    """First batch only: keep the initial model.

    >>> fbo().epochs
    0
    """
    return Method(update=_update, epochs=0, steps=Fraction(0))


@checked
def nbo(epochs: Epochs = 10) -> Method:
    """New batch only: fine-tune on the new rows.

    >>> nbo(epochs=3).epoch.pool
    'new'

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
    """

    @GivesOutputs
    def update(
        learner: Learner, state: TrainState, extra: None, batches: Batches, key: jax.Array
    ) -> UpdatedWithOutputs:
        state, loss, outputs = learner.step_with_outputs(state, batches["new"], key)
        return state, extra, {"loss": loss}, outputs

    return Method(update=update, epochs=epochs)


@checked
def er_fifo(epochs: Epochs = 10) -> Method:
    """Train on the new, recent and regression rows together.

    >>> er_fifo(epochs=3).epoch.parts
    ('new', 'recent', 'regression')

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
    """
    return Method(update=_update, draws={"rows": Epoch("labelled")}, epochs=epochs)


@checked
def er_fifo_rw(epochs: Epochs = 10) -> Method:
    """ER-FIFO with the new, recent and regression pools weighted equally.

    >>> er_fifo_rw(epochs=3).epochs
    3

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
    """
    return Method(update=_update, draws={"rows": Epoch("labelled", balanced=True)}, epochs=epochs)


@checked
def er_history(
    epochs: Epochs = 5,
    max_steps: Size = 200,
    recency: bool = False,
    cover: Ratio | None = None,
    pace: Ratio | None = None,
) -> Method:
    """Train on every labelled row so far, in a bounded number of steps.

    >>> er_history(max_steps=50).epoch.max_steps
    50

    Args:
        epochs: Passes over those rows in each period, each in an order of its own.
        max_steps: A pass stops after this many batches.
        recency: Whether each step also takes a batch of new rows and a batch from the retention
            pool. A period's weight then falls about as one over its age.
        cover: Raises `max_steps` to at least this share of the number of batches of new rows, so
            that the steps grow with the period, though not with the history.
        pace: Caps a pass at this multiple of the number of batches of new rows, so that a small
            period moves the model little.
    """
    draws: dict[str, Draw] = {
        "rows": Epoch(
            "history", max_steps=max_steps, cover=Fraction(cover or 0), pace=Fraction(pace or 0)
        )
    }
    if recency:
        draws |= {"new": Sample("new", replace=False), "replay": Sample("retention", replace=False)}
    return Method(update=_update, draws=draws, epochs=epochs)
