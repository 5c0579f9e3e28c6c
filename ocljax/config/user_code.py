"""Loading a user's own factory, named as `module:factory` or `path/to/file.py:factory`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import ocljax
from ocljax.core.errors import InputError, unknown

# A config may give one of ocljax's own factories as a function. Stored ids and configs then hold
# its module's name and fingerprint, so these are pinned to format 1's values, even if the code
# moves or changes.
_STORED_AS = {
    "methods.er": ("methods.er", "015709363f05b371"),
    "methods.er_ace": ("methods.er_ace", "5efdd5387e6d6e27"),
    "methods.erm": ("methods.erm", "2af81b504de0f014"),
    "methods.ewc": ("methods.ewc", "e44be2433bb3b73c"),
    "methods.gem": ("methods.gem", "d91928ac9861e120"),
    "methods.gss": ("methods.gss", "d23bbb7379b2bede"),
    "methods.l2reg": ("methods.l2reg", "497c179d1c60b128"),
    "methods.lwf": ("methods.lwf", "4451b0c615a331db"),
    "methods.mir": ("methods.mir", "0f3818c3214aa322"),
    "methods.polrs": ("methods.polrs", "846b69a460c1a865"),
    "methods.rwalk": ("methods.rwalk", "87c2488795e65f22"),
    "models.table.mlp": ("models.mlp", "7d31fb7ec56f7e08"),
    "models.text.distilbert": ("models.distilbert", "90e19df3315ff4df"),
    "models.image.vision": ("models.vision", "b8f6fdc2780fc130"),
    "data.sources.wilds": ("data.adapters.wilds", "a75811a58122ccc1"),
    "data.sources.tfds": ("data.adapters.tfds", "f8e195ab4c2ade48"),
}


def _stored_as(named: Any) -> tuple[str, str] | None:
    package, _, module = str(named.__module__).partition(".")
    return _STORED_AS.get(module) if package == "ocljax" else None


def load_factory(name: str) -> Callable[..., Any]:
    where, _, attribute = name.rpartition(":")
    if where.startswith("ocljax.") and attribute in dir(ocljax):
        return getattr(ocljax, attribute)
    module = _from_file(Path(where)) if where.endswith(".py") else _from_path(where)
    factory = getattr(module, attribute, None)
    if not callable(factory):
        defined = (n for n, value in vars(module).items() if callable(value) and n[0] != "_")
        raise unknown(f"function of {where}", attribute, defined)
    return factory


def name_of(factory: Any) -> str:
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    module = f"ocljax.{stored[0]}" if (stored := _stored_as(named)) else named.__module__
    return f"{module}:{named.__qualname__}"


def source_fingerprint(factory: Any) -> str:
    """Hash the file that defines `factory`. This labels the code; its trace identifies it."""
    named = inspect.unwrap(factory) if hasattr(factory, "__qualname__") else type(factory)
    if stored := _stored_as(named):
        return stored[1]
    try:
        source = Path(inspect.getfile(named)).read_bytes()
    except (OSError, TypeError):
        source = name_of(factory).encode()
    return hashlib.sha256(source).hexdigest()[:16]


def _from_path(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"'{name}' is not a module's name. Write module:factory.")
    # A console script does not search the working directory, where `python` would.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"There is no module '{name}'. Put {name}.py beside the config or in the working "
            "directory, install its package, or write path/to/file.py:factory."
        ) from None


def _from_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path before the colon.")
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            # Compile the source, since cached bytecode misses a same-length edit within a second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
