"""Online continual learning in JAX.

The public names are those in `__init__.pyi` and in `ocljax.testing`. They load on first use, so
that importing the package does not import JAX.
"""

import time

import lazy_loader

__version__ = "0.2.0"
_imported_at = time.time()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
