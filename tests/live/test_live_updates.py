import shutil

import numpy as np
import pandas as pd
import pytest
from live_data import batch, config, contents, copy_of_first_version, scrambled, weights, written

from ocljax import InputError
from ocljax.live.live_model import LiveModel
from ocljax.live.storage import folder as state_folder
from ocljax.storage.locks import locked

pytestmark = pytest.mark.xdist_group("live")


@pytest.fixture
def model(tmp_path):
    return copy_of_first_version(tmp_path / "model")


@pytest.fixture
def twin(tmp_path):
    return copy_of_first_version(tmp_path / "twin")


def test_an_update_scores_the_serving_model_and_promotes(model):
    event = model.update(batch(1))
    assert (event.status, event.version, model.version) == ("promoted", 1, 1)
    assert event.online["accuracy"] > 0.85
    assert [check.name for check in event.checks] == ["regression", "recent", "signal"]
    assert event.negative_flips["recent"].rows == event.checks[1].rows
    assert not event.shift


def test_a_scrambled_batch_is_held_back_and_leaves_no_trace(model, twin):
    junk = scrambled(batch(1)).assign(shop=lambda rows: rows.shop.replace("south", "junk"))
    event = model.update(junk)
    assert (event.status, event.shift, model.version) == ("held_back", True, 0)
    assert [waiting.number for waiting in model.quarantined()] == [1]
    later = batch(2).replace({"shop": {"south": "west"}})
    assert model.update(later).status == twin.update(later).status == "promoted"
    assert weights(model) == weights(twin)


def test_accepting_a_batch_learns_it_as_an_open_gate_would(model, twin):
    model.update(scrambled(batch(1)))
    event = model.accept(1)
    assert (event.status, model.quarantined()) == ("promoted", [])
    assert event.reasons
    twin.update(scrambled(batch(1)), {"live.gate": False})
    assert weights(model) == weights(twin)
    assert model.accept(1).status == "duplicate"
    with pytest.raises(InputError, match="no batch 7"):
        model.accept(7)


def test_the_regression_set_is_held_to_the_best_version_until_a_loss_is_accepted(model):
    def opposite(number):
        rows = batch(number)
        return rows.assign(kind=np.where(rows.kind == "small", "=large", "small"))

    hard = {"method.epochs": 30, "optimizer.lr": 0.05}
    for number in (1, 2):
        model.update(opposite(number), hard | {"live.gate": False})
    # The candidate is the serving model itself, so only a comparison with version 0 can fail it.
    event = model.update(opposite(3), {"method.epochs": 0})
    regression, recent = event.checks[:2]
    assert (event.status, recent.passed) == ("held_back", True)
    assert (regression.passed, regression.version) == (False, 0)
    assert event.negative_flips["regression"].count == 0
    model.accept(3, {"method.epochs": 0})
    assert model.update(opposite(4), {"method.epochs": 0}).checks[0].passed


def test_a_regression_that_is_wrong_by_a_factor_is_held_back(tmp_path):
    model = copy_of_first_version(tmp_path / "model", "size")
    rows = batch(1)
    assert np.abs(model.predict(rows).prediction - rows["size"]).mean() < 4
    event = model.update(rows.assign(size=rows["size"] * 3))
    assert (event.status, event.metric, event.shift) == ("held_back", "mae", True)
    assert event.online["pearson"] > 0.95
    assert event.negative_flips["regression"].count > 0
    lenient = {"live.regression_tolerance": 1000, "live.recent_tolerance": 1000}
    assert model.update(rows.assign(size=rows["size"] * 3), lenient).status == "promoted"


def test_a_diverged_update_is_never_promoted(tmp_path):
    model = copy_of_first_version(tmp_path / "model", "size")
    event = model.update(batch(1), {"optimizer.lr": 1e30, "live.gate": False})
    assert (event.status, event.diverged) == ("held_back", True)
    assert model.accept(1, {"optimizer.lr": 1e30}).status == "held_back"
    assert model.update(batch(1)).status == "promoted"
    assert len(list((model.path / "batches").iterdir())) == 2


def test_the_same_batch_is_noticed_in_any_order_and_format(model, tmp_path):
    rows = batch(1)
    model.update(written(rows, tmp_path / "first.csv"))
    before = contents(model.path)
    again = rows.iloc[::-1, ::-1].assign(extra=1)
    assert model.update(written(again, tmp_path / "other.csv")).status == "duplicate"
    assert model.update(written(batch(0), tmp_path / "initial.csv")).batch == 0
    assert model.update(rows).status == "duplicate"
    assert contents(model.path) == before


