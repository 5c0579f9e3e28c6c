"""The Civil Comments sample, for slow tests."""

import os
from pathlib import Path

import pandas as pd
import pytest


def comments():
    folder = os.environ.get("OCLJAX_TEST_DATA")
    if not folder:
        pytest.skip("OCLJAX_TEST_DATA does not name a folder with civil_comments_sample.csv")
    return pd.read_csv(Path(folder) / "civil_comments_sample.csv")
