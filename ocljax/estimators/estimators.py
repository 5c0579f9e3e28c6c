"""`OnlineClassifier` and `OnlineRegressor`. They follow scikit-learn, and do not need it."""

import io
import json
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import safetensors.numpy

from ocljax.config.overrides import override
from ocljax.config.schema import Config
from ocljax.core.errors import InputError
from ocljax.core.metrics import METRICS
from ocljax.data.dataset import SCALING_ROWS
from ocljax.data.encode.encoder import Encoder
from ocljax.estimators.arguments import as_frame, as_labels, as_weights, checked_config
from ocljax.estimators.table_model import TableModel
from ocljax.live.intake.sources import frame_of_pandas
from ocljax.live.storage.network import probabilities_of
from ocljax.storage.arrays import under
from ocljax.storage.files import write_whole

FORMAT = 1
"""The version of a saved estimator's file format."""

_FEWEST_ROWS, _REFITTED_AT = 20, 4
_LABEL, _WEIGHT, _CALL = "ocljax label", "ocljax weight", "ocljax call"


class _Estimator:
    _task: str

    def __init__(self, **config: Any) -> None:
        self._params = config
        self._reset()

    def _reset(self) -> None:
        self._model: TableModel | None = None
        self._columns: list[str] | None = None
        self._classes: list[Any] = []
        # Buffer all rows until there are enough to fit the final encoding.
        self._early: pd.DataFrame | None = None
        self._fitted_on = 0

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The config's sections, as they were given."""
        return dict(self._params)

    def set_params(self, **params: Any) -> Self:
        """Set sections, or settings such as `optimizer__lr`. What was learned is forgotten."""
        self._params = override(self._params, {k.replace("__", "."): v for k, v in params.items()})
        self._reset()
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Start afresh, from a model that is trained on these rows as a backtest's warm-up is."""
        fresh = type(self)(**self._params)
        rows, labels, weights = fresh._read(X, y, sample_weight, None)
        fresh._model = fresh._fitted(rows, labels, weights, is_warmup=True)
        vars(self).update(vars(fresh))
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Learn from the stream's next rows, a step for every `batch_size` of them.

        Args:
            classes: Every class that may occur. If omitted, the first 256 rows must include all.
        """
        before = dict(vars(self))
        try:
            self._learn(*self._read(X, y, sample_weight, classes))
        except BaseException:
            vars(self).update(before)
            raise
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, from which `load` resumes exactly."""
        write_whole(Path(path).expanduser(), self._to_bytes(with_config=True))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            content = Path(path).expanduser().read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        (estimator := cls())._restore(content, str(path))
        return estimator

    def __getstate__(self) -> tuple[dict[str, Any], bytes]:
        return self._params, self._to_bytes(with_config=False)

    def __setstate__(self, state: tuple[dict[str, Any], bytes]) -> None:
        self._params = state[0]
        self._restore(state[1], "The copy")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._params.items())})"

    def __sklearn_is_fitted__(self) -> bool:
        return self._columns is not None

    def __sklearn_tags__(self) -> Any:
        from sklearn import utils

        own = {"classifier_tags": utils.ClassifierTags(), "estimator_type": "classifier"}
        if self._task == "regression":
            own = {"regressor_tags": utils.RegressorTags(), "estimator_type": "regressor"}
        inputs = utils.InputTags(allow_nan=True, string=True, categorical=True, sparse=True)
        return utils.Tags(target_tags=utils.TargetTags(required=True), input_tags=inputs, **own)

    @property
    def n_features_in_(self) -> int:
        if self._columns is None:
            raise AttributeError("n_features_in_")
        return len(self._columns)

    def _config(self) -> Config:
        return checked_config(self._params, self._task)

    def _read(
        self, x: Any, y: Any, weights: Any, classes: Any
    ) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        rows = as_frame(x, self._columns)
        labels, self._columns = as_labels(y, len(rows), self._task), list(rows.columns)
        if self._task == "classification":
            self._meet([*([] if classes is None else classes), *labels[~pd.isna(labels)]])
        return rows, labels, as_weights(weights, len(rows))

    def _meet(self, labels: list[Any]) -> None:
        if not (new := set(labels).difference(self._classes)):
            return
        if self._model and self._early is None:
            raise InputError(
                f"y holds the class {new.pop()!r}, which the model does not have. List all the "
                "classes in the first call, as partial_fit(X, y, classes=[...])."
            )
        try:
            self._classes = np.unique(np.array([*self._classes, *new], object)).tolist()
        except TypeError:
            raise InputError("y mixes text and numbers. Give all its classes one type.") from None
        self._classes = [getattr(name, "item", lambda name=name: name)() for name in self._classes]
        self._model, self._fitted_on = None, 0

    def _numbers(self, labels: np.ndarray) -> np.ndarray:
        """Class numbers or targets, with NaN for no label."""
        if self._task == "regression":
            return labels.astype(float)
        number_of = {name: number for number, name in enumerate(self._classes)}
        return np.array([number_of.get(label, np.nan) for label in labels], float)

    def _names(self) -> tuple[str, ...] | None:
        return tuple(map(str, self._classes)) if self._task == "classification" else None

    def _fitted(
        self, rows: pd.DataFrame, labels: np.ndarray, weights: np.ndarray, is_warmup: bool
    ) -> TableModel:
        if self._task == "classification" and len(self._classes) < 2:
            raise InputError("y holds fewer than two classes. Give more rows, or list the classes.")
        given = frame_of_pandas(rows), self._numbers(labels), weights, self._names()
        return TableModel.fitted(self._config(), *given, is_warmup)

    def _learn(self, rows: pd.DataFrame, labels: np.ndarray, weights: np.ndarray) -> None:
        if self._model:
            self._model = self._model.after(frame_of_pandas(rows), self._numbers(labels), weights)
            if self._early is None:
                return
        count = 0 if self._early is None else len(self._early)
        rows = rows.assign(**{_LABEL: labels, _WEIGHT: weights, _CALL: count})
        self._early = pd.concat([self._early, rows], ignore_index=True)
        warmup = self._config().protocol["warmup"]
        if len(self._early) >= (warmup or SCALING_ROWS) and self._can_learn():
            self._catch_up(warmup or SCALING_ROWS)
            self._early = None

    def _can_learn(self) -> bool:
        assert self._early is not None
        has_classes = self._task == "regression" or len(self._classes) > 1
        return has_classes and self._early[_WEIGHT][self._early[_LABEL].notna()].any()

    def _catch_up(self, count: int) -> None:
        """Fit on the first `count` buffered rows, then replay the rows not yet learned, by call."""

        def parts(rows: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
            return rows[self._columns], rows[_LABEL].to_numpy(), rows[_WEIGHT].to_numpy()

        assert self._early is not None
        # A regression needs some targets ahead of time, for their scale.
        is_warmup = self._task == "regression" or bool(self._config().protocol["warmup"])
        if not self._early[:count].dropna(subset=_LABEL)[_WEIGHT].any():
            count = len(self._early)
        model = self._fitted(*parts(self._early[:count]), is_warmup)
        for _, call in self._early[count * is_warmup :].groupby(_CALL):
            rows, labels, weights = parts(call)
            model = model.after(frame_of_pandas(rows), self._numbers(labels), weights)
        self._model, self._fitted_on = model, count

    def _outputs(self, x: Any) -> np.ndarray:
        if self._columns is None:
            raise InputError(
                f"This {type(self).__name__} has seen no rows. Call fit or partial_fit."
            )
        rows = as_frame(x, self._columns)
        if (early := self._early) is not None:
            is_due = len(early) >= max(_FEWEST_ROWS, _REFITTED_AT * self._fitted_on)
            if is_due and self._can_learn():
                self._catch_up(len(early))
            if not self._model:
                return np.tile(self._guess(self._numbers(early[_LABEL].to_numpy())), (len(rows), 1))
        assert self._model
        return self._model.outputs(frame_of_pandas(rows))

    def _guess(self, y: np.ndarray) -> np.ndarray:
        y = y[~np.isnan(y)]
        if self._task == "regression":
            return np.array([y.mean() if len(y) else 0])
        if not self._classes:
            raise InputError("This OnlineClassifier has seen no label. Give some to partial_fit.")
        return np.log(np.bincount(y.astype(int), minlength=len(self._classes)) + 1)

    def _to_bytes(self, with_config: bool) -> bytes:
        arrays = {f"model/{k}": x for k, x in self._model.arrays().items()} if self._model else {}
        facts = {"format": FORMAT, "task": self._task, "columns": self._columns}
        facts |= {"classes": self._classes, "fitted_on": self._fitted_on}
        facts |= {"encoder": self._model and self._model.encoder.to_dict()}
        facts |= {"config": self._config().to_dict()} if with_config else {}
        if self._early is not None:
            arrays["early"] = np.frombuffer(self._early.to_parquet(), np.uint8)
        arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        return safetensors.numpy.save({k: np.asarray(x, order="C") for k, x in arrays.items()})

    def _restore(self, content: bytes, name: str) -> None:
        try:
            arrays = safetensors.numpy.load(content)
            facts = json.loads(arrays["facts"].tobytes())
        except (safetensors.SafetensorError, KeyError, ValueError):
            raise InputError(f"{name} is damaged, or is no saved estimator.") from None
        if facts["format"] > FORMAT:
            raise InputError(f"{name} is from a newer ocljax. Upgrade ocljax.")
        if facts["task"] != self._task:
            raise InputError(f"{name} holds a {facts['task']}. Load it with the other estimator.")
        self._reset()
        self._params = facts.get("config", self._params)
        self._columns, self._classes = facts["columns"], facts["classes"]
        self._fitted_on = facts["fitted_on"]
        if "early" in arrays:
            self._early = pd.read_parquet(io.BytesIO(arrays["early"].tobytes()))
        if facts["encoder"]:
            given = self._config(), Encoder.from_dict(facts["encoder"]), self._names()
            self._model = TableModel.restored(*given, under("model/", arrays))


class OnlineClassifier(_Estimator):
    """A classifier that learns from a stream, as the real-time protocol does.

    >>> model = OnlineClassifier().partial_fit([[0.1], [0.9], [0.8]], ["low", "high", "high"])
    >>> model.predict([[0.7]]).tolist()
    ['high']

    Args:
        config: Sections of a config, such as `model`, `method`, `optimizer` and `data`. By default
            it is `tabular` under `er`.
    """

    _task = "classification"

    @property
    def classes_(self) -> np.ndarray:
        if self._columns is None:
            raise AttributeError("classes_")
        return np.array(self._classes)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return class probabilities, with a column for each of `classes_`."""
        return probabilities_of(self._outputs(X))

    def predict(self, X: Any) -> np.ndarray:
        numbers = self._outputs(X).argmax(1)
        return self.classes_[numbers]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        return float(np.average(self.predict(X) == np.ravel(y), weights=sample_weight))


class OnlineRegressor(_Estimator):
    """A regressor that learns from a stream, as the real-time protocol does.

    >>> OnlineRegressor().partial_fit([[0.1], [0.9]], [10, 20]).predict([[0.5]]).tolist()
    [15.0]

    Args:
        config: As for `OnlineClassifier`.
    """

    _task = "regression"

    def predict(self, X: Any) -> np.ndarray:
        return self._outputs(X)[:, 0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R²."""
        return METRICS["r2"](np.ravel(y), self.predict(X), sample_weight)
