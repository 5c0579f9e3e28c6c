"""The advice: what was measured, what follows from it, and the sentences that say so."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any

from ocljax.config.choices import plain
from ocljax.report.scale import Scale
from ocljax.results.differences import Difference

EVERY = {2: "every second", 4: "every fourth"}
LABEL_SHARES = {0.5: "half", 0.1: "a tenth"}
_DRIFT_LEVEL = 0.01
# The share of an interval's margin at which a gain is probable: about one standard error.
_PROBABLE = 1 / 3
_AFFORDABLE = 0.2  # The share of the gain from updating that a cheaper way may lose.


@dataclass(frozen=True)
class Option:
    """One way to run the model over the later periods.

    Attributes:
        curve: The score in each period, averaged over seeds. `score` is the curve's mean.
        loss: How much worse it is than the chosen setting, updated each period with every label.
    """

    metric: str
    score: float
    curve: list[float | None]
    loss: Difference


@dataclass(frozen=True)
class Drift:
    """The drift test's result, and how a frozen model's score changes over time.

    Attributes:
        p_value: How often periods would differ this much if the rows came in a random order.
        is_held_out: If true, `before` is the score on held-out rows from the training periods, and
            `after` on the later periods. Otherwise they score the two halves of the later periods.
        decay: How much worse `after` is.
    """

    p_value: float
    is_held_out: bool
    before: float
    after: float
    decay: Difference


@dataclass(frozen=True, kw_only=True, repr=False)
class Advice:
    """The result of `advise`. `str` gives it as prose, and docs/advice.md lists the fields."""

    format: int = 1
    metric: str
    higher_is_better: bool
    early_periods: list[int]
    periods: list[int]
    dates: list[str] | None
    seeds: list[int]
    tried: int
    method: str
    estimator: dict[str, Any] | None
    config: dict[str, Any]
    held: list[int] | None = None
    drift: Drift
    options: dict[str, Option]
    regression_set: dict[str, float] | None
    notes: list[str]
    seconds: float

    @property
    def drifts(self) -> bool:
        return self.drift.p_value <= _DRIFT_LEVEL

    @property
    def updating_helps(self) -> bool | None:
        """Whether updating clearly beats a frozen model, or None if it only probably does.

        A change late in the stream gives a wide interval, and the gate delays its gain.
        """
        gain = self.options["frozen"].loss
        if gain.low > 0:
            return True
        is_probable = self.held or gain.mean > _PROBABLE * (gain.high - gain.mean)
        return None if self.drifts and is_probable else False

    @property
    def every(self) -> int | None:
        """The most periods that may pass between updates, if a schedule of them is needed."""
        is_needed = self.updating_helps is not False and self.drifts
        return max([1, *self._affordable("every", EVERY)]) if is_needed else None

    @property
    def label_share(self) -> float | None:
        """The smallest share of the rows that must be labelled, if scheduled updates are needed."""
        return min([1, *self._affordable("labels", LABEL_SHARES)]) if self.every else None

    def _affordable(self, kind: str, steps: dict[Any, str]) -> list[Any]:
        """The leading `steps` whose loss is clearly under a fifth of the gain from updating."""
        most, found = _AFFORDABLE * self.options["frozen"].loss.mean, []
        for step in steps:
            if not ((option := self.options.get(f"{kind}_{step}")) and option.loss.high < most):
                break
            found.append(step)
        return found

    def beats(self, option: str) -> bool | None:
        """Whether the chosen setting beats `guessing` or `trees`. None if the data cannot say."""
        found = self.options.get(option)
        return found.loss.low > 0 if found and found.loss.is_clear else None

    def to_dict(self) -> dict[str, Any]:
        verdicts = {
            n: getattr(self, n) for n in ("drifts", "updating_helps", "every", "label_share")
        }
        verdicts |= {f"beats_{name}": self.beats(name) for name in ("guessing", "trees")}
        return plain(
            {"format": 1, "sentences": self.sentences} | verdicts | dataclasses.asdict(self)
        )

    def __str__(self) -> str:
        return "\n\n".join(self.sentences)

    def __repr__(self) -> str:
        return f"<Advice: {self.sentences[0]}>"

    @property
    def scale(self) -> Scale:
        return Scale(self.metric, self.higher_is_better)

    @property
    def unit(self) -> str:
        period = self.config["data"].get("period")
        return period if isinstance(period, str) else "period"

    @property
    def rival(self) -> str:
        """The class name of the retrained estimator that the model is compared with."""
        return str(self.estimator and self.estimator["estimator"]).rpartition(":")[2]

    @property
    def sentences(self) -> list[str]:
        """The decision, a paragraph for each question, and how they were answered."""
        paragraphs = [
            [self._decision(), self._doubt(), self._warning()],
            [self._decay()],
            [self._setting(), self._gain(), self._gate(), self._tuning(), self._forgetting()],
            [self._cheaper(f"every_{k}", f"Updating {n} {self.unit}") for k, n in EVERY.items()],
            [
                self._cheaper(f"labels_{s}", f"Labelling {n} of the rows")
                for s, n in LABEL_SHARES.items()
            ],
            [self._guessing(), self._trees()],
            [self._procedure()],
        ]
        return [text for parts in paragraphs if (text := " ".join(filter(None, parts)))]

    def _decision(self) -> str:
        steady = "" if self.drifts else "There is no drift. "
        if self.options["frozen"].loss.high < 0:
            return f"{steady}Updating does not help here, and makes the model worse. Train once."
        if self.updating_helps is False:
            return f"{steady}Updating does not help clearly here. Train once, and watch the score."
        if not self.drifts:
            return f"{steady}Updates need no schedule, as they help only by adding labelled rows."
        often = f"{EVERY.get(self.every or 1, 'every')} {self.unit}"
        if (few := LABEL_SHARES.get(self.label_share or 1)) is None:
            return f"Update the model {often}, with all the labels."
        if self.every == 1:
            return f"Update the model {often}. Labelling {few} of the rows is enough."
        return f"Update the model {often} with all the labels, or every {self.unit} with {few}."

    def _doubt(self) -> str:
        doubt = "That probably helps, but the gain is too uneven to be sure of."
        return doubt * (self.updating_helps is None)

    def _warning(self) -> str:
        if self.beats("guessing") is False:
            return "But guessing from recent labels does better than this model."
        if self.beats("trees") is False:
            are_trees = re.search("GB|Boost|Forest|Tree", self.rival)
            wins = "retrained trees win" if are_trees else "retraining wins"
            return f"But {wins} here: prefer {self.rival} to this model."
        return "" if self.beats("guessing") else "This model does not clearly beat guessing."

    def _decay(self) -> str:
        drift, scale = self.drift, self.scale
        if not self.drifts:
            return (
                "A frozen model shows no decay: over time, its errors and the target vary no more "
                f"than they might in shuffled rows (p = {drift.p_value:.2g})."
            )
        if math.isnan(drift.decay.mean):
            return "The data drifts."
        verdict = "decays" if drift.decay.low > 0 else "does not clearly decay"
        first, then = "in the first half of the later periods", "in the second"
        if drift.is_held_out:
            first, then = "on held-out rows of its own time", "afterwards"
        return (
            f"The data drifts, {'and' if drift.decay.low > 0 else 'but'} a frozen model {verdict}: "
            f"its {scale.name} is {scale.score(drift.before)} {first}, and "
            f"{scale.score(drift.after)} {then}, which is {self._gap(drift.decay, drift.after)}."
        )

    def _setting(self) -> str:
        method, rate = self.config["method"], self.config["optimizer"].get("lr")
        epochs = f" for {n} epoch{'s' * (n > 1)}" if (n := method.get("epochs")) else ""
        setting = f"{method['name']}{epochs}{f' at a rate of {rate:g}' if rate else ''}"
        if self.tried == 1:
            return f"The setting is {setting}."
        if "untuned" in self.options:
            return f"The best of {self.tried} settings is {setting}."
        return f"Of {self.tried} settings, none is clearly better than {setting}."

    def _gain(self) -> str:
        chosen, frozen, scale = self.options["chosen"], self.options["frozen"], self.scale
        return (
            f"Updated every {self.unit}, its {scale.name} is {scale.score(chosen.score)}. Never "
            f"updated, it is {self._against(frozen)}."
        )

    def _gate(self) -> str:
        if not self.held:
            return ""
        count = f"{len(self.held)} of the {len(self.periods)} {self.unit}s"
        return f"That counts the live model's gate, which holds back {count}."

    def _tuning(self) -> str:
        if (untuned := self.options.get("untuned")) is None:
            return ""
        keep = " So keep the config as it was." * (untuned.loss.high < 0)
        return f"Without the search it is {self._against(untuned)}.{keep}"

    def _forgetting(self) -> str:
        if not self.regression_set:
            return ""
        first, worst = (self.scale.score(self.regression_set[k]) for k in ("first", "worst"))
        return (
            f"On the regression set it starts at {first}, and updates take it at worst to {worst}."
        )

    def _cheaper(self, name: str, what: str) -> str:
        option = self.options.get(name)
        return f"{what} makes it {self._gap(option.loss, option.score)}." if option else ""

    def _guessing(self) -> str:
        if math.isnan((guess := self.options["guessing"]).loss.mean):
            return ""
        verdict = {True: "beats", False: "loses to", None: "is not clearly better than"}
        return (
            f"It {verdict[self.beats('guessing')]} guessing from recent labels. The guesses' "
            f"{self._scale_of(guess).name} is {self._against(guess)}."
        )

    def _trees(self) -> str:
        if (trees := self.options.get("trees")) is None or math.isnan(trees.loss.mean):
            return ""
        verdict = {True: "beats", False: "loses to", None: "cannot be told apart from"}
        window = self.estimator and self.estimator["window"]
        rows = f"the last {window}" if window else "all history"
        return (
            f"It {verdict[self.beats('trees')]} {self.rival} retrained every {self.unit} "
            f"on {rows}. That scores {self._against(trees)}."
        )

    def _procedure(self) -> str:
        early, later = (f"{part[0]} to {part[-1]}" for part in (self.early_periods, self.periods))
        return (
            f"The settings were chosen on periods {early}, and the scores are from periods "
            f"{later}. Brackets hold 95% intervals over those periods and {len(self.seeds)} seeds."
        )

    def _scale_of(self, option: Option) -> Scale:
        return self.scale if option.metric == self.metric else Scale(option.metric)

    def _against(self, option: Option) -> str:
        scale = self._scale_of(option)
        gap = self._gap(option.loss, option.score, scale)
        return f"{scale.score(option.score)}, which is {gap}"

    def _gap(self, loss: Difference, like: float, scale: Scale | None = None) -> str:
        """Format a loss as `1.3 points worse (0.2 to 2.4)`. For `better`, signs are flipped."""
        scale, sign = scale or self.scale, 1 if loss.mean >= 0 else -1
        if loss.low == loss.high == 0:
            return "the same"
        said = f"{scale.gap(loss.mean, like)} {'worse' if sign > 0 else 'better'}"
        if not math.isfinite(loss.high):
            return f"{said} (from too few periods for an interval)"
        ends = sorted(sign * end for end in (loss.low, loss.high))
        low, high = ("−" * (end < 0) + scale.number(abs(end), like) for end in ends)
        return f"{said} ({low} to {high}{'' if loss.is_clear else ', so it may be chance'})"
