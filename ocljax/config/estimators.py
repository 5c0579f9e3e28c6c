"""`method: retrain`: its settings, and the scikit-learn-style estimator that it names."""

import copy
import functools
import importlib.util
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

from pydantic import PlainValidator

from ocljax.config.user_code import load_factory, name_of, source_fingerprint
from ocljax.core.errors import InputError
from ocljax.core.settings import Size
from ocljax.storage.cache import fingerprint_of

_PACKAGES = {"sklearn": "scikit-learn"} | {n: n for n in ("lightgbm", "xgboost", "catboost")}
_LONGEST_NAME = 80


@dataclass(frozen=True, eq=False)
class Estimator:
    """A user's estimator. `source` is a class, a factory function, or an instance to clone."""

    name: str
    source: Any

    def __str__(self) -> str:
        return self.name

    def new(self, params: Mapping[str, Any], seed: int) -> Any:
        """Make an unfitted estimator, with `seed` for any `random_state` that is None."""
        try:
            if hasattr(self.source, "fit") and not isinstance(self.source, type):
                made = _unfitted(self.source)
                made = made.set_params(**params) if params else made
            else:
                made = self.source(**copy.deepcopy(params))
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{self} cannot be made: {error}. Check method.params.") from None
        if not (hasattr(made, "fit") and hasattr(made, "predict")):
            raise InputError(
                f"{self} is no estimator, as it lacks fit or predict. Set method.estimator to one, "
                "such as sklearn.ensemble:HistGradientBoostingClassifier."
            )
        if hasattr(made, "set_params"):
            own = made.get_params()
            unset = {k: seed for k, v in own.items() if k.endswith("random_state") and v is None}
            # LightGBM would print several lines at every fit.
            is_loud = type(made).__module__.startswith("lightgbm") and "verbosity" not in own
            made.set_params(**unset, **({"verbose": own.get("verbose", -1)} if is_loud else {}))
        return made

    def content(self, params: Mapping[str, Any]) -> str:
        """A fingerprint of all its parameters, and of the files that define it."""
        made = self.new(params, 0)
        return fingerprint_of(_spelled(made), *map(source_fingerprint, (self.source, type(made))))


def _unfitted(estimator: Any) -> Any:
    if not (hasattr(estimator, "get_params") and importlib.util.find_spec("sklearn")):
        return copy.deepcopy(estimator)
    from sklearn.base import clone

    return clone(estimator)


def _spelled(value: Any) -> str:
    """A `repr` that is the same in every process and, unlike scikit-learn's, never truncated."""
    if inspect.isroutine(value) or isinstance(value, type):
        return name_of(value)
    if hasattr(value, "fit"):
        own = value.get_params(deep=False) if hasattr(value, "get_params") else vars(value)
        return name_of(value) + _spelled(sorted(own.items()))
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_spelled, value))})"
    return re.sub(
        " at 0x[0-9a-f]+", "", repr(value.tolist() if hasattr(value, "tolist") else value)
    )


def _read_estimator(given: Any) -> Estimator:
    if isinstance(given, str):
        if ":" not in given:
            raise ValueError("should be module:name, such as lightgbm:LGBMRegressor")
        package = re.split("[.:]", given)[0]
        if package in _PACKAGES and not importlib.util.find_spec(package):
            raise ValueError(f"needs its package: pip install {_PACKAGES[package]}")
        try:
            return Estimator(given, load_factory(given))
        except InputError as error:
            raise ValueError(f"cannot be loaded. {str(error).rstrip('.')}") from None
    if isinstance(given, type) or inspect.isfunction(given) or isinstance(given, functools.partial):
        if "<" not in getattr(given, "__qualname__", "<"):
            return Estimator(name_of(given), given)
        # A lambda or a closure has no name of its own, so use the estimator that it makes.
        given = given()
    if not hasattr(given, "fit"):
        raise ValueError("should be an estimator, its class, or module:name")
    text = repr(given)
    if len(text) > _LONGEST_NAME or re.search("[\n<:]", text):
        text = f"{type(given).__name__} {fingerprint_of(_spelled(given))[:6]}"
    return Estimator(text, given)


def retrain(
    estimator: Annotated[Any, PlainValidator(_read_estimator)],
    window: Size | None = None,
    params: dict[str, Any] | None = None,
    frame: bool = False,
) -> NoReturn:
    """Refit a scikit-learn-style estimator each period, on all history or the last `window`.

    With `frame` the estimator gets a data frame, with categorical and calendar columns. The runner
    fits it on the host. It has no update rule, so calling this function raises.
    """
    raise InputError(
        "retrain refits a whole estimator and has no update rule, so it only works as the method "
        "of a run or a sweep: it cannot be wrapped, go live, or have its cost measured. Choose "
        "another method.name here, such as er-fifo."
    )
