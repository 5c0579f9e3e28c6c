"""What a comparison shows, in plain sentences."""

from collections import Counter

import numpy as np

from ocljax.report.comparison import (
    Comparison,
    complexity_of,
    compromise,
    curve_over_seeds,
    is_frozen,
    method_of,
    over_seeds,
    same_start,
)
from ocljax.report.scale import Scale, duration
from ocljax.results.leaderboard import Spread, Standing


def findings(comparison: Comparison) -> list[str]:
    """A short paragraph for each question that the runs can answer."""
    if not comparison.ranked:
        paragraphs = [_diverged(comparison), _nothing_ranked(comparison), _oracle(comparison)]
    elif comparison.by_task:
        paragraphs = [_tasks(comparison), _least_forgetting(comparison), _diverged(comparison)]
    else:
        paragraphs = [
            _decay(comparison),
            _sentences(_best(comparison), _lead(comparison), _gain(comparison)),
            _forgetting(comparison),
            _compute(comparison),
            _sentences(_blind(comparison), _oracle(comparison)),
            _diverged(comparison),
        ]
    paragraphs.append(_stopped(comparison))
    return [paragraph for paragraph in paragraphs if paragraph]


def _sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _difference(scale: Scale, one: Spread, other: Spread) -> str:
    """A phrase such as `1.3 points better than`, to be followed by the other setting's name."""
    gain = scale.sign * (one.mean - other.mean)
    if not gain:
        return "the same as"
    return f"{scale.gap(gain, one.mean)} {'better' if gain > 0 else 'worse'} than"


def _decay(comparison: Comparison) -> str:
    frozen, scale = comparison.frozen, comparison.scale
    if frozen is None:
        if not comparison.by_period or any(map(is_frozen, comparison.standings)):
            return ""
        return (
            "There is no frozen model here, so these results do not say what never updating "
            "costs. Sweep with fbo among the methods to find out."
        )
    curve = curve_over_seeds(frozen, "online")
    if not comparison.by_period or curve is None:
        return ""
    scores, periods = curve[0], frozen.runs[0].curves["period"]
    first, *later = np.flatnonzero(~np.isnan(scores))
    if not later:
        return ""
    worst = int(np.nanargmin(scale.sign * scores))
    start = f"{scale.score(scores[first])} in period {periods[first]}"
    average = f"It averages {scale.score(frozen.metrics['avg_online'].mean)}."
    if worst == first:
        return (
            f"The frozen model ({frozen.label}) does not decay: its {scale.name} is never worse "
            f"than the {start}. {average}"
        )
    return (
        f"Never updated, the model ({frozen.label}) gets worse by as much as "
        f"{scale.gap(scores[first] - scores[worst], scores[first])}: its {scale.name} goes from "
        f"{start} to {scale.score(scores[worst])} in period {periods[worst]}. {average}"
    )


def _best(comparison: Comparison) -> str:
    best, scale = comparison.ranked[0], comparison.scale
    name = f"The frozen model ({best.label})" if is_frozen(best) else best.label
    score = scale.score(best.metrics["avg_online"].mean)
    if len(comparison.ranked) == 1:
        return f"{name} has an average online {scale.name} of {score}."
    if not comparison.select_on:
        return f"{name} ranks first, with an average online {scale.name} of {score}."
    rest = best.metrics.get("online_rest")
    return (
        f"{name} ranks first on the first {comparison.select_on:.0%} of the stream. Its online "
        f"{scale.name} is {scale.score(best.metrics['online_first'].mean)} there"
        + (f" and {scale.score(rest.mean)} on the rest." if rest else ".")
    )


def _lead(comparison: Comparison) -> str:
    """Describe the winner's lead. With `select_on`, use the part not used for selection."""
    key, scale = "online_rest" if comparison.select_on else "avg_online", comparison.scale
    best, *others = comparison.ranked
    others = [standing for standing in others if key in standing.metrics]
    if not others or key not in best.metrics:
        return ""
    others.sort(key=lambda standing: -scale.sign * standing.metrics[key].mean)
    opening = "On the rest it is" if comparison.select_on else "That is"
    said = f"{opening} {_verdict(comparison, key, best, others[0])}."
    # After tuning, the runner-up is often the same method, so also compare with the next method.
    rival = next((s for s in others if method_of(s) != method_of(best)), others[0])
    if rival is not others[0] and not is_frozen(rival):
        said += f" Beside the next method, it is {_verdict(comparison, key, best, rival)}."
    return said


