"""A fingerprint of Python that is called and never traced, such as a metric or an estimator.

It follows what a value can reach: a function's code, defaults, closure and globals, the modules
that it imports, a class's attributes and an object's state.
"""

import dis
import functools
import hashlib
import importlib.util
import inspect
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

# Packages that are identified by name alone: every run uses them, and ids ignore their versions.
_GIVEN = {"ocljax", "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "pandas"}
_GIVEN |= sys.stdlib_module_names - {"__main__"}
_INSTALLED = {"site-packages", "dist-packages"}


def python_content(*values: Any) -> str:
    """Fingerprint `values`. If one cannot be inspected, return a random id that matches nothing."""
    digest, seen = hashlib.sha256(), dict[Any, tuple[int, Any]]()

    def add(value: Any) -> None:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            digest.update(f"{value!r},".encode(errors="backslashreplace"))
        elif type(value) in (tuple, list):
            add(len(value))
            for item in value:
                add(item)
        elif id(value) in seen:
            add(("again", seen[id(value)][0]))
        else:
            seen[id(value)] = len(seen), value  # The reference keeps its id() from being reused.
            add(_parts(value))

    try:
        add(values)
    except Exception:  # Inspecting an arbitrary object can raise anything.
        return uuid.uuid4().hex[:16]
    return digest.hexdigest()[:16]


def _parts(value: Any) -> Any:
    match value:
        case CodeType():
            layout = value.co_argcount, value.co_kwonlyargcount, value.co_exceptiontable
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, layout
        case ModuleType():
            file = Path(getattr(value, "__file__", None) or "")
            return _library(value.__name__) or (file.is_file() and file.read_bytes())
        case FunctionType():
            return _function_parts(value)
        case type():
            if library := _library(value.__module__):
                return library, value.__qualname__
            own = vars(value).items()
            members = [(n, x) for n, x in own if not n.startswith(("__", "_abc")) or callable(x)]
            return value.__qualname__, value.__bases__, members
        case set() | frozenset():
            return sorted(map(python_content, value))
        case property():
            return value.fget, value.fset
        case functools.cached_property():
            return value.func
    if "__wrapped__" in dir(value):  # Such as a static method, or what jit or a cache has wrapped.
        return type(value), value.__wrapped__
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.ismemberdescriptor(value):  # A class's slot.
        return value.__name__
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return _library(getattr(value, "__module__", None) or "builtins"), reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _function_parts(function: FunctionType) -> Any:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    if library := _library(function.__globals__.get("__name__", "")):
        is_made_here = "<locals>" in function.__qualname__ or "__wrapped__" in vars(function)
        inner = [vars(function).get("__wrapped__") or cells] if is_made_here else []
        return library, function.__qualname__, inner
    steps = list(_instructions(function.__code__))
    names = list(dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    used += _imported(steps, function.__globals__.get("__package__"))
    modules = [module for module in (*used, *cells) if isinstance(module, ModuleType)]
    for module in modules:  # The list grows, as one module may lead to another.
        found = [] if _library(module.__name__) else [vars(module).get(name) for name in names]
        modules += [x for x in found if isinstance(x, ModuleType) and x not in modules]
        used += found
    return function.__code__, function.__defaults__, function.__kwdefaults__, cells, used


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _imported(steps: list[dis.Instruction], package: str | None) -> Iterator[ModuleType]:
    """The modules that a function imports as it runs."""
    for number, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, names = (earlier.argval for earlier in steps[number - 2 : number])
            name = importlib.util.resolve_name("." * level + step.argval, package)
            if importlib.util.find_spec(name.partition(".")[0]):
                yield __import__(name, fromlist=names)


def _library(module: str) -> str | None:
    """What identifies an installed package, or None for a module of the user's own."""
    package = module.partition(".")[0]
    if package in _GIVEN:
        return module
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    return None if _INSTALLED.isdisjoint(file.parts) else f"{module} {_sources(file)}"


@functools.cache
def _sources(file: Path) -> str:
    digest = hashlib.sha256()
    for source in sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]:
        digest.update(source.read_bytes())
    return digest.hexdigest()
