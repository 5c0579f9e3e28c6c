"""CivilComments-WPDS: toxicity, as the topic moves to race, then religion, then gender."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from ocljax.data.benchmarks import loaders
from ocljax.data.benchmarks.catalogue import RELEASES, locate
from ocljax.data.benchmarks.metadata import read_columns
from ocljax.data.benchmarks.wpds import Design, Scale, build, draw
from ocljax.data.dataset import Dataset
from ocljax.data.request import Request

_TEST_POOL, _TRAINING_POOL = 1000, 6000
_DESIGN = Design(
    sizes={"other": 269_422, "race": 37_459, "religion": 65_816, "gender": 75_303},
    schedule=[
        (50000, 0, 0, 0),
        *[(9000, 1000, 0, 0)] * 2,
        *[(7500, 2500, 0, 0)] * 2,
        *[(6000, 4000, 0, 0)] * 2,
        (4000, 6000, 0, 0),
        *[(4000, 3000, 3000, 0)] * 2,
        *[(4000, 0, 6000, 0)] * 2,
        *[(4000, 0, 3000, 3000)] * 2,
        *[(4000, 0, 0, 6000)] * 2,
    ],
    heldout=(5000, 1000),
    reserved=[_TEST_POOL + _TRAINING_POOL] * 4,
)
_TOPICS = (
    ("black", "white"),
    ("christian", "muslim", "other_religions"),
    ("male", "female", "LGBTQ"),
)
_SEVERE = ("identity_attack", "sexual_explicit")
# Jigsaw's file lacks these two flags, and has the columns that they combine.
_PARTS = {
    "LGBTQ": (
        "homosexual_gay_or_lesbian",
        "bisexual",
        "other_sexual_orientation",
        "transgender",
        "other_gender",
    ),
    "other_religions": ("jewish", "hindu", "buddhist", "atheist", "other_religion"),
}


def civilcomments(request: Request, /, *, path: str | None = None, scale: Scale = 1.0) -> Dataset:
    """CivilComments-WPDS: 16 periods of comments. Severely toxic ones are the regression set."""
    index, notes = locate(path, "civilcomments", "civilcomments-jigsaw")
    is_jigsaw = index.name == RELEASES["civilcomments-jigsaw"].index
    if is_jigsaw:
        notes.append(
            "This is Jigsaw's copy, whose rows are in another order than WILDS's. The periods have "
            "the published sizes and mixes, but hold other rows."
        )
    flags, rated = _read_flags(index, is_jigsaw)
    topics = [np.any([flags[name] for name in names], axis=0) for names in _TOPICS]
    drawn = draw(_DESIGN, np.where(rated, np.select(topics, [1, 2, 3], 0), -1))
    severe = np.any([flags[name] for name in _SEVERE], axis=0)
    train = np.concatenate([p[-_TEST_POOL - _TRAINING_POOL : -_TEST_POOL] for p in drawn.pools])
    test = np.concatenate([pool[-_TEST_POOL:] for pool in drawn.pools])
    regression = train[severe[train]], test[severe[test]]
    load = loaders.texts(request, index, "comment_text")
    classes = ("not toxic", "toxic")
    return build(request, drawn, regression, flags["toxicity"], classes, load, scale, notes, index)


def _read_flags(index: Path, is_jigsaw: bool) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return each flag as a boolean column, and a mask of the rows rated for identities."""
    names = ["toxicity", *_SEVERE, *(name for topic in _TOPICS for name in topic)]
    parts = {name: _PARTS.get(name, (name,)) if is_jigsaw else (name,) for name in names}
    scores = read_columns(index, {part: pa.float64() for group in parts.values() for part in group})
    flags = {name: np.any([scores[p] >= 0.5 for p in parts[name]], axis=0) for name in names}
    return flags, ~np.isnan(scores["male"]) | (not is_jigsaw)
