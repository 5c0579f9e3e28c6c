"""Checks that a stream suits a benchmark: it shifts, does so gradually, and causes forgetting."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ocljax.checks.probe import Probe, errors_by_chance
from ocljax.config.choices import plain
from ocljax.config.loading import ConfigSource, read_config
from ocljax.config.overrides import override
from ocljax.data.dataset import Dataset, Groups
from ocljax.runner import Runner, RunSpec, make_result, run_spec
from ocljax.streams.divergence import epsilon_kl

_STRETCHES = 4


def check(config: ConfigSource, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run the OOD, continuity and regression checks, with the config's model and initial recipe.

    Each has a `verdict` (pass, fail, unclear or skipped) and a `reason`.

    >>> check("bike-pds")["ood"]["verdict"]
    'pass'

    Args:
        config: A dict, the path of a YAML file, or the name of a bundled config.
        overrides: Values by dotted key, such as `{"method.name": "nbo"}`.
    """
    raw = override(read_config(config), overrides or {})
    spec = run_spec(raw, {"protocol.name": "pds", "method.name": "nbo"})
    dataset, probe = spec.data.dataset, Probe(spec)
    ood = _ood(probe, dataset.groups or _stretches(dataset))
    continuity = _continuity(probe, dataset, ood)
    regression = _regression(probe, spec)
    verdicts = [part["verdict"] for part in (ood, continuity, regression)]
    return plain(
        {
            "format": 1,
            "verdict": next((v for v in ("fail", "unclear") if v in verdicts), "pass"),
            "metric": str(probe.metric),
            "ood": ood,
            "continuity": continuity,
            "regression": regression,
            "divergence_of": f"the periods' mixes of {'groups' if dataset.groups else 'targets'}",
            "notes": dataset.notes,
        }
    )


def _periods(dataset: Dataset) -> list[np.ndarray]:
    split = dataset.split
    return [np.concatenate(parts) for parts in zip(split.train, split.heldout, strict=True)]


def _stretches(dataset: Dataset) -> Groups:
    """Group consecutive periods into a few blocks, for a stream that has no groups of its own."""
    periods, of_row, names = _periods(dataset), np.full(len(dataset.y), -1), []
    for number, run in enumerate(
        np.array_split(range(len(periods)), min(_STRETCHES, len(periods)))
    ):
        of_row[np.concatenate([periods[t] for t in run])] = number
        names.append(f"periods {run[0]}-{run[-1]}")
    return Groups(tuple(names), of_row)


def _ood(probe: Probe, groups: Groups) -> dict[str, Any]:
    gaps: list[dict[str, Any]] = []
    for number, name in enumerate(groups.names):
        inside = groups.of_row == number
        others = np.flatnonzero(~inside & (groups.of_row >= 0))
        gaps.append({"group": name, **probe.gap(others, np.flatnonzero(inside))})
    measured = [gap for gap in gaps if np.isfinite(gap["gap"])]
    if not measured:
        return {"verdict": "unclear", "reason": "No group has a defined score.", "gaps": gaps}
    clear = [
        g for g in measured if probe.is_clear(g["gap"], g["error"], g["validation"], len(gaps))
    ]
    worst = max(clear or measured, key=lambda gap: gap["gap"])
    found = f"A model that has not seen '{worst['group']}' loses {_with_error(worst)} on it"
    if clear:
        verdict, reason = "pass", "."
    elif probe.is_clear(worst["gap"], worst["error"], worst["validation"], 1):
        verdict = "unclear"
        reason = f", which may be chance among {len(gaps)} groups. More rows would tell."
    else:
        verdict, reason = "fail", ", and that is the largest gap: no shift stands out from noise."
    return {"verdict": verdict, "reason": found + reason, "largest": worst["gap"], "gaps": gaps}


def _continuity(probe: Probe, dataset: Dataset, ood: dict[str, Any]) -> dict[str, Any]:
    periods, kinds = _periods(dataset), _kinds(dataset)
    gaps: list[dict[str, Any]] = []
    for t, (now, then) in enumerate(itertools.pairwise(periods)):
        mixes = [
            np.bincount(k[k >= 0], minlength=kinds.max() + 1) for k in (kinds[now], kinds[then])
        ]
        divergence = epsilon_kl(mixes[0], mixes[1]) if all(mix.any() for mix in mixes) else np.nan
        gaps.append({"step": f"{t} to {t + 1}", **probe.gap(now, then), "divergence": divergence})
    measured = [gap for gap in gaps if np.isfinite(gap["gap"])]
    if ood["verdict"] != "pass" or not measured:
        reason = "There is no clear OOD gap to compare with" if measured else "No step has a score"
        return {"verdict": "unclear", "reason": f"{reason}.", "gaps": gaps}
    limit, margin = ood["largest"] / 2, errors_by_chance(len(measured))
    against = f"half the largest OOD gap is {limit:.3f}"
    if abrupt := [gap for gap in measured if gap["gap"] - margin * gap["error"] > limit]:
        worst = max(abrupt, key=lambda gap: gap["gap"])
        reason = f"Step {worst['step']} loses {_with_error(worst)}, and {against}."
        return {"verdict": "fail", "reason": reason, "gaps": gaps}
    errors = np.array([gap["error"] for gap in measured])
    mean = {
        "gap": np.mean([g["gap"] for g in measured]),
        "error": np.hypot.reduce(errors) / len(errors),
    }
    is_small = mean["gap"] + 2 * mean["error"] <= limit
    reason = f"A step loses {_with_error(mean)} on average, and {against}. "
    reason += "No step is clearly above that." if is_small else "Longer periods would tell more."
    return {"verdict": "pass" if is_small else "unclear", "reason": reason, "gaps": gaps}


def _kinds(dataset: Dataset) -> np.ndarray:
    """Each row's group, or else its class or its target's quintile; -1 if it has none."""
    if dataset.groups:
        return dataset.groups.of_row
    y = dataset.y
    kinds = y if dataset.classes else np.searchsorted(np.nanquantile(y, [0.2, 0.4, 0.6, 0.8]), y)
    return np.where(np.isnan(y), -1, kinds).astype(int)


def _regression(probe: Probe, spec: RunSpec) -> dict[str, Any]:
    split = spec.data.dataset.split
    if not len(split.regression_test):
        return {"verdict": "skipped", "reason": "There is none: set data.regression_set."}
    (result,) = map(make_result, Runner().train([spec]))
    curve = np.array(result.curves.get("reg", ()), float)
    if result.status != "ok" or len(curve) < 2 or not np.isfinite(curve).all():
        return {"verdict": "unclear", "reason": "NBO has no defined score on the regression set."}
    # Both ends of the drop are scores on these rows, so each has about this error.
    error = np.sqrt(2) * probe.score(probe.train(split.initial), split.regression_test)[1]
    worst = curve[1:][np.argmin(probe.sign * curve[1:])]
    drop = {"gap": probe.sign * (curve[0] - worst), "error": error}
    is_clear = probe.is_clear(drop["gap"], error, curve[0], len(curve) - 1)
    reason = (
        f"NBO goes from {curve[0]:.3f} to {worst:.3f} at its worst, a loss of {_with_error(drop)}"
        + ("." if is_clear else ", which is not clearly worse.")
    )
    return {"verdict": "pass" if is_clear else "fail", "reason": reason, **drop, "curve": curve}


def _with_error(gap: Mapping[str, Any]) -> str:
    return f"{gap['gap']:.3f} ± {gap['error']:.3f}"
