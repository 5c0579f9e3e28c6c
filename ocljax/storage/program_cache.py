"""Programs on disk: traced ones, which ocljax keeps, and compiled ones, which JAX does."""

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
_CLOCK_LAG = 0.05  # A file's time is a little behind the clock's.


def size_limit() -> int:
    """The most bytes that programs may take."""
    text = os.environ.get("OCLJAX_CACHE_GB") or _DEFAULT_GB
    try:
        return int(max(float(text), 0) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"OCLJAX_CACHE_GB is {text!r}, but it should be a number.") from None


def use_program_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX has a place for them."""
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
    """JAX neither writes an entry whole nor replaces a broken one. Each is checked once."""
    from jax._src.compilation_cache import decompress_executable

    stamp, now = folder / _CHECKED, time.time()
    since = stamp.stat().st_mtime if stamp.exists() else 0
    for entry in os.scandir(folder):
        if entry.name.endswith("-cache") and entry.stat().st_ctime >= since:
            try:
                is_whole = bool(decompress_executable(Path(entry).read_bytes()))
            except Exception:  # Each compression library has its own.
                is_whole = False
            if not is_whole:
                Path(entry).unlink(missing_ok=True)
    stamp.touch()
    os.utime(stamp, (now, now - _CLOCK_LAG))


def trim() -> None:
    """Remove the programs that were used longest ago, until the rest are within the limit."""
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
    """What tracing bundled code gives, from disk if this very code has given it before."""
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
    """None if the source on disk may not be the one that this process has loaded."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        if file.stat().st_mtime > ocljax._imported_at - _CLOCK_LAG and not even_if_edited:
            return None
        digest.update(file.name.encode() + file.read_bytes())
    return " ".join([digest.hexdigest(), *map(metadata.version, _LIBRARIES)])


def numeric_settings() -> dict[str, Any]:
    """Those of JAX's settings that change a run's numbers, unless they are as usual."""
    values = {name: getattr(jax.config, f"jax_{name}", x) for name, x in _USUAL.items()}
    return {name: value for name, value in values.items() if value != _USUAL[name]}


def tracer() -> str:
    """Identifies all but a user's own code that decides what tracing gives."""
    return fingerprint_of(f"{_code_identity(True)} {jax.default_backend()} {numeric_settings()}")


def maker() -> str:
    """Identifies all that decides a cached array, besides a run's own config, data and weights."""
    # After an edit, nothing says which source this process runs.
    return fingerprint_of(_code_identity() or _THIS_PROCESS, jax_settings())


def jax_settings() -> str:
    """Any of them may change a trace, as the precision of products does."""
    settings = {k: v for k, v in jax.config.values.items() if "cache" not in k}
    return f"{jax.devices()[0].device_kind} {sorted(settings.items())}"