def _verdict(comparison: Comparison, key: str, best: Standing, rival: Standing) -> str:
    scale, ours, theirs = comparison.scale, best.metrics[key], rival.metrics[key]
    said, found = (
        f"{_difference(scale, ours, theirs)} {rival.label}",
        comparison.difference(ours, theirs),
    )
    if found.pairs < 2:
        return f"{said}, but one seed cannot tell a real difference from chance"
    low, high = sorted(scale.sign * end for end in (found.low, found.high))
    allowing = f", allowing for {comparison.rivals:,} comparisons" * (comparison.rivals > 1)
    ends = " to ".join("−" * (end < 0) + scale.number(abs(end), ours.mean) for end in (low, high))
    interval = f"95% interval over paired seeds{allowing}: {ends}" + " points" * scale.is_share
    if not found.is_clear:
        return f"{said} ({interval}), so these runs do not tell the two apart"
    if high < 0:
        return f"{said} ({interval}), so the early choice does not hold up"
    return f"{said} ({interval}), which is a clear lead"


def _tasks(comparison: Comparison) -> str:
    (best, *others), scale = comparison.ranked, comparison.scale
    final, lost = (best.metrics[name].mean for name in ("final_accuracy", "forgetting"))
    return _sentences(
        f"{best.label} {'ranks first, with' if others else 'has'} a final accuracy of "
        f"{scale.score(final)} over {len(best.runs[0].data['tasks'])} tasks.",
        f"That is {_verdict(comparison, 'final_accuracy', best, others[0])}." if others else "",
        f"The earlier tasks end {scale.gap(lost)} {'below' if lost >= 0 else 'above'} their best.",
    )


def _least_forgetting(comparison: Comparison) -> str:
    learners, scale = [s for s in comparison.ranked if not is_frozen(s)], comparison.scale
    least = min(learners, key=lambda s: s.metrics["forgetting"].mean, default=None)
    if least is None or least is comparison.ranked[0]:
        return ""
    return (
        f"{least.label} forgets least, {scale.number(least.metrics['forgetting'].mean)} points, "
        f"and ends at {scale.score(least.metrics['final_accuracy'].mean)}."
    )


def _gain(comparison: Comparison) -> str:
    best, frozen = comparison.ranked[0], comparison.frozen
    if frozen is None or is_frozen(best) or not same_start(best, frozen):
        return ""
    if frozen is comparison.ranked[1] and not comparison.select_on:
        return ""
    ours, theirs = best.metrics["avg_online"], frozen.metrics["avg_online"]
    doubt = ", which may be chance" * comparison.is_in_doubt(ours, theirs)
    difference = _difference(comparison.scale, ours, theirs)
    return f"Over the whole stream it scores {difference} the frozen model{doubt}."


def _forgetting(comparison: Comparison) -> str:
    best, scale = comparison.ranked[0], comparison.scale
    if is_frozen(best):
        return ""
    if "final_reg" in best.metrics:
        score = scale.score(best.metrics["final_reg"].mean)
        return f"On the regression set, {best.label} ends at {score}."
    curve = curve_over_seeds(best, "reg")
    if "worst_reg" not in best.metrics or curve is None:
        expected = comparison.by_period
        return "There is no regression-set score, so forgetting is not measured." * expected
    # Period 1 scores the initial model, so the curve starts before anything could be forgotten.
    start, worst = curve[0][0], best.metrics["worst_reg"].mean
    if np.isnan(start):
        said = f"On the regression set, {best.label} scores {scale.score(worst)} at its worst."
    elif np.isclose(start, worst, rtol=1e-6, atol=0):
        said = (
            f"{best.label} does not forget: on the regression set it is never worse than the "
            f"{scale.score(start)} it starts with."
        )
    else:
        said = (
            f"{best.label} forgets: on the regression set its {scale.name} goes from "
            f"{scale.score(start)} to {scale.score(worst)} at its worst, a loss of "
            f"{scale.gap(start - worst, worst)}."
        )
    if safer := compromise(comparison):
        online = scale.score(safer.metrics["avg_online"].mean)
        said += (
            f" If that set matters, consider {safer.label}: it scores "
            f"{scale.score(safer.metrics['worst_reg'].mean)} there at its worst, and {online} "
            "online."
        )
    return said


