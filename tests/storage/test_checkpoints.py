"""A small model's checkpoints and a deep one's, on a disk and in a bucket."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from ocljax.storage.checkpoints import DamagedError, read_checkpoint, write_checkpoint
from ocljax.storage.files import as_path

SMALL = {
    "half": np.arange(3).astype(jnp.bfloat16),
    "complex": np.complex64([1j]),
    "empty": np.zeros((2, 0), bool),
    "scalar": np.array(3),
    "transposed": np.arange(6.0).reshape(2, 3).T,
}
DEEP = SMALL | {"params/layer1.0/kernel": np.random.default_rng(0).random(2_000_000, np.float32)}


def assert_holds(folder, arrays):
    found = read_checkpoint(folder)
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.mark.parametrize(("arrays", "version"), [(SMALL, 2), (DEEP, 3)])
def test_arrays_of_any_type_survive(tmp_path, arrays, version):
    write_checkpoint(tmp_path / "1", arrays)
    assert json.loads((tmp_path / "1/manifest.json").read_text())["format"] == version
    assert_holds(tmp_path / "1", arrays)


@pytest.mark.parametrize("harm", ["flipped", "cut", "deleted"])
def test_no_harm_to_a_deep_checkpoint_goes_unseen(tmp_path, harm):
    write_checkpoint(tmp_path / "whole", DEEP)
    files, refused = [f for f in (tmp_path / "whole").rglob("*") if f.is_file()], []
    for number, file in enumerate(files):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        content, target = bytearray(file.read_bytes()), copy / file.relative_to(tmp_path / "whole")
        content[len(content) // 2] ^= 1
        target.write_bytes(content if harm == "flipped" else content[: len(content) // 2])
        if harm == "deleted":
            target.unlink()
        try:
            assert_holds(copy, DEEP)
        except DamagedError:
            refused.append(file)
    assert max(files, key=lambda file: file.stat().st_size) in refused


@pytest.fixture
def google_bucket(monkeypatch):
    """An emulator on loopback. No client looks for credentials, or for the real service."""
    import fsspec.config
    from gcp_storage_emulator.server import create_server
    from tiny import free_port

    server = create_server("127.0.0.1", port := free_port(), True, default_bucket="bucket")
    for name in ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{port}")
    monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "none")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    for scheme in ("gs", "gcs"):
        monkeypatch.setitem(fsspec.config.conf, scheme, {"token": "anon"})
    monkeypatch.setattr(
        "orbax.checkpoint._src.path.gcs_utils._get_storage_control_client", lambda: None
    )
    server.start()
    yield as_path("gs://bucket")
    server.stop()


@pytest.mark.slow
def test_a_deep_checkpoint_goes_straight_to_a_google_bucket(google_bucket, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.TemporaryDirectory", lambda: pytest.fail("It went by the disk."))
        write_checkpoint(google_bucket / "run/1", DEEP)
    assert_holds(google_bucket / "run/1", DEEP)
