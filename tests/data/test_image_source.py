"""Images as people have them, from a manifest or from folders."""

import gc
import shutil
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data_files import own_cache, real_file, write_csv  # noqa: F401
from PIL import Image

from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.encode.encoder import Encoder
from ocljax.data.images.decoding import Pixels
from ocljax.data.request import Request
from ocljax.data.sources.images import images


def manifest(folder, names):
    rows = [[name, "ab"[i % 2]] for i, name in enumerate(names)]
    return str(write_csv(folder / "manifest.csv", rows, ["image", "label"]))


def greys(folder, count=6):
    folder.mkdir(exist_ok=True)
    for i in range(count):
        Image.new("RGB", (8, 8), (10 * i,) * 3).save(folder / f"{i}.png")
    return manifest(folder, [f"{i}.png" for i in range(count)])


def pixels(data):
    return data.x[np.arange(len(data.y))]


@pytest.mark.parametrize("cache", [True, False])
def test_a_read_that_fails_once_loses_no_image(tmp_path, monkeypatch, cache):
    path, decode, failures = greys(tmp_path), Pixels.decode, [OSError("Stale file handle")]

    def flaky(self, file, content=None):
        if file.name == "3.png" and failures:
            raise failures.pop()
        return decode(self, file, content)

    monkeypatch.setattr(Pixels, "decode", flaky)
    data = images(Request(), path=path, cache=cache, skip_unreadable=True)
    assert not failures
    assert pixels(data)[:, 0, 0, 0].tolist() == [0, 10, 20, 30, 40, 50]


def test_arrays_are_decoded_on_several_threads_at_once(tmp_path):
    class Cycle:
        """Its finaliser lets another thread run in the middle of parsing a header."""

        def __init__(self):
            self.itself = self

        def __del__(self):
            sum(abs(n) for n in range(300))

    def decode(depth):
        Cycle()
        return decode(depth - 1) if depth else Pixels.of_size(4, 2).decode(file).sum()

    np.savez(file := tmp_path / "a.npz", x=np.ones((4, 4, 2), np.float32))
    threshold, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(30, 10**6)
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(decode, [0, 1, 2] * 700)) == {32}
    finally:
        gc.set_threshold(*threshold)
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("cache", [True, False])
def test_every_kind_of_image_becomes_upright_rgb(tmp_path, cache):
    Image.new("L", (5, 31), 100).save(tmp_path / "grey.png")
    Image.new("RGBA", (9, 9), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((7, 7), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGB", (40, 9), (0, 0, 255)).convert("P").save(tmp_path / "palette.gif")
    sideways, exif = np.zeros((8, 8, 3), np.uint8), Image.Exif()
    sideways[:, :4], exif[0x0112] = 255, 6  # Turned clockwise, the left half is the top.
    Image.fromarray(sideways).save(tmp_path / "turned.png", exif=exif)
    path = manifest(tmp_path, ["grey.png", "clear.png", ".\\deep.png", "palette.gif", "turned.png"])
    x = pixels(images(Request(), path=path, size=8, cache=cache))
    assert (x.shape, x.dtype) == ((5, 8, 8, 3), np.uint8)
    assert x[:4, 4, 4].tolist() == [[100] * 3, [255] * 3, [128] * 3, [0, 0, 255]]
    assert (x[4, :4].min(), x[4, 4:].max()) == (255, 0)


def test_bad_files_are_named_or_skipped_and_mending_them_is_noticed(tmp_path):
    path = greys(tmp_path)
    (tmp_path / "0.png").unlink()
    (tmp_path / "3.png").write_bytes((tmp_path / "3.png").read_bytes()[:45])
    with pytest.raises(InputError, match=r"2 of 6.*0\.png is missing.*3\.png.*skip_unreadable"):
        images(Request(), path=path)
    data = images(Request(), path=path, skip_unreadable=True)
    assert pixels(data)[:, 0, 0, 0].tolist() == [10, 20, 40, 50]
    assert data.y.tolist() == [1, 0, 0, 1]
    assert "2 of 6 images" in data.notes[0]
    assert len(images(Request(), path=greys(tmp_path)).y) == 6


def test_an_image_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    path = greys(tmp_path)
    Image.new("RGB", (20, 20)).save(tmp_path / "2.png")
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match=r"2\.png is over the limit"):
        images(Request(), path=path)


def test_the_cache_spares_decoding_and_the_fingerprint_follows_the_content(tmp_path, monkeypatch):
    path = greys(tmp_path / "a")
    first = images(Request(), path=path)
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b") / "manifest.csv"
    assert images(Request(), path=str(moved), cache=False).fingerprint == first.fingerprint
    Image.new("RGB", (8, 8), "red").save(tmp_path / "b" / "1.png")
    assert images(Request(), path=str(moved)).fingerprint != first.fingerprint
    with monkeypatch.context() as patch:
        patch.delattr(Pixels, "decode")
        np.testing.assert_array_equal(pixels(images(Request(), path=path)), pixels(first))
    expected = pixels(first)
    for store in (tmp_path / "cache" / "images").iterdir():
        store.write_bytes(store.read_bytes()[:200])
    np.testing.assert_array_equal(pixels(images(Request(), path=path)), expected)


def test_bands_are_kept_as_they_are_and_nothing_is_unpickled(tmp_path):
    bands = np.random.default_rng(0).normal(size=(2, 4, 6, 6)).astype(np.float32)
    np.savez(tmp_path / "first.npz", x=bands[0])
    np.save(tmp_path / "last.npy", bands[1].transpose(1, 2, 0))
    np.save(tmp_path / "pickled.npy", np.array([{}], object))
    path = manifest(tmp_path, ["first.npz", "last.npy", "pickled.npy"])
    data = images(Request(), path=path, skip_unreadable=True)
    np.testing.assert_array_equal(pixels(data), bands.transpose(0, 2, 3, 1))
    assert "pickled.npy cannot be decoded" in data.notes[0]
    assert pixels(images(Request(), path=path, skip_unreadable=True, size=3)).shape == (2, 3, 3, 4)


def test_a_folder_for_each_class(tmp_path):
    root = tmp_path / "photos"
    for i in range(12):
        folder = root / ("cat", "dog")[i % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (i,) * 3).save(folder / f"img{i}.PNG")
    (root / "cat" / "._img0.png").write_text("a resource fork")
    shuffled, named = (images(Request(), path=str(root), time=time) for time in (None, "name"))
    assert pixels(named)[:, 0, 0, 0].tolist() == list(range(12))
    assert (shuffled.classes, "shuffled" in shuffled.notes[0]) == (("cat", "dog"), True)
    np.testing.assert_array_equal(pixels(shuffled)[:, 0, 0, 0] % 2, shuffled.y)
    encoder = Encoder.from_dict(named.encoder.to_dict())
    later = encoder.read(root)
    np.testing.assert_array_equal(encoder.x(later)[0][np.arange(12)], pixels(named))
    np.testing.assert_array_equal(encoder.y(later), named.y)


@pytest.mark.slow
def test_eurosat(tmp_path):
    with tarfile.open(real_file("eurosat_5k.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    path = tmp_path / "eurosat" / "manifest.csv"
    data = images(Request(), path=str(path), image="path", time="order")
    first = Image.open(path.parent / path.read_text().splitlines()[1].split(",")[0])
    assert (data.x.shape, np.bincount(data.y.astype(int)).tolist()) == (
        (5000, 64, 64, 3),
        [500] * 10,
    )
    np.testing.assert_array_equal(data.x[np.arange(1)][0], first)
