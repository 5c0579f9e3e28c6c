"""Learning from stored batches, and promoting the result if it passes the gate."""

from collections.abc import Sequence
from dataclasses import dataclass

from ocljax.live.checks import gate
from ocljax.live.checks.estimate import with_scores
from ocljax.live.checks.evidence import Evidence, Scorer, shortfall
from ocljax.live.checks.reference import Reference, load_reference, save_reference, with_batches
from ocljax.live.checks.verdict import Trial, lasting_batches
from ocljax.live.serving.scores import served_evidence
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.network import load_network
from ocljax.live.storage.records import Action, Event, Mark, StoredBatch, Version
from ocljax.live.storage.retained import Retained, retained
from ocljax.live.storage.settings import Settings
from ocljax.live.training import Candidate, train_first, train_on
from ocljax.runner import Callback


@dataclass(frozen=True)
class Attempt:
    """A version that is not yet promoted, with its rows and its trained candidate."""

    version: Version
    rows: Retained
    trained: Candidate


def learn(
    folder: StateFolder,
    settings: Settings,
    action: Action,
    batches: Sequence[StoredBatch],
    notes: list[str],
    callback: Callback | None,
) -> Event:
    """Train a candidate on `batches`, promote it or hold it back, and return the event.

    `batches` are a file's new rows, its late labels, or both. No batch is learned twice. The action
    `accept` promotes any candidate that did not diverge.
    """
    parent, batch = folder.version(), batches[0]
    event = Event(
        action=action,
        status="duplicate",
        version=parent.number,
        batch=batch.number,
        file=batch.file,
        rows=batch.rows,
        labelled=batch.labelled,
    )
    if parent.has_learned(batch.number):
        return event
    # The candidate is trained despite an alarm, as its scores show what accepting it would do.
    attempt = _attempt(folder, settings, batches, callback)
    dataset, reference = attempt.rows.dataset, load_reference(folder, parent)
    serving = Scorer(load_network(folder, parent, settings.config, dataset.x), dataset)
    numbers = [each.number for each in batches]
    online = serving.on(attempt.rows.labelled_by(numbers[:1], "train"))
    if batch.kind == "labels":
        online = served_evidence(folder, settings.config, attempt.rows, batch.number)
    shift = gate.shift_warning(online, parent.online)
    event = event.but(
        status="held_back",
        metric=str(online.metric),
        online=online.scores(),
        shift=shift is not None,
        notes=(*notes, *filter(None, [shift]), *folder.notes),
    )
    trial = _trial(folder, settings, attempt, numbers, serving, reference)
    event = trial.judged(event)

    is_gated = settings.live.gate and action != "accept"
    if is_gated and event.reasons and (held := lasting_batches(folder, event)):
        lasting, again = _as_the_new_normal(folder, settings, event, held, batches, callback)
        if not again.reasons:
            attempt, event, numbers = lasting, again, [*again.adopted, *numbers]
    if event.diverged or (is_gated and event.reasons):
        return folder.commit(event)
    if not (event.alarms or event.adopted):
        reference = with_scores(reference, trial.earlier, online)
    return folder.commit(_promoted(folder, attempt, event, online, reference, numbers))


def _attempt(
    folder: StateFolder,
    settings: Settings,
    batches: Sequence[StoredBatch],
    callback: Callback | None,
) -> Attempt:
    """Train a candidate. New rows make a new period; late labels make the latest one be retrained.

    Retraining keeps the model independent of how often labels are sent, or in how many parts.
    """
    config, start = settings.config, folder.version()
    child, first = start.with_batches(batches, folder.state.versions), len(start.periods)
    if batches[0].kind == "labels":
        before = folder.before_last_period(start)
        is_kept = before and folder.has_weights(before.number)
        start, first = (before, len(before.periods)) if before and is_kept else (start, first - 1)
    rows = retained(folder, child, config, first)
    if first == 0:
        return Attempt(child, rows, train_first(config, rows.dataset, callback))
    periods = range(first, len(child.periods))
    return Attempt(child, rows, train_on(folder, start, config, rows, periods, callback))


def _trial(
    folder: StateFolder,
    settings: Settings,
    attempt: Attempt,
    batches: list[int],
    serving: Scorer,
    reference: Reference,
) -> Trial:
    trained, rows = attempt.trained, attempt.rows
    candidate = None if trained.diverged else Scorer(trained.network, rows.dataset)
    return Trial(folder, settings, attempt.version, rows, batches, reference, serving, candidate)


def _as_the_new_normal(
    folder: StateFolder,
    settings: Settings,
    event: Event,
    held: list[StoredBatch],
    batches: Sequence[StoredBatch],
    callback: Callback | None,
) -> tuple[Attempt, Event]:
    """Judge the batches again, as if the `held` ones had been accepted.

    A broken batch is unlike its neighbours. If these are all alike, the world has changed.
    """
    interim = _attempt(folder, settings, held, callback)
    attempt, parent = _attempt(folder, settings, [*held, *batches], callback), folder.version()
    adopted, dataset = [batch.number for batch in held], attempt.rows.dataset
    if interim.trained.diverged:
        return attempt, event
    reference = with_batches(load_reference(folder, parent), folder, attempt.version, adopted)
    numbers, accepting = (
        [batch.number for batch in batches],
        Scorer(interim.trained.network, dataset),
    )
    trial = _trial(folder, settings, attempt, numbers, accepting, reference)
    serving = Scorer(load_network(folder, parent, settings.config, dataset.x), dataset)
    note = (
        f"This batch is like batch {' and '.join(map(str, adopted))} before it, so the change is "
        f"taken to be lasting, and all are learned. If it is a fault, run `ocljax rollback`. It "
        f"would have been held for this: {' '.join(event.reasons)}"
    )
    again = trial.judged(event.but(adopted=tuple(adopted), notes=(*event.notes, note)))
    return attempt, again if trial.is_an_improvement_on(serving) else event


def _promoted(
    folder: StateFolder,
    attempt: Attempt,
    event: Event,
    online: Evidence,
    reference: Reference,
    batches: list[int],
) -> Event:
    parent, dataset, trained = folder.version(), attempt.rows.dataset, attempt.trained
    config = trained.network.config
    # A loss that the user has accepted must not hold back every later update.
    lost = any(check.name == "regression" and not check.passed for check in event.checks)
    best = None if lost and event.action == "accept" else parent.best
    regression = Scorer(trained.network, dataset).on(dataset.split.regression_test)
    scores = (*parent.online, *([] if online.score is None else [online.score]))
    child = attempt.version.but(
        encoder=dataset.encoder,
        updates=trained.updates,
        best=_best(best, regression, attempt.version.number),
        online=scores[-gate.ONLINE_SCORES :],
    )
    if band := trained.network.band and load_network(folder, parent, config, dataset.x).band:
        for batch in batches:
            served = served_evidence(folder, config, attempt.rows, batch)
            band = band.after(served.predicted, served.actual)
        trained = trained.with_band(band)
    trained.save(folder, child.number)
    save_reference(folder, child, with_batches(reference, folder, child, batches))
    folder.add_version(child)
    return event.but(status="promoted", version=child.number)


def _best(best: Mark | None, regression: Evidence, version: int) -> Mark | None:
    own = regression.mark(version)
    if best and own and shortfall(regression.metric, own.score, best.score) >= 0:
        return best
    return own
