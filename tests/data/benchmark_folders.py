"""Made-up data in the published benchmarks' layouts. The metadata has the real sizes."""

import io
import os

import h5py
import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import csv

_IDENTITIES = ["black", "white", "christian", "muslim", "other_religions"]
_IDENTITIES += ["male", "female", "LGBTQ"]


def _folder(root, name, version):
    folder = root / f"{name}_v{version}"
    (folder / "images").mkdir(parents=True)
    (folder / f"RELEASE_v{version}.txt").touch()
    return folder, np.random.default_rng(0)


def _write(path, columns):
    path.parent.mkdir(exist_ok=True)
    csv.write_csv(pa.table(columns), path)


def _mixed(random, values, sizes):
    return random.permutation(np.repeat(values, sizes))


def _numbered(count):
    """Texts that tell their row, so that a test can see which rows a stream holds."""
    return pa.array(np.arange(count)).cast(pa.string())


def _copies(folder, names, content):
    """Hard links are quick to make, and a file system allows some tens of thousands to a file."""
    for number, name in enumerate(names):
        if number % 10_000 == 0:
            original = folder / name
            original.write_bytes(content)
        else:
            os.link(original, f"{folder}/{name}")


def _png(side):
    buffer = io.BytesIO()
    noise = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    Image.fromarray(noise).save(buffer, "PNG")
    return buffer.getvalue()


def civilcomments(root, jigsaw=False):
    folder, random = _folder(root, "civilcomments", "1.0")
    group = _mixed(random, [0, 1, 2, 3, -1], [269_422, 37_459, 65_816, 75_303, 5000 * jigsaw])
    count = len(group)
    columns = {"": np.arange(count), "comment_text": [f"{row}\nsaid" for row in range(count)]}
    columns |= {"toxicity": random.random(count) * 0.6}
    columns |= {
        name: random.random(count) * 0.52 for name in ("identity_attack", "sexual_explicit")
    }
    # A comment on race may mention religion and gender too, and one on religion, gender.
    own = np.choose(
        np.maximum(group, 0),
        [-1, *(random.integers(a, b, count) for a, b in [(0, 2), (2, 5), (5, 8)])],
    )
    for number, name in enumerate(_IDENTITIES):
        also = (own >= 0) & (own < number) & (random.random(count) < 0.1)
        columns[name] = pa.array(np.where((own == number) | also, 0.5, 0.4), mask=group < 0)
    if jigsaw:
        columns["jewish"], columns["bisexual"] = (
            columns.pop("other_religions"),
            columns.pop("LGBTQ"),
        )
        others = "homosexual_gay_or_lesbian other_sexual_orientation transgender other_gender"
        columns |= dict.fromkeys(
            f"{others} hindu buddhist atheist other_religion".split(), np.zeros(count)
        )
    _write(folder / ("civil_comments.csv" if jigsaw else "all_data_with_identities.csv"), columns)
    severe = (columns["identity_attack"] >= 0.5) | (columns["sexual_explicit"] >= 0.5)
    return folder, {"group": group, "y": columns["toxicity"] >= 0.5, "protected": severe}


def amazon(root):
    folder, random = _folder(root, "amazon", "2.1")
    stars = _mixed(
        random, [1, 2, 4, 3, 5, 0], [93_900, 100_000, 1_087_385, 377_039, 2_343_846, 900]
    )
    category = np.minimum(random.geometric(0.15, len(stars)), 14)
    columns = {
        "overall": np.maximum(stars, 1).astype(float),
        "reviewText": _numbered(len(stars)),
        "category": pa.array([f"Shelf {n}" for n in range(15)]).take(category),
    }
    _write(folder / "reviews.csv", columns)
    _write(folder / "splits" / "user.csv", {"split": np.where(stars, stars % 5, -1).astype(float)})
    group = np.where(stars, np.isin(stars, [3, 5]), -1)
    # The last shelf gathers the tail, which makes it one of the ten commonest.
    return folder, {
        "group": group,
        "y": stars >= 4,
        "protected": (category <= 9) | (category == 14),
    }


