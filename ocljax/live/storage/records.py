"""The JSON documents of a state folder. Every later release must read them: only add fields."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from pydantic import Field

from ocljax.data.encode.encoder import Encoder
from ocljax.data.read.conventions import Conventions, Record

FORMAT = 4
"""The state folder's format. An older folder migrates on its next write, and keeps its encoder."""
OUTPUT_FORMAT = 1
"""The format of what `--json` prints."""

Action: TypeAlias = Literal["init", "update", "label", "accept", "rollback"]
AlarmKind: TypeAlias = Literal[
    "missing", "scale", "range", "stuck", "categories", "classes", "labels", "confidence"
]


class Alarm(Record):
    """A sign that a batch is broken. `column` is None if no one column shows it."""

    kind: AlarmKind
    column: str | None
    message: str


class Estimate(Record):
    """An estimated score on unlabelled rows, its interval, and the `usual` labelled score."""

    metric: str = "accuracy"
    score: float
    low: float
    high: float
    usual: float


class Monitored(Record):
    """What `monitor` found. `estimated` is None for a regression."""

    version: int
    file: str
    rows: int
    alarms: tuple[Alarm, ...]
    estimated: Estimate | None
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"format": OUTPUT_FORMAT, **self.model_dump(mode="json")}


class Check(Record):
    """One of the gate's comparisons: the candidate's `score` against a version's `reference`."""

    name: Literal["regression", "recent", "signal"]
    passed: bool
    rows: int
    score: float | None
    reference: float
    version: int
    tolerance: float


class Flips(Record):
    """How many of `rows` the serving model got right, and the candidate gets wrong."""

    count: int
    rows: int


class LostClass(Record):
    """A class that the candidate has forgotten.

    Of its `rows`, the serving model gets `before` right, and the candidate `after`.
    """

    name: str
    rows: int
    before: int
    after: int


class Event(Record):
    """What a command did.

    Attributes:
        version: The version that serves after it.
        metric: What `checks`, `recent` and `regression` are measured in.
        online: By metric, the scores of the version that served when the rows arrived. They are on
            a batch's training part, or on the rows that late labels are for.
        served: Set by `history`: those scores on the update's `served_rows` rows now labelled.
        adopted: Batches in quarantine that were learned with this one, as their change has lasted.
        recent: The candidate's score on recent held-out rows, whether it was promoted or not.
        regression: The candidate's score on the regression set.
        reasons: Why the update failed the gate, in sentences.
        shift: Whether the online score fell far outside its recent range.
        alarms: What is wrong with the batch itself.
        fault: What `reasons` blame: the batch (correct it) or the candidate (change the settings).
    """

    action: Action
    status: Literal["promoted", "held_back", "duplicate", "rolled_back"]
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    version: int
    batch: int | None = None
    file: str | None = None
    rows: int | None = None
    labelled: int | None = None
    metric: str | None = None
    online: dict[str, float | None] = Field(default_factory=dict)
    recent: float | None = None
    regression: float | None = None
    checks: tuple[Check, ...] = ()
    negative_flips: dict[str, Flips] = Field(default_factory=dict)
    diverged: bool = False
    shift: bool = False
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    alarms: tuple[Alarm, ...] = ()
    lost_classes: tuple[LostClass, ...] = ()
    fault: Literal["batch", "candidate"] | None = None
    adopted: tuple[int, ...] = ()
    served: dict[str, float | None] = Field(default_factory=dict)
    served_rows: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"format": OUTPUT_FORMAT, **self.model_dump(mode="json")}


class StoredBatch(Record):
    """A stored file: of new rows, or of late labels for earlier ones."""

    number: int
    kind: Literal["rows", "labels"]
    file: str
    fingerprint: str
    rows: int
    labelled: int
    conventions: Conventions


class Mark(Record):
    """A version's score on a set of rows, with its standard error."""

    version: int
    score: float
    noise: float


class Version(Record):
    """A promoted model, and all that the next update needs of its past.

    Attributes:
        periods: The batches of rows that it has learned from, as periods 0, 1 and so on.
        labels: The batches of late labels that apply to them, oldest first.
        late_periods: The period in which each of `labels` arrived. Absent in format 3.
        updates: The optimiser steps since the initial model.
        best: The best regression-set score of this version and its ancestors.
        online: The online scores of the latest updates that led to this version.
    """

    number: int
    parent: int | None
    encoder: Encoder
    periods: tuple[int, ...]
    labels: tuple[int, ...] = ()
    updates: int = 0
    best: Mark | None = None
    online: tuple[float, ...] = ()
    late_periods: dict[int, int] = Field(default_factory=dict)

    def has_learned(self, batch: int) -> bool:
        return batch in self.periods or batch in self.labels

    def with_batches(self, batches: Sequence[StoredBatch], number: int) -> "Version":
        """The record of child version `number`, with `batches` added, before any training."""
        child = self.but(number=number, parent=self.number)
        for batch in batches:
            settled = {key: value for key, value in batch.conventions if value is not None}
            conventions = child.encoder.conventions.but(**settled)
            child = child.but(encoder=child.encoder.but(conventions=conventions))
            if batch.kind == "rows":
                child = child.but(periods=(*child.periods, batch.number))
            else:
                late = child.late_periods | {batch.number: len(child.periods) - 1}
                child = child.but(labels=(*child.labels, batch.number), late_periods=late)
        return child


class State(Record):
    """`state.json`, which is replaced with each change.

    Attributes:
        files: The other files' SHA-256.
        folds_ids: Whether ids are normalised like labels, as in folders created in format 1.
    """

    format: int = FORMAT
    config: dict[str, Any]
    serving: int = 0
    versions: int = 0
    batches: tuple[StoredBatch, ...] = ()
    history: tuple[Event, ...] = ()
    files: dict[str, str] = Field(default_factory=dict)
    folds_ids: bool = False
