"""Experience replay: the real-time baseline, against which other methods' costs are measured."""

from fractions import Fraction
from typing import Annotated

import jax

from ocljax.core.draws import Epoch, Sample
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, GivesOutputs, Method, UpdatedWithOutputs
from ocljax.core.settings import Epochs, Only, Ratio, checked

NEW_AND_REPLAY = {"new": Epoch(), "replay": Sample("retention")}


@checked
def er(epochs: Epochs = 10, steps: Annotated[Ratio, Only("realtime")] = 1) -> Method:
    """Step on a batch of new rows joined to a batch of replayed ones.

    >>> list(er(steps=2).draws)
    ['new', 'replay']

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
        steps: Updates per trained batch, each with a fresh replay draw. It may be a fraction.
    """

    @GivesOutputs
    def update(
        learner: Learner, state: TrainState, extra: None, batches: Batches, key: jax.Array
    ) -> UpdatedWithOutputs:
        new = batches["new"]
        state, loss, outputs = learner.step_with_outputs(state, new.join(batches["replay"]), key)
        return state, extra, {"loss": loss}, outputs[: len(new.mask)]

    return Method(update=update, draws=NEW_AND_REPLAY, epochs=epochs, steps=Fraction(steps))
