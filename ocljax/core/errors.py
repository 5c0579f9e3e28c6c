"""The error for bad input that the user can fix."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A config, file or argument is wrong. The message gives the cause and the fix."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """An error for a name that does not exist, suggesting the nearest one that does."""
    choices = list(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    guess = f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
    listed = ", ".join(choices[:40]) + (", ..." if len(choices) > 40 else "")
    options = f" Choose from: {listed}." if choices else " There are none to choose from."
    return InputError(f"Unknown {kind} '{name}'.{guess}{options}")
