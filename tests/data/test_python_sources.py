"""Frames, Arrow tables, Hugging Face data sets and streams as `data.source`."""

import gc
import io
import json
import weakref
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data_files import LETTERS, own_cache, spelled  # noqa: F401
from PIL import Image

import ocljax
from ocljax.config.overrides import override
from ocljax.config.schema import validate
from ocljax.data.request import Request
from ocljax.runner import run_spec
from ocljax.streams.arrays import assemble

SETTINGS = {"target": "busy", "time": "day", "period": "month"}
QUICK = {"model": "linear", "initial": {"epochs": 1}, "method": "NBO-1"}


def rides(seed=0):
    random = np.random.default_rng(seed)
    heat = random.normal(size=90).round(3)
    return pd.DataFrame(
        {
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.permutation(90), "D"),
            "heat": np.where(np.arange(90) == 5, np.nan, heat),
            "depot": pd.Categorical(random.choice(["north", "south", None], 90)),
            "busy": np.where(heat + random.normal(size=90) > 0, "yes", "no"),
        }
    )


def read(source, request=None, **settings):
    config = validate(override({"data": {"source": source, **settings}}, {}))
    return config.data.build(request or Request())


def scores(result):
    return result.metrics["avg_online"], result.curves["online"]


@pytest.fixture
def datasets(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return pytest.importorskip("datasets")


@pytest.mark.parametrize(
    "convert",
    [lambda frame: frame, lambda frame: frame.set_index("day"), pl.from_pandas, pa.table],
    ids=["pandas", "indexed", "polars", "arrow"],
)
def test_a_frame_is_read_as_its_file_is(tmp_path, convert):
    rides().to_csv(tmp_path / "rides.csv", index=False)
    theirs = read("table", path=str(tmp_path / "rides.csv"), **SETTINGS)
    ours = read(convert(rides()), **SETTINGS)
    assert (ours.fingerprint, ours.classes) == (theirs.fingerprint, theirs.classes)
    np.testing.assert_array_equal(ours.input_rows, theirs.input_rows)


def test_columns_that_arrow_refuses_are_read_as_text():
    frame = rides().assign(depot=[1, "two", None] * 30, band=lambda f: pd.cut(f["heat"], 2))
    frame["day"] = frame["day"].dt.to_period("D")
    data = read(frame.rename(columns={"heat": 7}), **SETTINGS)
    assert (set(data.column("depot")), len(data.split.train)) == ({"1", "two", ""}, 3)
    assert len(set(data.column("band"))) == 3
    assert "7" in data.encoder.inputs.names


def test_frames_are_swept_resumed_and_told_apart(tmp_path):
    first, second = rides(), rides(1)
    config = {"data": SETTINGS, "grid": {"data.source": [first, second]}, **QUICK}
    runs = ocljax.sweep(config, out=tmp_path / "out").runs
    first.to_parquet(tmp_path / "rides.parquet")
    stored = json.loads(json.dumps(runs[0].config))
    on_file = ocljax.run(stored, {"data.source": "table", "data.path": tmp_path / "rides.parquet"})
    assert scores(runs[0]) == scores(on_file) != scores(runs[1])
    assert len(ocljax.leaderboard(runs)) == 2
    assert run_spec(stored, {"data.source": rides()}).id == runs[0].id
    with pytest.raises(ocljax.InputError, match="Give it again"):
        ocljax.run(stored)

    second.loc[:40, "busy"] = "no"
    again = ocljax.sweep(config, out=tmp_path / "out").runs
    assert again[0].seconds == runs[0].seconds
    assert again[1].id != runs[1].id
    assert scores(again[1]) != scores(runs[1])


def test_a_frame_is_not_kept_alive():
    frame = rides()
    alive = weakref.ref(frame)
    run_spec({"data": {"source": frame, **SETTINGS}, **QUICK})
    del frame
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda f: {"data": {"source": f}}, "needs data.target"),
        (lambda f: {"data": f}, "needs data.target"),
        (lambda f: {"data": {"source": f, "target": "bsy"}}, "data.target.*mean 'busy'"),
        (lambda f: {"data": {"source": f[:0], "target": "busy"}}, "no rows"),
        (lambda f: {"data": {"source": f, "target": "busy", "sheet": "a"}}, "not a frame"),
        (lambda f: {"data": {"path": f, "target": "busy"}}, "Give it as data.source"),
        (lambda f: {"data": {"source": f["depot"]}}, "a Series"),
        (lambda f: {"data": {"source": f.to_numpy()}}, "make_stream"),
        (lambda f: {"data": {"source": pl.from_pandas(f).lazy()}}, "collect"),
        (lambda f: {"data": SETTINGS, "grid": {"data.source": f}}, "should be a list"),
        (lambda f: f, "Data goes in"),
    ],
)
def test_a_mistake_is_explained_without_printing_the_frame(config, message):
    with pytest.raises(ocljax.InputError, match=message) as refusal:
        ocljax.sweep(config(rides()))
    assert "north" not in str(refusal.value)