def _compute(comparison: Comparison) -> str:
    best = comparison.ranked[0]
    if is_frozen(best):
        return ""
    if comparison.by_period:
        chosen = [standing for standing in (best, compromise(comparison)) if standing]
        shared = any(run.seconds.get("shared_by", 1) > 1 for s in chosen for run in s.runs)
        caveat = "Times are a share of programs that trained several runs at once." * shared
        return _sentences(*map(_training, chosen), caveat)
    learners = [standing for standing in comparison.ranked if not is_frozen(standing)]
    slowest = max(learners, key=complexity_of)
    if complexity_of(slowest) == complexity_of(best):
        return f"{_pace(best)}."
    score = comparison.scale.score(slowest.metrics["avg_online"].mean)
    return f"{_pace(best)}. {_pace(slowest)}, and scores {score}."


def _count(standing: Standing, name: str) -> str:
    spread = over_seeds(standing, lambda run: run.counts[name])
    return f"{spread.mean if spread else 0:,.0f}"


def _training(standing: Standing) -> str:
    seconds = duration(standing.metrics["avg_time"].mean)
    return (
        f"{standing.label} trains for {seconds} s a period, "
        f"in {_count(standing, 'updates')} updates over the stream."
    )


def _pace(standing: Standing) -> str:
    exact = (standing.runs[0].complexity or {}).get("exact", "1")
    return (
        f"At complexity {exact}, {standing.label} trains on {_count(standing, 'trained_batches')} "
        f"of {_count(standing, 'batches')} batches"
    )


def _blind(comparison: Comparison) -> str:
    best = comparison.ranked[0]
    # A constant guess has no Pearson r, so a regression is compared by MAE.
    by_mae = "blind_mae" in best.runs[0].baselines
    scale, suffix = (Scale("mae"), "_mae") if by_mae else (comparison.scale, "")
    ours = best.metrics.get("avg_online" + suffix)
    blind = over_seeds(best, lambda run: run.baselines.get("blind" + suffix))
    if ours is None or blind is None:
        return ""
    scores = f"{scale.name} is {scale.score(blind.mean)}"
    if scale.sign * (ours.mean - blind.mean) <= 0:
        return (
            f"{best.label} does not beat the blind baseline, which guesses from recent labels and "
            f"never looks at the input: the baseline's {scores}, against {scale.score(ours.mean)}."
        )
    doubt = ", which may be chance" * comparison.is_in_doubt(ours, blind)
    return (
        f"The blind baseline guesses from recent labels and never looks at the input. Its "
        f"{scores}, against {scale.score(ours.mean)} for {best.label}{doubt}."
    )


def _oracle(comparison: Comparison) -> str:
    if (oracle := comparison.oracle) is None:
        return ""
    score = comparison.scale.score(oracle.metrics["avg_online"].mean)
    return (
        f"The oracle ({oracle.label}) has an average online {comparison.scale.name} of {score}. "
        "It trains on labels that no learner could have had yet, so it is not ranked."
    )


def _nothing_ranked(comparison: Comparison) -> str:
    if all(s.diverged or s.oracle or s.stopped_at is not None for s in comparison.standings):
        return ""
    return f"The online {comparison.scale.name} is undefined, so nothing is ranked. See the notes."


def _diverged(comparison: Comparison) -> str:
    count, total = sum(s.diverged for s in comparison.standings), len(comparison.runs)
    if not count:
        return ""
    if total == 1:
        return "The run diverged, so it has no scores. The notes say what to change."
    return (
        f"{count:,} of {total:,} runs diverged. A setting with a diverged seed has no scores and "
        "is not ranked. Each one's notes say what to change."
    )


def _stopped(comparison: Comparison) -> str:
    shares = Counter(s.stopped_at for s in comparison.standings if s.stopped_at is not None)
    if not shares:
        return ""
    when = ", ".join(f"{count:,} at {share:.0%}" for share, count in sorted(shares.items()))
    return (
        f"{shares.total():,} of {len(comparison.standings):,} settings were stopped early, and "
        f"have no scores: {when} of the stream."
    )
