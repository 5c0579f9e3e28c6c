"""Average precision scores the positive class, and rankings go by logits."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from sklearn.metrics import average_precision_score, roc_auc_score

import ocljax
from ocljax.core.task import Task
from ocljax.protocols.metrics import Scored
from ocljax.runner import run_spec


def config_with(tmp_path, rare, common, **data):
    a, noise = np.random.default_rng(0).normal(size=(2, 600))
    frame = pd.DataFrame({"a": a, "y": np.where(a + noise > 1.6, rare, common)})
    frame.to_csv(tmp_path / "t.csv", index=False)
    data |= {"path": str(tmp_path / "t.csv"), "target": "y", "period": 300}
    quick = {"model": "linear", "method": "fbo", "save": ["predictions"]}
    return {"data": data, "metric": "average_precision", **quick}


@pytest.mark.parametrize(
    ("rare", "common", "data", "positive"),
    [
        ("fraud", "ok", {}, "fraud"),
        ("fraud", "ok", {"classes": ["ok", "fraud"]}, "fraud"),
        ("fraud", "ok", {"positive": "OK"}, "ok"),
        ("no", "yes", {}, "yes"),
        ("no", "yes", {"positive": False}, "no"),
        ("not spam", "spam", {}, "spam"),
        (0, 1, {}, 1),
        (1, 2, {}, 1),
        (1, 2, {"positive": 2}, 2),
    ],
    ids=str,
)
def test_average_precision_is_that_of_the_positive_class(tmp_path, rare, common, data, positive):
    result = ocljax.run(config_with(tmp_path, rare, common, **data))
    rows = result.predictions
    expected = average_precision_score(rows["target"] == positive, rows[f"probability_{positive}"])
    assert result.metrics["avg_online"] == pytest.approx(expected)
    assert result.data["positive"] == str(positive)
    is_guess = positive == rare and "positive" not in data
    assert any("rarer class" in note for note in result.notes) == is_guess
    assert run_spec(result.config).id == result.id


def test_a_live_model_is_judged_on_the_same_class(tmp_path):
    scores = []
    for names in (("fraud", "ok"), ("yes", "no")):
        config = config_with(tmp_path, *names) | {"method": "nbo", "save": None}
        scores.append(ocljax.LiveModel.init(config, tmp_path / names[0]).history()[0].recent)
    assert scores[0] == pytest.approx(scores[1], abs=0.01)
    assert scores[0] < 0.8


def test_a_positive_class_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(ocljax.InputError, match=r"data\.positive.*'fraud'"):
        run_spec(config_with(tmp_path, "fraud", "ok", positive="frad"))


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    ("name", "peer"), [("roc_auc", roc_auc_score), ("average_precision", average_precision_score)]
)
def test_rows_are_ranked_where_their_probabilities_are_all_one(classes, name, peer):
    random = np.random.default_rng(0)
    actual = random.integers(classes, size=400)
    logits = (300 * (np.eye(classes)[actual] + random.normal(size=(400, classes)))).astype("f4")
    scored = Scored(np.arange(400), logits.argmax(1), actual, actual >= 0, Task(classes), logits)
    odds = [
        logits[:, c] - logsumexp(np.delete(logits, c, 1).astype(float), 1) for c in range(classes)
    ]
    each = [peer(actual == c, odds[c]) for c in range(classes)]
    assert scored.score(name) == pytest.approx(each[1] if classes == 2 else np.mean(each))