def test_column_order_and_extra_columns_change_nothing(model, twin):
    model.update(batch(1))
    twin.update(batch(1).iloc[:, ::-1].assign(remark="x"))
    assert weights(model) == weights(twin)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop(columns="b"), "needs every feature"),
        (lambda rows: rows.assign(a="many"), "column 'a' holds 'many'"),
        (lambda rows: rows.assign(kind="tiny"), "live.new_classes=true"),
        (lambda rows: rows.assign(id="same"), "its own id"),
        (lambda rows: rows.head(0), "no rows"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(model, change, message):
    before = contents(model.path)
    with pytest.raises(InputError, match=message):
        model.update(change(batch(1)))
    assert contents(model.path) == before


def test_batches_with_one_row_few_labels_or_none(model):
    partial = batch(3).assign(kind=lambda rows: rows.kind.where(rows.index < 50))
    batches = (batch(1, rows=1), batch(2).drop(columns=["kind", "day"]), partial)
    one, none, some = map(model.update, batches)
    assert [event.labelled for event in (one, none, some)] == [1, 0, 50]
    assert none.online["accuracy"] is None
    assert any("has no labels" in note for note in none.notes)
    assert model.version == 3


def test_a_new_class_is_learned_when_allowed(model):
    rows = batch(1)
    rows.loc[rows.shop == "south", ["shop", "kind"]] = ["west", "odd"]
    assert model.update(rows, {"live.new_classes": True, "method.epochs": 20}).status == "promoted"
    predicted = model.predict(rows)
    assert (predicted.prediction == rows.kind).mean() > 0.9
    assert list(predicted)[2:] == ["probability_=large", "probability_small", "probability_odd"]
    model.rollback()
    assert "probability_odd" not in model.predict(rows)


def test_rollback_then_update_continues_from_the_old_version(model, twin):
    with pytest.raises(InputError, match="none before it"):
        model.rollback()
    first = model.predict(batch(9))
    model.update(batch(1))
    assert not model.predict(batch(9)).equals(first)
    assert model.rollback().version == 0
    pd.testing.assert_frame_equal(model.predict(batch(9)), first)
    assert model.update(batch(2)).version == 2
    twin.update(batch(2))
    assert weights(model) == weights(twin)
    assert [waiting.number for waiting in model.quarantined()] == [1]
    assert model.rollback(1).version == 1
    with pytest.raises(InputError, match="no version 5"):
        model.rollback(5)


def test_late_labels_are_learned_and_then_replayed(model, twin):
    rows = batch(1)
    for each in (model, twin):
        each.update(rows.drop(columns="kind"))
    strays = batch(8).head(3)
    event = model.label(pd.concat([rows, strays])[["kind", "id"]].iloc[::-1])
    assert (event.status, event.labelled) == ("promoted", len(rows))
    assert event.online["accuracy"] > 0.85
    assert "3 labels match no row" in event.notes[0]
    assert model.label(rows).status == "duplicate"
    assert weights(model) != weights(twin)
    with_labels, without = (each.update(batch(2)).checks[1].rows for each in (model, twin))
    assert with_labels == 2 * without
    with pytest.raises(InputError, match="No labelled row"):
        model.label(batch(7))


def test_only_new_or_changed_late_labels_are_learned(tmp_path):
    model = copy_of_first_version(tmp_path / "model", "size")
    rows = batch(1)
    assert model.label(batch(0)).status == "duplicate"
    model.update(rows.assign(size=rows["size"].where(rows.index < 150)))
    changed = rows.assign(size=rows["size"] + (rows.index < 3))
    counts = [model.label(each).labelled for each in (rows, changed, rows, changed, changed)]
    assert counts == [50, 3, 3, 3, None]
    assert model.update(rows).labelled == 3


def test_scrambled_late_labels_are_held_back_too(model, twin):
    for each in (model, twin):
        each.update(batch(1).drop(columns="kind"))
    assert model.label(scrambled(batch(1))).status == "held_back"
    for each in (model, twin):
        each.update(batch(2))
    assert weights(model) == weights(twin)


def test_an_update_needs_no_batch_that_is_long_past(model):
    for number in range(1, 9):
        model.update(batch(number, 40), {"live.gate": False})
    shutil.rmtree(model.path / "batches/1")
    assert model.update(batch(9)).status == "promoted"
    assert [event.served_rows for event in model.history()[1:3]] == [None, 40]


def test_a_prediction_depends_on_its_own_row_alone(model):
    rows = batch(1).head(4).assign(shop=["moon", "mars", "east", None], day=None)
    together = model.predict(rows)
    assert list(together.id) == list(rows.id)
    pd.testing.assert_frame_equal(model.predict(rows.iloc[::-1]).sort_index(), together)
    np.testing.assert_allclose(together.iloc[:, 2:].sum(axis=1), 1, atol=1e-6)


def test_a_second_writer_is_refused_while_predictions_go_on(model):
    with locked(model.path):
        for write in (lambda: model.update(batch(1)), model.rollback):
            with pytest.raises(InputError, match="Another job"):
                write()
        assert len(model.predict(batch(1))) == 200


def test_nothing_counts_until_the_last_write(model, twin, monkeypatch):
    before = contents(model.path)

    def full_disk(path, content):
        assert (model.path / "versions/1/weights.safetensors").exists()
        assert model.predict(batch(1)).attrs["version"] == 0
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(state_folder, "write_whole", full_disk)
        with pytest.raises(OSError, match="No space"):
            model.update(batch(1))
    assert contents(model.path) == before


def test_damage_and_newer_formats_are_named(model):
    model.update(batch(1))
    (model.path / "versions/1/weights.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"weights\.safetensors is missing or damaged"):
        model.predict(batch(1))
    model.rollback()
    assert len(model.predict(batch(1))) == 200
    (model.path / "state.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="newer ocljax"):
        model.history()


def test_only_some_settings_can_change_later(model):
    with pytest.raises(InputError, match="cannot change once a model is live"):
        model.update(batch(1), {"model.name": "mlp"})
    with pytest.raises(InputError, match=r"Did you mean 'live\.gate'"):
        model.update(batch(1), {"live.gat": False})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method.name": "iid-offline"}, "oracle"),
        ({"method.name": "gss"}, "cannot update a live model"),
        ({"method.name": "nbo-fm"}, "augments images"),
        ({"protocol.name": "realtime"}, r"protocol\.name=pds"),
        ({"data": {"source": "bike"}}, "your own files"),
        ({"model.name": "resnet18"}, "takes image inputs"),
        ({"metric": "mae"}, "Set metric"),
        ({"live.id": "serial"}, r"live\.id"),
        ({"live.recent_tolerance": -1}, "greater than or equal to 0"),
        ({"data.regression_set": {"shop": "moon"}}, "fewer than two"),
        ({"data.target": "size", "initial.optimizer.lr": 1e30}, "diverged"),
    ],
)
def test_init_refuses_what_cannot_be_live(tmp_path, overrides, message):
    data = written(batch(0), tmp_path / "first.csv")
    with pytest.raises(InputError, match=message):
        LiveModel.init(config(data), tmp_path / "model", overrides)
    assert contents(tmp_path / "model") == {}


def test_init_takes_over_only_an_empty_or_unfinished_folder(model, tmp_path):
    settings = config(written(batch(0), tmp_path / "first.csv"))
    before = contents(tmp_path)
    with pytest.raises(InputError, match="already holds a live model"):
        LiveModel.init(settings, model.path)
    with pytest.raises(InputError, match="holds other files"):
        LiveModel.init(settings, tmp_path)
    assert contents(tmp_path) == before
    (model.path / "state.json").rename(model.path / ".unfinished")
    assert LiveModel.init(settings, model.path).version == 0


def test_without_a_regression_set_the_id_is_no_feature_and_the_gate_still_works(tmp_path):
    data = written(batch(0).drop(columns="size"), tmp_path / "first.csv")
    unset = {"data.regression_set": None, "data.features": None}
    model = LiveModel.init(config(data), tmp_path / "model", unset)
    assert any("no data.regression_set" in note for note in model.history()[0].notes)
    assert len(model.predict(batch(1)[["a", "b", "shop"]])) == 200
    event = model.update(scrambled(batch(1)))
    assert (event.status, event.regression) == ("held_back", None)


def test_a_later_files_ambiguous_dates_are_settled_on_the_command(model, twin):
    days = pd.to_datetime([f"2025-{row % 12 + 1}-{row % 11 + 1}" for row in range(200)])
    ambiguous = batch(1).assign(day=days.strftime("%d/%m/%Y"))
    with pytest.raises(InputError, match="date_order"):
        model.update(ambiguous)
    assert model.update(ambiguous, {"data.date_order": "dmy"}).status == "promoted"
    twin.update(batch(1).assign(day=days))
    assert weights(model) == weights(twin)
