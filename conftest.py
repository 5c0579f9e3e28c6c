"""Set-up for the tests and the docstring examples."""

import gc
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

# Before JAX loads, and inherited by the processes that tests start.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"


def pytest_configure(config):
    gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, and few cycles.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="ocljax-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["OCLJAX_CACHE_DIR"] = cache.name
    if config.option.markexpr.startswith("not slow"):
        # The quick tests spend their time compiling tiny programs, not running them.
        os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        flags = "--xla_cpu_parallel_codegen_split_count=1"
        if version("jaxlib").startswith("0.10."):  # Later ones have only the slower emitters.
            flags += " --xla_cpu_use_fusion_emitters=false"
        os.environ.setdefault("XLA_FLAGS", flags)
        os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a file's tests in one worker, where they share their compiled programs."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("OCLJAX_TEST_DATA")
    if not folder:
        pytest.skip("OCLJAX_TEST_DATA does not name a folder of real data")
    return Path(folder)
