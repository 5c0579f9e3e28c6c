"""`ocljax monitor`: alarms and an accuracy estimate for a batch without labels."""

from ocljax.core.errors import InputError
from ocljax.live.checks.estimate import confidence_alarms, estimate
from ocljax.live.checks.evidence import Scorer
from ocljax.live.intake.sources import Source, read_batch
from ocljax.live.serving.predicting import Predictor
from ocljax.live.storage.network import probabilities_of
from ocljax.live.storage.records import Monitored
from ocljax.live.storage.retained import retained


def monitored(predictor: Predictor, source: Source) -> Monitored:
    if predictor.reference is None:
        raise InputError(predictor.notes[-1])
    version, frame = predictor.version, read_batch(source, predictor.encoder)
    answers, estimated = predictor.answer(frame, every_row=False), None
    notes = answers.notes
    if version.encoder.target.classes is not None:
        config = predictor.settings.config
        dataset, window = (
            retained(predictor.folder, version, config).dataset,
            config.protocol["window"],
        )
        heldout = dataset.split.heldout[: len(version.periods)][-window:]
        known = Scorer(predictor.network, dataset).on(*heldout)
        estimated = estimate(known, probabilities_of(answers.outputs), predictor.reference.misses)
        if estimated is None:
            notes.append("Too few recent rows are labelled and held out to estimate the accuracy.")
    return Monitored(
        version=version.number,
        file=frame.name,
        rows=len(answers.readable),
        alarms=(*answers.alarms, *confidence_alarms(estimated)),
        estimated=estimated,
        notes=tuple(notes),
    )
