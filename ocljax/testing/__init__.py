"""The guarantees that every bundled method is held to, for your own methods too."""

from ocljax.testing.bench import Bench
from ocljax.testing.guarantees import GUARANTEES, check_method, check_strength

__all__ = ["GUARANTEES", "Bench", "check_method", "check_strength"]
