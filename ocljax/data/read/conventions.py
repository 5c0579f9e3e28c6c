"""How a user's files spell things, where the files alone may not tell."""

from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from ocljax.data.read.frame import normalised

DecimalMark: TypeAlias = Literal[".", ","]
DateOrder: TypeAlias = Literal["dmy", "mdy", "ymd"]

T = TypeVar("T")
Added: TypeAlias = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""A field that an earlier format lacks. It is saved only if set, so a folder keeps its format."""

_MISSING = frozenset(
    {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)", "\\n"}
)
# These stand for nothing among numbers or dates, but may well be the name of a category.
_NO_VALUE = frozenset({"none", "nil", "missing", "unknown", "?", ".", "-", "--", "–", "—"})


class Record(BaseModel):
    """An immutable value that is saved as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def but(self, **changes: Any) -> Self:
        is_same = all(getattr(self, name) is value for name, value in changes.items())
        return self if is_same else self.model_copy(update=changes)


class Conventions(Record):
    """None means that neither the user nor any file so far has settled the matter.

    Attributes:
        missing: The spellings of a missing value beside an empty cell, in place of the usual ones.
        codes: By folded column name, the numbers that stand for no value in that column alone.
        columns: The names of the columns of a file without a header.
        exact_labels: Whether labels that differ only in spelling are kept apart.
        units: By folded column name, what follows the number in each of its cells.
        revised: Unset in live folders of formats 1 and 2. Their models go on getting durations in
            a file's own unit, codes that match in float64 alone, and the calendar in UTC.
    """

    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    encoding: str | None = None
    missing: tuple[str, ...] | None = None
    codes: Added[dict[str, tuple[float, ...]]] = None
    columns: Added[tuple[str, ...]] = None
    sheet: Added[str] = None
    exact_labels: Added[bool] = None
    units: Added[dict[str, str]] = None
    revised: Added[bool] = None

    def missing_labels(self) -> frozenset[str]:
        """Folded spellings of no value in a column of categories."""
        return frozenset(
            ["", *(_MISSING if self.missing is None else map(normalised, self.missing))]
        )

    def missing_values(self) -> frozenset[str]:
        """The same in a column of numbers or times, where the usual ones can mean nothing else."""
        return self.missing_labels() | _MISSING | _NO_VALUE
