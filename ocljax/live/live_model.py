"""A model that is kept current, batch by batch, in a folder."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from ocljax.config.loading import ConfigSource, read_config
from ocljax.config.overrides import override
from ocljax.core.errors import InputError
from ocljax.core.settings import Count, Setting
from ocljax.live.first_version import make_first_version
from ocljax.live.intake.late_labels import take_labels
from ocljax.live.intake.rows import take_rows
from ocljax.live.intake.sources import Source
from ocljax.live.serving.current import Serving
from ocljax.live.serving.monitoring import monitored
from ocljax.live.serving.scores import scored_history
from ocljax.live.storage.assets import stored_settings
from ocljax.live.storage.folder import creating, read_folder
from ocljax.live.storage.records import Event, Monitored, StoredBatch
from ocljax.live.storage.recovery import recover
from ocljax.live.storage.settings import Overrides, read_settings
from ocljax.live.storage.upkeep import changing, prune
from ocljax.live.updating import learn
from ocljax.runner import Callback


class LiveModel:
    """The live model in the folder `state`. Several threads may predict with one at once.

    A `source` is a file, a glob, a folder, a pandas data frame, a dict or a list of dicts.
    `overrides` are settings by dotted key, such as `{"live.gate": False}`, and hold for that call
    alone.

    Args:
        pinned: Whether `predict` and `monitor` keep to the version that serves now, until
            `refresh`. Otherwise every call uses the one that serves at that moment.

    Raises:
        InputError: The input is wrong, or another job is writing. The folder is unchanged.
    """

    def __init__(self, state: str | os.PathLike[str], *, pinned: bool = False) -> None:
        self.path = _local(state)
        self._serving = Serving(self.path, pinned)

    @classmethod
    def init(
        cls,
        config: ConfigSource,
        state: str | os.PathLike[str],
        overrides: Overrides = None,
        *,
        callback: Callback | None = None,
    ) -> "LiveModel":
        """Train version 0 on all of the config's data, in a new or empty folder."""
        settings = read_settings(override(read_config(config), overrides or {}))
        with creating(_local(state)) as folder:
            make_first_version(folder, settings, callback)
        return cls(state)

    @staticmethod
    def recover(state: str | os.PathLike[str], config: ConfigSource | None = None) -> list[str]:
        """Write a damaged `state.json` anew, and say in sentences what was done.

        Args:
            config: What `init` was given. Needed only if the folder has lost its config too.
        """
        return recover(_local(state), config)

    @property
    def version(self) -> int:
        """The version that `predict` uses."""
        return self._serving.folder().state.serving

    def refresh(self) -> int:
        """Move a pinned model to the version that serves now, and give its number."""
        return self._serving.refresh().state.serving

    def predict(self, source: Source, overrides: Overrides = None) -> pd.DataFrame:
        """Return a row for each input row: any id, the `prediction`, and class probabilities.

        `attrs` has the `version`, any `alarms` about the rows, and `notes`, which include the
        alarms' messages.
        """
        return self._serving.predictor(overrides).predict(source)

    def predict_json(
        self, body: str | bytes, *, images: str | os.PathLike[str] | None = None
    ) -> dict[str, Any]:
        """`predict` for a server: from a request's body to a dict that `json.dumps` takes.

        The body is a row or a list of rows, and is never taken for a path. The answer has `rows`,
        `version`, `notes` and `alarms`.

        Args:
            images: For an image model, the one folder whose files a row may name.
        """
        return self._serving.predictor(None).predict_json(
            body, None if images is None else Path(images)
        )

    def monitor(self, source: Source, overrides: Overrides = None) -> Monitored:
        """Check a batch without its labels, and estimate a classifier's accuracy on it."""
        return monitored(self._serving.predictor(overrides), source)

    def update(
        self, source: Source, overrides: Overrides = None, *, callback: Callback | None = None
    ) -> Event:
        """Score a batch, learn from it, and promote the result if it passes the gate."""
        with changing(self.path) as folder:
            settings = stored_settings(folder, overrides)
            batches, notes = take_rows(folder, settings, source)
            return learn(folder, settings, "update", batches, notes, callback)

    def label(
        self, source: Source, overrides: Overrides = None, *, callback: Callback | None = None
    ) -> Event:
        """Add labels to earlier batches' rows by id, and learn from them through the gate."""
        with changing(self.path) as folder:
            settings = stored_settings(folder, overrides)
            batch, notes = take_labels(folder, settings, source)
            if batch:
                return learn(folder, settings, "label", [batch], notes, callback)
            serving = folder.state.serving
            return Event(action="label", status="duplicate", version=serving, notes=tuple(notes))

    def accept(
        self, batch: int, overrides: Overrides = None, *, callback: Callback | None = None
    ) -> Event:
        """Learn from a quarantined batch, and promote the result whatever its scores."""
        with changing(self.path) as folder:
            if not 0 <= batch < len(folder.state.batches):
                raise InputError(f"There is no batch {batch}. `ocljax history` lists them.")
            settings = stored_settings(folder, overrides)
            return learn(folder, settings, "accept", [folder.state.batches[batch]], [], callback)

    def rollback(self, version: int | None = None) -> Event:
        """Serve another version: by default, the one that the serving version came from."""
        with changing(self.path) as folder:
            state = folder.state
            version = folder.version().parent if version is None else version
            if version is None:
                raise InputError("Version 0 is serving, and there is none before it.")
            if not 0 <= version < state.versions:
                raise InputError(f"There is no version {version}. `ocljax history` lists them.")
            if not folder.has_weights(version):
                raise InputError(f"Version {version} has been pruned. Choose a later one, or 0.")
            for name in ("version.json", "weights.safetensors", "method.safetensors"):
                folder.file(f"versions/{version}/{name}")
            return folder.commit(Event(action="rollback", status="rolled_back", version=version))

    def prune(self, keep: int = 5) -> list[int]:
        """Remove the weights of all but the latest `keep` versions, and give their numbers.

        Version 0 stays, as do the serving version and those that its next update needs.
        """
        keep = Setting("keep", Count, 5).validate(keep, "keep")
        with changing(self.path) as folder:
            return prune(folder, keep)

    def history(self) -> list[Event]:
        """What has been done to the folder, oldest first, with each update's `served` scores."""
        return scored_history(read_folder(self.path))

    def quarantined(self) -> list[StoredBatch]:
        """The stored batches that the serving version has not learned: held or rolled back."""
        folder = read_folder(self.path)
        version = folder.version()
        return [batch for batch in folder.state.batches if not version.has_learned(batch.number)]


def _local(state: str | os.PathLike[str]) -> Path:
    if "://" in str(state):
        raise InputError(f"A live model needs a local or mounted folder, not the URL {state}.")
    return Path(state).expanduser().absolute()