def fmow(root):
    folder, random = _folder(root, "fmow", "1.1")
    group = _mixed(random, [0, 1, 2, 3, 4, -1], [132_948, 54_575, 87_358, 140_459, 54_746, 53_760])
    years = np.where(group > 0, 2013 + group, random.integers(2002, 2014, len(group)))
    y, country = random.integers(62, size=len(group)), random.integers(4, size=len(group))
    columns = {
        "split": np.where(group < 0, "seq", "train"),
        "category": [f"use_{n:02}" for n in y],
        "country_code": np.array(["USA", "IND", "FRA", "KO-"])[country],
        "timestamp": [f"{year}-12-31T23:59:59{'.5' * (year % 2)}Z" for year in years],
    }
    _write(folder / "rgb_metadata.csv", columns)
    regions = {
        "alpha-3": ["USA", "IND", "FRA", "ATA"],
        "region": ["Americas", "Asia", "Europe", ""],
    }
    _write(folder / "country_code_mapping.csv", regions)
    _copies(folder / "images", (f"rgb_img_{n}.png" for n in np.flatnonzero(group >= 0)), _png(32))
    return folder, {"group": group, "y": y, "protected": country < 2}


def poverty(root, clusters=None):
    """`clusters` gives each place's year, whether it is urban, and its wealth."""
    folder, random = _folder(root, "poverty", "1.1")
    made_up = _mixed(random, [2009, 2011, 2012, 2013, 2014, 2016], [7000, 129, 5000, 5, 3494, 4041])
    years, urban, y = clusters or (
        made_up,
        random.random(19_669) < 0.31,
        random.normal(size=19_669),
    )
    spelled = np.where(urban, "True", "False")
    _write(folder / "dhs_metadata.csv", {"wealthpooled": y, "year": years, "urban": spelled})
    buffer = io.BytesIO()
    np.savez(buffer, x=random.normal(size=(8, 16, 16)).astype(np.float32))
    names = (f"landsat_poverty_img_{n}.npz" for n in range(len(y)))
    _copies(folder / "images", names, buffer.getvalue())
    group = (years > 2011).astype(int) + (years > 2013) + (years > 2014)
    return folder, {"group": group, "y": y, "protected": urban}


def cloc(root, rows=60, test_rows=10, missing=()):
    """Photo n is grey n, and has the label n % 7. The test photos follow the stream's."""
    folder = root / "CLOC"
    (folder / "order_files").mkdir(parents=True)
    (folder / "data" / "0").mkdir(parents=True)
    for part, numbers in [("train", range(rows)), ("test", range(rows, rows + test_rows))]:
        lists = {
            "image_paths": [f" 0/{n}.png\n".encode() for n in numbers],
            "labels": np.array(numbers) % 7,
        }
        for name, values in lists.items():
            with h5py.File(folder / "order_files" / f"{part}_{name}.hdf5", "w") as file:
                file["store_list"] = values
    for n in set(range(rows + test_rows)).difference(missing):
        Image.new("RGB", (12, 9), (n,) * 3).save(folder / "data" / "0" / f"{n}.png")
    return folder


def tfds_images(root, name, classes, rows=40):
    """A prepared TFDS data set. Image n is grey n, and has the label n % classes."""
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter

    folder = root / name / "3.0.2"
    folder.mkdir(parents=True)
    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(32, 32, 3)),
            "label": tfds.features.ClassLabel(names=[f"kind {n}" for n in range(classes)]),
            "year": np.int64,
        }
    )
    writer = ArrayRecordWriter(
        str(folder / f"{name}-train.array_record-00000-of-00001"), "group_size:1"
    )
    for n in range(rows):
        buffer = io.BytesIO()
        Image.new("RGB", (32, 32), (n,) * 3).save(buffer, "PNG")
        buffer.seek(0)
        writer.write(
            features.serialize_example({"image": buffer, "label": n % classes, "year": 2100 - n})
        )
    writer.close()
    tfds.folder_dataset.write_metadata(
        data_dir=folder,
        features=features,
        split_infos=[tfds.core.SplitInfo("train", [rows], 0)],
        supervised_keys=("image", "label"),
        check_data=False,
    )
    return folder
