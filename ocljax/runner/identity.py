"""A fingerprint of what a function computes: of its traced program, constants included."""

import hashlib
import re
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_ADDRESS = re.compile(r"0x[0-9a-f]+")
# These parameters hold names of functions and files, which can change while the program does not.
_LABELS = ("name", "debug_info", "ctx_mesh")


def program_fingerprint(*programs: Any) -> str:
    """Hash any mix of jaxprs, arrays and plain values."""
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, ClosedJaxpr):
            # Not through `add`: from JAX 0.11 a closed jaxpr is its own `jaxpr`.
            digest.update(b"(2")
            add_jaxpr(value.jaxpr)
            add(value.consts)
        elif isinstance(value, Jaxpr):
            add_jaxpr(value)
        elif isinstance(value, tuple | list):
            digest.update(b"(%d" % len(value))
            for item in value:
                add(item)
        elif (
            hasattr(value, "__array__") and hasattr(value, "dtype") and not isinstance(value, type)
        ):
            array = np.asarray(
                optax.tree.unwrap_random_key_data(value) if isinstance(value, jax.Array) else value
            )
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        elif isinstance(value, type) or not (callable(value) or hasattr(value, "call_wrapped")):
            digest.update(_ADDRESS.sub("", repr(value)).encode())

    def add_jaxpr(jaxpr: Any) -> None:
        numbers = {var: n for n, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def add_atoms(atoms: Any) -> None:
            add([(a.val, str(a.aval)) if isinstance(a, Literal) else numbers[a] for a in atoms])

        for eqn in jaxpr.eqns:
            add(eqn.primitive.name)
            add_atoms(eqn.invars)
            add([item for item in sorted(eqn.params.items()) if item[0] not in _LABELS])
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        add_atoms(jaxpr.outvars)

    add(programs)
    return digest.hexdigest()[:16]
