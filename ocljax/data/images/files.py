"""Image files as rows that are decoded when they are read."""

import contextlib
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from ocljax.core.errors import InputError
from ocljax.core.host_rows import cores, stand_in
from ocljax.data.images.decoding import Pixels, UnreadableError, load, pixels_like
from ocljax.data.request import Framing

_NAMES_AT_ONCE = 65_536
_ROWS_ON_ONE_THREAD = 32


@dataclass(frozen=True)
class ImageFiles:
    """Image files that are indexed like an array, and decoded on access.

    `names` are relative to `root`, and in Arrow, which holds millions of them compactly.

    Attributes:
        readable: Rows outside this mask are zeros.
        embedded: Gives a row's bytes, if the table holds them in place of a file.
        damage: If unchecked files may be skipped, the folder that records those found damaged.
        skips: Whether a damaged file yields a `stand_in` row, which the reader must mask.
        skipped: Why this process skipped each row that it did. Copies share the dictionary.
    """

    root: Path
    names: pa.Array | pa.ChunkedArray
    pixels: Pixels
    readable: np.ndarray | None = None
    embedded: Callable[[int], bytes | None] | None = None
    damage: Path | None = None
    skips: bool = False
    skipped: dict[int, str] = field(default_factory=dict, compare=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.names), *self.pixels.shape

    @property
    def dtype(self) -> np.dtype:
        return self.pixels.dtype

    @property
    def skipping(self) -> "ImageFiles | None":
        return replace(self, skips=True) if self.damage else None

    def damage_notes(self) -> list[str]:
        """Report the files that training skipped as damaged, in this process or an earlier one."""
        reasons = dict(self.skipped)
        marked = {int(mark.name) for mark in self.damage.glob("*")} if self.damage else set()
        for row in marked - reasons.keys():
            try:
                self.decode(row)
            except UnreadableError as reason:
                reasons[row] = str(reason)
        problems = [f"{self.path(row)} {reason}" for row, reason in sorted(reasons.items())]
        listed = "; ".join(problems[:3]) + "; ..." * (len(problems) > 3)
        note = (
            f"{len(problems):,} image(s) turned out to be unreadable in training. They are "
            f"neither trained on nor scored: {listed}."
        )
        return [note] if problems else []

    def path(self, row: int) -> Path:
        return self.root / self.names[int(row)].as_py()

    def held(self, row: int) -> io.BytesIO | None:
        content = self.embedded(row) if self.embedded else None
        return None if content is None else io.BytesIO(content)

    def decode(self, row: int) -> np.ndarray:
        return self.pixels.decode(self.path(row), self.held(row))

    def name_batches(self) -> Iterator[pa.Array]:
        for start in range(0, len(self.names), _NAMES_AT_ONCE):
            batch = self.names[start : start + _NAMES_AT_ONCE]
            yield batch.combine_chunks() if isinstance(batch, pa.ChunkedArray) else batch

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        flat = ids.ravel()
        rows = np.zeros((len(flat), *self.pixels.shape), self.dtype)

        def decode(positions: range) -> None:
            for position in positions:
                if self.readable is None or self.readable[flat[position]]:
                    rows[position] = self._decoded(flat[position])

        if len(flat) <= _ROWS_ON_ONE_THREAD:
            decode(range(len(flat)))
        else:
            threads = cores()
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(decode, (range(n, len(flat), threads) for n in range(threads))))
        return rows.reshape(*ids.shape, *self.pixels.shape)

    def _decoded(self, row: int) -> np.ndarray:
        # Try twice, because a read from a network disk can fail once.
        with contextlib.suppress(UnreadableError):
            return self.decode(row)
        try:
            return self.decode(row)
        except UnreadableError as reason:
            if self.skips and self.damage:
                self.damage.mkdir(parents=True, exist_ok=True)
                (self.damage / str(row)).touch()
                self.skipped[int(row)] = str(reason)
                return stand_in(self.pixels.shape, self.dtype)
            raise InputError(
                f"The image {self.path(row)} {reason}. Replace it, or leave such files out "
                "with data.verify=decode and data.skip_unreadable=true."
            ) from None


def first_pixels(
    files: ImageFiles, size: int | list[int] | None, framing: Framing | None
) -> Pixels:
    """The shape that the first readable file sets for all of them."""
    problems = []
    for row in range(len(files.names)):
        try:
            return pixels_like(load(files.path(row), files.held(row)), size, framing)
        except UnreadableError as reason:
            problems.append(f"{files.path(row)} {reason}")
    raise InputError(
        f"None of the {len(problems):,} images can be read: {problems[0]}. A manifest's paths are "
        "relative to its own folder; check them, and data.image."
    )
