"""An output folder in a flat bucket, on a stand-in that fails where gcsfs does."""

import io

import fsspec
import numpy as np
import pytest

import ocljax
from ocljax.storage import locks
from ocljax.storage.checkpoints import Checkpoints
from ocljax.storage.files import as_path


class HttpError(Exception):
    """As in gcsfs, no OSError."""


class FlatBucket(fsspec.AbstractFileSystem):
    """It has no folders, and listing a prefix that no name has is an error."""

    protocol, cachable = ("gs", "s3"), False

    def __init__(self):
        super().__init__()
        self.objects, self.failing = {}, None

    def _reached(self, path):
        if self.failing and self.failing in path:
            raise HttpError("Backend Error, 503")
        return self._strip_protocol(path)

    def ls(self, path, detail=True, **_):
        path, found = self._reached(path), {}
        for name, content in self.objects.items():
            if f"{name}/".startswith(f"{path}/"):
                child = "/".join(name.split("/")[: path.count("/") + 2])
                kind = "file" if child == name else "directory"
                found[child] = {"name": child, "type": kind, "size": len(content)}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values() if detail else found)

    def info(self, path, **_):
        first = self.ls(path)[0]
        path = self._strip_protocol(path)
        return first if first["name"] == path else {"name": path, "type": "directory", "size": 0}

    def _open(self, path, mode="rb", **_):
        path, objects = self._reached(path), self.objects

        class Upload(io.BytesIO):
            def __exit__(self, *_):
                objects[path] = self.getvalue()

        if mode == "rb" and path not in objects:
            raise FileNotFoundError(path)
        return io.BytesIO(objects[path]) if mode == "rb" else Upload()

    def rm_file(self, path):
        self.objects.pop(self._reached(path), None)


@pytest.fixture
def bucket(monkeypatch):
    bucket = FlatBucket()
    monkeypatch.setattr(fsspec, "filesystem", lambda name, **_: bucket)
    monkeypatch.setattr(locks.time, "sleep", lambda seconds: None)
    monkeypatch.setattr("etils.epath.backend.fsspec_backend.fs", lambda _: pytest.fail("epath"))
    return bucket


def test_a_sweep_ends_and_resumes_in_a_flat_bucket(bucket):
    x = np.random.default_rng(0).normal(size=(90, 3))
    stream = ocljax.make_stream(x, x[:, 0] > 0, np.arange(90) // 30, classes=2)
    config = {"data": stream, "model": "linear", "initial": {"epochs": 1}, "method": "NBO-1"}
    config |= {"grid": {"seed": [0, 1]}, "compute": {"checkpoint_seconds": 0}}
    first = ocljax.sweep(config, out="gs://bucket/out/")
    assert not [name for name in bucket.objects if "checkpoints" in name or "lease" in name]
    assert ocljax.sweep(config, out="gs://bucket/out").runs == first.runs
    assert ocljax.load_result("gs://bucket/out").runs == first.runs


def test_a_failure_of_the_service_is_neither_a_crash_nor_damage(bucket):
    checkpoints = Checkpoints(as_path("gs://bucket/checkpoints"))
    checkpoints.save("run", {"w": np.ones(3)})
    bucket.failing = "manifest"
    with pytest.raises(OSError, match=r"manifest\.json: Backend Error"):
        checkpoints.load("run")
    bucket.failing = ".lease"
    refused = pytest.raises(ocljax.InputError, match=r"Cannot write to the folder.*503")
    with refused, locks.locked(as_path("gs://bucket/out")):
        pass
    bucket.failing = None
    assert checkpoints.load("run")[0]["w"].tolist() == [1, 1, 1]


def test_a_deep_checkpoint_is_copied_to_a_bucket_that_orbax_cannot_reach(bucket):
    checkpoints, weights = Checkpoints(as_path("s3://bucket/checkpoints")), np.arange(1e6)
    checkpoints.save("run", {"w": weights})
    bucket.failing = "ocdbt"
    with pytest.raises(OSError, match="Backend Error"):
        checkpoints.load("run")
    bucket.failing = None
    np.testing.assert_array_equal(checkpoints.load("run")[0]["w"], weights)


def test_a_missing_package_is_named(monkeypatch):
    def without_gcsfs(name, **_):
        raise ImportError("Please install gcsfs to access Google Storage")

    monkeypatch.setattr(fsspec, "filesystem", without_gcsfs)
    with pytest.raises(ocljax.InputError, match="pip install gcsfs"):
        ocljax.load_result("gs://bucket/out")
