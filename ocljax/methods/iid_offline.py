"""The i.i.d. offline oracle's settings. `protocols/oracle.py` runs it: it is not an update rule."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ocljax.core.settings import checked


@dataclass(frozen=True)
class Oracle:
    folds: int


@checked
def iid_offline(folds: Annotated[int, Field(ge=2, le=100)] = 3) -> Oracle:
    """An oracle, not a learner: new models that have seen each period's own distribution."""
    return Oracle(folds)
