"""`advise`: tune on the early periods, evaluate on the later ones, and write the advice."""

import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

import yaml

from ocljax.advice.backtests import Backtests
from ocljax.advice.choosing import choose
from ocljax.advice.page import write_page
from ocljax.advice.result import Advice
from ocljax.advice.trials import try_on_the_rest
from ocljax.config.loading import ConfigSource
from ocljax.core.errors import InputError
from ocljax.data.read.once import reading_once
from ocljax.runner import Callback
from ocljax.storage.files import AnyPath, as_path, write_json, write_whole
from ocljax.storage.locks import locked


def advise(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
) -> Advice:
    """Say whether to update a model, how, how often, and with how many labels.

    >>> print(advise("rides.csv", {"data.target": "demand"}, out="advice"))  # doctest: +SKIP

    Args:
        config: A dict, a bundled name, or the path of a YAML file or of the table itself.
        overrides: Values by dotted key, such as `{"data.period": "month"}`.
        out: A folder or URL for `best.yaml`, `advice.json` and `report.html`.
        callback: Receives a `Progress` after each chunk of work.

    Raises:
        InputError: The config or the data is wrong, or the stream is too short to judge.
    """
    started, folder = time.perf_counter(), None if out is None else as_path(out)
    with locked(folder) if folder else contextlib.nullcontext():
        if folder:
            _check_is_ours(folder)
        with reading_once():
            backtests = Backtests()
            chosen = choose(backtests, config, overrides or {}, callback)
            advice = try_on_the_rest(backtests, chosen, callback, started)
        if folder:
            write_json(folder / "advice.json", advice.to_dict())
            text = yaml.safe_dump(advice.config, sort_keys=False, allow_unicode=True)
            write_whole(folder / "best.yaml", text)
            write_page(folder, advice, chosen.search)
    return advice


def _check_is_ours(folder: AnyPath) -> None:
    """Refuse to overwrite files of a sweep, a live model or the user. Old advice is replaced."""
    for name in ("best.yaml", "report.html", "ocljax.json", "state.json"):
        if (folder / name).exists() and not (folder / "advice.json").exists():
            raise InputError(f"{folder} already holds another {name}. Choose another --out.")
