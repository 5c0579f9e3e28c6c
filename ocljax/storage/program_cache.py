"""The disk cache of programs: ocljax stores the traced ones, and JAX the compiled ones."""

import contextlib
import functools
import hashlib
import os
import time
import uuid
import warnings
import zlib
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

import ocljax
from ocljax.core.cache_folder import cache_folder
from ocljax.core.errors import InputError
from ocljax.storage.cache import fingerprint_of
from ocljax.storage.files import write_whole

_DEFAULT_GB = 2.0
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")
_USUAL: dict[str, Any] = {"enable_x64": False, "default_matmul_precision": None}
_USUAL |= {"default_prng_impl": "threefry2x32", "threefry_partitionable": True}
_THIS_PROCESS = uuid.uuid4().hex
_CHECKED = ".checked"
_CLOCK_LAG = 0.05  # Seconds by which a file's timestamp may lag the system clock.


def size_limit() -> int:
    """Return the program cache's size limit in bytes."""
    text = os.environ.get("OCLJAX_CACHE_GB") or _DEFAULT_GB
    try:
        return int(max(float(text), 0) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"OCLJAX_CACHE_GB is {text!r}, but it should be a number.") from None


def use_program_cache() -> None:
    """Point JAX's compilation cache at ocljax's cache folder, unless one is already set."""
    folder = cache_folder("programs")
    warnings.filterwarnings("ignore", r"Error \w+ persistent compilation cache entry")
    # A cache that cannot be written costs only time, so that is no error.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        # JAX writes only on process 0. If that one found a program, and a host with a disk of its
        # own did not, the other would wait for ever for process 0's share of the GPU's autotuning.
        if not jax.config.jax_compilation_cache_dir and jax.process_count() == 1:  # type: ignore[attr-defined]
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        _remove_cut_off(folder)
        trim()


def _remove_cut_off(folder: Path) -> None:
    """Delete truncated entries from JAX's compilation cache, checking each entry once.

    JAX neither writes entries atomically nor replaces broken ones.
    """
    from jax._src.compilation_cache import decompress_executable

    stamp, now = folder / _CHECKED, time.time()
    since = stamp.stat().st_mtime if stamp.exists() else 0
    for entry in os.scandir(folder):
        if entry.name.endswith("-cache") and entry.stat().st_ctime >= since:
            try:
                is_whole = bool(decompress_executable(Path(entry).read_bytes()))
            except Exception:  # Each compression library raises its own error type.
                is_whole = False
            if not is_whole:
                Path(entry).unlink(missing_ok=True)
    stamp.touch()
    os.utime(stamp, (now, now - _CLOCK_LAG))


def trim() -> None:
    """Delete the least recently used programs until the cache is within its size limit."""
    files = []
    # On a GPU, XLA keeps its autotuning in a folder in here.
    for file in cache_folder("programs").rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another job may be trimming too.
            files += [(file.stat(), file)] if file.is_file() and file.name != _CHECKED else []
    excess = sum(stat.st_size for stat, _ in files) - size_limit()
    for stat, entry in sorted(files, key=lambda file: max(file[0].st_atime, file[0].st_mtime)):
        if excess <= 0:
            break
        entry.unlink(missing_ok=True)
        excess -= stat.st_size


def remembered(description: str | None, compute: Callable[[], bytes]) -> bytes:
    """Return `compute()`, a result of tracing ocljax's own code, through the disk cache.

    The key covers `description`, the source and JAX's settings. A None description is not cached.
    """
    code = _code_identity()
    if description is None or code is None:
        return compute()
    key = hashlib.sha256(f"{code} {jax_settings()} {description}".encode()).hexdigest()
    file = cache_folder("programs") / f"{key}-trace"
    with contextlib.suppress(OSError, zlib.error):
        return zlib.decompress(file.read_bytes())
    found = compute()
    # Modules load on first use, so one may have been edited since the identity was taken.
    if _code_identity.__wrapped__() == code:
        with contextlib.suppress(OSError):
            write_whole(file, zlib.compress(found, 1))
    return found


@functools.cache
def _code_identity(even_if_edited: bool = False) -> str | None:
    """Identify ocljax's source and library versions. None if a file changed since import."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        if file.stat().st_mtime > ocljax._imported_at - _CLOCK_LAG and not even_if_edited:
            return None
        digest.update(file.name.encode() + file.read_bytes())
    return " ".join([digest.hexdigest(), *map(metadata.version, _LIBRARIES)])


def numeric_settings() -> dict[str, Any]:
    """Return the JAX settings that affect a run's numbers and differ from their defaults."""
    values = {name: getattr(jax.config, f"jax_{name}", x) for name, x in _USUAL.items()}
    return {name: value for name, value in values.items() if value != _USUAL[name]}


def tracer() -> str:
    """Fingerprint everything that determines a trace, except the user's own code."""
    return fingerprint_of(f"{_code_identity(True)} {jax.default_backend()} {numeric_settings()}")


def maker() -> str:
    """Fingerprint what determines a cached array, besides the run's config, data and weights."""
    # After an edit the loaded source is unknown, so use a key that no other process shares.
    return fingerprint_of(_code_identity() or _THIS_PROCESS, jax_settings())


def jax_settings() -> str:
    """Describe the device and JAX's settings, any of which may change a trace."""
    settings = {k: v for k, v in jax.config.values.items() if "cache" not in k}
    return f"{jax.devices()[0].device_kind} {sorted(settings.items())}"
