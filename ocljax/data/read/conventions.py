"""How a user's files write numbers, dates and missing values, which can be ambiguous."""

from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from ocljax.data.read.frame import normalised

DecimalMark: TypeAlias = Literal[".", ","]
DateOrder: TypeAlias = Literal["dmy", "mdy", "ymd"]

T = TypeVar("T")
Added: TypeAlias = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""A field that older formats lack. It is saved only if set, so old folders keep their format."""

_MISSING = frozenset(
    {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)", "\\n"}
)
# These mean "missing" among numbers or dates, but may be real names of categories.
_NO_VALUE = frozenset({"none", "nil", "missing", "unknown", "?", ".", "-", "--", "–", "—"})


class Record(BaseModel):
    """An immutable value that is saved as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def but(self, **changes: Any) -> Self:
        is_same = all(getattr(self, name) is value for name, value in changes.items())
        return self if is_same else self.model_copy(update=changes)


class Conventions(Record):
    """Rules for parsing cells. None means that neither the user nor a file has settled one yet.

    Attributes:
        missing: Spellings of a missing value, replacing the defaults. An empty cell always counts.
        codes: By normalised column name, the numbers that mean "missing" in that column alone.
        columns: The names of the columns of a file without a header.
        exact_labels: Whether labels that differ only in spelling are kept apart.
        units: By normalised column name, the unit that follows the number in each cell.
        revised: Enables the current parsing rules. Live folders of formats 1 and 2 leave it unset,
            and keep durations in the file's own unit, codes matched only in float64, and a UTC
            calendar.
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
        """Return the normalised spellings of a missing value in a categorical column."""
        return frozenset(
            ["", *(_MISSING if self.missing is None else map(normalised, self.missing))]
        )

    def missing_values(self) -> frozenset[str]:
        """Return the spellings of a missing number or time, which always include the defaults."""
        return self.missing_labels() | _MISSING | _NO_VALUE
