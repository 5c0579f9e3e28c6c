"""What `save` keeps of a run beside its result: its predictions, and its weights."""

import io
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ocljax.core.errors import InputError
from ocljax.storage.files import AnyPath, write_whole

FILES = {"predictions": "predictions.parquet", "weights": "weights.safetensors"}


def write_saved(kind: str, value: Any, path: AnyPath) -> None:
    """Write predictions (a data frame) as Parquet, or weights (named arrays) as safetensors."""
    if kind == "predictions":
        if (value := value.copy(deep=False))["target"].dtype == "category":
            # Parquet loses the categorical type of numeric classes, so store them separately.
            value.attrs["classes"] = value["target"].cat.categories.tolist()
        write_whole(path, value.to_parquet(index=False))
        return
    from ocljax.storage.arrays import save_tensors

    with tempfile.TemporaryDirectory(
        dir=path.parent if isinstance(path, Path) else None
    ) as scratch:
        save_tensors(draft := Path(scratch) / path.name, value)
        draft.replace(path) if isinstance(path, Path) else write_whole(path, draft.read_bytes())


def read_saved(kind: str, path: AnyPath) -> Any:
    if not path.exists():
        raise InputError(f"{path} is missing. The same command makes it again.")
    if kind == "predictions":
        import pandas as pd

        rows = pd.read_parquet(io.BytesIO(path.read_bytes()))
        classes = rows.attrs.pop("classes", None)
        names = ("target", "prediction") if classes else ()
        return rows.astype(dict.fromkeys(names, pd.CategoricalDtype(classes)))
    from ocljax.storage.arrays import load_tensors

    if isinstance(path, Path):
        return load_tensors(path)
    with tempfile.TemporaryDirectory() as scratch:
        (copy := Path(scratch) / path.name).write_bytes(path.read_bytes())
        return load_tensors(copy)


def nested(arrays: Mapping[str, Any]) -> Any:
    """Turn arrays with names like `a/b` into nested dicts. List indices become integer keys."""
    if "" in arrays:
        return arrays[""]
    branches: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        first, _, rest = name.partition("/")
        branches.setdefault(first, {})[rest] = array
    key = int if all(name.isdecimal() for name in branches) else str
    return {key(name): nested(branch) for name, branch in branches.items()}
