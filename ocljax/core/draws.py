"""Draws: a method's declarations of which batches it needs, and from which pools of rows."""

from dataclasses import dataclass, field
from fractions import Fraction

from ocljax.core.errors import InputError, unknown
from ocljax.core.rows import Array, ceil_div

POOLS = ("new", "unlabelled", "recent", "past", "regression", "newest", "pending")
_UNIONS = {
    "retention": ("recent", "regression"),
    "labelled": ("new", "recent", "regression"),
    "history": ("new", "past", "regression"),
}


@dataclass(frozen=True)
class Draw:
    """An `Epoch` or a `Sample`."""

    pool: str

    def __post_init__(self) -> None:
        if self.pool not in (*POOLS, *_UNIONS):
            raise unknown("pool", self.pool, (*POOLS, *_UNIONS))

    @property
    def parts(self) -> tuple[str, ...]:
        return _UNIONS.get(self.pool, (self.pool,))


@dataclass(frozen=True)
class Epoch(Draw):
    """The next batch of a shuffled pass over `pool`. This draw sets the length of an epoch.

    The pools are `new`, `unlabelled`, `recent`, `past` and `regression`, and three unions:
    `retention` is recent and regression, `labelled` is those and new, and `history` is new, past
    and regression. Under the real-time protocol `Epoch("new")` is the incoming batch, and both
    `recent` and `past` are the memory.

    Two more pools come without labels: `newest` is the stream batch or the period that arrived
    last, and `pending` is the rows that have arrived and whose labels are delayed.

    Attributes:
        balanced: Each row first picks one of the union's non-empty pools, with equal
            probability. An epoch is then as many rows as `new` holds, times the union's pools.
        max_steps: Each epoch stops after this many batches, however large the pool is.
        cover: Raises `max_steps` to at least this share of the number of batches in `new`.
        pace: Caps an epoch at this multiple of the number of batches in `new`. 0 means no cap.
    """

    pool: str = "new"
    balanced: bool = False
    max_steps: int | None = None
    cover: Fraction = Fraction(0)
    pace: Fraction = field(default=Fraction(0), repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_steps is not None and self.max_steps < 1:
            raise InputError(f"An Epoch's max_steps is {self.max_steps}, but should be at least 1.")

    def cut(self, steps: Array, new_steps: Array) -> Array:
        """An epoch's capped length, given the batches in its pool (`steps`) and in `new`."""
        if self.pace:
            steps = steps.clip(max=ceil_div(new_steps * self.pace.numerator, self.pace.denominator))
        if self.max_steps is None:
            return steps
        covering = ceil_div(new_steps * self.cover.numerator, self.cover.denominator)
        return steps.clip(max=covering.clip(min=self.max_steps))


@dataclass(frozen=True)
class Sample(Draw):
    """`size` batches' worth of rows, drawn uniformly from `pool` at every step.

    An empty pool gives only padding. Without replacement, a small pool is followed by padding.
    """

    size: int = 1
    replace: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size < 1:
            raise InputError(f"A Sample's size is {self.size}, but it should be at least 1.")


def batches_in(draw: Draw) -> int:
    return draw.size if isinstance(draw, Sample) else 1
