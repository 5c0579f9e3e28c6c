"""The adapters, against the real wilds and tensorflow-datasets packages."""

import sys

import benchmark_folders as folders
import numpy as np
import pandas as pd
import pytest
from data_files import LETTERS, own_cache, spelled  # noqa: F401
from PIL import Image

import ocljax
from ocljax.core.errors import InputError
from ocljax.data.request import Request
from ocljax.data.sources.indexed import Choosing, Examples, from_examples
from ocljax.data.sources.tfds import from_tfds, tfds
from ocljax.data.sources.wilds import from_wilds, wilds
from ocljax.data.split.arranging import Cutting


def test_texts_and_vectors_follow_the_time_column():
    def adapted(input_of):
        examples = Examples("made up", input_of, np.arange(10.0), None, {"at": -np.arange(10)})
        cutting = Cutting(period=4, holdout=0)
        return from_examples(Request(tokenizer=LETTERS), examples, Choosing(time="at"), cutting)

    assert spelled(adapted(str).x) == list("9876543210")
    data = adapted(lambda index: np.array([index, 1]))
    np.testing.assert_allclose(data.x[:, 0], (data.y - 7.5) / np.std([6, 7, 8, 9]), rtol=1e-6)


@pytest.fixture
def waterbirds(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)
    package = pytest.importorskip("wilds")
    folder, n = tmp_path / "waterbirds_v1.0", np.arange(60)
    folder.mkdir()
    (folder / "RELEASE_v1.0.txt").touch()
    columns = {
        "y": n % 2,
        "place": n // 30,
        "split": n % 3,
        "img_filename": [f"{i}.png" for i in n],
    }
    pd.DataFrame(columns).to_csv(folder / "metadata.csv")
    for i in range(60):
        Image.new("RGB", (16 + i, 16), (i,) * 3).save(folder / f"{i}.png")
    return package.get_dataset("waterbirds", root_dir=str(tmp_path))


@pytest.mark.slow
def test_a_wilds_data_set_is_cut_by_its_metadata(waterbirds, tmp_path):
    settings = {"group": "background", "schedule": [[20, 0], [5, 5], [0, 20]], "size": 16}
    data = wilds(Request(), name="waterbirds", path=str(tmp_path), holdout=0, **settings)
    greys = data.x[np.arange(60)][:, 0, 0, 0]
    assert (data.classes, data.groups.names) == (("landbird", "waterbird"), ("land", "water"))
    np.testing.assert_array_equal(data.y, greys % 2)
    assert [(greys[ids] >= 30).sum() for ids in data.split.train] == [0, 5, 20]
    subset = from_wilds(waterbirds.get_subset("val"))(Request(), size=16)
    assert subset.x[np.arange(20)][:, 0, 0, 0].tolist() == list(range(1, 60, 3))
    config = {"data": {"source": from_wilds(waterbirds), **settings}, "model": "slim-resnet18"}
    result = ocljax.run(config | {"initial": {"epochs": 1}, "method": "fbo", "batch_size": 8})
    assert (result.status, result.counts["batches"]) == ("ok", 2)


@pytest.mark.slow
def test_a_prepared_tfds_data_set(tmp_path):
    package = pytest.importorskip("tensorflow_datasets")
    folder = folders.tfds_images(tmp_path, "cifar10", 10)
    data = tfds(Request(), name="cifar10", path=str(tmp_path), time="year")
    greys = data.x[np.arange(40)][:, 0, 0, 0]
    assert (greys.tolist(), data.classes[3]) == (list(range(39, -1, -1)), "kind 3")
    np.testing.assert_array_equal(data.y, greys % 10)
    source = package.builder_from_directory(folder).as_data_source(split="train")
    assert from_tfds(source)(Request(), time="year").fingerprint == data.fingerprint
    with pytest.raises(InputError, match=r"holds no mnist.*'file_format': 'array_record'"):
        tfds(Request(), name="mnist", path=str(tmp_path))
    with pytest.raises(InputError, match="Unknown split 'test'"):
        tfds(Request(), name="cifar10", path=str(tmp_path), split="test")


@pytest.mark.slow
def test_the_wilds_packages_civilcomments_opens_with_todays_pandas(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)
    pytest.importorskip("wilds")
    (folder := tmp_path / "civilcomments_v1.0").mkdir()
    (folder / "RELEASE_v1.0.txt").touch()
    names = "male female LGBTQ christian muslim other_religions black white identity_any "
    names += "severe_toxicity obscene threat insult identity_attack sexual_explicit toxicity"
    rows = pd.DataFrame(dict.fromkeys(names.split(), np.arange(30) % 2))
    rows = rows.assign(comment_text=[*"abc"] * 10, split=["train", "val", "test"] * 10)
    rows.to_csv(folder / "all_data_with_identities.csv")
    data = wilds(Request(tokenizer=LETTERS), name="civilcomments", path=str(tmp_path), period=10)
    assert spelled(data.x) == [*"abc"] * 10
    assert data.column("split")[:3].tolist() == ["train", "val", "test"]


@pytest.mark.slow
def test_the_wilds_packages_fmow_opens_with_todays_pandas(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)
    pytest.importorskip("wilds")
    folder, n = tmp_path / "fmow_v1.1", np.arange(60)
    (folder / "images").mkdir(parents=True)
    (folder / "RELEASE_v1.1.txt").touch()
    columns = {
        "split": np.array(["train", "val", "test"])[n % 3],
        "category": np.array(["airport", "zoo"])[n % 2],
        "country_code": "USA",
        "timestamp": [f"{2017 - i // 6}-06-01T12:00:00{'.5' * (i % 2)}Z" for i in range(60)],
    }
    pd.DataFrame(columns).to_csv(folder / "rgb_metadata.csv")
    regions = {"alpha-3": ["USA"], "region": ["Americas"]}
    pd.DataFrame(regions).to_csv(folder / "country_code_mapping.csv")
    for i in range(60):
        Image.new("RGB", (8, 8), (i,) * 3).save(folder / "images" / f"rgb_img_{i}.png")
    data = wilds(Request(), name="fmow", path=str(tmp_path), time="year", period=20)
    assert data.x[np.arange(60)][:, 0, 0, 0].tolist() == data.input_rows.tolist()
    assert data.column("year")[[0, -1]].tolist() == ["2008", "2017"]
