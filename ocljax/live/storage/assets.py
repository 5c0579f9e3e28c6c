"""Copies of the files that a config names, so that a state folder needs nothing outside it."""

import json
import pkgutil
import shutil
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from ocljax.config.choices import Choice
from ocljax.config.metrics import OwnMetric, read_metric, written
from ocljax.config.models import commit_of, files_source, is_adapted, revision_of
from ocljax.config.user_code import load_factory
from ocljax.core.errors import InputError
from ocljax.core.metrics import Metric
from ocljax.live.storage.folder import CONFIG, StateFolder
from ocljax.live.storage.settings import Overrides, Settings, adjusted, read_settings
from ocljax.models import hub
from ocljax.models.resolved import kept_name, resolved

# The rest of the section is in each version's encoder, or means nothing once a model is live.
_KEPT_OF_DATA = ("source", "target", "regression_set", "holdout", "seed", "skip_unreadable")
_MODEL_FOLDERS = _TEXT, _IMAGE = "model/text", "model/image"


def store_settings(folder: StateFolder, settings: Settings) -> None:
    """Keep the config in the folder, with every path in it relative to the folder."""

    def copy_code(file: str) -> str:
        name = f"code/{len(folder.state.files)}/{PurePath(file).name}"
        folder.add(name, Path(file).expanduser().read_bytes())
        return name

    raw = settings.to_dict()
    raw = _with_all_code_at(raw, copy_code)
    if _is_declared(metric := settings.config.metric) and not _is_declared(
        read_metric(written(metric))
    ):
        raise InputError(
            f"A later job would not know the settings of the Metric {metric}. Assign it to a name "
            "at the top level of a file, and give path/to/file.py:name."
        )
    data = raw["data"]
    raw["data"] = {key: data[key] for key in _KEPT_OF_DATA} | {"path": PurePath(data["path"]).name}
    raw["data"] |= {} if data["positive"] is None else {"positive": data["positive"]}
    # The next machine may have other devices.
    raw["compute"] |= {"devices": None, "memory_gb": None}
    model = raw["model"]
    if commit := commit_of(settings.config.model):
        model["revision"] = commit
    if named := files_source(settings.config.model):
        model[named[0]] = _copy_model_files(folder, settings.config.model, named[1])
    elif model.get("weights") and not settings.config.model.user_code():
        model["weights"] = None
    folder.state = folder.state.but(config=raw)
    # `state.json` has this too, but may have to be rebuilt.
    folder.add(CONFIG, json.dumps({"format": folder.state.format, "config": raw}).encode())


def stored_settings(folder: StateFolder, overrides: Overrides = None) -> Settings:
    stored = _with_all_code_at(folder.state.config, lambda name: str(folder.file(name)))
    raw = adjusted(_as_it_began(stored), overrides)
    for setting in ("weights", "tokenizer"):
        if (place := raw["model"].get(setting)) in _MODEL_FOLDERS:
            for name in folder.state.files:
                if name.startswith(place):
                    folder.file(name)
            raw["model"][setting] = str(folder.path / place)
    return read_settings(raw)


def _as_it_began(raw: dict[str, Any]) -> dict[str, Any]:
    """Fill in settings that a `tabular` config from before format 4 lacks, with the old values."""

    def unpaced(method: dict[str, Any]) -> dict[str, Any]:
        base = {"base": unpaced(method["base"])} if isinstance(method.get("base"), dict) else {}
        return method | base | ({"pace": None} if method["name"] == "er-history" else {})

    if raw["model"]["name"] != "tabular" or "members" in raw["model"]:
        return raw
    return raw | {
        "model": raw["model"] | {"members": 1, "output_gain": 1},
        "method": unpaced(raw["method"]),
        "optimizer": {"warmup": 0} | raw["optimizer"],
    }


def _copy_model_files(folder: StateFolder, model: Choice, source: str) -> str:
    """Copy a model's config and tokenizer, and its base weights if versions hold only adapters."""
    place, revision = _TEXT if model.entry.tokenizer else _IMAGE, revision_of(model)
    files = pkgutil.resolve_name(model.entry.files)(source, revision)
    if is_adapted(model):
        if model["weights"] is None or model.get("pretrained") is False:
            raise InputError("A live model's adapters need pretrained weights. Remove model.lora.")
        files |= hub.tensor_files(source, revision)
        if hub.TENSORS not in files:
            files[hub.SHARDS] = hub.resolve(source, hub.SHARDS, revision)
    for name, file in files.items():
        with file.open("rb") as original, folder.adding(f"{place}/{name}") as copy:
            shutil.copyfileobj(original, copy)
    # A model of the user's has only a tokenizer, whose config may be of any architecture.
    parts = [
        "tokenizer" if model.entry.tokenizer else "images",
        *["config"] * (not model.user_code()),
    ]
    for part in parts:
        if found := resolved(part, source, revision):
            folder.add(f"{place}/{kept_name(part)}", json.dumps(found).encode())
    return place


def _is_declared(metric: Metric | None) -> bool:
    return isinstance(metric, OwnMetric) and metric.is_declared


def _with_all_code_at(raw: dict[str, Any], moved: Callable[[str], str]) -> dict[str, Any]:
    sections = (key for key in ("model", "method", "optimizer", "loss") if raw.get(key))
    raw = raw | {key: _with_code_at(raw[key], moved) for key in sections}
    raw["initial"] = raw["initial"] | {
        "optimizer": _with_code_at(raw["initial"]["optimizer"], moved)
    }
    if raw.get("metric"):
        raw["metric"] = _with_code_at({"name": raw["metric"]}, moved)["name"]
    return raw


def _with_code_at(section: dict[str, Any], moved: Callable[[str], str]) -> dict[str, Any]:
    """A copy of a section, and of any method within it, with each `file.py` at `moved(file)`."""
    section = {
        key: _with_code_at(value, moved) if isinstance(value, dict) and "name" in value else value
        for key, value in section.items()
    }
    where, _, factory = str(section["name"]).rpartition(":")
    if where.endswith(".py"):
        section["name"] = f"{moved(where)}:{factory}"
    elif where == "__main__" or (where and not factory.isidentifier()):
        raise InputError(
            f"A later job could not import {section['name']}. Define it at the top level of a "
            "file, and name it as path/to/file.py:factory."
        )
    elif where:
        load_factory(section["name"])
    return section
