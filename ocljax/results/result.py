"""The result of one run."""

import dataclasses
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ocljax.core.errors import InputError
from ocljax.core.keys import dotted
from ocljax.core.metrics import LOWER_IS_BETTER
from ocljax.results.display import html_table
from ocljax.results.saved import FILES, nested, read_saved, write_saved
from ocljax.storage.files import AnyPath

if TYPE_CHECKING:
    import pandas as pd

    from ocljax.core.model import Weights

FORMAT = 1
_OPTIONAL = ("search", "slices", "higher_is_better")  # Earlier results lack these.
TASK_METRICS = ("final_accuracy", "forgetting", "anytime_accuracy", "worst_case_accuracy")


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """One run. The fields are those of `result.json`, which docs/reference.md describes."""

    format: int = FORMAT
    id: str
    name: str
    status: str
    diverged_at: int | None
    oracle: bool
    config: dict[str, Any]
    metric: str
    metrics: dict[str, float | None]
    baselines: dict[str, Any]
    counts: dict[str, int | None]
    seconds: dict[str, float]
    curves: dict[str, list[Any]]
    complexity: dict[str, Any] | None
    data: dict[str, Any]
    environment: dict[str, Any]
    notes: list[str]
    search: dict[str, Any] | None = None
    slices: dict[str, dict[str, float | None]] | None = None
    higher_is_better: bool | None = None
    _saved: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def sign(self) -> int:
        """1 if a higher score is better, and -1 if a lower one is."""
        known = self.higher_is_better
        return 1 if (self.metric not in LOWER_IS_BETTER if known is None else known) else -1

    @property
    def predictions(self) -> "pd.DataFrame | None":
        """With `save: [predictions]`, a row for each online prediction."""
        return self._load("predictions")

    @property
    def weights(self) -> "Weights | None":
        """With `save: [weights]`, the weights of the model that was serving when the run ended."""
        from ocljax.core.model import Weights

        arrays = self._load("weights")
        return None if arrays is None else Weights(**{"stats": {}} | nested(arrays))

    def _load(self, kind: str) -> Any:
        held = self._saved.get(kind)
        return read_saved(kind, held) if isinstance(held, os.PathLike) else held

    @property
    def saved_kinds(self) -> list[str]:
        """The entries of the config's `save` that this run has. An unfinished run lacks some."""
        kinds = {"ok": FILES, "stopped": ["predictions"]}.get(self.status, ())
        return [kind for kind in self.config.get("save", ()) if kind in kinds]

    def with_files(self, path_of: Callable[[str], AnyPath]) -> "Result":
        """Return a copy that loads its saved predictions and weights from `path_of(file_name)`."""
        return dataclasses.replace(self, _saved={k: path_of(FILES[k]) for k in self.saved_kinds})

    def write_files(self, path_of: Callable[[str], AnyPath]) -> "Result":
        for kind in self.saved_kinds:
            write_saved(kind, self._load(kind), path_of(FILES[kind]))
        return self.with_files(path_of)

    @property
    def by_task(self) -> bool:
        """Whether the run is a scenario of tasks, which is ranked by final accuracy."""
        return "final_accuracy" in self.metrics

    @property
    def stopped_at(self) -> float | None:
        """The share of the stream that the run had seen when it was stopped, or None."""
        return (self.search or {}).get("stopped_at")

    @property
    def beats_blind(self) -> bool | None:
        """Whether the model beats guessing from recent labels. A regression is compared by MAE."""
        if "blind_mae" in self.baselines:
            better, worse = self.baselines["blind_mae"], self.metrics["avg_online_mae"]
        else:
            better, worse = (self.metrics["avg_online"], self.baselines["blind"])[:: self.sign]
        return None if better is None or worse is None else better > worse

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_saved"}

    def __repr__(self) -> str:
        score = self.metrics.get("avg_online")
        shown = "" if score is None else f", online {self.metric} {score:.4g}"
        if (final := self.metrics.get("final_accuracy")) is not None:
            shown = f", final accuracy {final:.4g}"
        return f"<Result of {self.name}: {self.status}{shown}>"

    def _repr_html_(self) -> str:
        scores = {**self.metrics, "blind baseline": self.baselines.get("blind")}
        rows = [(name, score) for name, score in scores.items() if score is not None]
        return html_table(f"{self.name}: {self.status}", ("", self.metric), rows, self.notes)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def to_row(self) -> dict[str, Any]:
        """Everything but the curves, as one flat mapping. Config keys are dotted."""
        return {
            "name": self.name,
            "status": self.status,
            "metric": self.metric,
            **self.metrics,
            **self.baselines,
            **self.counts,
            "complexity": self.complexity["value"] if self.complexity else None,
            **dotted(self.seconds, "seconds."),
            **dotted({key: value for key, value in self.config.items() if key != "compute"}),
            "id": self.id,
            **({"stopped_at": self.stopped_at} if self.search else {}),
        }

    def to_frame(self) -> "pd.DataFrame":
        """The curves that follow the stream, with a row for each period or stretch of batches."""
        import pandas as pd

        along_heldout = ("backward_", "forward_", "matrix")
        return pd.DataFrame(
            {name: v for name, v in self.curves.items() if not name.startswith(along_heldout)}
        )

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "Result":
        document = dict.fromkeys(_OPTIONAL) | document | {"_saved": {}}
        try:
            return cls(**{field.name: document[field.name] for field in dataclasses.fields(cls)})
        except KeyError as error:
            raise InputError(f"This is not a run's result: it has no {error} field.") from None