@pytest.mark.parametrize("classes", [2, None])
def test_a_stream_keeps_its_rows_and_its_cut(classes):
    x = np.random.default_rng(0).normal(size=(90, 3))
    y = np.where(np.arange(90) == 40, np.nan, x[:, 0] > 0 if classes else 100 + 5 * x[:, 0])
    stream = ocljax.make_stream(x, y, np.arange(90) // 30, classes=classes, regression_set=y > 0.5)
    data = read(stream)
    np.testing.assert_allclose(data.y, y, rtol=1e-6)
    again = assemble(data.x, data.y, data.split, data.task)
    for part in ("train", "heldout", "regression"):
        np.testing.assert_array_equal(getattr(again, part).ids, getattr(stream, part).ids)
    assert read(stream, Request(by_period=False)).warmup == stream.extent.initial
    with pytest.raises(ocljax.InputError, match=r"Remove protocol\.warmup"):
        read(stream, Request(by_period=False, warmup=3))


def test_a_stream_runs_as_the_table_that_it_was_made_from():
    data = read(rides(), **SETTINGS)
    month = data.times.astype("M8[M]").astype(int)
    stream = ocljax.make_stream(data.x, data.y, month - month[0], classes=2)
    results = [ocljax.run({"data": d, **QUICK}) for d in (stream, {"source": rides(), **SETTINGS})]
    assert scores(results[0]) == scores(results[1])
    assert results[0].config["data"]["source"] == "stream"


def test_two_wilds_sources_are_two_data_sets():
    class Vectors(SimpleNamespace):
        def __getitem__(self, index):
            return (self.x[index],)

    def source(seed):
        facts = {"y_size": 1, "y_array": np.arange(90) % 2, "n_classes": 2, "metadata_map": None}
        facts |= {"metadata_fields": [], "metadata_array": np.zeros((90, 0)), "split_dict": {}}
        x = np.random.default_rng(seed).normal(size=read(rides(), **SETTINGS).x.shape)
        return ocljax.from_wilds(Vectors(dataset_name="v", split_array=[0] * 90, x=x, **facts))

    grid = {"data.source": [source(0), source(1)]}
    runs = ocljax.sweep({"data": {"period": 30}, "grid": grid, **QUICK}).runs
    assert len({run.id for run in runs}) == len(ocljax.leaderboard(runs)) == 2
    assert scores(runs[0]) != scores(runs[1])


def test_a_hugging_face_table_keeps_its_order_and_class_names(datasets):
    kinds = {"text": datasets.Value("string"), "y": datasets.ClassLabel(names=["pos", "neg"])}
    rows = {"text": list("abcdef"), "y": [0, 1, 1, 0, -1, 1]}
    given = datasets.Dataset.from_dict(rows, datasets.Features(kinds)).select([5, 4, 3, 2, 1, 0])
    data = read(given, Request(tokenizer=LETTERS), target="y", text="text", period=3)
    assert (spelled(data.x), data.classes) == (list("fedcba"), ("pos", "neg"))
    np.testing.assert_array_equal(data.y, [1, np.nan, 0, 1, 1, 0])
    with pytest.raises(ocljax.InputError, match="Choose a split"):
        read(datasets.DatasetDict(train=given), target="y")
    with pytest.raises(ocljax.InputError, match="transform"):
        read(given.with_transform(dict), target="y")


def test_hugging_face_images_are_read_as_their_files_are(datasets, tmp_path):
    def png(grey):
        Image.new("RGB", (8, 8), (grey,) * 3).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def given(contents):
        cells = [{"bytes": content, "path": None} for content in contents]
        cells[0] = {"bytes": None, "path": str(tmp_path / "0.png")}
        table = datasets.Dataset.from_dict({"photo": cells, "y": [0, 1] * 4, "at": range(8, 0, -1)})
        return table.cast_column("photo", datasets.Image())

    photos, settings = list(map(png, range(8))), {"target": "y", "time": "at", "period": 4}
    for number, content in enumerate(photos):
        (tmp_path / f"{number}.png").write_bytes(content)
    listed = {"image": [f"{n}.png" for n in range(8)], "y": [0, 1] * 4, "at": range(8, 0, -1)}
    pd.DataFrame(listed).to_csv(tmp_path / "list.csv", index=False)
    data = read(given(photos), **settings)
    assert data.x[np.arange(8)][:, 0, 0, 0].tolist() == list(range(7, -1, -1))
    on_disk = read("images", path=str(tmp_path / "list.csv"), **settings)
    assert data.fingerprint == on_disk.fingerprint
    assert read(given([*photos[:7], png(99)]), **settings).x[np.arange(1)].max() == 99
    with pytest.raises(ocljax.InputError, match=r"row 8 .* is not an image"):
        read(given([*photos[:7], b"text"]), **settings)
