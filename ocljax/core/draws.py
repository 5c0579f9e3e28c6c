"""How a method asks for rows."""

from dataclasses import dataclass

from ocljax.core.errors import InputError, unknown

POOLS = ("new", "unlabelled", "recent", "regression")
_UNIONS = {"retention": ("recent", "regression"), "labelled": ("new", "recent", "regression")}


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

    The pools are `new`, `unlabelled`, `recent` and `regression`, and two unions: `retention` is
    recent and regression, and `labelled` is those and new. Under the real-time protocol,
    `Epoch("new")` is the incoming batch and `recent` is the memory.

    Attributes:
        balanced: Each row first picks one of the union's non-empty pools, with equal
            probability. An epoch is then as many rows as `new` holds, times the union's pools.
    """

    pool: str = "new"
    balanced: bool = False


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
